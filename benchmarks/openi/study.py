"""Does Diagnostic Loss help on real chest X-rays? The study of docs/results.md.

python benchmarks/openi/study.py DATA --work runs/openi

DATA holds reports.csv, its images, and labels.csv. The command resumes where it stopped. Start it once for
each core, with OMP_NUM_THREADS=1, and the processes share the runs. WORK holds reports: keep it private.
"""

import argparse
import contextlib
import functools
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from arms import ARMS, SEARCHES, SET_UPS
from filelock import FileLock, Timeout
from plot import plot
from runs import Run
from scores import Scores, tables

from dloss_hf.cli.main import main as dloss_hf


class Study:
    def __init__(self, data, work, scores):
        self.data, self.work, self.scores = data, work, scores

    def embed(self):
        self.work.mkdir(parents=True, exist_ok=True)
        words = ["embed", self.data / "reports.csv", "--out", self.work / "features"]
        words += ["--encoder", "facebook/dinov2-small", "--pooling", "quadrants"]
        with FileLock(self.work / "features.lock"):
            if dloss_hf(list(map(str, words))):
                raise SystemExit(1)

    def finish(self, runs, split):
        for run in runs:
            with contextlib.suppress(Timeout):
                run.finish(split, wait=False)
        for run in runs:
            run.finish(split, wait=True)

    @functools.cache  # noqa: B019 (one study a process)
    def winner(self, set_up, search):
        runs = [Run(self.data, self.work, set_up, settings, 0) for settings in SEARCHES[search]]
        self.finish(runs, "validation")
        earned = self.scores.add_search(set_up, search, runs)
        return runs[earned.index(max(earned))].settings

    def runs_of(self, arm):
        settings = {**(self.winner(arm.set_up, arm.search) if arm.search else {}), **arm.settings}
        return [Run(self.data, self.work, arm.set_up, settings, seed) for seed in range(arm.seeds)]

    def train(self, arms):
        for arm in arms:
            for run in self.runs_of(arm):
                with contextlib.suppress(Timeout):
                    run.finish("test", wait=False)

    def score(self, arms):
        """Scores each arm on the seeds that it has finished so far."""
        finished = {}
        for arm in arms:
            if arm.search and not self.scores.has_search(arm.set_up, arm.search):
                continue
            if runs := list(takewhile(lambda run: run.reports("test").exists(), self.runs_of(arm))):
                finished[arm.set_up, arm.name] = arm, runs
        for arm, runs in finished.values():
            baselines = {
                name: finished[key][1] for name in arm.against if (key := (arm.set_up, name)) in finished
            }
            self.scores.add_arm(arm, runs, baselines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "--work", type=Path, required=True, help="the folder for features, models and reports"
    )
    parser.add_argument("--set-ups", nargs="+", choices=SET_UPS, default=list(SET_UPS), help="default: all")
    parser.add_argument("--arms", nargs="+", choices=sorted({arm.name for arm in ARMS}), metavar="ARM")
    parser.add_argument("--seeds", type=int, default=9, help="at most this many for an arm")
    parser.add_argument("--only", choices=["train", "score"], help="score: the runs that are finished so far")
    parser.add_argument("--scores", type=Path, help="default: WORK/scores.json")
    parser.add_argument("--plot", type=Path, help="a .png file to draw")
    flags = parser.parse_args()
    arms = [arm for arm in ARMS if arm.set_up in flags.set_ups and (not flags.arms or arm.name in flags.arms)]
    arms = [replace(arm, seeds=min(arm.seeds, flags.seeds)) for arm in arms]
    scores = Scores(flags.work / "scores.json", flags.data / "labels.csv")
    study = Study(flags.data, flags.work, scores)
    if flags.only != "score":
        study.embed()
        study.train(arms)
    if flags.only != "train":
        # Every arm, or scoring a part would drop its baselines and its other seeds.
        study.score([arm for arm in ARMS if arm.set_up in flags.set_ups])
        print(tables(scores.read()))
        if flags.scores:
            scores.copy_to(flags.scores)
        if flags.plot:
            plot(scores.read(), flags.plot)


if __name__ == "__main__":
    main()
