import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from dloss_hf import DlossError
from dloss_hf.imaging import images
from dloss_hf.imaging.images import load_image

RAMP = np.arange(256).reshape(16, 16)


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("8.png", RAMP.astype(np.uint8)),
        ("12.png", (RAMP * 16).astype(np.uint16)),
        ("16.tif", (RAMP * 257).astype(">u2")),
        ("signed.tif", (RAMP * 8 - 1024).astype(np.int32)),
        ("float.tif", (RAMP / 255).astype(np.float32)),
    ],
)
def test_every_depth_gives_the_same_picture(tmp_path, name, pixels):
    Image.fromarray(pixels).save(tmp_path / name)
    assert np.array_equal(load_image(tmp_path / name), np.stack([RAMP] * 3, axis=-1))


def test_a_rotation_tag_is_applied(tmp_path):
    tags = Image.Exif()
    tags[0x0112] = 3
    Image.fromarray(RAMP.astype(np.uint8)).save(tmp_path / "turned.png", exif=tags)
    assert np.array_equal(np.array(load_image(tmp_path / "turned.png"))[..., 0], RAMP[::-1, ::-1])


def test_bad_files_are_named(tmp_path, monkeypatch):
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64), dtype=np.uint8))
    picture.save(tmp_path / "whole.png")
    picture.save(tmp_path / "stack.tif", save_all=True, append_images=[picture])
    (tmp_path / "cut.png").write_bytes((tmp_path / "whole.png").read_bytes()[:2000])
    (tmp_path / "text.png").write_text("no picture")
    Image.fromarray(np.full((4, 4), np.nan, np.float32)).save(tmp_path / "nan.tif")
    causes = {
        "cut.png": "truncated",
        "text.png": "not an image",
        "gone.png": "No such file",
        "stack.tif": "several frames",
        "nan.tif": "NaN",
    }
    for name, cause in causes.items():
        with pytest.raises(DlossError, match=f"{name}.*{cause}"):
            load_image(tmp_path / name)
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    with pytest.raises(DlossError, match="over the limit"):
        load_image(tmp_path / "whole.png")


def png_of_16_bits(pixels):
    """Pillow writes no deep colour, so this lays out the file itself. `pixels` is [H, W, 2, 3 or 4]."""
    height, width, channels = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    chunks = [b"IHDR" + header, b"IDAT" + rows, b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def colour_tiff_of_16_bits(pixels, order, packed):
    height, width, _ = pixels.shape
    content = pixels.astype(f"{order}u2").tobytes()
    content = zlib.compress(content) if packed else content
    tags = {256: width, 257: height, 258: 16, 259: 8 if packed else 1, 262: 2, 273: 122, 277: 3, 278: height}
    entries = [struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items()]
    entries.append(struct.pack(f"{order}HHII", 279, 4, 1, len(content)))
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(entries))
    return start + b"".join(entries) + bytes(4) + content


@pytest.mark.parametrize("scale", [4, 16, 257])
def test_deep_colour_keeps_its_low_bits(tmp_path, scale):
    colour, alpha = np.stack([RAMP, RAMP.T, 255 - RAMP], axis=-1), np.full((16, 16, 1), 65535)
    files = [png_of_16_bits(colour * scale), png_of_16_bits(np.dstack([colour * scale, alpha]))]
    files += [colour_tiff_of_16_bits(colour * scale, order, packed) for order in "<>" for packed in (0, 1)]
    for content in files:
        (tmp_path / "picture").write_bytes(content)
        assert np.array_equal(load_image(tmp_path / "picture"), colour)
    (tmp_path / "picture").write_bytes(png_of_16_bits(np.dstack([RAMP * scale, alpha])))
    assert np.array_equal(load_image(tmp_path / "picture"), np.stack([RAMP] * 3, axis=-1))


@pytest.mark.parametrize(("rows", "value", "shown"), [(1, 65535, 255), (16, 16383, 255), (8, -32768, 0)])
def test_a_marker_or_padding_does_not_set_the_range(tmp_path, rows, value, shown):
    pixels = np.vstack([RAMP * 16, np.full((rows, 16), value)])
    Image.fromarray(pixels.astype(np.int32)).save(tmp_path / "marked.tif")
    expected = np.vstack([RAMP, np.full((rows, 16), shown)])
    assert np.array_equal(np.array(load_image(tmp_path / "marked.tif"))[..., 0], expected)


def test_a_marker_with_soft_edges_does_not_darken_the_picture(tmp_path):
    pixels = np.tile(RAMP * 16, (8, 8))
    pixels[0, :60] = np.linspace(6000, 65535, 60)
    Image.fromarray(pixels.astype(np.uint16)).save(tmp_path / "marked.png")
    assert np.array_equal(np.array(load_image(tmp_path / "marked.png"))[-16:, -16:, 0], RAMP)


@pytest.mark.parametrize("compression", ["raw", "tiff_deflate"])
def test_a_deep_tiff_in_which_white_is_zero_is_not_inverted(tmp_path, compression):
    stored = Image.fromarray(((255 - RAMP) * 257).astype(np.uint16))
    stored.save(tmp_path / "white.tif", tiffinfo={262: 0}, compression=compression)
    assert np.array_equal(np.array(load_image(tmp_path / "white.tif"))[..., 0], RAMP)


@pytest.mark.parametrize("compression", ["raw", "tiff_deflate"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_a_turned_tiff_comes_out_upright(tmp_path, compression, dtype, orientation, turns):
    upright = RAMP.reshape(8, 32)
    stored = Image.fromarray(np.rot90(upright, turns).astype(dtype))
    stored.save(tmp_path / "turned.tif", tiffinfo={274: orientation}, compression=compression)
    assert np.array_equal(np.array(load_image(tmp_path / "turned.tif"))[..., 0], upright)
