import numpy as np
import pytest
import torch
from PIL import Image

from dloss_hf.targets.batch_images import image_digests, with_blank_images

CONTAINERS = {
    "tensor": lambda arrays: torch.tensor(np.stack(arrays)).bfloat16(),
    "numpy": np.stack,
    "patches": lambda arrays: torch.tensor(np.concatenate(arrays)).float().flatten(1),
    "nested": lambda arrays: [[torch.tensor(array)] for array in arrays],
    "pillow": lambda arrays: [Image.fromarray(array) for array in arrays],
    "mapping": lambda arrays: {"pixel_values": torch.tensor(np.stack(arrays))},
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_picture_is_known_again_in_any_place_and_is_gone_once_blank(container):
    first, second = np.random.default_rng(0).integers(256, size=(2, 4, 4, 3), dtype=np.uint8)
    batch = {"images": CONTAINERS[container]([first, second, first])}
    one, other, again = image_digests(batch, [2, 2, 2])
    assert one == again != other
    assert len(set(image_digests(with_blank_images(batch), [2, 2, 2])) - {one, other}) == 1


def test_pictures_that_pad_a_row_stay_padding_and_change_no_digest():
    pixels = torch.rand(1, 1, 3, 4, 4)
    padded = {"pixel_values": torch.cat([pixels, torch.zeros_like(pixels)], dim=1)}
    assert image_digests(padded, [1]) == image_digests({"pixel_values": pixels}, [1])
    assert with_blank_images(padded)["pixel_values"].flatten(2).all(dim=2).tolist() == [[True, False]]
