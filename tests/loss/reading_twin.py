"""The reading and the clause weights of docs/loss.md, in loops. It shares no code with the package."""

import math
from collections import defaultdict
from statistics import fmean, pstdev


class ReadingTwin:
    def __init__(self, findings_per_measurement, needed):
        self.findings_per_measurement, self.needed = findings_per_measurement, needed
        self.value, self.usual, self.seen = None, {}, defaultdict(list)

    def add(self, finding, mass, is_stated):
        self.seen[finding].append((math.log(mass), is_stated))

    def end_step(self):
        evidence = total = 0.0
        for rows in self.seen.values():
            stated, others = ([x for x, is_stated in rows if is_stated == side] for side in (True, False))
            if stated and others:
                weight = len(stated) * len(others) / len(rows)
                evidence += weight
                total += weight * (fmean(stated) - fmean(others)) / max(pstdev(stated + others), 0.1)
        if evidence >= self.findings_per_measurement:
            self.value = total / evidence
            self.usual |= {
                finding: fmean(math.exp(x) for x, _ in rows) for finding, rows in self.seen.items()
            }
            self.seen.clear()

    def factor(self, finding, mass):
        if self.value is None or self.value < self.needed:
            return 0.0
        return min(max(5 * (mass / (self.usual.get(finding, 1) + 0.003) - 1), 0), 10)
