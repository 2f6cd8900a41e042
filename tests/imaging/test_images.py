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
