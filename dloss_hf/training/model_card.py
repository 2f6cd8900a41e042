"""The model card. It holds settings and numbers, and never a report or a local path."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from dloss_hf._version import __version__
from dloss_hf.files.atomic import atomic_text
from dloss_hf.heads.output_layer import pretrained_models
from dloss_hf.training.adapters import adapter_names
from dloss_hf.training.setups import Setup

CARD_FILE = "README.md"
_TAGS = ("dloss-hf", "diagnostic-loss", "radiology", "report-generation")
_TIMINGS = ("runtime", "per_second", "preparation_time", "flos", "grad_norm", "learning_rate")
_CITATION = """```bibtex
@misc{kolton2026diagnostic,
  title = {Diagnostic Loss: Asymmetric Supervision for Radiology Report Generation},
  author = {Kolton and others},
  year = {2026},
  eprint = {2610.30980},
  archivePrefix = {arXiv},
}
```"""


def write_model_card(
    setup: Setup,
    log_history: Sequence[Mapping[str, Any]],
    language: str | None = None,
    license: str | None = None,
    tags: str | list[str] | None = None,
    model_name: str | None = None,
    finetuned_from: str | None = None,
    **unused: Any,
) -> None:
    """From `language` on, the arguments are those of `Trainer.create_model_card`."""
    model, folder, config, vocabulary = (
        setup.bare_model,
        Path(setup.args.output_dir),
        setup.config,
        setup.concepts,
    )
    name = model_name or (setup.args.hub_model_id or folder.absolute().name).split("/")[-1]
    bases = (inner.name_or_path for inner in pretrained_models(model) if inner.name_or_path)
    base_model = finetuned_from or str(next(bases, ""))
    is_hub_id = bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", base_model)) and not Path(base_model).exists()
    library = "peft" if adapter_names(model) else "transformers"
    header: dict[str, Any] = {"library_name": library, "language": language, "license": license}
    header = {key: value for key, value in header.items() if value}
    own_tags = [tags] if isinstance(tags, str) else tags or []
    header["tags"] = list(dict.fromkeys([*_TAGS, *own_tags, *(getattr(model, "model_tags", None) or [])]))
    if is_hub_id:
        header["base_model"] = base_model
        base = _code(base_model)
    else:
        base = f"a local model, {_code(Path(base_model).name)}" if base_model else "none that is published"
    concepts = sum(map(len, vocabulary.organs.values()))
    sections = [
        f"---\n{yaml.safe_dump(header, allow_unicode=True)}---",
        f"# {_code(name)}",
        f"A radiology report generator, trained with Diagnostic Loss by dloss-hf {__version__}. "
        f"Base model: {base}.",
        "**For research use only.** This is no medical device. It can miss findings and invent them, and "
        "must not inform the care of any patient. A model can also repeat parts of its training reports.",
        "## Diagnostic Loss settings",
        f"Vocabulary: {_code(vocabulary.name)}, with {concepts} concepts.",
        _table("setting", config.to_dict().items()),
        "## Metrics",
        _table("last logged", metrics.items())
        if (metrics := _last_metrics(log_history))
        else "None were logged.",
        "## Citation",
        _CITATION,
    ]
    with atomic_text(folder / CARD_FILE) as stream:
        stream.write("\n\n".join(sections) + "\n")


def _last_metrics(log_history: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    latest = {key: value for entry in log_history for key, value in entry.items()}
    return {
        key: str(value) if isinstance(value, int) else f"{value:.4g}"
        for key, value in latest.items()
        if isinstance(value, int | float) and not key.endswith(_TIMINGS)
    }


def _table(title: str, rows: Iterable[tuple[str, Any]]) -> str:
    lines = [f"| {_code(key)} | {_code(value)} |" for key, value in rows]
    return "\n".join([f"| {title} | value |", "| --- | --- |", *lines])


def _code(value: Any) -> str:
    """A code span, in which a user's text stays text."""
    return "`" + str(value).replace("`", "'").replace("|", "\\|").replace("\n", "\\n").replace("\r", "") + "`"
