"""Training on a GPU: `gpu.py [OUTPUT_DIRECTORY]`. Needs torch and scikit-learn; learnergy adds two rows."""

import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from common import MEASURED, make_ratio_row, make_synthetic_features, store_rows, time_call
from threadpoolctl import threadpool_limits
from training import Rows, Workload, benchmark_cd

from dbn_notebooks import DBNClassifier
from dbn_notebooks.models.cuda_graph import CUDAGraphStep
from dbn_notebooks.utils.cache import FitCache

SWEEP = [("plain", 0.0), *((objective, step / 5) for objective in ("hard", "soft") for step in range(1, 7))]
TRAIN, TEST = slice(4978), slice(4978, None)  # one fold at the size of IEMOCAP
Dataset = tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]


def score_sweep(dataset: Dataset, device: str) -> float:
    """Fit the 13 networks of Xia and Liu's Figure 2, each with its SVM, and return their mean accuracy."""
    (X, y, ratings), cache, scores = dataset, FitCache(), []
    for objective, weight in SWEEP:
        parameters = {"objective": objective, "task_weight": weight, "device": device, "random_state": 0}
        classifier = DBNClassifier.from_recipe("xia2015", **parameters)
        classifier.fit(X[TRAIN], y[TRAIN], cache=cache, **{name: values[TRAIN] for name, values in ratings.items()})
        scores.append(classifier.score(X[TEST], y[TEST]))
    return float(np.mean(scores))


def score_default(dataset: Dataset, device: str) -> float:
    """Fit the default recipe, whose scaler runs on the CPU, and return its accuracy."""
    X, y, _ = dataset
    return DBNClassifier(device=device, random_state=0).fit(X[TRAIN], y[TRAIN]).score(X[TEST], y[TEST])


def compare_with_cpu(work: str, score: Callable[[str], float], target: float | None) -> dict[str, str]:
    """Time `score(device)` on the GPU, after a first call that loads its libraries, and on the CPU."""
    (seconds, accuracy), (cpu_seconds, cpu_accuracy) = (
        time_call(lambda: score("cuda"), 2),
        time_call(lambda: score("cpu")),
    )
    assert abs(accuracy - cpu_accuracy) < 0.03, (accuracy, cpu_accuracy)
    agreement = f"accuracy {accuracy:.3f}; CPU {cpu_accuracy:.3f}"
    return make_ratio_row(work, seconds, "two CPU cores", cpu_seconds, target, agreement)


def compare_without_graphs(work: str, score: Callable[[str], float]) -> dict[str, str]:
    seconds, accuracy = time_call(lambda: score("cuda"))
    with patch.object(CUDAGraphStep, "__call__", lambda self, indices: self.step(indices)):
        eager_seconds, eager_accuracy = time_call(lambda: score("cuda"))
    agreement = f"accuracy {accuracy:.3f}; without {eager_accuracy:.3f}"
    return make_ratio_row(work, seconds, "the GPU without CUDA graphs", eager_seconds, None, agreement)


def run_benchmarks() -> Rows:
    sweep, score = (
        "Figure 2 sweep, one fold of 4,978 × 1,582",
        partial(score_sweep, make_synthetic_features(5528, 1582)),
    )
    yield compare_with_cpu(sweep, score, 20)
    yield compare_without_graphs(sweep, score)
    yield compare_with_cpu(
        "dbn, one fold of 4,978 × 20,000", partial(score_default, make_synthetic_features(5528, 20_000)), None
    )
    if find_spec("learnergy"):
        for workload in (Workload(394, 6125, 2048, 20, 50), Workload(4978, 1582, 1024, 64, 10)):
            yield from benchmark_cd(sys.executable, workload, 3, "cuda")


if __name__ == "__main__":
    output_directory = Path(sys.argv[1]) if sys.argv[1:] else MEASURED
    torch.set_num_threads(2)
    with threadpool_limits(2):  # the GPU runs get the same two cores
        for row in run_benchmarks():
            store_rows("gpu", [row | {"card": torch.cuda.get_device_name()}], ("work", "against"), output_directory)
