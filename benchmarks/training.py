"""Training against its peers. Needs only torch and scikit-learn, so that `gpu.py` can use it too."""

import json
import subprocess
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from common import ROOT, compute_reconstruction_error, make_ratio_row, make_synthetic_features, time_call

from dbn_notebooks import RBM, DBNClassifier
from dbn_notebooks.models.validation import draw_seeds
from dbn_notebooks.utils.cache import FitCache

Rows = Iterator[dict[str, str]]


class Workload(NamedTuple):
    """The size of a CD-1 run, in the order of the arguments of `peers.py`."""

    row_count: int
    feature_count: int
    hidden_count: int
    batch_size: int
    epoch_count: int

    def __str__(self) -> str:
        return "CD-1, {:,} × {:,} → {:,}, batch {}, {} epochs".format(*self)


def time_peers(python: str, workload: Workload, device: str) -> dict[str, float]:
    """Run `peers.py` with the interpreter `python`, in a temporary directory because learnergy writes a log file."""
    argv = [python, ROOT / "benchmarks/peers.py", *map(str, workload), device]
    with tempfile.TemporaryDirectory() as directory:
        return json.loads(subprocess.check_output(argv, cwd=directory, text=True).splitlines()[-1])


def benchmark_cd(python: str, workload: Workload, target: float, device: str = "cpu") -> Rows:
    """Compare `RBM.fit` with the fastest peer that is installed for the interpreter `python`."""
    X, peers = (
        make_synthetic_features(workload.row_count, workload.feature_count)[0],
        time_peers(python, workload, device),
    )
    rbm = RBM(workload.hidden_count, batch_size=workload.batch_size, n_epochs=workload.epoch_count, device=device)
    seconds, _ = time_call(lambda: rbm.set_params(random_state=0).fit(X), 2)
    error = compute_reconstruction_error(X, rbm.components_.T, rbm.intercept_visible_, rbm.intercept_hidden_)
    peer_error = peers.pop("error")
    assert error < 1.1 * peer_error, (error, peer_error)
    fastest, agreement = min(peers, key=peers.get), f"reconstruction error {error:.3f}; learnergy {peer_error:.3f}"
    yield make_ratio_row(str(workload), seconds, fastest, peers[fastest], target, agreement)


def fine_tune_by_autograd(
    X: np.ndarray, y: np.ndarray, initial: DBNClassifier, epoch_count: int, dtype: torch.dtype = torch.float32
) -> list[np.ndarray]:
    """Run the recipe's fine-tuning in plain torch, from the weights of `initial` and over the same batches."""
    data, targets = (torch.from_numpy(array).to(dtype) for array in (initial.steps_[0].transform(X), y))
    layers = [*initial.layers_, initial.heads_["class"]]
    weights, biases = ([torch.tensor(p, dtype=dtype).contiguous().requires_grad_() for p in ps] for ps in zip(*layers))
    sgd = torch.optim.SGD([{"params": weights, "weight_decay": 1e-4}, {"params": biases}], 0.05, fused=True)
    rng = torch.Generator().manual_seed(draw_seeds(initial.random_state, 4)[3])
    for _ in range(epoch_count):
        for indices in torch.randperm(len(y), generator=rng).split(2):
            z = torch.addmm(biases[0], data[indices], weights[0])
            for W, c in zip(weights[1:], biases[1:]):
                z = torch.addmm(c, torch.sigmoid(z), W)
            sgd.zero_grad()
            torch.nn.functional.binary_cross_entropy_with_logits(z[:, 0], targets[indices]).backward()
            sgd.step()
    return [W.detach().numpy() for W in weights]


def compute_max_difference(first: list[np.ndarray], second: list[np.ndarray]) -> float:
    return max(np.abs(a - b).max() for a, b in zip(first, second, strict=True))


def benchmark_fine_tuning(layer_count: int, target: float) -> Rows:
    """Compare fine-tuning on batches of two with autograd: first the weights after one epoch, then the time of five."""
    (X, y, _), cache = make_synthetic_features(394, 6125, classes=2), FitCache()
    recipe = {"hidden_sizes": (2048,) * layer_count, "patience": None, "device": "cpu", "random_state": 0}

    def fit_classifier(n_epochs: int, pretrain_epochs: int, cache: FitCache | None = None) -> DBNClassifier:
        epochs = {"n_epochs": n_epochs, "pretrain_epochs": pretrain_epochs}
        return DBNClassifier.from_recipe("brueckner2012", **recipe, **epochs).fit(X, y, cache=cache)

    initial, trained = fit_classifier(0, 2, cache), fit_classifier(1, 2, cache)
    expected = fine_tune_by_autograd(X, y, initial, 1)
    difference = compute_max_difference([W for W, _ in [*trained.layers_, trained.heads_["class"]]], expected)
    agreement = f"weights after an epoch within {difference:.1e}"
    if (
        difference >= 1e-4
    ):  # from some initial weights SGD is chaotic; autograd's own rounding error must then be larger
        rounding_error = compute_max_difference(fine_tune_by_autograd(X, y, initial, 1, torch.float64), expected)
        assert difference < rounding_error, (difference, rounding_error)
        agreement += f" (autograd is {rounding_error:.0e} from itself in float64)"
    seconds, _ = time_call(lambda: fit_classifier(5, 0), 2)
    autograd_seconds, _ = time_call(lambda: fine_tune_by_autograd(X, y, initial, 5))
    work = f"Fine-tuning by brueckner2012, 394 × 6,125, {layer_count} × 2,048, batch 2, 5 epochs"
    yield make_ratio_row(work, seconds, "torch autograd, fused SGD", autograd_seconds, target, agreement)
