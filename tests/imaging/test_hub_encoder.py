import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from dloss_hf import DlossError
from dloss_hf.imaging.crops import Crop
from dloss_hf.imaging.hub_encoder import HubEncoder, axial_slices
from dloss_hf.imaging.settings import EmbedSettings
from tests.imaging.builders import save_vision_model

PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 255, (16, 16, 3), dtype=np.uint8))
TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
VIT = {**TINY, "image_size": 16, "patch_size": 4}
FAMILIES = {
    "vit": VIT,
    "vit_mae": VIT,
    "dinov2_with_registers": VIT,
    "clip": {"vision_config": VIT, "text_config": TINY},
    "siglip": {"vision_config": VIT, "text_config": TINY},
    "resnet": {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]},
    "swin": {
        "image_size": 16,
        "patch_size": 2,
        "embed_dim": 8,
        "depths": [1, 1],
        "num_heads": [1, 1],
        "window_size": 2,
    },
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("vision"))


def encoder(name, **settings):
    return HubEncoder(EmbedSettings(str(name), **settings), torch.device("cpu"), trust_remote_code=False)


def test_each_pooling_equals_the_model_s_own_tokens(folder):
    mean, deviation = (
        np.array([0.48145466, 0.4578275, 0.40821073]),
        np.array([0.26862954, 0.26130258, 0.27577711]),
    )
    pixels = torch.tensor((np.array(PICTURE) / 255 - mean) / deviation).float().permute(2, 0, 1)[None]
    tokens = transformers.AutoModel.from_pretrained(folder)(pixels).last_hidden_state[0].detach()
    quadrants = [tokens[[corner, corner + 1, corner + 4, corner + 5]].mean(0) for corner in (1, 3, 9, 11)]
    expected = {
        "class": tokens[:1],
        "patches": tokens[1:],
        "mean": tokens[1:].mean(0, keepdim=True),
        "quadrants": torch.stack([tokens[0], *quadrants]),
    }
    for pooling, vectors in expected.items():
        torch.testing.assert_close(encoder(folder, pooling=pooling).encode_images([PICTURE])[0], vectors)


@pytest.mark.parametrize("family", FAMILIES)
def test_other_families_give_a_grid_and_repeat_themselves(tmp_path, family):
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family])
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(tmp_path)
    first, second = encoder(tmp_path, pooling="patches"), encoder(tmp_path, pooling="patches")
    (vectors,) = first.encode_images([PICTURE.resize((40, 31))])
    assert vectors.shape == (16, 16)
    assert torch.equal(vectors, second.encode_images([PICTURE.resize((40, 31))])[0])
    assert first.weights == second.weights


def test_slices_are_the_organ_s_and_are_shown_as_radiologists_view_them():
    voxels, mask = torch.zeros(6, 4, 10), torch.zeros(6, 4, 10, dtype=torch.bool)
    voxels[5, 3] = torch.arange(10) / 255  # the patient's right front
    mask[2, 2, 2:8] = True
    slices = axial_slices(Crop("liver", voxels, mask, (1, 1, 1)), 3, [0, 1])
    assert [(image.size, image.getpixel((0, 0))) for image in slices] == [
        ((6, 4), level) for level in (3, 5, 7)
    ]
    assert axial_slices(Crop("", voxels, None, (1, 2, 1)), 0, [0, 1])[9].size == (6, 8)


def test_slice_pooling(folder):
    crop = Crop("", torch.rand(8, 8, 11), None, (1, 1, 1))
    each = encoder(folder, slice_pooling="none").encode_crop(crop).view(11, 5, 16)
    torch.testing.assert_close(encoder(folder).encode_crop(crop), each.mean(0))
    torch.testing.assert_close(encoder(folder, slice_pooling="max").encode_crop(crop), each.amax(0))


def test_a_folder_that_is_no_vision_model_is_named(tmp_path):
    with pytest.raises(DlossError, match=f"{tmp_path.name}.*vision model"):
        encoder(tmp_path)
