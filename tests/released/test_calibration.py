"""`calibration-v1` holds the guide's files from step 15 of a run on 320 drawn pictures of nodules.

`calibration-v2` holds those of a projector that was fitted to 400 drawn pictures.
"""

from pathlib import Path

import numpy as np
import pytest
import torch

from dloss_hf.generation.findings import load_calibration, probabilities_of
from dloss_hf.generation.guide import Guide
from dloss_hf.heads.image_tokens import ShownScores
from dloss_hf.training.recent_scores import RecentScores

RELEASED = Path(__file__).with_name("calibration-v1")


def test_version_1_gives_its_probabilities_and_guides():
    vocabulary, calibration = load_calibration(str(RELEASED))
    (given,) = probabilities_of(np.array([[0, -2.508939, 0]]), calibration, [None])
    assert list(given.values()) == pytest.approx([47 / 240, 0.586556, 37 / 240])
    assert Guide(vocabulary, calibration, "f1").chosen(given) == [("chest", "nodule")]
    assert calibration.read[0].token_ids == [277, 308]


def test_its_recent_scores_are_those_that_it_was_ranked_among():
    (recent := RecentScores()).resume(RELEASED / "dloss_recent.safetensors")
    assert np.median(recent.latest()[1]) == pytest.approx(-3.107589, abs=1e-5)


def test_version_2_reads_its_scores_from_image_tokens():
    _, calibration = load_calibration(str(RELEASED.with_name("calibration-v2")))
    effusion, nodule = calibration.read
    token = 1.891895 * torch.tensor(effusion.direction) + 1.731056 * torch.tensor(nodule.direction)
    scores = ShownScores(calibration).of_means(token[None]).numpy()
    (given,) = probabilities_of(np.pad(scores, ((0, 0), (0, 1))), calibration, [None])
    assert list(given.values()) == pytest.approx([0.281974, 0.211082, 0.0725], abs=1e-4)
    assert (effusion.direction[0], effusion.stated_above) == pytest.approx((-0.0116859, 1.581923))
    assert calibration.projector_sample[0] == pytest.approx(-0.0981804)
