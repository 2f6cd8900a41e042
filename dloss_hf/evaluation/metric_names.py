"""What each metric is called in results, and in tables."""

from collections.abc import Iterable

from dloss_hf.files.errors import DlossError

TEXT_METRICS = {
    "bleu4": "BLEU-4",
    "rouge_l": "ROUGE-L",
    "meteor": "METEOR",
    "cider": "CIDEr",
    "green": "GREEN",
    "radgraph_f1": "RadGraph-F1",
}
FINDING_METRICS = {
    "finding_f1_earned": "Earned F1",
    "finding_f1": "Finding F1",
    "finding_f1_shuffled": "Shuffled F1",
    "finding_precision": "Finding precision",
    "finding_recall": "Finding recall",
    "finding_macro_f1": "Macro F1",
    "finding_macro_precision": "Macro precision",
    "finding_macro_recall": "Macro recall",
}
TITLES = FINDING_METRICS | TEXT_METRICS

DEFAULT_METRICS = ("bleu4", "rouge_l", "meteor", "cider")
_SPELLINGS = {"bleu": "bleu4", "rouge": "rouge_l", "radgraph": "radgraph_f1"} | {
    name.replace("_", ""): name for name in TEXT_METRICS
}


def text_metrics(names: str | Iterable[str]) -> list[str]:
    """The text metrics that `names` asks for, in the paper's order. It may also say "all" or "none"."""
    typed = (names if isinstance(names, str) else ",".join(names)).replace(",", " ").split()
    wanted: set[str] = set()
    for name in typed:
        plain = name.lower().replace("-", "").replace("_", "")
        if plain == "all":
            wanted.update(TEXT_METRICS)
        elif plain in _SPELLINGS:
            wanted.add(_SPELLINGS[plain])
        elif plain != "none":
            raise DlossError(
                f"There is no text metric called {name!r}. Choose from {', '.join(TEXT_METRICS)}, "
                "all and none. The finding metrics come with --concepts."
            )
    return [metric for metric in TEXT_METRICS if metric in wanted]
