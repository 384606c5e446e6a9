"""The scikit-learn contract, seeds, sample weights, recipes and error messages of the predictors."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import SMALL, make_rated_table
from sklearn import clone, config_context
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from dbn_notebooks import DBNClassifier, InputError
from dbn_notebooks.models.capabilities import Capabilities, get_capabilities, get_network
from dbn_notebooks.models.linear import LinearClassifier
from dbn_notebooks.models.registry import deserialize_estimator, serialize_estimator
from dbn_notebooks.models.search import WeightSearch
from dbn_notebooks.models.stacking import Combined
from dbn_notebooks.utils.cache import FitCache

TABLE = make_rated_table()
X, y = TABLE.filter(regex="^x").to_numpy(), TABLE["label"].to_numpy()
RATINGS = {name: TABLE[name].to_numpy() for name in ("valence", "activation")}
QUICK = {"hidden_sizes": 16, "n_epochs": 2, "pretrain_epochs": 1}


class CustomClassifier(DBNClassifier):
    pass


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "estimator",
    [
        DBNClassifier(**QUICK),
        LinearClassifier(),
        pytest.param(DBNClassifier(), marks=pytest.mark.slow),
        pytest.param(
            DBNClassifier.from_recipe("xia2015", hidden_sizes=(64, 64), init_scale=None), marks=pytest.mark.slow
        ),
        pytest.param(LinearClassifier("ridge"), marks=pytest.mark.slow),
        pytest.param(Combined(), marks=pytest.mark.slow),
    ],
    ids=lambda estimator: " ".join(repr(estimator).split())[:50],
)
def test_check_estimator(estimator):
    check_estimator(estimator)


@pytest.mark.parametrize("estimator", [DBNClassifier(), LinearClassifier(), Combined(), WeightSearch(None)], ids=repr)
def test_every_parameter_has_a_constraint_and_documentation(estimator):
    names = set(estimator.get_params(deep=False))
    assert names == set(estimator._constraints)
    assert [name for name in names if f"{name} : " not in estimator.__doc__] == []


def test_released_positional_order_is_kept():
    model = DBNClassifier(8, "binary", "rbf", False, 2.0, False, False, 5, 7)
    assert (model.first_layer, model.clip, model.projection, model.pretrain_epochs) == ("rbf", 2.0, 5, 7)


def test_grid_search_routes_speakers_and_ratings():
    pipeline = make_pipeline(StandardScaler(), DBNClassifier(objective="soft", patience=2, **SMALL))
    with config_context(enable_metadata_routing=True):
        search = GridSearchCV(pipeline, {"dbnclassifier__task_weight": [0, 1]}, cv=GroupKFold(2), error_score="raise")
        search.fit(X, y, groups=TABLE["speaker"], valence=TABLE["valence"], activation=TABLE["activation"])
    assert set(search.best_estimator_[-1].heads_) == {"class", "valence", "activation"}


def test_classifier_accepts_data_frames_under_pandas_output():
    frame = TABLE.filter(regex="^x").set_axis(TABLE["file"])
    with config_context(transform_output="pandas"):
        assert DBNClassifier(**SMALL, random_state=0).fit(frame, y).score(frame, y) > 0.6


@pytest.mark.parametrize("recipe", ["default", "xia2015", "brueckner2012"])
def test_seed_repeats_and_cache_changes_nothing(recipe):
    def fit_predict(seed, cache=None, hidden_sizes=(12, 6)):
        model = DBNClassifier.from_recipe(recipe, **SMALL | {"hidden_sizes": hidden_sizes}, random_state=seed)
        return model.fit(X, y, cache=cache).predict_proba(X)

    expected, rng_state, cache = fit_predict(0), torch.get_rng_state(), FitCache()
    fit_predict(0, cache, hidden_sizes=(12,))
    entry_count = len(cache.entries)
    assert np.array_equal(fit_predict(0, cache), expected)
    assert len(cache.entries) == entry_count + 1  # only the second RBM is new
    assert not np.array_equal(fit_predict(1, cache), expected)
    assert torch.equal(rng_state, torch.get_rng_state())


def test_thread_count_changes_result_only_by_rounding():
    initial_count, probabilities = torch.get_num_threads(), []
    for thread_count in (1, 2):
        torch.set_num_threads(thread_count)
        probabilities.append(DBNClassifier(n_epochs=2, pretrain_epochs=2, random_state=0).fit(X, y).predict_proba(X))
    torch.set_num_threads(initial_count)
    np.testing.assert_allclose(*probabilities, atol=1e-3)


@pytest.mark.parametrize(
    "estimator",
    [
        DBNClassifier(16, shortcut=0, learning_rate=0.02, n_epochs=20, pretrain_epochs=0, random_state=0),
        DBNClassifier(**QUICK, shortcut=1, random_state=0),
        LinearClassifier("svm"),
        LinearClassifier("ridge"),
    ],
    ids=["network", "shortcut", "svm", "ridge"],
)
def test_sample_weight_decides_between_conflicting_labels(estimator):
    labels = X[:, 0] > 0
    features, conflicting = np.r_[X, X], np.r_[labels, ~labels]
    for weights, expected in [((9, 1), labels), ((1, 9), ~labels)]:
        model = clone(estimator).fit(features, conflicting, sample_weight=np.repeat(weights, len(X)))
        assert model.score(X, expected) > 0.85


def test_brueckner_fine_tuning_is_plain_sgd():
    """Each epoch is one batch, so that the order of the rows cannot matter."""
    rows, labels = np.random.default_rng(0).normal(size=(2, 40)).astype(np.float32), np.array([0, 1])
    options = {"hidden_sizes": (6, 5), "pretrain_epochs": 1, "patience": None, "standardise": False, "random_state": 0}
    start, end = (DBNClassifier.from_recipe("brueckner2012", n_epochs=n, **options).fit(rows, labels) for n in (0, 30))
    layers = [[torch.tensor(p, requires_grad=True) for p in pair] for pair in [*start.layers_, start.heads_["class"]]]
    weights, biases = zip(*layers)
    sgd = torch.optim.SGD([{"params": weights, "weight_decay": 1e-4}, {"params": biases}], 0.05)
    for _ in range(30):
        h = torch.tensor(rows)
        for W, c in layers:
            h = torch.sigmoid(h @ W + c)
        sgd.zero_grad()
        torch.nn.functional.binary_cross_entropy(h[:, 0], torch.tensor(labels).float()).backward()
        sgd.step()
    for expected, (W, _) in zip(weights, [*end.layers_, end.heads_["class"]]):
        np.testing.assert_allclose(W, expected.detach(), rtol=1e-5, atol=1e-6)
    assert end.n_steps_ == 30


def test_early_stopping_restores_best_weights():
    is_development = (TABLE["speaker"] == "s0").to_numpy()
    options = {"hidden_sizes": 20, "pretrain_epochs": 1, "init_scale": 0.5, "random_state": 0}
    stopped = DBNClassifier.from_recipe("brueckner2012", patience=3, **options).fit(X, y, development=is_development)
    best_epoch = int(np.argmax(stopped.history_["development_ua"])) + 1
    assert best_epoch + 3 <= len(stopped.history_["loss"]) < stopped.n_epochs
    fixed = DBNClassifier.from_recipe("brueckner2012", patience=None, n_epochs=best_epoch, **options)
    fixed.fit(X, y, development=is_development)
    np.testing.assert_array_equal(stopped.predict_proba(X), fixed.predict_proba(X))


def test_deep_sigmoid_stack_outlasts_its_plateau():
    rng, labels = np.random.default_rng(0), np.arange(160) % 2
    features = rng.normal(size=(160, 80)) + 1.5 * np.outer(labels, rng.normal(size=80))
    model = DBNClassifier.from_recipe(
        "brueckner2012", hidden_sizes=(256, 64, 32, 8), pretrain_epochs=5, patience=2, random_state=0
    )
    assert model.fit(features[:120], labels[:120]).score(features[120:], labels[120:]) > 0.95
    assert model.history_["development_ua"][:3] == [0.5] * 3  # a plateau longer than the patience


@pytest.mark.parametrize(
    ("recipe", "parameters", "message"),
    [
        ("default", {"pretrain_learning_rate": 1e4}, "layer 1 diverged. Lower pretrain_learning_rate"),
        ("xia2015", {"learning_rate": 1e6}, "diverged, most in .* layer.* Lower learning_rate"),
        ("brueckner2012", {"init_scale": 0.01}, "layer 1 .* Lower threshold or raise init_scale"),
        ("default", {"hidden_sizes": (10**5, 10**5)}, "limit .* Lower hidden_sizes"),
        ("default", {"objective": "hard"}, "needs valence and activation"),
        ("default", {"device": "cuda:99"}, "not available"),
        ("default", {"momentum": "half"}, r"momentum must be a number in \[0, 1\); got 'half'"),
        ("default", {"n_epochs": -1}, "n_epochs must be an integer >= 0 or None; got -1"),
        ("default", {"hidden_sizes": ()}, "hidden_sizes must be an integer >= 1, or a non-empty sequence"),
        ("default", {"rating_scale": (5, 1)}, "rating_scale must be a pair"),
    ],
)
def test_error_names_invalid_parameter(recipe, parameters, message):
    with pytest.raises(InputError, match=message):
        DBNClassifier.from_recipe(recipe, **SMALL | parameters, random_state=0).fit(X, y)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sample_weight": -np.ones(len(y))}, "sample_weight must be >= 0"),
        ({"altered": X}, r"altered must have shape \(108, n_copies, 10\)"),
        ({"altered": np.where(np.arange(10) == 3, np.nan, X)[:, None]}, "partly NaN"),
        ({"unlabelled": X[:, :3]}, "unlabelled must have 10 features"),
        ({"development": np.ones(len(y), bool)}, "no training rows"),
        ({"development": y == "sad"}, "only in the development part"),
    ],
)
def test_error_names_invalid_fit_argument(arguments, message):
    with pytest.raises(InputError, match=message):
        DBNClassifier(**QUICK).fit(X, y, **arguments)


@pytest.mark.parametrize("objective", ["soft", "hard", "joint"])
def test_ratings_are_predicted_on_their_own_scale(objective):
    ratings = {name: (TABLE[name] - 1) * 25 for name in RATINGS}
    with_gaps = {name: values.mask(np.arange(len(y)) % 4 == i) for i, (name, values) in enumerate(ratings.items())}
    model = DBNClassifier(256, objective=objective, rating_scale=(0, 100), learning_rate=0.01, random_state=0)
    predictions = model.fit(X, y, **with_gaps).predict_ratings(X)
    for name, values in ratings.items():
        assert (predictions[name] - values).abs().mean() < 0.6 * (values - values.mean()).abs().mean()
    with pytest.raises(InputError, match="State the scale"):
        DBNClassifier().fit(X, y, **ratings)


def test_column_constant_in_training_is_ignored():
    features = pd.DataFrame(X).assign(constant=0.1).to_numpy(np.float32)
    model, shifted = DBNClassifier(**SMALL).fit(features, y), features + np.eye(11, dtype=np.float32)[-1] * 1e6
    np.testing.assert_array_equal(model.predict_proba(features), model.predict_proba(shifted))


@pytest.mark.parametrize(
    "estimator", [DBNClassifier(**QUICK, random_state=0), LinearClassifier(augment=True)], ids=repr
)
def test_missing_copies_are_skipped(estimator):
    copies = (X + np.random.default_rng(0).normal(size=X.shape))[:, None]
    missing = np.full_like(copies, np.nan)

    def fit_predict(altered):
        return clone(estimator).fit(X, y, altered=altered).predict_proba(X)

    np.testing.assert_allclose(fit_predict(missing), fit_predict(None), atol=1e-6)
    np.testing.assert_array_equal(fit_predict(np.hstack([missing, copies])), fit_predict(copies))
    assert not np.allclose(fit_predict(np.r_[copies[:30], missing[30:]]), fit_predict(None))


def test_capabilities_hold_for_subclasses_and_wrappers():
    network = CustomClassifier(**QUICK, objective="hard", ratings="valence", augment=False)
    required = frozenset({"valence"})
    assert get_capabilities(network) == Capabilities(native=True, network=True, required_ratings=required)
    search = WeightSearch(network, (0, 1))
    assert get_capabilities(search) == Capabilities(native=True, required_ratings=required)
    assert get_capabilities(Combined([DBNClassifier()], levels=True)) == Capabilities(
        True, False, True, frozenset(RATINGS)
    )
    assert get_capabilities(make_pipeline(network)) == Capabilities()
    assert set(get_network(search.fit(X, y, **RATINGS)).predict_ratings(X)) == {"valence", "valence_level"}
    assert get_network(LinearClassifier().fit(X, y)) is None


@pytest.mark.parametrize(
    "estimator",
    [
        DBNClassifier((8, 4), first_layer="rbf", projection=5, backend="svm", n_epochs=2, pretrain_epochs=1),
        Combined((DBNClassifier(**QUICK),), levels=True),
        WeightSearch(DBNClassifier(**QUICK, objective="joint"), (0, 1)),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_saved_state_is_complete(estimator):
    model, arrays = clone(estimator).fit(X, y, **RATINGS), {}
    restored = deserialize_estimator(json.loads(json.dumps(serialize_estimator(model, arrays))), arrays)
    assert set(vars(restored)) == set(vars(model))
    np.testing.assert_allclose(restored.predict_proba(X), model.predict_proba(X), atol=1e-12)


def test_subclass_is_not_saved_as_its_parent():
    with pytest.raises(InputError, match="CustomClassifier cannot be saved"):
        serialize_estimator(CustomClassifier(), {})


def test_models_import_only_what_they_need():
    code = """
import sys
from dbn_notebooks.models import linear, registry
registry.serialize_estimator(linear.LinearClassifier().fit([[0], [1]], [0, 1]), {})
assert "torch" not in sys.modules
from dbn_notebooks import DBNClassifier
DBNClassifier(4).fit([[0], [1]], [0, 1]).predict([[1]])
print(*sys.modules)"""
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "torch" in loaded
    assert not loaded & {"opensmile", "av", "soxr", "transformers", "safetensors", "dbn_notebooks.data"}
