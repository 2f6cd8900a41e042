"""The model card. It holds settings and numbers, and never a report or a local path."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from dloss_hf._version import __version__
from dloss_hf.concepts.vocabulary import ConceptVocabulary
from dloss_hf.loss.config import DiagnosticLossConfig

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


def model_card(
    name: str,
    base_model: str,
    config: DiagnosticLossConfig,
    vocabulary: ConceptVocabulary,
    log_history: Sequence[Mapping[str, Any]],
    metadata: Mapping[str, Any],
) -> str:
    is_hub_id = bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", base_model)) and not Path(base_model).exists()
    header = {key: value for key, value in metadata.items() if value}
    header["tags"] = list(dict.fromkeys([*_TAGS, *header.get("tags", ())]))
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
    return "\n\n".join(sections) + "\n"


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
