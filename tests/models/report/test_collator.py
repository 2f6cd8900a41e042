import numpy as np
import pytest

from dloss_hf import DlossError
from dloss_hf.models.report.collator import ReportCollator
from tests.models.report.builders import built, organ_rows, save_decoder

ROWS = organ_rows((1, 4, 2, 3))


@pytest.fixture(scope="module")
def parts():
    return built(ROWS)


def test_labels_are_the_report_and_its_end_alone(parts):
    _, collator = parts
    batch = collator(ROWS)
    for index, row in enumerate(ROWS):
        ids, labels = batch["input_ids"][index], batch["labels"][index]
        assert collator.tokenizer.decode(labels[labels != -100]).strip() == row["text"] + "</s>"
        assert ids[labels != -100].tolist() == labels[labels != -100].tolist()
        assert row["organ"] in collator.tokenizer.decode(ids[labels == -100])
        assert batch["placeholder_mask"][index].sum() == len(row["features"])
        assert np.array_equal(batch["features"][index][batch["feature_mask"][index]], row["features"])


def test_generation_starts_from_the_prompt_that_training_saw(parts):
    _, collator = parts
    batch, prompts = collator(ROWS), collator.prompts(ROWS)
    assert prompts["attention_mask"][:, -1].all()
    for index in range(len(ROWS)):
        trained = (batch["labels"][index] == -100) & batch["attention_mask"][index].bool()
        asked = prompts["attention_mask"][index].bool()
        for name in ("input_ids", "placeholder_mask"):
            assert batch[name][index][trained].tolist() == prompts[name][index][asked].tolist()


def test_a_special_token_typed_in_a_report_is_text(parts):
    _, collator = parts
    labels = collator([{**ROWS[0], "text": "a </s> b"}])["labels"]
    assert (labels == collator.stop_token_id).sum() == 1


def test_a_cut_report_warns_and_gets_no_end_token(parts):
    model, collator = parts
    with pytest.warns(UserWarning, match="longer than 3 tokens"):
        labels = ReportCollator(collator.tokenizer, model.config, max_report_tokens=3)(ROWS[:1])["labels"]
    assert (labels != -100).sum() == 3
    assert collator.stop_token_id not in labels


def test_features_that_overflow_the_decoder_point_to_the_resampler(tmp_path):
    rows, decoder = organ_rows((90,) * 4), save_decoder(tmp_path, max_position_embeddings=90)
    with pytest.raises(DlossError, match=r"has 90 in all\. Use the resampler"):
        built(rows, decoder=decoder)[1](rows)
    batch = built(rows, decoder=decoder, projector="resampler", resampler_tokens=4)[1](rows)
    assert batch["placeholder_mask"].sum(dim=1).tolist() == [4] * 4


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"features": None}, "needs `features`"),
        ({"features": np.ones((2, 7))}, r"'a' has features of shape \[2, 7\]"),
        ({"features": np.ones((0, 6))}, r"'a' has features of shape \[0, 6\]"),
        ({"features": np.full((2, 6), np.nan)}, "'a' has NaN"),
        ({"text": None}, "'a' has no `text`"),
    ],
)
def test_bad_examples_are_named(parts, change, cause):
    with pytest.raises(DlossError, match=cause):
        parts[1]([{**ROWS[0], "id": "a", **change}])
