"""What a committed notebook may hold."""

import base64
import io
import json
import re
from pathlib import Path

import nbformat
from PIL import Image

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted((ROOT / "examples" / "notebooks").glob("*.ipynb"))
PICTURE = ROOT / "docs" / "what-the-loss-sees.png"
MAX_NOTEBOOK_BYTES, MAX_PICTURE_BYTES = 200_000, 100_000

_WIDGET = "application/vnd.jupyter.widget-view+json"
_FAULTS = {
    "a machine's path": r"(?<![\w.<>/-])(?:/[\w.-]+){2,}|\b[A-Z]:\\|site-packages",
    "a machine's address": r"127\.0\.0\.1|localhost",
    "a progress bar": r"\r|<progress|\d+%\||\bit/s\]",
}


def tidy(notebook):
    """Drop what differs between machines and runs: progress bars, standard error and timings."""
    notebook.metadata = {"kernelspec": notebook.metadata.kernelspec, "language_info": {"name": "python"}}
    for cell in notebook.cells:
        cell.metadata.pop("execution", None)
        if cell.cell_type == "code":
            kept = []
            for output in filter(_is_result, cell.outputs):
                if picture := output.get("data", {}).get("image/png"):
                    output.data["image/png"] = base64.b64encode(small_png(base64.b64decode(picture))).decode()
                if kept and output.output_type == kept[-1].output_type == "stream":
                    kept[-1].text += output.text
                else:
                    kept.append(output)
            cell.outputs = kept


def small_png(content):
    """With a palette, a chart takes a third of the bytes."""
    stream = io.BytesIO()
    Image.open(io.BytesIO(content)).convert("RGB").quantize().save(stream, "PNG", optimize=True)
    return stream.getvalue()


def faults(notebook):
    """Each reason why the notebook is not fit to commit."""
    found = []
    if (size := len(nbformat.writes(notebook).encode())) > MAX_NOTEBOOK_BYTES:
        found.append(f"it has {size:,} bytes")
    for number, cell in enumerate(notebook.cells, start=1):
        if cell.cell_type == "code" and re.search(r"^TABLE = (?!None\b)", cell.source, re.MULTILINE):
            found.append(f"cell {number} names a table, whose reports the outputs may hold")
        for output in cell.get("outputs", []):
            if output.output_type == "error" or not _is_result(output):
                found.append(f"cell {number} shows an error, a warning or a progress bar")
            for text in _texts(output):
                matches = {fault: re.search(pattern, text) for fault, pattern in _FAULTS.items()}
                found += [f"cell {number} shows {fault}: {m[0]!r}" for fault, m in matches.items() if m]
    return found


def _is_result(output):
    data = output.get("data", {})
    return not (output.get("name") == "stderr" or _WIDGET in data or "<progress" in data.get("text/html", ""))


def _texts(output):
    yield output.get("text", "")
    for kind, content in output.get("data", {}).items():
        if not kind.startswith("image/"):
            yield content if isinstance(content, str) else json.dumps(content)
