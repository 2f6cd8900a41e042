"""Earned F1 of every arm: a bar for the mean and a dot for each seed."""

from statistics import fmean

from matplotlib.figure import Figure
from scores import scored_arms

_COLOURS = {"default": "#1f6fb2", "paper": "#d9822b"}


def plot(scores, path):
    arms = sorted(scored_arms(scores), key=lambda pair: list(scores).index(pair[0].set_up))
    figure = Figure(figsize=(7.5, 1 + 0.27 * len(arms)), layout="constrained")
    axes = figure.subplots()
    for place, (arm, entry) in enumerate(arms):
        earned = [seed["finding_f1_earned"] for seed in entry["seeds"]]
        axes.barh(place, fmean(earned), color=_COLOURS.get(arm.name.split(",")[0], "#9a9a9a"))
        axes.plot(earned, [place] * len(earned), "o", color="black", markersize=2.5)
    axes.set_yticks(range(len(arms)), [f"{arm.set_up}: {arm.name}" for arm, _ in arms])
    axes.set_ylim(len(arms) - 0.4, -0.6)
    axes.set_xlabel("Finding F1 earned from the image, in points (Open-i test split)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
