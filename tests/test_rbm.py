"""`RBM` and `DBN`: the scikit-learn contract, the likelihood, sampling, incremental training and errors."""

import pickle
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit, logsumexp
from sklearn import config_context
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.neural_network import BernoulliRBM
from sklearn.utils.estimator_checks import check_estimator

from dbn_notebooks import DBN, RBM, InputError
from dbn_notebooks.utils.cache import FitCache


def enumerate_states(unit_count):
    return np.array(list(product([0.0, 1.0], repeat=unit_count)))


def make_clusters(visible, row_count=300):
    """Noisy copies of four prototypes with eight features, so that the features are strongly dependent."""
    rng = np.random.default_rng(0)
    prototypes = np.array([[1, 1, 1, 1, 0, 0, 0, 0], [0, 0, 0, 0, 1, 1, 1, 1], [1, 0] * 4, [0, 1] * 4], float)
    rows = prototypes[rng.integers(4, size=row_count)]
    if visible == "binary":
        return np.abs(rows - (rng.random(rows.shape) < 0.05))
    return 4 * rows - 1 + rng.normal(size=rows.shape)


def fit_rbm(visible, **parameters):
    rate = 0.3 if visible == "binary" else 0.03
    defaults = {"learning_rate": rate, "batch_size": 30, "n_epochs": 40, "init_scale": 0.1, "random_state": 0}
    return RBM(6, visible, **defaults | parameters).fit(make_clusters(visible))


def compute_reference_likelihood(rbm, X):
    """The log-likelihood from the definition of the model as a mixture over its hidden states."""
    H, W = enumerate_states(rbm.n_components), rbm.components_.astype(float)
    b, c = rbm.intercept_visible_.astype(float), rbm.intercept_hidden_.astype(float)
    if rbm.visible == "binary":
        log_joint = [(V @ b)[:, None] + H @ c + V @ W.T @ H.T for V in (X, enumerate_states(len(b)))]
        return logsumexp(log_joint[0], axis=1) - logsumexp(log_joint[1])
    means, variance = b + H @ W, rbm.sigma_.astype(float) ** 2
    log_prior = H @ c + (means**2 / variance).sum(1) / 2
    log_density = -((X[:, None] - means) ** 2 / variance + np.log(2 * np.pi * variance)).sum(2) / 2
    return logsumexp(log_density + log_prior, axis=1) - logsumexp(log_prior)


@pytest.fixture(scope="module", params=["binary", "gaussian"])
def rbm(request):
    return fit_rbm(request.param, sigma_rate=0.003)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "estimator",
    [
        RBM(),
        RBM(8, "binary", n_epochs=2, persistent=True, momentum=0.5),
        RBM(8, hidden="nrelu", n_epochs=2, sigma_rate=1e-6),
        DBN((8, 4), n_epochs=2),
    ],
    ids=repr,
)
def test_estimator_passes_scikit_learn_checks(estimator):
    check_estimator(estimator)


@pytest.mark.parametrize(("estimator_class", "size_name"), [(RBM, "n_components"), (DBN, "hidden_sizes")])
def test_released_positional_order_is_kept(estimator_class, size_name):
    names = f"""{size_name} visible hidden learning_rate batch_size n_epochs k persistent momentum weight_cost threshold
    sigma_rate init_scale device random_state""".split()
    assert estimator_class(*names).get_params() == dict(zip(names, names))
    assert set(estimator_class._constraints) == set(names)


def test_data_frames_are_accepted_and_returned():
    frame = pd.DataFrame(make_clusters("gaussian", 20), index=list("abcdefghijklmnopqrst")).add_prefix("x")
    dbn = DBN((4, 2)).set_output(transform="pandas")
    output = dbn.fit_transform(frame)
    assert list(output) == ["dbn0", "dbn1"] and output.index.equals(frame.index)
    with config_context(transform_output="pandas"):
        for estimator in (RBM(3), DBN((4, 2))):
            reconstruction = estimator.fit(frame).reconstruct(frame)
            assert isinstance(reconstruction, np.ndarray) and reconstruction.shape == frame.shape


@pytest.mark.parametrize("visible", ["binary", "gaussian"])
@pytest.mark.parametrize("parameters", [{}, {"k": 3}, {"persistent": True}, {"momentum": 0.5}], ids=str)
def test_training_raises_held_out_likelihood(visible, parameters):
    held_out = make_clusters(visible, 600)[300:]
    untrained, trained = fit_rbm(visible, n_epochs=0), fit_rbm(visible, **parameters)
    assert trained.log_likelihood(held_out).mean() > untrained.log_likelihood(held_out).mean() + 1.5


@pytest.mark.parametrize(
    "change",
    [{"k": 2}, {"persistent": True}, {"momentum": 0.5}, {"weight_cost": 0.1}, {"batch_size": 31}, {"sigma_rate": 0.1}],
    ids=str,
)
def test_parameter_changes_the_weights(change):
    weights = [fit_rbm("gaussian", n_epochs=1, **parameters).components_ for parameters in ({}, change)]
    assert np.abs(weights[0] - weights[1]).max() > 1e-3


def test_likelihood_and_energies_match_their_definitions(rbm):
    X, H = make_clusters(rbm.visible, 20), enumerate_states(rbm.n_components)
    np.testing.assert_allclose(rbm.log_likelihood(X), compute_reference_likelihood(rbm, X), atol=1e-6)
    energies = np.stack([rbm.energy(X, np.tile(h, (len(X), 1))) for h in H], axis=1)
    np.testing.assert_allclose(rbm.free_energy(X), -logsumexp(-energies, axis=1), atol=1e-6)
    np.testing.assert_allclose(rbm.transform(X), np.exp(rbm.free_energy(X)[:, None] - energies) @ H, atol=1e-6)


def test_annealing_converges_to_the_exact_likelihood(rbm):
    X = make_clusters(rbm.visible, 1)
    exact = compute_reference_likelihood(rbm, X)[0]

    def compute_worst_error(steps):
        return max(abs(rbm.log_likelihood(X, steps, seed)[0] - exact) for seed in range(3))

    assert compute_worst_error(500) < 0.12 and compute_worst_error(1) > 0.25


def test_large_rbm_is_annealed_by_default():
    X = make_clusters("binary")
    rbm = RBM(40, "binary", learning_rate=0.3, n_epochs=20, random_state=0).fit(X)
    assert np.exp(rbm.log_likelihood(enumerate_states(8))).sum() == pytest.approx(1, abs=0.03)


def test_rectified_units_have_no_likelihood():
    X = make_clusters("gaussian")
    rbm = RBM(4, hidden="nrelu").fit(X)
    assert not hasattr(rbm, "score_samples")
    with pytest.raises(InputError, match="no free energy or likelihood"):
        rbm.log_likelihood(X)


def test_binary_scores_are_the_expectation_of_scikit_learn_scores():
    rbm, X = fit_rbm("binary"), enumerate_states(8)[::37]
    reference = BernoulliRBM(n_iter=1, random_state=0).fit(X)
    for name in ("components_", "intercept_visible_", "intercept_hidden_"):
        setattr(reference, name, getattr(rbm, name))
    expected = reference.score_samples(np.tile(X, (5000, 1))).reshape(5000, -1).mean(0)
    np.testing.assert_allclose(rbm.score_samples(X), expected, rtol=0.1)


def test_gaussian_scores_differ_from_the_likelihood_by_a_constant():
    rbm, X = fit_rbm("gaussian"), make_clusters("gaussian", 20)
    assert np.ptp(rbm.score_samples(X) - compute_reference_likelihood(rbm, X)) < 1e-6


def test_binary_samples_follow_the_model():
    rbm, V = fit_rbm("binary", n_epochs=15), enumerate_states(8)
    frequencies = (rbm.sample(10_000, steps=100)[:, None] == V).all(2).mean(0)
    assert np.abs(frequencies - np.exp(compute_reference_likelihood(rbm, V))).sum() / 2 < 0.07
    assert np.abs(frequencies - 1 / len(V)).sum() / 2 > 0.3


def test_learned_sigma_is_the_noise_of_data_and_samples():
    rng = np.random.default_rng(0)
    X = rng.choice([-1, 1], (400, 1)) + rng.normal(size=(400, 3)) * [0.3, 0.5, 0.4]
    rbm = RBM(1, learning_rate=0.02, sigma_rate=0.02, n_epochs=150, init_scale=0.5, random_state=0).fit(X)
    np.testing.assert_allclose(rbm.sigma_, [0.3, 0.5, 0.4], atol=0.06)
    noise = rbm.sample(4000, steps=5) - rbm.sample(4000, steps=5, return_mean=True)
    np.testing.assert_allclose(noise.std(0), rbm.sigma_, rtol=0.05)


def test_threshold_zeroes_small_weights():
    rbm = fit_rbm("binary", threshold=0.1)
    assert rbm.surviving_share_ == np.mean(np.abs(rbm.components_) > 0.1) == np.mean(rbm.components_ != 0) < 1


@pytest.mark.parametrize("parameters", [{}, {"persistent": True, "momentum": 0.5, "learning_rate": 0.1}], ids=str)
def test_partial_fit_learns_as_well_as_fit(parameters):
    X, reference = make_clusters("binary"), fit_rbm("binary", n_epochs=25, **parameters)
    rbm = clone(reference)
    for batch in np.split(X, 10) * 25:
        rbm.partial_fit(batch)
    assert len(rbm.history_) == 250
    assert rbm.log_likelihood(X).mean() > reference.log_likelihood(X).mean() - 0.5


def test_partial_fit_continues_from_the_stored_state():
    X, rbm = make_clusters("binary", 30), fit_rbm("binary", persistent=True, momentum=0.5)

    def continue_training(**attributes):
        copy = pickle.loads(pickle.dumps(rbm))
        vars(copy).update(attributes)
        return copy.partial_fit(X).components_

    expected = continue_training()
    for attributes in ({"chains_": None}, {"velocity_": None}, {"history_": np.zeros(3)}):
        assert not np.array_equal(continue_training(**attributes), expected), attributes
    np.testing.assert_array_equal(rbm.partial_fit(X).components_, expected)


def test_failed_partial_fit_changes_nothing():
    X, rbm = make_clusters("gaussian"), fit_rbm("gaussian", n_epochs=1)
    expected = rbm.transform(X)
    with pytest.raises(InputError, match="diverged"):
        rbm.set_params(learning_rate=1e6).partial_fit(X)
    with pytest.raises(InputError, match="n_components or visible has changed"):
        rbm.set_params(n_components=7).partial_fit(X)
    np.testing.assert_array_equal(rbm.transform(X), expected)


@pytest.mark.parametrize("estimator", [RBM(4), DBN((4, 3)), DBN((8, 8, 8), hidden="nrelu", init_scale=None)], ids=repr)
def test_seed_determines_weights_and_samples(estimator):
    X, global_state = make_clusters("gaussian", 50), torch.get_rng_state()
    first, same, other = (clone(estimator).set_params(random_state=seed).fit(X) for seed in (0, 0, 1))
    np.testing.assert_array_equal(first.transform(X), same.transform(X))
    np.testing.assert_array_equal(first.sample(3, 5), same.sample(3, 5))
    assert not np.array_equal(first.transform(X), other.transform(X))
    assert not np.array_equal(first.sample(3, 5), first.sample(3, 5, random_state=1))
    assert torch.equal(global_state, torch.get_rng_state())


@pytest.mark.parametrize(("hidden", "upper_visible"), [("binary", "binary"), ("nrelu", "gaussian")])
def test_upper_layer_is_an_rbm_on_the_output_of_the_lower(hidden, upper_visible):
    X = make_clusters("gaussian", 50).astype(np.float32)
    dbn = DBN((5, 3), hidden=hidden, threshold=0.005, sigma_rate=0.01, random_state=0).fit(X)
    lower, upper = dbn.layers_
    expected = RBM(3, upper_visible, hidden, random_state=upper.random_state).fit_transform(lower.transform(X))
    np.testing.assert_array_equal(dbn.transform(X), expected)
    assert lower.surviving_share_ < 1 and (lower.sigma_ != 1).all()


def test_dbn_reconstruction_passes_means_down():
    X = make_clusters("binary")
    dbn = DBN((8, 6), "binary", learning_rate=0.3, batch_size=30, n_epochs=40, init_scale=0.1, random_state=0).fit(X)
    expected = dbn.transform(X)
    for layer in dbn.layers_[::-1]:
        expected = expit(expected @ layer.components_ + layer.intercept_visible_)
    np.testing.assert_allclose(dbn.reconstruct(X), expected, atol=1e-6)
    assert np.mean((expected - X) ** 2) < X.var(0).mean() / 3


@pytest.mark.parametrize("hidden_sizes", [(4,), (4, 3, 2)])
def test_dbn_samples_follow_the_enumerated_distribution(hidden_sizes):
    X = make_clusters("binary")[:, :5]
    dbn = DBN(hidden_sizes, "binary", n_epochs=0, init_scale=1.5, random_state=0).fit(X)
    *lower, top = dbn.layers_
    p = np.exp(compute_reference_likelihood(top, enumerate_states(top.n_features_in_)))
    for layer in lower[::-1]:
        means = expit(enumerate_states(layer.n_components) @ layer.components_ + layer.intercept_visible_)[:, None]
        p = p @ np.where(enumerate_states(layer.n_features_in_), means, 1 - means).prod(2)
    V, means = enumerate_states(5), dbn.sample(20_000, steps=30, return_mean=True)
    np.testing.assert_allclose((dbn.sample(20_000, steps=30)[:, None] == V).all(2).mean(0), p, atol=0.01)
    np.testing.assert_allclose(means.mean(0), p @ V, atol=0.01)
    assert ((means > 0) & (means < 1)).all()


def test_cache_shares_lower_layers_and_changes_nothing(tmp_path, monkeypatch):
    X, fitted_sizes, fit = make_clusters("gaussian", 50), [], RBM.fit
    expected = DBN((5, 3), random_state=0).fit(X).transform(X)
    monkeypatch.setattr(RBM, "fit", lambda self, X: fitted_sizes.append(self.n_components) or fit(self, X))
    DBN(5, random_state=0).fit(X, cache=FitCache(tmp_path))
    np.testing.assert_array_equal(DBN((5, 3), random_state=0).fit(X, cache=FitCache(tmp_path)).transform(X), expected)
    DBN((6, 3), random_state=0).fit(X, cache=FitCache(tmp_path))
    DBN(5, random_state=0).fit(X[1:], cache=FitCache(tmp_path))
    assert fitted_sizes == [5, 3, 6, 3, 5]


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (RBM(n_epochs=None), "n_epochs must be an integer >= 0; got None"),
        (RBM(hidden="relu"), "hidden must be one of 'binary', 'nrelu'"),
        (RBM(learning_rate=1e4), "The RBM diverged. Lower learning_rate"),
        (RBM(4, sigma_rate=1e4), "Lower learning_rate or sigma_rate"),
        (RBM(10**9), "limit"),
        (RBM(device="cuda:99"), "not available"),
        (DBN(()), "hidden_sizes must be"),
        (DBN(4, threshold=1.0), "layer 1 is dead.* Lower threshold or raise init_scale"),
    ],
    ids=repr,
)
def test_error_names_invalid_parameter(estimator, message):
    with pytest.raises(InputError, match=message):
        estimator.fit(make_clusters("gaussian"))
    with pytest.raises(NotFittedError):
        estimator.sample()


@pytest.mark.parametrize("estimator", [RBM(3), DBN((4, 3))], ids=repr)
def test_error_names_invalid_argument(estimator):
    estimator.fit(make_clusters("gaussian", 10))
    with pytest.raises(InputError, match="H must have 3 columns, one per hidden unit; got 4"):
        estimator.inverse_transform(np.zeros((2, 4)))
    with pytest.raises(InputError, match="n_samples must be an integer >= 1; got 0"):
        estimator.sample(0)
    with pytest.raises(InputError, match="steps must be an integer >= 1; got 0"):
        estimator.sample(1, steps=0)


def test_binary_units_warn_of_values_out_of_range():
    with pytest.warns(UserWarning, match=r"outside \[0, 1\]"):
        RBM(2, "binary").fit(make_clusters("gaussian", 10))


def test_thread_count_changes_the_weights_only_by_rounding():
    thread_count, weights = torch.get_num_threads(), []
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            weights.append(fit_rbm("gaussian", n_epochs=1, sigma_rate=0.01).components_)
    finally:
        torch.set_num_threads(thread_count)
    np.testing.assert_allclose(*weights, atol=1e-5)


@pytest.mark.parametrize("visible", ["binary", "gaussian"])
def test_untrained_rbm_has_the_mean_of_the_data_and_the_requested_scale(visible):
    X = np.random.default_rng(0).random((200, 16)) < np.linspace(0.1, 0.9, 16)
    rbm = RBM(300, visible, n_epochs=0, init_scale=None, random_state=0).fit(X)
    np.testing.assert_allclose(rbm.inverse_transform(np.zeros((1, 300)))[0], X.mean(0), atol=1e-5)
    assert rbm.components_.std() == pytest.approx(1 / 4, rel=0.05)


def test_history_is_the_reconstruction_error_of_each_epoch():
    X = make_clusters("gaussian")
    rbm = fit_rbm("gaussian", n_epochs=2, learning_rate=1e-9, persistent=True)
    np.testing.assert_allclose(rbm.history_, [np.mean((rbm.reconstruct(X) - X) ** 2)] * 2, rtol=1e-4)


def test_sorted_rows_are_shuffled():
    X = np.repeat([[0.0], [1.0]], 500, axis=0)
    rbm = RBM(1, "binary", learning_rate=0.5, batch_size=50, n_epochs=3, random_state=0).fit(X)
    assert rbm.sample(2000, steps=5).mean() == pytest.approx(0.5, abs=0.1)


def test_persistent_chains_advance():
    X = np.full((5, 20), 0.5)
    assert set(RBM(2, "binary", persistent=True, random_state=0).fit(X).chains_.ravel()) == {0, 1}
