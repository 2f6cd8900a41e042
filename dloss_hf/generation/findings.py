"""Each finding's probability, from the prompt's own forward pass, and which findings a guide chooses."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from dloss_hf.concepts.lexicon import Concept
from dloss_hf.concepts.vocabulary import ConceptVocabulary, as_vocabulary
from dloss_hf.files.errors import DlossError, require
from dloss_hf.generation.finished_rows import generating_module
from dloss_hf.heads.image_tokens import ImageTokens, ShownScores, mean_token
from dloss_hf.loss.calibration import CALIBRATION_FILE, Calibration
from dloss_hf.loss.target_batch import STATED, UNKNOWN, UNSTATED
from dloss_hf.models.trained import model_file

_GUIDE = re.compile(r"f1|(precision|recall)=(0?\.\d*[1-9]\d*|1|1\.0*)")
# At the grounding position the concepts have nearly all of a trained model's mass, and elsewhere little.
_LEAST_MASS = 0.1


def load_calibration(source: str, concepts: Any = None) -> tuple[ConceptVocabulary, Calibration]:
    """From a folder or Hub repository that one of the trainers saved to. `concepts` replaces its own."""
    path = model_file(source, CALIBRATION_FILE)
    if path is None:
        raise DlossError(
            f"{source} has no {CALIBRATION_FILE}, so the probabilities of its findings are unknown. Train it "
            "with this release, and with the grounding term or the aligned projector."
        )
    return as_vocabulary(concepts or source), Calibration.load(path)


def read_guide(guide: str) -> tuple[str | None, float]:
    """The score that is asked for, or None for the best F1, and its least value."""
    found = _GUIDE.fullmatch("".join(str(guide).split()).lower())
    if found is None:
        raise DlossError("The guide must be f1, precision=P or recall=R, with a number above 0 and up to 1.")
    return found[1], float(found[2] or 0)


def threshold_for(guide: str, calibration: Calibration) -> float:
    """The least probability of a chosen finding."""
    wanted, least = read_guide(guide)
    require(
        calibration.read,
        "In training this model was seen to read no finding, so a guide has none to choose. Leave it out.",
    )
    return calibration.threshold(wanted, least)


def probabilities_of(
    scores: np.ndarray, calibration: Calibration, organs: Sequence[str | None]
) -> list[dict[Concept, float]]:
    """`scores` is [B, findings]. A row with an organ gets that organ's findings alone."""
    rows: list[dict[Concept, float]] = [{} for _ in organs]
    for finding, own in zip(calibration.findings, scores.T, strict=True):
        asked = [row for row, organ in enumerate(organs) if organ in (None, finding.organ)]
        values = [finding.prevalence] * len(asked)
        if finding.scores and asked:
            values = np.interp(own[asked], finding.scores, finding.probabilities).tolist()
        for row, value in zip(asked, values, strict=True):
            rows[row][finding.organ, finding.concept] = value
    return rows


@contextmanager
def finding_scores(
    model: Any,
    calibration: Calibration,
    batch: Mapping[str, Any],
    choose: Callable[[], list[dict[Concept, bool]]] | None = None,
) -> Iterator[list[np.ndarray]]:
    """Yields a list that holds them, as [B, findings], once `generate` has read the prompts of `batch`.

    `choose` then says which of each row's findings are to be stated. A fitted projector shows just those.
    """
    caught: list[np.ndarray] = []

    def catch_and_show(embeddings: torch.Tensor, is_image: torch.Tensor) -> torch.Tensor:
        shown, scores = ShownScores(calibration), np.zeros((len(embeddings), len(calibration.findings)))
        is_read = [bool(finding.scores) for finding in calibration.findings]
        scores[:, is_read] = shown.of_means(mean_token(embeddings, is_image)).cpu().numpy()
        caught.append(scores)
        if choose is None:
            return embeddings
        sides = {True: STATED, False: UNSTATED, None: UNKNOWN}  # Another organ's are left, as in training.
        stated = [[sides[own.get(one)] for one in shown.findings] for own in choose()]
        return shown.corrected(embeddings, is_image, torch.tensor(stated))

    def keep_two_logits(module: Any, args: Any, inputs: dict[str, Any]) -> Any:
        if not caught and inputs.get("logits_to_keep") == 1:
            return args, inputs | {"logits_to_keep": 2}
        return None

    def catch_masses(module: Any, args: Any, output: Any) -> None:
        if not caught:
            logp = output.logits[:, -2].float().log_softmax(dim=1)
            require(
                not calibration.read or logp[:, calibration.token_ids].exp().sum(dim=1).max() > _LEAST_MASS,
                "After this prompt the model does not weigh findings as it did in training, so their "
                "probabilities would be wrong. Use the training prompt.",
            )
            masses = [logp[:, finding.token_ids].logsumexp(dim=1) for finding in calibration.findings]
            caught.append(torch.stack(masses, dim=1).cpu().numpy())

    if calibration.projector_sample:
        tokens = ImageTokens(model)
        require(
            tokens.has_weight(calibration.projector_sample),
            f"{CALIBRATION_FILE} is another model's. Load the model, with its adapter, from the same folder.",
        )
        with tokens.changed(tokens.positions(batch), catch_and_show):
            yield caught
        return
    if any(not finding.token_ids for finding in calibration.read):
        require(getattr(model, "calibration", None) == calibration, f"{CALIBRATION_FILE} is another model's.")
        classifier = model.projector.hidden[0]
        with classifier.register_forward_hook(lambda *call: caught.append(call[-1].float().cpu().numpy())):
            yield caught
        return
    generator: Any = generating_module(model)
    with (
        generator.register_forward_pre_hook(keep_two_logits, with_kwargs=True),
        generator.register_forward_hook(catch_masses),
    ):
        yield caught
