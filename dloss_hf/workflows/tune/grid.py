"""The loss settings that `tune` tries."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any
from urllib.parse import quote

from dloss_hf.files.errors import DlossError, did_you_mean, require
from dloss_hf.loss.config import DiagnosticLossConfig
from dloss_hf.workflows.train.config import RunConfig

LossGrid = Mapping[str, Sequence[Any]]

MAX_TRIALS = 1000
_DEFAULT_AXES = (("lambda_clause", "lambda_grounding"), ("lambda_pos", "lambda_neg"))
_DEFAULT_FACTORS = (0.3, 1, 3)


@dataclass(frozen=True)
class Trial:
    name: str  # of its folder; the same values always give the same name
    settings: dict[str, Any]
    config: RunConfig


def default_grid(loss: DiagnosticLossConfig) -> LossGrid:
    """The recipe's two main weights, each lower, as it is, and higher."""
    for names in _DEFAULT_AXES:
        if weights := {name: getattr(loss, name) for name in names if getattr(loss, name)}:
            return {
                name: [float(f"{weight * factor:.6g}") for factor in _DEFAULT_FACTORS]
                for name, weight in weights.items()
            }
    raise DlossError("Every lambda is 0, so there is no default grid. Give --grid, or another --recipe.")


def baseline_trial(config: RunConfig) -> Trial:
    """The same run with cross-entropy alone."""
    plain = DiagnosticLossConfig.cross_entropy_only().to_dict()
    del plain["response_template"], plain["head"]
    return Trial("cross-entropy", {}, _with_loss(config, plain))


def _with_loss(config: RunConfig, settings: dict[str, Any]) -> RunConfig:
    """A loss under which no projector is fitted would refuse `fit_projector`."""
    changed = config.replace(**settings)
    is_refused = changed.model.fit_projector and not changed.loss.clause_waits
    return changed.replace(fit_projector=False) if is_refused else changed


def grid_trials(config: RunConfig, grid: LossGrid) -> list[Trial]:
    """Every combination, checked. One that adds nothing to cross-entropy is the baseline, and is left out."""
    known = config.loss.to_dict()
    for name in grid:
        require(name in known, f"The grid's {name!r} is no loss setting.{did_you_mean(name, known)}")
    count = math.prod(map(len, grid.values()))
    require(count <= MAX_TRIALS, f"The grid has {count:,} combinations, and the limit is {MAX_TRIALS:,}.")
    trials = {}
    for values in product(*grid.values()):
        changed = _with_loss(config, dict(zip(grid, values, strict=True)))
        settings = {name: getattr(changed.loss, name) for name in sorted(grid)}
        name = ",".join(f"{name}={quote(str(value), safe='')}" for name, value in settings.items())
        if changed.loss.needs_targets:
            trials[name] = Trial(name, settings, changed)
    require(trials, "Every combination of the grid is plain cross-entropy. Give some lambda above 0.")
    return list(trials.values())
