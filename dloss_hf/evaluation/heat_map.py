"""The picture of concept mass by position."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np

from dloss_hf.files.errors import import_extra
from dloss_hf.targets.report_view import COLOURS, NO_TARGET, SUPPORTED, UNSUPPORTED

_FAINTEST = 1e-4
_CELL_WIDTH, _CELL_HEIGHT = 0.24, 0.3  # inches
_CAPTIONS = {
    SUPPORTED: "supported: push up somewhere",
    NO_TARGET: "no target",
    UNSUPPORTED: "unsupported: push down everywhere",
}


def draw_heat_map(
    mass: np.ndarray,
    rows: Sequence[tuple[str, str, float]],
    columns: Sequence[tuple[str, str | None]],
    title: str,
) -> Any:
    """`mass` is [C, T]. A row is a concept's name, role and pooled mass, and a column a token and role."""
    pyplot = import_extra("matplotlib.pyplot", "notebooks")
    from matplotlib.colors import LogNorm
    from matplotlib.patches import Patch

    size = (4.2 + _CELL_WIDTH * len(columns), 2.1 + _CELL_HEIGHT * len(rows))
    figure, axes = pyplot.subplots(figsize=size, layout="constrained")
    pyplot.close(figure)  # Left open, it would show twice at the end of a cell.
    axes.patch.set(hatch="////", edgecolor="#c5cad2")
    cells = axes.pcolormesh(
        np.ma.masked_invalid(mass.clip(min=_FAINTEST)), cmap="Blues", norm=LogNorm(_FAINTEST, 1)
    )
    axes.invert_yaxis()
    figure.suptitle(title, parse_math=False)
    _label(axes.xaxis, [(token.strip(), role) for token, role in columns], rotation=90)
    _label(axes.yaxis, [(name, role) for name, role, _ in rows])
    totals = axes.secondary_yaxis("right")
    _label(totals.yaxis, [(f"{pooled:.3g}", None) for _, _, pooled in rows])
    axes.annotate("pooled", (1, 1), (4, 3), xycoords="axes fraction", textcoords="offset points")

    groups = {role: len(list(members)) for role, members in groupby(role for _, role, _ in rows)}
    for edge in np.cumsum(list(groups.values()))[:-1]:
        axes.axhline(edge, color="white", linewidth=4)
    figure.colorbar(cells, label="mass at the token", pad=0.02, aspect=15, extend="min")
    keys = [Patch(color=COLOURS[role], label=_CAPTIONS[role]) for role in groups]
    if np.isnan(mass).any():
        keys.append(Patch(facecolor="white", edgecolor="#c5cad2", hatch="////", label="not scored"))
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    return figure


def _label(axis: Any, labels: Sequence[tuple[str, str | None]], **style: Any) -> None:
    # The labels are users' text, in which dollar signs must not start a formula.
    axis.set_ticks(np.arange(len(labels)) + 0.5, [text for text, _ in labels], parse_math=False, **style)
    axis.set_tick_params(length=0)
    for drawn, (_, role) in zip(axis.get_ticklabels(), labels, strict=True):
        if role:
            drawn.set_bbox({"facecolor": COLOURS[role], "edgecolor": "none", "pad": 2})
