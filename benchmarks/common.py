"""What the benchmarks share: synthetic features, timing, and storage of the measured tables."""

import csv
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).parents[1]
MEASURED = ROOT / "nbs" / "guides" / "measured"
DBN, EMODB = str(Path(sys.executable).with_name("dbn")), os.environ.get("DBN_EMODB", "emodb")


def make_synthetic_features(
    rows: int, width: int, classes: int = 4
) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    """Standardised, correlated features with overlapping classes, and two ratings."""
    rng = np.random.default_rng(0)
    causes = rng.standard_normal((rows, 60), np.float32)
    X = causes @ rng.standard_normal((60, width), np.float32) / np.float32(8)
    X += rng.standard_normal((rows, width), np.float32)
    X /= X.std(0)
    y = (causes[:, :classes] + 0.7 * rng.standard_normal((rows, classes))).argmax(1)
    return X, y, {"valence": 3 + 2 * np.tanh(causes[:, 0]), "activation": 3 + 2 * np.tanh(causes[:, 1])}


def time_call(function: Callable[[], Any], repeats: int = 1) -> tuple[float, Any]:
    """The shortest time of `repeats` calls, and the last result."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return min(times), result


def time_command(*argv: Any, cache: Path | None = None, repeats: int = 1) -> tuple[float, str]:
    """Time a whole command, each time in an empty directory."""
    env = os.environ | ({"DBN_CACHE": str(cache)} if cache else {})

    def run_command() -> str:
        with tempfile.TemporaryDirectory() as directory:
            process = subprocess.run(list(map(str, argv)), env=env, cwd=directory, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr[-2000:]
        return process.stdout + process.stderr

    return time_call(run_command, repeats)


def store_rows(name: str, rows: list[dict[str, Any]], keys: tuple[str, ...], directory: Path = MEASURED) -> None:
    """Print rows, and put them into a measured table in place of those with the same keys."""
    path, stored_rows = directory / f"{name}.csv", []
    if path.exists():
        stored_rows = list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))
    merged = {tuple(str(row[key]) for key in keys): row for row in [*stored_rows, *rows]}
    directory.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(merged.values())
    for row in rows:
        print(*row.values(), sep=" | ", flush=True)


def make_ratio_row(
    work: str, ours: float, against: str, theirs: float, target: float | None, check: str
) -> dict[str, Any]:
    """A line of the speed table. A `target` below 1 allows us to be that much slower than a limit."""
    return {
        "work": work,
        "ours (s)": f"{ours:.2f}",
        "against": against,
        "theirs (s)": f"{theirs:.2f}",
        "speed-up": f"{theirs / ours:.2f}",
        "target": f"{target:.2f}" if target else "",
        "met": ("yes" if theirs / ours >= target else "no") if target else "",
        "agreement": check,
    }


def compute_reconstruction_error(X: np.ndarray, W: np.ndarray, b: np.ndarray, c: np.ndarray) -> float:
    """The squared reconstruction error of a Gaussian-binary RBM, whoever trained it."""
    return float(np.mean((X - b - 1 / (1 + np.exp(-X @ W - c)) @ W.T) ** 2))
