"""`dloss-hf train`."""

from dloss_hf.workflows.run_config import config_from_flags, run_parser


def run(argv: list[str]) -> None:
    parser = run_parser(
        prog="dloss-hf train",
        usage="dloss-hf train [--config YAML] --data TABLE --concepts C --model M --output-dir DIR [...]",
        description="Fine-tune a report generator with Diagnostic Loss. Every loss setting and every "
        "TrainingArguments field is a flag, and a key of the YAML file.",
    )
    config = config_from_flags(parser.parse_args(argv))

    from dloss_hf.workflows.train import train

    arguments = train(config).trainer.args
    if arguments.process_index == 0:
        folder = arguments.output_dir
        print(f"Saved to {folder}. Next: dloss-hf generate --model {folder} --data TABLE --out reports.jsonl")
