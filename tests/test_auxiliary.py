"""Auxiliary corpora at the estimator level, on synthetic data."""

import json

import numpy as np
import pytest
from sklearn import clone

from dbn_notebooks import DBNClassifier, DBNRegressor, InputError
from dbn_notebooks.models.auxiliary import AuxiliaryTask
from dbn_notebooks.models.linear import LinearClassifier
from dbn_notebooks.models.linear_regressor import LinearRegressor
from dbn_notebooks.models.registry import deserialize_estimator, serialize_estimator
from dbn_notebooks.models.search import WeightSearch
from dbn_notebooks.models.stacking import Combined
from dbn_notebooks.utils.cache import FitCache

CLASSES = np.array(["angry", "happy", "neutral", "sad"])
DIRECTIONS = 0.22 * np.random.default_rng(0).normal(size=(4, 200))
QUICK = {"hidden_sizes": 64, "n_epochs": 10, "pretrain_epochs": 1, "magnitudes": False, "random_state": 0}


def generate_corpus(row_count, seed):
    """Features with the corpus's own offsets and units, class names, and a rating that follows the class."""
    rng, indices = np.random.default_rng(seed), np.arange(row_count) % 4
    X = (DIRECTIONS[indices] + rng.normal(size=(row_count, 200))) * rng.lognormal(size=200) + rng.normal(size=200)
    return X, CLASSES[indices], indices + rng.normal(0, 0.1, row_count)


X, y, RATINGS = generate_corpus(300, seed=1)
OTHER_X, OTHER_Y, OTHER_RATINGS = generate_corpus(400, seed=2)


def compute_score(estimator, targets, row_count, auxiliary=None):
    model = clone(estimator).fit(X[:row_count], targets[:row_count], auxiliary=auxiliary)
    return model.score(X[100:], targets[100:])


@pytest.mark.parametrize(
    "estimator",
    [LinearClassifier("ridge", clip=3), LinearClassifier("svm"), DBNClassifier(**QUICK)],
    ids=["ridge", "svm", "dbn"],
)
def test_matching_classes_help_with_two_labels_a_class(estimator):
    expected_minimum = compute_score(estimator, y, 8) + 0.2
    assert compute_score(estimator, y, 8, [AuxiliaryTask(OTHER_X, OTHER_Y)]) > expected_minimum


@pytest.mark.parametrize(
    "estimator", [LinearClassifier("ridge"), Combined(), Combined([DBNClassifier(**QUICK)])], ids=str
)
def test_classes_with_other_names_help(estimator):
    task = AuxiliaryTask(OTHER_X, np.char.upper(OTHER_Y))
    assert compute_score(estimator, y, 24, [task]) > compute_score(estimator, y, 24) + 0.1


@pytest.mark.parametrize("estimator", [LinearRegressor(), DBNRegressor(**QUICK)], ids=["ridge", "dbn"])
@pytest.mark.parametrize("labels", ["classes", "ratings"])
def test_regression_gains_from_classes_or_ratings(estimator, labels):
    ratings = np.column_stack([np.full(400, np.nan), np.where(np.arange(400) % 7, 100 * OTHER_RATINGS, np.nan)])
    task = AuxiliaryTask(OTHER_X, OTHER_Y) if labels == "classes" else AuxiliaryTask(OTHER_X, ratings=ratings)
    assert compute_score(estimator, RATINGS, 30, [task]) > compute_score(estimator, RATINGS, 30) + 0.1


@pytest.mark.parametrize("row_count", [8, 100])
def test_unrelated_task_changes_nothing(row_count):
    task, ridge = AuxiliaryTask(OTHER_X, OTHER_X[:, 0] > np.median(OTHER_X[:, 0])), LinearClassifier("ridge")
    assert compute_score(ridge, y, row_count, [task]) == pytest.approx(compute_score(ridge, y, row_count), abs=0.01)


def test_saved_model_needs_no_auxiliary_corpus():
    search, arrays = WeightSearch(DBNClassifier(**QUICK), (0,)), {}
    search.fit(X[:40], y[:40], auxiliary=[AuxiliaryTask(OTHER_X, OTHER_Y)])
    restored = deserialize_estimator(json.loads(json.dumps(serialize_estimator(search, arrays))), arrays)
    assert restored.best_.steps_[0].auxiliary_weights_.shape == (200, 4)
    assert all(len(OTHER_X) not in array.shape for array in arrays.values())
    np.testing.assert_allclose(restored.predict_proba(X), search.predict_proba(X), atol=1e-9)


def test_cache_distinguishes_auxiliary_labels(tmp_path):
    for labels in (OTHER_Y, np.roll(OTHER_Y, 1)):
        expected = DBNClassifier(**QUICK).fit(X[:8], y[:8], auxiliary=[AuxiliaryTask(OTHER_X, labels)])
        for cache in (FitCache(tmp_path), FitCache(tmp_path)):
            model = DBNClassifier(**QUICK).fit(X[:8], y[:8], auxiliary=[AuxiliaryTask(OTHER_X, labels)], cache=cache)
            np.testing.assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize(
    ("auxiliary", "standardise", "message"),
    [
        (AuxiliaryTask(OTHER_X, OTHER_Y), True, "must be a sequence of AuxiliaryTask"),
        ([AuxiliaryTask(OTHER_X[:, :5], OTHER_Y)], True, r"auxiliary\[0\] must have 200 features"),
        ([AuxiliaryTask(OTHER_X, np.zeros(400), np.ones(400))], True, "neither two classes nor a rating"),
        ([AuxiliaryTask(OTHER_X, OTHER_Y)], False, "needs standardise=True"),
    ],
)
def test_invalid_auxiliary_task_is_named(auxiliary, standardise, message):
    with pytest.raises(InputError, match=message):
        LinearClassifier(standardise=standardise).fit(X, y, auxiliary=auxiliary)
