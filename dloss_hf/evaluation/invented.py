"""What a mean over findings hides: one that is stated far too often, and comparisons with an unseen study."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from dloss_hf.evaluation.finding_reader import Finding
from dloss_hf.evaluation.findings import FindingScorer
from dloss_hf.evaluation.predictions import RunReports

# A finding is overstated above 3 x (its true cases + 5). The 5 keeps a few slips on a rare one from counting.
_TIMES, _SLIPS = 3, 5


def overstated(run: RunReports, scorer: FindingScorer) -> list[dict[str, Any]]:
    """Those of the whole vocabulary, the worst first. A true count is the references' or the labels'."""
    stated = _scans_stating([report.prediction for report in run.reports], scorer)
    true = _scans_stating([report.reference for report in run.reports], scorer)
    labelled = dict(zip(scorer.reader.findings, scorer.truth.sum(axis=0).tolist(), strict=True))
    true |= Counter(labelled)
    excess = {finding: count / (true[finding] + _SLIPS) for finding, count in sorted(stated.items())}
    return [
        {"organ": finding[0], "concept": finding[1], "stated": stated[finding], "support": true[finding]}
        for finding in sorted(excess, key=lambda finding: -excess[finding])
        if excess[finding] > _TIMES and (run.has_references or finding in labelled)
    ]


def prior_study_shares(run: RunReports, scorer: FindingScorer) -> dict[str, float]:
    """The share of scans whose report says "stable", "again seen" or the like, and of the references."""
    shares = {}
    for name, field in [("prior_study_share", "prediction"), ("reference_prior_study_share", "reference")]:
        if field == "prediction" or run.has_references:
            scans = {row.id for row in run.reports if scorer.reader.compares(getattr(row, field))}
            shares[name] = len(scans) / len(scorer.truth)
    return shares


def _scans_stating(texts: Sequence[str], scorer: FindingScorer) -> Counter[Finding]:
    rows = zip(texts, scorer.row_organs, scorer.scan_index.tolist(), strict=True)
    pairs = {(scan, found[0]) for text, organ, scan in rows for found in scorer.reader.mentions(text, organ)}
    return Counter(finding for _, finding in pairs)
