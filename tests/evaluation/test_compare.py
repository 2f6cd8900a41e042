from functools import partial

import numpy as np
import pytest
from pycocoevalcap.bleu.bleu import Bleu
from scipy import stats

from dloss_hf import compare_reports, evaluate_reports
from dloss_hf.evaluation import bootstrap
from dloss_hf.evaluation.overlap import tokenized
from dloss_hf.evaluation.statistics import Statistics, ratio
from tests.evaluation.samples import FINDINGS, QUICK, noisy_rows, report, write_rows

compare = partial(compare_reports, concepts="chest-xray", metrics=QUICK, resamples=300)
TRIALS = 600  # 95% of them is 570, with a standard error of 5


def test_differences_are_taken_within_seeds():
    baselines = [noisy_rows(60, skill, seed) for seed, skill in enumerate((0.1, 0.2, 0.9))]
    candidates = [noisy_rows(60, 0.6, seed) for seed in (3, 4, 5)]
    result = compare(baselines, candidates)
    alone = partial(evaluate_reports, concepts="chest-xray", metrics=QUICK)
    pairs = [(alone(before), alone(after)) for before, after in zip(baselines, candidates, strict=True)]
    for metric, row in result["metrics"].items():
        expected = [after[metric] - before[metric] for before, after in pairs]
        assert row["seed_differences"] == pytest.approx(expected)
        assert row["difference"] == pytest.approx(np.mean(expected))
    f1 = result["metrics"]["finding_f1"]
    assert f1["seeds_improved"] == 2
    # Clear over studies, but not over seeds.
    assert f1["study_interval"][0] > 0 > f1["seed_interval"][0]
    assert result["verdict"]["outcome"] == "unclear"
    assert any("With 3 seeds" in warning for warning in result["warnings"])


def test_one_seeds_warning_is_not_passed_off_as_that_of_all():
    def partly_empty(count, seed):
        rows = noisy_rows(60, 0.6, seed)
        return [row | {"prediction": ""} for row in rows[:count]] + rows[count:]

    result = compare([partly_empty(30, 0), partly_empty(30, 1)], [partly_empty(30, 2), partly_empty(15, 3)])
    said = [
        warning.partition(" of the outputs")[0] for warning in result["warnings"] if "are empty" in warning
    ]
    assert said == ["Baseline (2 of 2 seeds): 50.0%", "Candidate (2 of 2 seeds, here the first): 50.0%"]


def test_corpus_scores_are_recomputed_on_each_resample():
    runs = [sorted(noisy_rows(12, skill, 0), key=lambda row: row["id"]) for skill in (0.2, 0.8)]

    def scores(rows):
        texts = [
            {n: [tokenized(row[key])] for n, row in enumerate(rows)} for key in ("reference", "prediction")
        ]
        said, true = (
            np.array([[wording[0] in row[key] for wording in FINDINGS.values()] for row in rows])
            for key in ("prediction", "reference")
        )
        return Bleu(4).compute_score(*texts, verbose=0)[0][3], 2 * (said & true).sum() / (
            said.sum() + true.sum()
        )

    differences = [
        np.diff([scores([rows[study] for study in drawn]) for rows in runs], axis=0)[0]
        for drawn in np.random.default_rng(5).integers(12, size=(100, 12))
    ]
    result = compare(*runs, resamples=100, seed=5)["metrics"]
    expected = np.quantile(differences, [0.025, 0.975], axis=0).T
    assert result["bleu4"]["study_percentiles"] == pytest.approx(expected[0])
    assert result["finding_f1"]["study_percentiles"] == pytest.approx(expected[1])


@pytest.mark.parametrize("column", ["organ", "study_id"])
def test_the_rows_of_a_study_are_drawn_together(column):
    """Copies of a study's row add no evidence, so they must not narrow the interval."""

    def copies(row):
        if column == "organ":
            return [row | {"organ": organ} for organ in "abcd"]
        return [row | {"id": letter + row["id"], "study_id": row["id"]} for letter in "abcd"]

    runs = [noisy_rows(40, skill, 0) for skill in (0.2, 0.8)]
    copied = [[copy for row in rows for copy in copies(row)] for rows in runs]
    once, four_times = (compare(*pair, concepts=None)["metrics"]["rouge_l"] for pair in (runs, copied))
    assert four_times["study_interval"] == pytest.approx(once["study_interval"])


def f1_of_counts(totals):
    return {"f1": ratio(2 * totals[..., 0], totals[..., 1] + totals[..., 2])}


@pytest.mark.parametrize("studies", [40, 300])
def test_the_study_interval_covers_a_known_difference(studies):
    """Each study has 5 rows that share a difficulty. A side finds 0.5 or 0.6 and invents nothing."""
    rng = np.random.default_rng(0)
    known = 2 * 0.6 / 1.6 - 2 * 0.5 / 1.5
    covered = 0
    for trial in range(TRIALS):
        ease = rng.uniform(-0.3, 0.3, (2, studies, 1))
        found = (rng.random((2, studies, 5)) < ease + np.array([0.5, 0.6])[:, None, None]).reshape(2, -1)
        before, after = (Statistics(np.c_[side, side, np.ones(len(side))], f1_of_counts) for side in found)
        resampled = bootstrap.study_differences(
            [[before]], [[after]], np.arange(studies).repeat(5), 400, trial
        )
        low, high = bootstrap.interval(
            after.overall()["f1"] - before.overall()["f1"], resampled["f1"], studies
        )
        covered += low <= known <= high
    print(f"{studies} studies: {covered / TRIALS:.1%}")
    assert 0.925 <= covered / TRIALS <= 0.975


@pytest.mark.parametrize("seeds", [3, 5, 9])
def test_the_seed_interval_covers_a_known_difference(seeds):
    rng = np.random.default_rng(0)
    covered = plainly_covered = 0
    for trial in range(TRIALS):
        differences = rng.normal(0.04, 0.02, seeds)
        resampled = bootstrap.seed_differences(differences.tolist(), 1000, trial)
        low, high = bootstrap.interval(differences.mean(), resampled, seeds)
        covered += low <= 0.04 <= high
        low, high = bootstrap.percentile_interval(resampled)
        plainly_covered += low <= 0.04 <= high
    print(f"{seeds} seeds: {covered / TRIALS:.1%}, plain percentiles {plainly_covered / TRIALS:.1%}")
    assert 0.925 <= covered / TRIALS <= 0.975
    assert plainly_covered < covered


@pytest.mark.parametrize(("skills", "word"), [((0.1, 0.9), "better"), ((0.9, 0.1), "worse")])
def test_one_seed_gives_the_study_interval_only(skills, word):
    result = compare(*(noisy_rows(60, skill, 0) for skill in skills), names=("CE", "DLoss"))
    assert result["verdict"]["headline"] == f"DLoss reports findings {word} than CE."
    assert "one seed" in result["verdict"]["details"][-1]
    assert all(row["seed_interval"] is None and row["study_interval"] for row in result["metrics"].values())


def test_saying_more_is_not_called_better():
    rows = noisy_rows(80, 0, 0)
    silent, wordy = ([row | {"prediction": report(said)} for row in rows] for said in ((), FINDINGS))
    result = compare(silent, wordy)
    assert result["metrics"]["finding_f1"]["outcome"] == "higher"
    assert result["verdict"]["outcome"] == "unclear"
    assert any("only be saying more" in sentence for sentence in result["verdict"]["details"])
    assert sum("collapsed" in warning for warning in result["warnings"]) == 2


def test_a_tie_at_zero_is_told_apart_from_a_real_tie():
    rows = noisy_rows(40, 0.5, 0)
    silent = [row | {"prediction": report(())} for row in rows]
    for side, is_said in [(silent, True), (rows, False)]:
        assert ("Neither side" in " ".join(compare(side, side)["verdict"]["details"])) == is_said


def test_a_run_does_not_differ_from_itself():
    rows = noisy_rows(40, 0.5, 0)
    result = compare([rows, rows], [rows, rows])
    assert {(row["difference"], *row["study_interval"]) for row in result["metrics"].values()} == {(0, 0, 0)}
    assert any("count once (2)" in warning for warning in result["warnings"])


@pytest.mark.parametrize("studies", [1, 4])
def test_too_few_studies_give_no_verdict(studies, tmp_path):
    result = compare(noisy_rows(studies, 0, 0), noisy_rows(studies, 1, 0), page=tmp_path / "page.html")
    assert result["verdict"]["headline"] == "There are too few studies to tell."


def test_without_a_vocabulary_the_verdict_speaks_of_wording_only():
    result = compare(noisy_rows(60, 0.1, 0), noisy_rows(60, 0.9, 0), concepts=None)
    assert "closer to the references' wording" in result["verdict"]["headline"]


def test_a_repeated_run_counts_once_however_it_is_saved(tmp_path):
    lone, others = noisy_rows(60, 0.1, 0), [noisy_rows(60, 0.8, seed) for seed in (1, 2, 3)]
    copies = [lone, lone[::-1], write_rows(tmp_path / "copy.jsonl", lone)]
    once, thrice = compare(lone, others, page=tmp_path / "page.html"), compare(copies, others)
    assert once["metrics"] == thrice["metrics"]
    assert (thrice["runs"], thrice["paired"], thrice["verdict"]["outcome"]) == ([1, 3], False, "higher")
    assert "Baseline is taken to vary" in thrice["verdict"]["details"][-1]
    page = (tmp_path / "page.html").read_text()
    assert all(words in page for words in ("runs: 1 and 3", "Over seeds"))
    assert "Seeds better" not in page

    scores = [evaluate_reports(rows, metrics="rouge_l")["rouge_l"] for rows in (lone, *others)]
    expected = stats.ttest_ind(scores[1:], scores[:1]).confidence_interval()
    assert once["metrics"]["rouge_l"]["seed_interval"] == pytest.approx(list(expected))
    low, high = once["metrics"]["rouge_l"]["study_interval"]
    assert low < np.mean(scores[1:]) - scores[0] < high


@pytest.mark.parametrize(
    ("baselines", "candidates", "runs", "paired"),
    [("aab", "ccd", [2, 2], True), ("aab", "cdd", [2, 2], False), ("aa", "c", [1, 1], True)],
)
def test_runs_stay_paired_only_if_whole_pairs_repeat(baselines, candidates, runs, paired):
    sides = ([noisy_rows(20, 0.5, ord(name)) for name in side] for side in (baselines, candidates))
    result = compare(*sides, metrics="none")
    assert (result["runs"], result["paired"]) == (runs, paired)


@pytest.mark.parametrize(
    ("runs", "spread"),
    [
        ((1, 2), 1),
        ((1, 3), 1),
        ((1, 9), 1),
        ((2, 3), 1),
        ((3, 9), 1),
        ((2, 9), 4),
        ((3, 9), 4),
        ((3, 9), 0.25),
    ],
)
def test_the_unpaired_interval_covers_a_known_difference(runs, spread):
    """The baseline's runs vary `spread` times as much as the candidate's."""
    rng, trials, covered = np.random.default_rng(0), 4000, 0
    for _ in range(trials):
        low, high = bootstrap.unpaired_interval(rng.normal(0, spread, runs[0]), rng.normal(2, 1, runs[1]))
        covered += low <= 2 <= high
    print(f"{runs} runs, spread {spread}: {covered / trials:.1%}")
    assert covered / trials >= 0.94  # three standard errors under 95%
