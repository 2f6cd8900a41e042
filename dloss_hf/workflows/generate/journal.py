"""The work of a `generate` that has not finished, so that the same command goes on from there."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from dloss_hf.data.examples import Example, short_hash
from dloss_hf.models.generation import Decoding, PromptCollator, WrittenReport, write_batch


def work_folder(out: Path, run_file: Path, *settings: object) -> Path:
    """A hidden folder beside `out`, for this very model and these settings."""
    # A model from the Hub has its commit in its path, and its weights may not be here yet.
    files = [] if run_file.is_symlink() else sorted(run_file.parent.glob("*.safetensors"))
    weights = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return out.with_name(f".{out.name}.unfinished") / short_hash(run_file.parent.resolve(), weights, settings)


def write_resuming(
    model: Any, collator: PromptCollator, examples: Sequence[Example], decoding: Decoding, folder: Path
) -> Iterator[WrittenReport]:
    """Each example's report. A batch is not written again if the model's input is the same to the bit."""
    folder.mkdir(parents=True, exist_ok=True)
    done: dict[str, list[Any]] = {}
    with (folder / "reports.jsonl").open("a+", encoding="utf-8") as journal:
        journal.seek(0)
        for line in journal:
            with suppress(ValueError):  # A kill may have cut it short.
                done |= json.loads(line)
        for start in range(0, len(examples), decoding.batch_size):
            batch = collator.prompts(examples[start : start + decoding.batch_size])
            key = short_hash(
                decoding, [(t.shape, hashlib.sha256(t.numpy().tobytes()).digest()) for t in batch.values()]
            )
            if key not in done:
                done[key] = write_batch(model, collator, batch, decoding)
                print(f"\n{json.dumps({key: done[key]})}", end="", file=journal, flush=True)
            yield from (WrittenReport(*report) for report in done[key])
