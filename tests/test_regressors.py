"""Regression: the scikit-learn contract, gaps, rating scales and saving."""

import json

import numpy as np
import pytest
from helpers import make_rated_table
from sklearn import clone
from sklearn.utils.estimator_checks import check_estimator

from dbn_notebooks import DBNRegressor, InputError
from dbn_notebooks.models.linear_regressor import LinearRegressor
from dbn_notebooks.models.registry import deserialize_estimator, serialize_estimator

TABLE = make_rated_table()
X, Y = TABLE.filter(regex="^x").to_numpy(), TABLE[["valence", "activation"]].to_numpy()
QUICK = {"hidden_sizes": 16, "n_epochs": 2, "pretrain_epochs": 1}
REGRESSORS = {
    "dbn": DBNRegressor(**QUICK, random_state=0),
    "network alone": DBNRegressor(32, shortcut=0, learning_rate=0.02, n_epochs=30, pretrain_epochs=1, random_state=0),
    "ridge": LinearRegressor(),
    "svm": LinearRegressor("svm"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "estimator",
    [
        DBNRegressor(**QUICK),
        LinearRegressor(),
        pytest.param(DBNRegressor(), marks=pytest.mark.slow),
        pytest.param(LinearRegressor("svm"), marks=pytest.mark.slow),
    ],
    ids=repr,
)
def test_check_estimator(estimator):
    check_estimator(estimator)


@pytest.mark.parametrize("estimator", [DBNRegressor(), LinearRegressor()], ids=repr)
def test_every_parameter_has_a_constraint_and_documentation(estimator):
    names = set(estimator.get_params())
    assert names == set(estimator._constraints)
    assert [name for name in names if f"{name} : " not in estimator.__doc__] == []


@pytest.mark.parametrize("name", REGRESSORS)
def test_targets_with_disjoint_gaps_and_different_scales_are_learned(name):
    targets = Y * [1000, 0.001] + [1e6, 0]
    with_gaps = np.where(np.arange(len(Y))[:, None] % 2 == [0, 1], np.nan, targets)
    model = clone(REGRESSORS[name]).fit(X, with_gaps)
    assert model.score(X, np.where(np.isnan(with_gaps), targets, np.nan)) > 0.45  # on the values it never saw


@pytest.mark.parametrize("name", REGRESSORS)
def test_constant_target_or_features_give_the_mean(name):
    np.testing.assert_allclose(clone(REGRESSORS[name]).fit(X, np.full(len(X), 0.3)).predict(X), 0.3)
    predictions = clone(REGRESSORS[name]).fit(np.ones_like(X), Y[:, 0]).predict(np.ones_like(X))
    np.testing.assert_allclose(predictions, Y[:, 0].mean(), atol=0.3)


def test_target_without_values_is_refused():
    with pytest.raises(InputError, match="Column 1 of y has no value"):
        DBNRegressor().fit(X, Y * [1, np.nan])


def test_early_stopping_scores_ccc_of_held_out_rows():
    is_development = (TABLE["speaker"] == "s0").to_numpy()
    model = clone(REGRESSORS["network alone"]).set_params(patience=3, match_variance=False)
    targets = np.where(np.arange(len(Y)) % 5 == 0, np.nan, Y[:, 0])
    model.fit(X, targets, development=is_development)
    is_scored = is_development & ~np.isnan(targets)
    p, t = model.predict(X[is_scored]), targets[is_scored]
    expected = 2 * np.cov(p, t, ddof=0)[0, 1] / (p.var() + t.var() + (p.mean() - t.mean()) ** 2)
    assert max(model.history_["development_ccc"]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("recipe", ["default", "xia2015", "brueckner2012"])
def test_recipe_trains_and_saved_state_is_complete(recipe):
    model = DBNRegressor.from_recipe(recipe, pretrain_epochs=1, n_epochs=3, random_state=0)
    model, arrays = model.fit(X, Y, groups=TABLE["speaker"]), {}
    restored = deserialize_estimator(json.loads(json.dumps(serialize_estimator(model, arrays))), arrays)
    assert set(vars(restored)) == set(vars(model))
    np.testing.assert_allclose(restored.predict(X), model.predict(X), atol=1e-9)
    assert np.corrcoef(model.predict(X)[:, 0], Y[:, 0])[0, 1] > 0.5
