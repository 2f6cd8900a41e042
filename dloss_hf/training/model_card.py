"""The model card. It holds settings and numbers, and never a report or a local path."""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import ModelCard, ModelCardData

from dloss_hf._version import __version__
from dloss_hf.data.prompt_template import REPORT_PROMPT
from dloss_hf.files.atomic import atomic_text
from dloss_hf.files.hub import public_name
from dloss_hf.heads.output_layer import pretrained_models
from dloss_hf.loss.objective import TERM_NAMES
from dloss_hf.training.adapters import adapter_names
from dloss_hf.training.saved_prompt import RUN_FILE, chat_format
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


_SIGNATURE = "trained with Diagnostic Loss by dloss-hf"
_LOAD_PLAIN = "model = AutoModelForImageTextToText.from_pretrained(source)\n"
_LOAD_ADAPTER = """from peft import PeftConfig, PeftModel

base = PeftConfig.from_pretrained(source).base_model_name_or_path
model = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(base), source)
"""
_SNIPPET = """```python
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

source = {source!r}  # this model's folder or Hub id
{load}processor = AutoProcessor.from_pretrained(source)

image = Image.new("RGB", (512, 512), "gray")  # yours: Image.open("scan.png").convert("RGB")
chat = [dict(role="user", content=[dict(type="image"), dict(type="text", text={prompt!r})])]
text = processor.apply_chat_template(chat, add_generation_prompt=True)
inputs = processor(images=[[image]], text=[text], return_tensors="pt", add_special_tokens={adds_start})
tokens = model.generate(**inputs.to(model.dtype), max_new_tokens=256, do_sample=False, eos_token_id={stops})
print(processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip())
```"""


class RunFacts(NamedTuple):
    log_history: Sequence[Mapping[str, Any]]
    ever_nonzero: Collection[str]  # logged keys
    processor: Any
    prompt: str | None
    repository: str | None
    has_fitted_projector: bool


def is_our_card(path: Path) -> bool:
    return _SIGNATURE.encode() in path.read_bytes()


def without_adapter(card: ModelCard) -> ModelCard:
    """An adapter's card, for the model that merging makes of it."""
    card.data["library_name"] = "transformers"
    text = card.text.replace(_LOAD_ADAPTER, _LOAD_PLAIN)
    card.text = re.sub(r"(?m)^source = '[^']*'", "source = '.'", text)
    return card


def write_model_card(
    setup: Setup,
    run: RunFacts,
    folder: Path,
    language: str | None = None,
    license: str | None = None,
    tags: str | list[str] | None = None,
    model_name: str | None = None,
    finetuned_from: str | None = None,
    **unused: Any,
) -> None:
    """From `language` on, the arguments are those of `Trainer.create_model_card`."""
    model, path = setup.bare_model, folder / CARD_FILE
    repository = setup.args.hub_model_id or Path(setup.args.output_dir).absolute().name
    bases = (inner.name_or_path for inner in pretrained_models(model) if inner.name_or_path)
    base = public_name(finetuned_from or str(next(bases, "")))
    earlier = ModelCard.load(path).data if path.is_file() and is_our_card(path) else ModelCardData()
    own_tags = [tags] if isinstance(tags, str) else tags or []
    header = ModelCardData(
        base_model=base if base and not base.startswith("./") else None,
        language=language or earlier.language,
        library_name="peft" if adapter_names(model) else "transformers",
        license=license or earlier.license,
        tags=[*_TAGS, *own_tags, *(getattr(model, "model_tags", None) or [])],
    )
    concepts = sum(map(len, setup.concepts.organs.values()))
    metrics = _last_metrics(run.log_history)
    sections = [
        f"---\n{header.to_yaml()}\n---",
        f"# {_code(model_name or repository.split('/')[-1])}",
        f"A radiology report generator, {_SIGNATURE} {__version__}. "
        f"Base model: {_code(base) if base else 'none that is published'}.",
        "**For research use only.** This is no medical device. It can miss findings and invent them, and "
        "must not inform the care of any patient. A model can also repeat parts of its training reports.",
        *_use(model, run, folder),
        "## Training",
        f"Vocabulary: {_code(setup.concepts.name)}, with {concepts} concepts.",
        *_terms(setup.config.to_dict(), run),
        "## Metrics",
        _table("last logged", metrics.items()) if metrics else "None were logged.",
        "## Citation",
        "The `pos` and `neg` terms are this paper's. The `clause` and `grounding` terms are dloss-hf's own.",
        _CITATION,
    ]
    with atomic_text(path) as stream:
        stream.write("\n\n".join(sections) + "\n")


def _use(model: Any, run: RunFacts, folder: Path) -> list[str]:
    processor, prompt, source = run.processor, run.prompt, run.repository or "."
    if is_from_train := (folder / RUN_FILE).is_file():
        prompt = json.loads((folder / RUN_FILE).read_bytes())["prompt"]
    lines = [
        "## Use",
        f"Prompt: {_code(prompt)}" if prompt else "No prompt was recorded. Use that of training.",
    ]
    if chat := chat_format(processor):
        start = processor.tokenizer.bos_token
        snippet = _SNIPPET.format(
            source=source,
            load=_LOAD_ADAPTER if adapter_names(model) else _LOAD_PLAIN,
            prompt=prompt or REPORT_PROMPT,
            adds_start=not (start and chat.prompt("?", images=1).startswith(start)),
            stops=chat.stop_ids,
        )
        return [*lines, snippet]
    command = f"```bash\ndloss-hf generate --model {source} --data scans.csv --out reports.jsonl\n```"
    return [*lines, command] if is_from_train or hasattr(processor, "image_processor") else lines


def _terms(settings: dict[str, Any], run: RunFacts) -> list[str]:
    """The terms that took part, with their settings. A resumed run knows earlier ones from its log."""
    logged = {key for entry in run.log_history for key, value in entry.items() if value}
    asked = [term for term in TERM_NAMES if settings[f"lambda_{term}"]]
    active = [term for term in asked if f"dloss_{term}" in logged.union(run.ever_nonzero)]
    lines = [f"Terms that were active: {', '.join(['cross-entropy', *active])}."]
    lines += [f"The {term} term never started." for term in asked if term not in active]
    if run.has_fitted_projector:
        lines.append(
            "A linear classifier of findings was written into the projector. Only the decoder trained."
        )
    idle = [term for term in TERM_NAMES if term not in active]
    shown = {key: value for key, value in settings.items() if not set(idle) & set(key.split("_"))}
    return [" ".join(lines), _table("setting", shown.items())]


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
