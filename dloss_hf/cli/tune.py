"""`dloss-hf tune`: search loss settings on the validation split."""

import argparse

from dloss_hf.cli.plain_warnings import plain_warnings
from dloss_hf.evaluation.metric_names import DEFAULT_METRICS
from dloss_hf.workflows.train.config import RunParser, config_from_flags, run_parser


def _parser() -> RunParser:
    search = argparse.ArgumentParser(add_help=False)
    add = search.add_argument_group("search").add_argument
    add(
        "--grid",
        nargs="+",
        action="extend",
        metavar="NAME=A,B",
        help="loss settings and their values; default: the recipe's two main weights, times 0.3, 1 and 3",
    )
    add("--seeds", nargs="+", type=int, metavar="N", help="each setting trains once a seed; default: --seed")
    add("--metric", help="its mean over the seeds picks the best; default: finding_f1_earned")
    add("--metrics", action="append", metavar="A,B", help=f"to compare; default: {','.join(DEFAULT_METRICS)}")
    add("--labels", metavar="TABLE", help="ids and 0/1 finding columns, as the truth to score against")
    add("--max-new-tokens", "--max_new_tokens", type=int, metavar="N", help="of a report; default: 256")
    add("--dry-run", "--dry_run", action="store_const", const=True, help="list the unfinished runs, and stop")
    return run_parser(
        prog="dloss-hf tune",
        usage="dloss-hf tune [--config YAML] --output-dir DIR [--grid NAME=A,B ...] [--seeds N ...] [...]",
        description="Train with cross-entropy and with each setting of a grid, and rank them on the "
        "validation rows. It takes every flag of train. Run it again to resume.",
        parents=[search],
    )


@plain_warnings()
def run(argv: list[str]) -> None:
    flags = _parser().parse_args(argv)
    config, given = config_from_flags(flags), vars(flags)

    from dloss_hf.evaluation.terminal import print_comparison, print_ranking, print_warnings
    from dloss_hf.models.generation import Decoding
    from dloss_hf.workflows.tune.grid import parse_grid
    from dloss_hf.workflows.tune.search import Search, TuneOptions

    options = TuneOptions(
        grid=parse_grid(given.get("grid", ())),
        decoding=Decoding(max_new_tokens=given.get("max_new_tokens", Decoding.max_new_tokens)),
        **{name: given[name] for name in ("seeds", "metric", "metrics", "labels") if name in given},
    )
    search = Search(config, options)
    is_main = search.arguments.process_index == 0
    if "dry_run" in given:
        if is_main:
            runs = [f"{trial.name}, seed {seed}" for trial, seed in search.unfinished()]
            print(f"Runs to train: {len(runs)}.", *runs, sep="\n")
        return
    results = search.run()
    if is_main:
        print_ranking(results)
        print_comparison(results["comparison"])
        print_warnings(results["comparison"])
        print(f"Wrote {search.folder.best_config}, {search.folder.page} and {search.folder.results}.")
