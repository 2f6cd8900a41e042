"""`dloss-hf demo`: one tiny model, trained twice on generated data, with and without Diagnostic Loss."""

import shutil
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from dloss_hf.concepts.mention import NORMAL
from dloss_hf.concepts.vocabulary import ConceptVocabulary
from dloss_hf.evaluation.compare import compare_reports
from dloss_hf.files.errors import DlossError
from dloss_hf.files.tables import open_table
from dloss_hf.files.versioned import write_versioned
from dloss_hf.models.generation import Decoding
from dloss_hf.models.prompts import REPORT_PROMPT
from dloss_hf.models.tiny import save_tiny_model
from dloss_hf.workflows.demo.drawings import FINDINGS, IMAGE_SIZE, SENTENCES, write_demo_table
from dloss_hf.workflows.generate.job import GenerateOptions, generate
from dloss_hf.workflows.train.config import RunConfig
from dloss_hf.workflows.train.job import train

# Each arm's name and recipe. Nothing else differs between them.
ARMS = {"Cross-entropy": "cross-entropy", "DLoss": "default"}
STEPS = 300

_CONCEPTS = "chest-xray"
_MARKER = "dloss_demo.json"
_OWN_FOLDERS = ("generated-data", "untrained-model", *ARMS.values())


@dataclass(frozen=True)
class Study:
    """A test image: what was drawn in it, and by arm the report written and the findings that it states."""

    drawn: frozenset[str]
    reference: str
    reports: dict[str, str]
    stated: dict[str, frozenset[str]]


@dataclass(frozen=True)
class DemoResult:
    studies: list[Study]
    comparison: dict[str, Any]
    page: Path

    def recalled(self, arm: str, finding: str | None = None) -> int:
        return sum(len(_only(study.stated[arm] & study.drawn, finding)) for study in self.studies)

    def invented(self, arm: str, finding: str | None = None) -> int:
        return sum(len(_only(study.stated[arm] - study.drawn, finding)) for study in self.studies)

    def drawn(self, finding: str | None = None) -> int:
        return sum(len(_only(study.drawn, finding)) for study in self.studies)

    def first_of_each_finding(self) -> list[Study]:
        """Chosen by what was drawn, never by what either arm wrote."""
        first = {finding: study for study in reversed(self.studies) for finding in study.drawn}
        return [study for study in self.studies if any(study is chosen for chosen in first.values())]


def run_demo(folder: str | Path, *, steps: int = STEPS, seed: int = 0, studies: int = 2000) -> DemoResult:
    """Trains on four fifths of `studies` and tests on the rest. Everything is written under `folder`."""
    folder = Path(folder).expanduser()
    if steps < 1 or not 0 <= seed < 2**32:
        raise DlossError("--steps must be at least 1, and --seed from 0 to 4294967295.")
    _claim(folder)
    table = write_demo_table(
        folder / "generated-data", train=studies - studies // 5, test=studies // 5, seed=seed
    )
    save_tiny_model(folder / "untrained-model", [*SENTENCES, REPORT_PROMPT], image_size=IMAGE_SIZE, seed=seed)
    shared = {
        "model": folder / "untrained-model",
        "data": [table],
        "concepts": _CONCEPTS,
        "lora_r": 0,  # The weights are random, so there is nothing worth freezing.
        "max_steps": steps,
        "per_device_train_batch_size": 16,
        "learning_rate": 2e-3,
        "logging_steps": max(steps // 3, 1),
        "save_strategy": "no",
        "use_cpu": True,
        "seed": seed,
    }
    decoding = Decoding(batch_size=100, max_new_tokens=48)
    outputs = {arm: folder / recipe / "predictions.jsonl" for arm, recipe in ARMS.items()}
    for arm, recipe in ARMS.items():
        print(f"\n{arm}: training for {steps} steps on generated data.", file=sys.stderr)
        train(RunConfig(shared, {"recipe": recipe, "output_dir": folder / recipe}))
        generate(folder / recipe, table, outputs[arm], GenerateOptions(decoding=decoding))
    (baseline, candidate), page = ARMS, folder / "comparison.html"
    comparison = compare_reports(
        outputs[baseline],
        outputs[candidate],
        concepts=_CONCEPTS,
        metrics="bleu4,rouge_l" if find_spec("pycocoevalcap") else "none",
        names=(f"{baseline} (generated data)", f"{candidate} (generated data)"),
        page=page,
    )
    return DemoResult(_studies(table, outputs), comparison, page)


def _claim(folder: Path) -> None:
    """Empties what an earlier demo left. A folder with anything else in it is not ours to change."""
    if not (folder / _MARKER).is_file() and folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise DlossError(f"{folder} exists and is not an earlier demo. Give --out a new or empty folder.")
    write_versioned(folder / _MARKER, "demo", 1, {"note": "Everything in this folder is generated data."})
    for name in _OWN_FOLDERS:
        shutil.rmtree(folder / name, ignore_errors=True)
    (folder / "comparison.html").unlink(missing_ok=True)


def _studies(table: Path, outputs: dict[str, Path]) -> list[Study]:
    vocabulary = ConceptVocabulary.from_pretrained(_CONCEPTS)
    written = {
        arm: {row.text("id"): row.text("prediction") for row in open_table(path)}
        for arm, path in outputs.items()
    }
    studies = []
    for row in open_table(table):
        if row.text("split") == "test":
            reports = {arm: written[arm][row.text("id")] for arm in ARMS}
            stated = {arm: _findings_in(report, vocabulary) for arm, report in reports.items()}
            drawn = frozenset(finding for finding in FINDINGS if row.values[finding])
            studies.append(Study(drawn, row.text("text"), reports, stated))
    return studies


def _findings_in(report: str, vocabulary: ConceptVocabulary) -> frozenset[str]:
    present = (mention.concept for mention in vocabulary.tag(report) if mention.status == "present")
    return frozenset(present) - {NORMAL}


def _only(findings: frozenset[str], wanted: str | None) -> frozenset[str]:
    return findings if wanted is None else findings & {wanted}
