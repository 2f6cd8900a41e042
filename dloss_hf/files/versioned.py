"""JSON files that say what they are, so that every later release can open them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dloss_hf.files.atomic import atomic_text
from dloss_hf.files.errors import DlossError, reading


def write_versioned(path: str | Path, kind: str, version: int, payload: Mapping[str, Any]) -> None:
    with atomic_text(path) as stream:
        content = {"format": f"dloss-hf/{kind}", "format_version": version, **payload}
        json.dump(content, stream, indent=2, ensure_ascii=False)
        stream.write("\n")


def read_versioned(path: str | Path, kind: str, newest: int) -> dict[str, Any]:
    """The payload of a file from `write_versioned`. A file with no stamp, as people type it, passes too."""
    with reading(path, "is not valid JSON"):
        content = json.loads(Path(path).read_bytes())
    if not isinstance(content, dict):
        raise DlossError(f"{path} must hold one JSON object, not a {type(content).__name__}.")
    stamp = content.pop("format", f"dloss-hf/{kind}")
    version = content.pop("format_version", 1)
    if stamp != f"dloss-hf/{kind}":
        raise DlossError(f"{path} is a {stamp!r} file, but a 'dloss-hf/{kind}' file is needed here.")
    if not isinstance(version, int) or not 1 <= version <= newest:
        raise DlossError(
            f"{path} has format version {version!r}, and this release reads up to {newest}. Upgrade dloss-hf."
        )
    return content
