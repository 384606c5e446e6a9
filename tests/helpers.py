"""Small synthetic inputs that several test files share."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

DBN = str(Path(sys.executable).with_name("dbn"))
ROOT = Path(__file__).parents[1]
PHONE_WIDTH = 390
SMALL = {"hidden_sizes": (12,), "n_epochs": 3, "pretrain_epochs": 2}
SMALL_FLAGS = ["--set", "hidden_sizes=12", "--set", "n_epochs=3", "--set", "pretrain_epochs=2"]


def make_rated_table(speakers=6, rows_per_speaker=18, width=10, seed=0):
    """A feature table whose three classes overlap, with speaker offsets and ratings."""
    rng = np.random.default_rng(seed)
    speaker, y = np.arange(speakers * rows_per_speaker) // rows_per_speaker, np.arange(speakers * rows_per_speaker) % 3
    X = rng.normal(size=(len(y), width)) + 0.8 * rng.normal(size=(3, width))[y]
    X += 0.5 * rng.normal(size=(speakers, width))[speaker]
    columns = {
        "file": [f"r{index}.wav" for index in range(len(y))],
        "speaker": [f"s{number}" for number in speaker],
        "label": np.array(["angry", "happy", "sad"])[y],
        "valence": (3 + 2 * np.tanh(X[:, 0] / 2)).round(2),
        "activation": (3 + 2 * np.tanh(X[:, 1] / 2)).round(2),
    }
    return pd.concat([pd.DataFrame(columns), pd.DataFrame(X.round(4)).add_prefix("x")], axis=1)


def make_tone(rate=16_000, seconds=1.0, pitch=150.0):
    """A vowel-like tone that is the same waveform at any rate."""
    t = np.arange(round(rate * seconds)) / rate
    phase = 2 * np.pi * pitch * (t + 0.01 * np.sin(2 * np.pi * t))
    return 0.2 * sum(np.sin(k * phase) / k for k in range(1, 12)) * (0.7 + 0.3 * np.sin(5 * t))


def write_audio(path, samples=None, rate=16_000, **options):
    import soundfile

    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, make_tone(rate) if samples is None else samples, rate, **options)
    return path


def get_probabilities(predictions):
    return predictions.filter(regex="^p_").to_numpy()


def find_browser(*names):
    """The path of the first of these programs that is on the PATH. Skips the test if there is none."""
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"{names[0]} is not on the PATH")
