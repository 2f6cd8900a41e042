"""Wording that compares with an earlier study, which one image cannot show."""

from collections.abc import Container, Sequence
from itertools import groupby

from dloss_hf.concepts.rules import Rules


def comparing_words(words: Sequence[str], finding_words: Container[int], rules: Rules) -> list[range]:
    """The runs of one sentence's words that compare. `finding_words` are positions that never do."""
    matches = [
        match
        for match in rules.comparisons.find(words, overlapping=True)
        if match.value != "false_comparisons"
    ]
    kinds = {match.value for match in matches}
    # "Increased" describes one image, unless the sentence says since when.
    comparing = {"comparisons", "earlier_studies", "changes" if "earlier_studies" in kinds else ""}
    core: set[int] = set()
    joined = {at for at, word in enumerate(words) if "earlier_studies" in kinds and word[0].isdigit()}
    joined = {at for at in joined if "/" in words[max(0, at - 1) : at + 2] or len(words[at]) == 4}
    joined |= {at + 1 for at in joined if at + 2 in joined and words[at + 1] == "/"}  # a date
    for match in matches:
        if match.value in comparing:
            core.update(range(match.first, match.last))
        elif match.value == "comparison_modifiers":
            joined.update(range(match.first, match.last))
    runs = groupby(range(len(words)), lambda at: (at in core or at in joined) and at not in finding_words)
    listed = (list(run) for is_run, run in runs if is_run)
    return [range(run[0], run[-1] + 1) for run in listed if not core.isdisjoint(run)]
