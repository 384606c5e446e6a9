"""Each hand-written training optimisation against its library, in seconds: `optimisations.py [adamw] [sgd] [svm]`."""

import subprocess
import sys
import warnings
from collections.abc import Callable
from unittest.mock import patch

import numpy as np
from common import make_synthetic_features, store_rows, time_call
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import SVC, LinearSVC

from dbn_notebooks import DBNClassifier
from dbn_notebooks.models import lazy_sgd
from dbn_notebooks.models.fine_tuning import Dense
from dbn_notebooks.models.svm import fit_pairwise_admm


def record_seconds(work: str, variant: str, seconds: float, check: str = "") -> None:
    row = {"work": work, "variant": variant, "seconds": round(seconds, 2), "check": check}
    store_rows("optimisations", [row], ("work", "variant"))


def measure_adamw() -> None:
    """The first use of `torch.optim.AdamW` in a process, beside the fit that it would be added to."""
    code = (
        "import time, torch; start = time.perf_counter(); w = torch.zeros(1, requires_grad=True); w.grad = w.detach();"
        " torch.optim.AdamW([w], fused=True).step(); print(time.perf_counter() - start)"
    )
    X, y, _ = make_synthetic_features(480, 1582)
    work = "First default fit in a process, 480 × 1,582"
    seconds = time_call(lambda: DBNClassifier(device="cpu", random_state=0).fit(X, y))[0]
    record_seconds(work, "functional AdamW", seconds)
    first_use = float(subprocess.check_output([sys.executable, "-c", code]))
    record_seconds(work, "the same plus the first use of torch.optim.AdamW", seconds + first_use)


def measure_sgd() -> None:
    """Fine-tuning with every lazy layer, and with each replaced by the next simpler one."""
    X, y, _ = make_synthetic_features(394, 6125, classes=2)
    replacements: dict[str, dict[str, Callable[..., Dense]]] = {
        "all layers": {"Dense": Dense},
        "without BufferedDense": {"BufferedDense": Dense},
        "without GramDense": {"GramDense": lambda W, c, *_: lazy_sgd.BufferedDense(W, c)},
    }
    options = {"hidden_sizes": (2048, 2048), "pretrain_epochs": 0, "patience": None, "device": "cpu", "random_state": 0}
    model = DBNClassifier.from_recipe("brueckner2012", n_epochs=2, **options)
    for variant, classes in replacements.items():
        with patch.multiple(lazy_sgd, **classes):
            record_seconds(
                "brueckner2012, 394 × 6,125, 2 × 2,048, 2 epochs", variant, time_call(lambda: model.fit(X, y))[0]
            )


def measure_svm() -> None:
    """One pair of overlapping classes. The check is the SVM's objective, so lower is better."""
    X, y, _ = make_synthetic_features(3000, 256, classes=2)

    def fit_admm() -> tuple[np.ndarray, np.ndarray]:
        return fit_pairwise_admm(X, y, np.ones(len(y)), [(0, 1)], "cpu")

    def fit_libsvm() -> tuple[np.ndarray, np.ndarray]:
        svm = SVC(kernel="precomputed", max_iter=10**7).fit(X @ X.T, y)
        return svm.dual_coef_ @ X[svm.support_], svm.intercept_

    def fit_liblinear() -> tuple[np.ndarray, np.ndarray]:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            svm = LinearSVC(loss="hinge", random_state=0).fit(X, y)
        return svm.coef_, svm.intercept_

    for variant, fit in {"ADMM": fit_admm, "liblinear": fit_liblinear, "libsvm": fit_libsvm}.items():
        seconds, (w, b) = time_call(fit)
        objective = np.square(w).sum() / 2 + np.maximum(0, 1 - (2 * y - 1) * (X @ w.ravel() + b)).sum()
        record_seconds("SVM, 3,000 × 256, two classes", variant, seconds, f"objective {objective:.1f}")


MEASUREMENTS = {"adamw": measure_adamw, "sgd": measure_sgd, "svm": measure_svm}

if __name__ == "__main__":
    for name in sys.argv[1:] or MEASUREMENTS:
        MEASUREMENTS[name]()
