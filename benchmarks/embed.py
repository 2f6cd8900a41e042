"""Peak memory and time of `dloss-hf embed`, by the number of scans.

python benchmarks/embed.py SCAN.nii.gz MASK --encoder facebook/dinov2-small --scans 2 16

The one scan is listed under that many ids, and each is read and embedded anew. Linux only.
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np


def merlin_sized(voxels):
    """An encoder that costs nothing and gives 4 MB an organ, so that kept features would show."""
    return np.full((490, 2048), float(voxels.mean()), np.float32)


def measure(scan, mask, encoder, count):
    with tempfile.TemporaryDirectory() as folder:
        table, store = Path(folder, "scans.csv"), Path(folder, "store")
        with table.open("w", newline="") as stream:
            csv.writer(stream).writerows([("id", "volume", "mask"), *((n, scan, mask) for n in range(count))])
        command = [sys.executable, "-m", "dloss_hf", "embed", table, "--encoder", encoder, "--out", store]
        started = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=sys.stderr).pid, 0)
        seconds = time.perf_counter() - started
        if status:
            sys.exit("dloss-hf embed failed.")
        return usage.ru_maxrss / 2**10, sum(path.stat().st_size for path in store.iterdir()) / 2**20, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scan", type=Path)
    parser.add_argument("mask", type=Path)
    parser.add_argument("--encoder", default=f"{Path(__file__).resolve()}:merlin_sized")
    parser.add_argument("--scans", type=int, nargs="+", default=[10, 40, 160])
    flags = parser.parse_args()
    print("| scans | peak memory, MiB | store, MiB | seconds |\n| --- | --- | --- | --- |", flush=True)
    for count in flags.scans:
        memory, size, seconds = measure(flags.scan.resolve(), flags.mask.resolve(), flags.encoder, count)
        print(f"| {count} | {memory:,.0f} | {size:,.0f} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
