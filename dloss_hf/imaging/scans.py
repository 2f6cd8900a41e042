"""One input to embed, and a quick digest of its files."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from dloss_hf.imaging.masks import class_files

_SAMPLE_BYTES = 2**15
_SAMPLES = 4


@dataclass(frozen=True)
class Scan:
    """The files behind one id: images, volumes, or features computed elsewhere.

    Several `paths` (frontal and lateral, say) give their vectors one after another. `mask` goes with volumes.
    `organ` is for a file of features that belongs to one organ. `where` is the table row, for messages.
    """

    id: str
    paths: tuple[Path, ...]
    mask: Path | None = None
    organ: str = ""
    where: str = ""

    def digest(self) -> str:
        """Stays the same when the files are moved or copied. Raises OSError if one cannot be read."""
        files = list(self.paths)
        if self.mask is not None and self.mask.is_dir():
            files += [path for paths in class_files(self.mask).values() for path in paths]
        elif self.mask is not None:
            files.append(self.mask)
        digest = hashlib.sha256()
        for path in files:
            if path.exists() and not path.is_file():
                raise OSError(0, "it is a folder or a device, not a file", str(path))
            with path.open("rb") as stream:
                size = stream.seek(0, os.SEEK_END)
                digest.update(str(size).encode())
                # The last sample holds a .gz file's checksum, which covers all of it.
                for sample in range(_SAMPLES):
                    stream.seek(max(size - _SAMPLE_BYTES, 0) * sample // (_SAMPLES - 1))
                    digest.update(stream.read(_SAMPLE_BYTES))
        return digest.hexdigest()[:24]
