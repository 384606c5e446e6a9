"""Scores against independent implementations, and intervals and tests against seeded simulations."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import brentq
from scipy.special import expit, ndtri
from scipy.stats import binomtest, pearsonr, ttest_rel
from simulated_results import simulate_classification, simulate_regression
from sklearn.metrics import accuracy_score, confusion_matrix, f1_score, mean_absolute_error, recall_score

from dbn_notebooks import InputError, compare
from dbn_notebooks.evaluation.metrics import compute_ccc, compute_moments, compute_regression_metrics
from dbn_notebooks.evaluation.statistics import (
    adjust_p_values,
    compare_regression,
    compare_ua,
    compute_regression_interval,
    compute_ua_interval,
    run_z_test,
)
from dbn_notebooks.evaluation.tasks import Classification

CORPUS_COUNT = 4000  # a coverage of 95% then has a standard error of 0.35 points


def spread_recordings(speaker_count, recordings_per_speaker, class_count):
    index = np.arange(speaker_count * recordings_per_speaker)
    return pd.crosstab(index // recordings_per_speaker, index % class_count).to_numpy()


DESIGNS = {  # test recordings of each speaker (down) and class (across)
    "10 x 50": spread_recordings(10, 50, 4),
    "4 x 10": spread_recordings(4, 10, 2),
    "2 x 10": spread_recordings(2, 10, 2),
    "rare class": np.c_[np.full((30, 3), 5), 5 * (np.arange(30) < 3)],
    "rare class of two": np.c_[np.full(30, 10), 10 * (np.arange(30) < 3)],
    "class of one speaker": np.c_[np.full((8, 2), 10), 10 * (np.arange(8) < 1)],
    "one class a speaker": np.repeat(20 * np.eye(2, dtype=int), 6, axis=0),
    "unequal speakers": np.outer([60, 30, 8, 4, 4, 2, 2, 1, 1, 1], [1, 1, 2]),
    "one recording a speaker": spread_recordings(40, 1, 2),
    "5 x 300": spread_recordings(5, 300, 4),
}
SPEAKER_EFFECTS = ["none", "logit 0.5", "logit 1", "beta 10", "logit 1 by class"]


def draw_accuracies(rng, ua, effect, counts, corpus_count=CORPUS_COUNT):
    """The probability of a correct prediction for each simulated corpus, speaker and class. Its mean is `ua`."""
    kind, *parameters = effect.split()
    shape = (corpus_count, len(counts), counts.shape[1] if "class" in parameters else 1)
    scale = float(parameters[0]) if parameters else 0.0
    if kind == "beta":
        return rng.beta(scale * ua, scale * (1 - ua), shape)
    quantiles = ndtri((np.arange(2000) + 0.5) / 2000)
    center = brentq(lambda center: expit(center + scale * quantiles).mean() - ua, -20, 20)
    return expit(center + scale * rng.normal(size=shape))


def measure_coverage(counts, ua, effect):
    rng = np.random.default_rng(0)
    low, high = compute_ua_interval(rng.binomial(counts, draw_accuracies(rng, ua, effect, counts)), counts)
    assert (high - low).min() > 0.005
    return ((low <= ua) & (ua <= high)).mean()


@pytest.mark.parametrize("design", DESIGNS)
def test_interval_covers_true_ua(design):
    for ua in (0.5, 0.7, 0.9, 0.98):
        for effect in SPEAKER_EFFECTS:
            assert measure_coverage(DESIGNS[design], ua, effect) >= 0.92, (ua, effect)


@pytest.mark.parametrize("effect", SPEAKER_EFFECTS)
def test_interval_is_not_needlessly_wide(effect):
    assert measure_coverage(DESIGNS["10 x 50"], 0.7, effect) <= 0.98


def measure_rejections(counts, uas, effect, corpus_count=2000):
    """The fraction of corpora with a significant difference between any two systems. Each has its own hard speakers."""
    rng, cells = np.random.default_rng(0), np.repeat(np.arange(counts.size), counts.ravel())
    membership, correct = np.eye(counts.size, dtype=np.float32)[cells], []
    for ua in uas:
        accuracies = draw_accuracies(rng, ua, effect, counts, corpus_count) * np.ones(counts.shape)
        thresholds = accuracies.reshape(corpus_count, -1)[:, cells]
        correct.append((rng.random(thresholds.shape) < thresholds).astype(np.float32))
    p = []
    for first, second in combinations(correct, 2):
        sums = ((values @ membership).reshape(-1, *counts.shape) for values in (first - second, (first - second) ** 2))
        test = compare_ua(*sums, counts)
        assert (test.high > test.low).all()
        p.append(test.p)
    return (adjust_p_values(np.stack(p, axis=-1)) < 0.05).any(-1).mean()


@pytest.mark.parametrize("design", [name for name in DESIGNS if name != "5 x 300"])
def test_equal_systems_rarely_differ(design):
    for uas, effect in [([0.7] * 2, "none"), ([0.7] * 2, "logit 1"), ([0.95] * 2, "beta 10"), ([0.7] * 5, "logit 0.5")]:
        assert measure_rejections(DESIGNS[design], uas, effect) <= 0.06, (uas, effect)


def test_real_difference_is_detected():
    assert measure_rejections(DESIGNS["10 x 50"], [0.7, 0.8], "none") > 0.85


@pytest.mark.parametrize("speaker_count", [2, 4, 6, 10])
def test_one_recording_per_speaker_agrees_with_sign_test(speaker_count):
    counts = spread_recordings(speaker_count, 1, 2)
    p, expected = compare_ua(counts, counts, counts).p, binomtest(speaker_count, speaker_count).pvalue
    assert 0.5 * expected < p < 2.5 * expected and (p < 0.05) == (expected < 0.05)


def test_balanced_comparison_is_paired_t_test():
    first, second = np.random.default_rng(0).binomial(100, [[[0.6], [0.9], [0.5], [0.8], [0.7]], [[0.6]] * 5])
    test = compare_ua(first - second, abs(first - second), np.full((5, 1), 100))
    assert test.p == pytest.approx(ttest_rel(first, second).pvalue.item())


def draw_rating_sums(rng, shape, truth=None):
    """Ratings and predictions that both have a speaker effect, and their sums for each speaker."""
    corpus_count, speaker_count, _ = shape

    def draw_values():
        return 0.6 * rng.normal(size=(corpus_count, speaker_count, 1)) + 0.8 * rng.normal(size=shape)

    truth = draw_values() if truth is None else truth
    prediction = 0.6 * truth + 0.2 + 0.5 * draw_values()
    moments = compute_moments(truth.reshape(corpus_count, -1), prediction.reshape(corpus_count, -1))
    return truth, moments.reshape(corpus_count, 1, speaker_count, -1, 7).sum(-2)


@pytest.mark.parametrize("shape", [(2000, 10, 30), (2000, 4, 10), (2000, 18, 10), (2000, 40, 1)])
def test_regression_intervals_and_tests_hold_their_level(shape):
    rng, counts = np.random.default_rng(0), np.full(shape[1], shape[2])
    population = compute_regression_metrics(draw_rating_sums(rng, (1, 300_000, 1))[1].sum((0, 1, 2)))
    truth, first = draw_rating_sums(rng, shape)
    _, second = draw_rating_sums(rng, shape, truth)
    for metric, expected in population.items():
        low, high = compute_regression_interval(first, counts, metric)
        coverage = ((low <= expected) & (expected <= high)).mean()
        assert (0.91 if metric == "mae" else 0.92) <= coverage <= 0.98, metric  # errors by speaker are skewed
        assert (compare_regression([first], [second], counts[:, None], metric).p < 0.05).mean() <= 0.06, metric


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3), st.integers(0, 2)), min_size=1))
def test_classification_scores_match_scikit_learn(rows):
    rows = pd.DataFrame(rows, columns=["truth", "prediction", "speaker"]).assign(seed=0, fold=lambda t: t["speaker"])
    scores, pair = Classification(range(4)).score(rows), (rows["truth"], rows["prediction"])
    assert scores["ua"] == pytest.approx(recall_score(*pair, labels=pair[0].unique(), average="macro"))
    assert scores["macro_f1"] == pytest.approx(f1_score(*pair, average="macro"))
    assert scores["confusion"] == confusion_matrix(*pair, labels=range(4)).tolist()
    if rows["speaker"].nunique() == 1:
        assert scores["ua_low"] is scores["ua_high"] is None
    else:
        assert scores["ua_low"] <= scores["ua"] <= scores["ua_high"] and scores["ua_low"] < scores["ua_high"]
    for fold, part in rows.groupby("fold"):
        expected = accuracy_score(part["truth"], part["prediction"])
        assert scores["per_fold"][str(fold)]["accuracy"] == pytest.approx(expected)


def test_regression_scores_match_scipy():
    results = simulate_regression({"close": 0.5, "far": 1.5})
    for (system, target), rows in results.predictions.groupby(["system", "target"]):
        y, p, scores = rows["truth"], rows["prediction"], results.summary.loc[system, target]
        assert scores["pearson"] == pytest.approx(pearsonr(y, p).statistic)
        assert scores["mae"] == pytest.approx(mean_absolute_error(y, p))
        assert scores["ccc"] == pytest.approx(2 * y.cov(p, ddof=0) / (np.var(y) + np.var(p) + (y - p).mean() ** 2))
        assert all(scores[f"{name}_low"] < scores[name] < scores[f"{name}_high"] for name in ("ccc", "pearson", "mae"))
    test, mae = results.paired("close", "far", target="valence", metric="mae"), results.summary["mae"]
    assert test["gain"] == pytest.approx(mae["close", "valence"] - mae["far", "valence"]) and test["high"] < 0
    assert results.best == "close" and results.leads.loc["far", "p_adjusted"] < 0.001
    assert compare(results, results, metric="mae").loc[("close", "far", "valence"), "low"] == pytest.approx(test["low"])
    with pytest.raises(InputError, match="Unknown metric 'ua'"):
        results.paired("close", "far", metric="ua")


def test_closed_forms():
    assert run_z_test(0.6, 0.4, 50) == pytest.approx(0.02275, abs=1e-5)  # z = 2
    assert compute_ccc(np.array([-1.0, 1]), np.array([0.0, 2])) == pytest.approx(2 / 3)
    adjusted = adjust_p_values(np.array([0.04, 0.01, np.nan, 0.011]))
    np.testing.assert_allclose(adjusted, [0.08, 0.04, np.nan, 0.04])


def test_repeated_seeds_add_no_evidence():
    results = simulate_classification({"first": 0.8, "second": 0.7})
    repeated = replace(results, predictions=pd.concat([results.predictions.assign(seed=seed) for seed in range(3)]))
    pd.testing.assert_frame_equal(repeated.summary.drop(columns="ua_sd"), results.summary.drop(columns="ua_sd"))
    assert repeated.paired("first", "second") == pytest.approx(results.paired("first", "second"))


def test_leads_and_compare_adjust_for_all_pairs():
    results = simulate_classification({"a": 0.6, "b": 0.7, "c": 0.65, "d": 0.95})
    p = results.paired("d", "a")["p"]
    assert results.leads.loc["a", "p"] == compare(results, results, adjust=False).loc[("d", "a"), "p"] == p
    adjusted = compare(results, results)["p"]
    assert adjusted["d", "a"] == adjusted["a", "d"] == results.leads.loc["a", "p_adjusted"] >= 4 * p
    shuffled = replace(results, predictions=results.predictions.sample(frac=1, random_state=0))
    assert compare(results, shuffled, adjust=False).loc[("d", "a"), "p"] == pytest.approx(p)
