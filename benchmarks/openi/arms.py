"""What the Open-i study trains: its set-ups, the searches on validation, and its arms."""

from dataclasses import dataclass, field
from pathlib import Path

CONFIGS = Path(__file__).resolve().parents[2] / "examples" / "configs"


@dataclass(frozen=True)
class SetUp:
    """Everything but the loss. Arms are compared only within one set-up."""

    config: str
    changes: dict = field(default_factory=dict)
    max_new_tokens: int = 128
    batch_size: int = 128


ORGAN_ROWS = {
    "organ_rows": True,
    "prompt": "{organ}",
    "undescribed_organs": "empty",
    "per_device_train_batch_size": 96,
    "num_train_epochs": 4,
}
LINEAR = {"projector": "linear"}
SET_UPS = {
    "whole reports": SetUp("openi-small.yaml"),
    "organ rows": SetUp("openi-small.yaml", ORGAN_ROWS, max_new_tokens=48, batch_size=256),
    "linear projector": SetUp("openi-small.yaml", LINEAR),
    "random projector": SetUp("openi-small.yaml", LINEAR | {"fit_projector": False, "feature_dropout": 0.5}),
    "SmolLM2": SetUp("openi-smollm2.yaml", max_new_tokens=96),
}

CE = {"recipe": "cross-entropy"}
PAPER = {"recipe": "paper"}
# The candidate with the best earned F1 on the validation split, at seed 0, becomes the arm.
SEARCHES = {
    "weighted CE": [{**CE, "abnormal_weight": weight} for weight in (5, 20, 80)],
    "paper, tuned": [{**PAPER, "lambda_pos": pos, "lambda_neg": pos / 4} for pos in (0.03, 0.3, 3)],
}


@dataclass(frozen=True)
class Arm:
    set_up: str
    name: str
    seeds: int
    settings: dict = field(default_factory=dict)
    search: str | None = None  # its winner's settings come before `settings`
    against: tuple[str, ...] = ("CE",)


def _baselines(set_up, seeds):
    return [
        Arm(set_up, "CE", seeds, CE, against=()),
        Arm(set_up, "weighted CE", seeds, search="weighted CE"),
    ]


def _whole(name, settings, **more):
    return Arm("whole reports", name, 3, settings, **more)


def _ablation(name, **settings):
    return _whole(f"paper, {name}", settings, search="paper, tuned", against=("CE", "paper, tuned"))


def _without(name, against="default", **settings):
    return _whole(f"default, {name}", settings, against=("CE", against))


ARMS = [
    Arm("SmolLM2", "default", 2),
    Arm("SmolLM2", "CE", 2, CE, against=()),
    *_baselines("whole reports", 9),
    Arm("whole reports", "default", 9, against=("CE", "weighted CE", "paper, tuned")),
    _whole("paper", PAPER),
    _whole("paper, tuned", {}, search="paper, tuned"),
    *_baselines("organ rows", 3),
    Arm("organ rows", "default", 3, against=("CE", "weighted CE")),
    _without("no clause", lambda_clause=0),
    _without("flat clauses", clause_weighting="flat"),
    _without("no grounding", against="default, flat clauses", lambda_grounding=0, clause_weighting="flat"),
    _without("no pos and neg", lambda_pos=0, lambda_neg=0),
    _ablation("pos only", lambda_neg=0),
    _ablation("neg only", lambda_pos=0),
    _ablation("pos by max", pos_pooling="max"),
    _ablation("pos by mean", pos_pooling="mean"),
    _ablation("neg by mean", neg_pooling="mean"),
    Arm("linear projector", "CE", 3, CE, against=()),
    Arm("linear projector", "default", 3),
    Arm("random projector", "CE", 3, CE, against=()),
    Arm("random projector", "default", 3),
]
