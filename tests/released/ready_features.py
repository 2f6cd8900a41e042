"""The files that `feature-store-v1` was embedded from."""

import numpy as np

from tests.workflows.tiny_runs import write_csv

KEYS = [("007", "liver"), ("007", "spleen"), ("008", "liver"), ("008", "spleen")]


def vectors(number):
    """[2, 4], exact in float32 on any machine, and unlike those of the other numbers."""
    return (np.arange(8).reshape(2, 4) * (number + 1) % 5 + number / 4).astype(np.float32)


def write_table(folder, keys=KEYS):
    for number in range(len(keys)):
        np.save(folder / f"{number}.npy", vectors(number))
    rows = [{"id": id, "organ": organ, "features": f"{n}.npy"} for n, (id, organ) in enumerate(keys)]
    return write_csv(folder / "scans.csv", rows)
