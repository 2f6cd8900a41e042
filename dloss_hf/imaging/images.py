"""Reading a 2-D image as a vision model expects it."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from dloss_hf.files.errors import DlossError, reading
from dloss_hf.files.table_cells import shown_cell

MAX_PIXELS = 80_000_000
_FIX = "Give PNG, JPEG or TIFF; convert DICOM first."
_DEEP_MODES = ("I", "F")  # the first letter of every Pillow mode with more than 8 bits


def load_image(path: str | Path) -> Image.Image:
    """The picture in `path` as upright 8-bit RGB. Deeper grey images are stretched over their own range."""
    with reading(shown_cell(Path(path)), "is damaged, or is not an image", _FIX), Image.open(path) as image:
        if image.width * image.height > MAX_PIXELS:
            raise DlossError(
                f"{path} has {image.width} x {image.height} pixels, over the limit of {MAX_PIXELS:,}. "
                "Save a smaller copy."
            )
        # A JPEG with a preview inside opens as a two-frame MPO, and its first frame is the picture.
        if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":
            raise DlossError(f"{path} holds several frames. Save the one to read as a file of its own.")
        upright = ImageOps.exif_transpose(image)
    if upright.mode.startswith(_DEEP_MODES):
        upright = _stretched_to_8_bits(upright, path)
    return upright.convert("RGB")


def _stretched_to_8_bits(image: Image.Image, path: str | Path) -> Image.Image:
    # Pillow's own conversion clips at 255, which turns a 12- or 16-bit X-ray white.
    pixels = np.array(image, dtype=np.float32)
    if not np.isfinite(pixels).all():
        raise DlossError(f"{path} holds NaN or infinite pixels. Export it again.")
    pixels -= pixels.min()
    pixels *= 255 / (pixels.max() or 1)
    return Image.fromarray(pixels.round().astype(np.uint8))
