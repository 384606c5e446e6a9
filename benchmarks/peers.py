"""Time CD-1 in the peer libraries and print JSON: `peers.py ROWS FEATURES HIDDEN BATCH EPOCHS DEVICE`."""

import json
import sys

import torch
from common import compute_reconstruction_error, make_synthetic_features, time_call
from learnergy.models.gaussian import GaussianRBM
from sklearn.neural_network import BernoulliRBM
from torch.utils.data import TensorDataset


def time_peers(
    row_count: int, feature_count: int, hidden_count: int, batch_size: int, epoch_count: int, device: str
) -> dict[str, float]:
    """Return each peer's time in seconds, and learnergy's reconstruction error under "error"."""
    X = make_synthetic_features(row_count, feature_count)[0]
    dataset = TensorDataset(torch.from_numpy(X), torch.zeros(row_count))

    def fit_learnergy() -> list:
        options = {"learning_rate": 1e-3, "use_gpu": device == "cuda", "normalize": False, "input_normalize": False}
        rbm = GaussianRBM(feature_count, hidden_count, **options)
        rbm.fit(dataset, batch_size, epoch_count)
        return [parameter.detach().cpu().numpy() for parameter in (rbm.W, rbm.a, rbm.b)]

    seconds, parameters = time_call(fit_learnergy, 2)
    results = {"learnergy": seconds, "error": compute_reconstruction_error(X, *parameters)}
    if device == "cpu":  # scikit-learn has only binary visible units, which cost the same
        rbm = BernoulliRBM(hidden_count, learning_rate=1e-3, batch_size=batch_size, n_iter=epoch_count)
        results["scikit-learn"] = time_call(lambda: rbm.fit((X > 0).astype(X.dtype)))[0]
    return results


if __name__ == "__main__":
    print(json.dumps(time_peers(*map(int, sys.argv[1:6]), device=sys.argv[6])))
