"""`dloss-hf train`."""

from dloss_hf.cli.parsing import CommandParser
from dloss_hf.cli.run_flags import parse_run


def run(argv: list[str]) -> None:
    parser = CommandParser(
        prog="dloss-hf train",
        usage="dloss-hf train [--config YAML] --data TABLE --concepts C --model M --output-dir DIR [...]",
        description="Fine-tune a report generator with Diagnostic Loss. Every loss setting and every "
        "TrainingArguments field is a flag, and a key of the YAML file.",
    )
    config, _ = parse_run(parser, argv)

    from dloss_hf.workflows.train.job import train

    run = train(config)
    trainer = run.trainer
    if trainer.is_world_process_zero():
        folder = trainer.args.output_dir
        if trainer.args.push_to_hub:
            print(f"Pushed to {trainer.hub_model_id}.")
        done = (
            f"{folder} holds this run, finished, and is left as it is"
            if run.start.is_finished
            else f"Saved to {folder}"
        )
        print(f"{done}. Next: dloss-hf generate --model {folder} --data TABLE --out reports.jsonl")
