"""One table of what the model made of each study before it was trained on that study."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from dloss_hf.files.atomic import atomic_path

# Older rows say little about today's model, and would only make checkpoints larger.
MOST_ROWS = 20_000


@dataclass(frozen=True)
class StudyScores:
    """R reports, oldest first, and the vocabulary's C concepts. There is no text and no id."""

    with_image: np.ndarray  # [R, C]: the log-mass at the grounding position
    without_image: np.ndarray  # [R, C]: the same, after the same prompt and a blank picture
    stated: np.ndarray  # [R, C] int8: STATED, UNSTATED or UNKNOWN
    keys: np.ndarray  # [R, 2] int64: digests of the image and of the text

    def __len__(self) -> int:
        return len(self.keys)

    def take(self, rows: slice | list[int]) -> "StudyScores":
        return StudyScores(**{name: values[rows] for name, values in vars(self).items()})


def _joined(parts: Sequence[StudyScores]) -> StudyScores:
    return StudyScores(
        **{name: np.concatenate([vars(part)[name] for part in parts]) for name in vars(parts[0])}
    )


@dataclass
class HeldOutTable:
    """Keeps the first score of each study, and passes over its copies."""

    count: int = 0  # of all the rows that were ever kept
    _parts: list[StudyScores] = field(default_factory=list)
    _seen: set[int] = field(default_factory=set)

    def add(self, scores: StudyScores) -> None:
        new = []
        for row, keys in enumerate(scores.keys.tolist()):
            if self._seen.isdisjoint(keys):
                new.append(row)
            self._seen.update(keys)
        self._parts.append(scores.take(new))
        self.count += len(new)

    def scores(self) -> StudyScores:
        """The latest rows. The table must not be empty."""
        self._parts = [_joined(self._parts).take(slice(-MOST_ROWS, None))]
        return self._parts[0]

    def save(self, path: Path) -> None:
        arrays = {"seen": np.array(sorted(self._seen), dtype=np.int64), "count": np.array([self.count])}
        with atomic_path(path) as scratch:
            save_file({**vars(self.scores()), **arrays}, scratch)

    @classmethod
    def load(cls, path: Path) -> "HeldOutTable":
        arrays = load_file(path)
        count, seen = int(arrays.pop("count")[0]), set(arrays.pop("seen").tolist())
        return cls(count, [StudyScores(**arrays)], seen)
