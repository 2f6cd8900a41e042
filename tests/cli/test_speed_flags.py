"""`--image-cache`, `--image-size`, `--fit-projector` and grouping by length."""

import pytest
import transformers as hf
from PIL import Image
from safetensors.torch import load_file

from dloss_hf import DlossError
from dloss_hf.models.loading import set_image_size
from dloss_hf.workflows.train.config import RunConfig
from dloss_hf.workflows.train.job import prepare_run
from tests.training import families, runs
from tests.workflows import tiny_runs


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speed")
    return {"data": tiny_runs.table(folder), "model": tiny_runs.vision_language_model(folder / "base")}


def test_train_and_generate_share_a_cache_and_give_the_same_results(given, tmp_path, capsys):
    cache, weights, reports = tmp_path / "cache", [], []
    for name, flags in (("plain", {}), ("cached", {"image_cache": cache})):
        assert tiny_runs.train(**given, **flags, output_dir=tmp_path / name, num_train_epochs=2) == 0
        weights.append(load_file(tmp_path / name / "adapter_model.safetensors"))
        stored = sorted(cache.glob("*"))
        out = {"out": tmp_path / f"{name}.jsonl", "split": "train", "max_new_tokens": 5}
        assert tiny_runs.generate(data=given["data"], model=tmp_path / name, **flags, **out) == 0
        reports.append(tiny_runs.read_jsonl(out["out"]))
    runs.assert_same_weights(*weights, gradient_tolerance=1e-3)
    assert reports[0] == reports[1]
    assert stored
    assert sorted(cache.glob("*")) == stored
    assert "is not used" not in "".join(capsys.readouterr())


@pytest.mark.skipif(families.IS_OLD, reason="the setting has another name")
def test_rows_are_grouped_by_the_length_of_their_reports(given, tmp_path):
    settings = {"train_sampling_strategy": "group_by_length", "per_device_train_batch_size": 2}
    config = RunConfig(
        {**given, "data": [given["data"]], "concepts": "chest-xray", "output_dir": tmp_path}, settings
    )
    trainer = prepare_run(config).trainer
    lengths = [len(trainer.train_dataset[index]["text"]) for index in trainer._get_train_sampler()]
    assert len(set(lengths)) > 1
    assert lengths[0] == max(lengths)
    assert all(first >= second for first, second in zip(lengths[::2], lengths[1::2], strict=False))


def pil_processor(name):
    return getattr(hf, f"{name}ImageProcessorPil", None) or getattr(hf, f"{name}ImageProcessor")


def test_another_size_changes_the_pixels_and_the_image_tokens_and_is_saved(tmp_path):
    images = pil_processor("Idefics3")(do_image_splitting=False, max_image_size={"longest_edge": 512})
    tokenizer = families.train_tokenizer(["A report."])
    processor = hf.Idefics3Processor(images, tokenizer, image_seq_len=64)
    with pytest.raises(DlossError, match="multiple of 64"):
        set_image_size(processor, 100)
    set_image_size(processor, 256)
    processor.save_pretrained(tmp_path)
    for own in (processor, hf.Idefics3Processor.from_pretrained(tmp_path)):
        batch = own(text="<image>", images=[Image.new("RGB", (300, 400), "gray")], return_tensors="pt")
        assert batch["pixel_values"].shape[-2:] == (256, 256)
        assert (batch["input_ids"] == tokenizer.convert_tokens_to_ids("<image>")).sum() == 16


def test_qwens_images_keep_their_shape_within_the_area():
    holder = type("Processor", (), {"image_processor": pil_processor("Qwen2VL")()})
    set_image_size(holder, 112)
    assert holder.image_processor(Image.new("RGB", (2000, 500)))["image_grid_thw"].tolist() == [[1, 4, 16]]


def test_a_tower_of_one_size_is_refused(given, tmp_path, capsys):
    assert tiny_runs.train(**given, output_dir=tmp_path, image_size=64) == 1
    assert "takes one size of image" in capsys.readouterr().err


def test_lora_that_is_asked_for_on_the_tower_is_not_held_still_by_a_fit(given, tmp_path, capsys):
    for name, targets in (("decoder", ["decoder"]), ("both", ["decoder", "vision"])):
        assert tiny_runs.train(**given, output_dir=tmp_path / name, lora_targets=targets) == 0
        assert ("at least 100 rows" in capsys.readouterr().out) == (name == "decoder")
    assert (
        tiny_runs.train(**given, output_dir=tmp_path / "no", lora_targets="vision", fit_projector=True) == 1
    )
    assert "Leave one out" in capsys.readouterr().err
