"""Diagnostic Loss for radiology report generation, as a Hugging Face Trainer plugin."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dloss_hf._version import __version__

if TYPE_CHECKING:
    from dloss_hf.concepts.vocabulary import ConceptVocabulary
    from dloss_hf.evaluation.callback import ReportScoresCallback
    from dloss_hf.evaluation.compare import compare_reports
    from dloss_hf.evaluation.evaluate import evaluate_reports
    from dloss_hf.files.errors import DlossError
    from dloss_hf.reports.organ_rows import split_report
    from dloss_hf.targets.label_files import LabelFile

# Loaded on first use, so that tagging reports or asking for --help never imports torch.
_HOMES = {
    "ConceptVocabulary": "concepts.vocabulary",
    "DlossError": "files.errors",
    "LabelFile": "targets.label_files",
    "ReportScoresCallback": "evaluation.callback",
    "compare_reports": "evaluation.compare",
    "evaluate_reports": "evaluation.evaluate",
    "split_report": "reports.organ_rows",
}

__all__ = [
    "ConceptVocabulary",
    "DlossError",
    "LabelFile",
    "ReportScoresCallback",
    "__version__",
    "compare_reports",
    "evaluate_reports",
    "split_report",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
