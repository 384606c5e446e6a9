"""The estimators on each device. Needs only torch and scikit-learn; the CUDA cases skip without a GPU."""

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.svm import SVC

from dbn_notebooks import DBN, RBM, DBNClassifier, DBNRegressor
from dbn_notebooks.models import network
from dbn_notebooks.models.cuda_graph import CUDAGraphStep
from dbn_notebooks.models.linear import LinearClassifier
from dbn_notebooks.models.svm import fit_pairwise_admm

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
X, y = make_classification(1400, 40, n_informative=10, n_classes=3, n_clusters_per_class=1, class_sep=2, random_state=0)
X = (X - X.mean(0)) / X.std(0)
TRAIN, TEST = slice(400), slice(400, None)
RATINGS = {"valence": 3 + 2 * np.tanh(X[TRAIN, 0]), "activation": 3 + 2 * np.tanh(X[TRAIN, 1])}
SMALL = {"hidden_sizes": (48, 32), "pretrain_epochs": 3, "n_epochs": 6}
RECIPES = {
    "soft": ("default", {"objective": "soft"}),
    "joint": ("default", {"objective": "joint", "persistent": True, "momentum": 0.5}),
    "lbfgs": ("default", {"optimizer": "lbfgs", "n_epochs": 2}),
    "xia2015": ("xia2015", {"objective": "hard", "init_scale": None, "n_epochs": 30}),
    "brueckner2012": ("brueckner2012", {"hidden_sizes": (48,), "n_epochs": 2}),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=requires_cuda)])
def device(request):
    return request.param


def fit_classifier(name, device):
    recipe, parameters = RECIPES[name]
    classifier = DBNClassifier.from_recipe(recipe, device=device, random_state=0, **SMALL | parameters)
    return classifier.fit(X[TRAIN], y[TRAIN], **RATINGS)


def disable_graphs(monkeypatch):
    monkeypatch.setattr(CUDAGraphStep, "__call__", lambda self, indices: self.step(indices))


def test_graph_step_replays_with_new_indices_and_new_noise(device):
    rng, output = torch.Generator(device).manual_seed(0), torch.zeros(50, device=device)
    step = CUDAGraphStep(lambda i: output.index_add_(0, i, 1 + torch.rand(len(i), generator=rng, device=device)), rng)
    for indices in torch.arange(50, device=device).split(8):
        step(indices)
    assert ((output >= 1) & (output < 2)).all() and len(output.unique()) == 50
    assert list(step.graphs) == ([8] if device == "cuda" else [])


@pytest.mark.parametrize("name", RECIPES)
def test_classifier_matches_the_cpu_and_repeats(name, device, monkeypatch):
    classifier = fit_classifier(name, device)
    probabilities, score = classifier.predict_proba(X), classifier.score(X[TEST], y[TEST])
    assert score > 0.8
    np.testing.assert_array_equal(fit_classifier(name, device).predict_proba(X), probabilities)
    np.testing.assert_allclose(classifier.set_params(device="cpu").predict_proba(X), probabilities, atol=1e-4)
    if device == "cuda":
        assert score == pytest.approx(fit_classifier(name, "cpu").score(X[TEST], y[TEST]), abs=0.05)
        disable_graphs(monkeypatch)
        np.testing.assert_allclose(fit_classifier(name, device).predict_proba(X), probabilities, atol=1e-4)


@pytest.mark.parametrize(
    "parameters", [{}, {"persistent": True, "momentum": 0.5, "sigma_rate": 0.001, "threshold": 1e-4}]
)
def test_rbm_learns_and_its_likelihood_matches_the_cpu(parameters, device, monkeypatch):
    rbm = RBM(10, learning_rate=0.03, n_epochs=20, init_scale=0.1, device=device, random_state=0, **parameters)
    untrained = clone(rbm).set_params(n_epochs=0).fit(X).log_likelihood(X).mean()
    likelihood = rbm.fit(X).partial_fit(X).log_likelihood(X)
    assert likelihood.mean() > untrained + 1
    np.testing.assert_allclose(rbm.log_likelihood(X, steps=500), likelihood, atol=0.1)
    disable_graphs(monkeypatch)
    np.testing.assert_allclose(clone(rbm).fit(X).partial_fit(X).components_, rbm.components_, atol=1e-5)
    np.testing.assert_allclose(rbm.set_params(device="cpu").log_likelihood(X), likelihood)


def test_dbn_samples_have_the_mean_of_the_data(device):
    data = np.random.default_rng(0).random((500, 3)) < [0.1, 0.5, 0.9]
    dbn = DBN((4, 3), "binary", device=device, random_state=0).fit(data)
    np.testing.assert_allclose(dbn.sample(4000, steps=10).mean(0), data.mean(0), atol=0.05)


@pytest.mark.parametrize("kind", ["ridge", "svm", "discriminant", "logistic"])
def test_linear_classifier_matches_the_cpu(kind, device):
    fitted, expected = (LinearClassifier(kind, device=name).fit(X[TRAIN], y[TRAIN]) for name in (device, "cpu"))
    assert fitted.score(X[TEST], y[TEST]) > 0.85
    assert np.mean(fitted.predict(X[TEST]) == expected.predict(X[TEST])) > 0.98


def test_wide_network_uses_the_device_and_matches_the_cpu(device, monkeypatch):
    monkeypatch.setattr(network, "resolve_device", torch.device)  # keeps "cpu:0", which takes the GPU's code path
    wide = X @ np.random.default_rng(0).normal(size=(40, 600))
    fitted, expected = (
        DBNClassifier(device=name, random_state=0, projection=30, **SMALL).fit(wide[TRAIN], y[TRAIN])
        for name in (f"{device}:0", "cpu")
    )
    assert fitted.shortcut_.device == f"{device}:0"
    np.testing.assert_allclose(fitted.shortcut_.weights_[0], expected.shortcut_.weights_[0], atol=1e-4)
    assert fitted.score(wide[TEST], y[TEST]) == pytest.approx(expected.score(wide[TEST], y[TEST]), abs=0.02)


def test_regressor_learns_targets_with_missing_values(device):
    targets = np.tanh(X[:, :2] / 2)
    observed = np.where(np.arange(len(X))[:, None] % 5 == [0, 1], np.nan, targets)
    regressor = DBNRegressor(device=device, random_state=0, **SMALL).fit(X[TRAIN], observed[TRAIN])
    assert regressor.score(X[TEST], targets[TEST]) > 0.7


@pytest.mark.parametrize("row_count", [30, 400], ids=["wide", "tall"])
def test_admm_svm_matches_libsvm(row_count, device):
    rows, labels = X[:row_count], y[:row_count] == 0
    W, b = fit_pairwise_admm(rows, labels.astype(int), np.ones(row_count), [(0, 1)], device)
    expected = SVC(kernel="linear").fit(rows, labels).predict(X[TEST])
    assert np.mean((X[TEST] @ W[:, 0] + b > 0) == expected) > 0.97
