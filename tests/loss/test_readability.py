"""Made-up tables of scores, for models that know different things."""

import numpy as np
import pytest

from dloss_hf.loss.readability import judge
from tests.loss.reading_twin import auroc

ROWS, FINDINGS = 1500, 6


def table(seed, rate=0.12):
    generator = np.random.default_rng(seed)
    stated = (generator.random((ROWS, FINDINGS)) < rate).astype(np.int8)
    # The model's idea of how common each finding is wanders as it trains, with or without the image.
    drift = generator.normal(0, 0.05, (ROWS, FINDINGS)).cumsum(axis=0)
    return stated, drift, generator.normal(0, 0.5, (ROWS, FINDINGS))


def read(with_image, without_image, stated):
    return np.flatnonzero(
        judge(with_image, without_image, stated, np.arange(1.0, len(stated) + 1)).push
    ).tolist()


@pytest.mark.parametrize("seed", range(5))
def test_only_what_the_image_tells_from_the_other_findings_is_read(seed):
    stated, drift, noise = table(seed)
    first = stated * (np.arange(FINDINGS) == 0)
    abnormal = stated.any(axis=1, keepdims=True) * np.linspace(2, 4, FINDINGS)
    amount = stated.sum(axis=1, keepdims=True)
    for known, expected in [(0, []), (abnormal, []), (amount, []), (first, [0]), (abnormal + 3 * first, [0])]:
        assert read(drift + noise + known, drift, stated) == expected
    assert read(drift + noise + stated, drift, stated) == list(range(FINDINGS))


@pytest.mark.parametrize("seed", range(3))
def test_one_graded_score_of_abnormality_is_no_reading_whatever_its_slope_for_each_finding(seed):
    generator = np.random.default_rng(seed)
    stated = (generator.random((6000, 12)) < 0.1).astype(np.int8)
    lift = stated.sum(axis=1, keepdims=True) * np.linspace(1.5, 0.5, 12) + generator.normal(
        0, 0.3, stated.shape
    )
    assert read(lift, np.zeros_like(lift), stated) == []


@pytest.mark.parametrize("share", [1, 0.5])
@pytest.mark.parametrize("with_a_picture", [0.5, 1, 2])
def test_a_prompt_that_gives_findings_away_is_no_reading_even_if_a_blank_picture_damps_it(
    share, with_a_picture
):
    stated, drift, noise = table(0)
    leak = 3 * stated * (np.random.default_rng(1).random(stated.shape) < share)
    assert read(drift + noise + with_a_picture * leak, drift + leak, stated) == []


def test_data_sorted_by_finding_is_no_reading():
    stated = np.eye(FINDINGS, dtype=np.int8).repeat(ROWS // FINDINGS, axis=0)
    lately_common = 3.0 * np.roll(stated, 16, axis=0)
    assert read(lately_common + table(0)[2], lately_common, stated) == []


def test_a_finding_that_is_too_rare_to_judge_is_not_pushed_however_well_it_seems_read():
    stated, drift, noise = table(0)
    stated[:, 0] = np.arange(ROWS) >= ROWS - 9
    assert read(drift + noise + 9 * stated, drift, stated) == list(range(1, FINDINGS))
    assert judge(noise[:20], drift[:20], stated[:20], np.ones(20)).reading is None


def test_a_vocabulary_of_one_finding_has_no_rival_and_its_reading_is_the_loops():
    stated, _, noise = (part[:300, :1] for part in table(0, rate=0.3))
    score, weight = noise + stated, np.arange(1.0, 301)
    result = judge(score, np.zeros_like(score), stated, weight)
    sides = (
        [(s, w) for s, w, own in zip(score[:, 0], weight, stated[:, 0], strict=True) if own == side]
        for side in (1, 0)
    )
    assert result.reading == pytest.approx(2 * auroc(*sides) - 1)
    assert result.push.tolist() == [1]


def test_rows_that_could_not_state_a_finding_are_no_evidence_for_it():
    stated, drift, noise = table(0)
    is_other_organ = np.arange(ROWS)[:, None] % 2 == np.arange(FINDINGS) % 2
    assert read(drift + noise - 5 * is_other_organ, drift, np.where(is_other_organ, -1, stated)) == []
