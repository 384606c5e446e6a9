"""UA of `dbn` when it is trained on a clean corpus and tested on degraded recordings of held-out speakers.

Usage: python benchmarks/mismatch.py CORPUS... [--features NAME]... [--condition PREFIX]... [--count N]

Five speaker-independent folds are trained, with and without augmented copies. About N recordings, balanced over the
classes, are degraded in each way of `degradations.py`, and predicted by the fold that held their speaker out. A
recording in which no speech is found counts as an error. The rows go to nbs/guides/measured/mismatch.csv.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import soundfile
from common import store_rows
from degradations import create_conditions
from sklearn.metrics import recall_score
from sklearn.model_selection import GroupKFold

from dbn_notebooks import Corpus, DBNClassifier, load_corpus
from dbn_notebooks.audio.decoding import SAMPLE_RATE, Recording, iter_windows
from dbn_notebooks.data.loading import get_recordings
from dbn_notebooks.features.extraction import extract_cached, extract_corpus_matrix
from dbn_notebooks.features.pipeline import DEFAULT_FEATURES, FeatureMatrix, FeaturePipeline, create_pipeline
from dbn_notebooks.utils.parallel import Workers


def select_test_rows(corpus: Corpus, count: int) -> np.ndarray:
    """Return the indices of about `count` rows, equally many of each class. A larger count extends a smaller one."""
    shuffled = corpus.table["label"].reset_index(drop=True).sample(frac=1, random_state=0)
    return np.sort(shuffled.groupby(shuffled).head(count // shuffled.nunique()).index)


def extract_conditions(
    corpus: Corpus, rows: np.ndarray, pipeline: FeaturePipeline, workers: Workers, prefixes: tuple[str, ...] = ("",)
) -> dict[tuple[str, bool], FeatureMatrix]:
    """Return the features of `rows` in each condition, keyed by its name and whether the defaults anticipate it."""
    recordings = get_recordings(corpus)
    talkers = [next(iter_windows(recording)) for recording in recordings[:: len(recordings) // 40]]
    waveforms = {row: next(iter_windows(recordings[row])) for row in rows}
    matrices = {("clean", True): extract_cached([recordings[row] for row in rows], pipeline, workers)}
    with tempfile.TemporaryDirectory() as directory:
        for name, (is_anticipated, degrade) in create_conditions(talkers).items():
            if not name.startswith(prefixes):
                continue
            paths = [Path(directory, f"{row}.wav") for row in rows]
            for row, path in zip(rows, paths):
                samples = degrade(waveforms[row], np.random.default_rng(row))
                soundfile.write(path, samples / max(1, np.abs(samples).max()), SAMPLE_RATE)
            matrices[name, is_anticipated] = extract_cached([Recording(path) for path in paths], pipeline, workers)
    return matrices


def predict_held_out(
    corpus: Corpus, training: FeatureMatrix, rows: np.ndarray, tests: list[FeatureMatrix]
) -> np.ndarray:
    """Return the predicted labels, of shape (n_tests, n_rows); empty where no speech was found."""
    labels, speakers = corpus.table["label"].to_numpy(), corpus.table["speaker"].to_numpy()
    predictions = np.full((len(tests), len(rows)), "", object)
    for train, test in GroupKFold(5).split(training.X, groups=speakers):
        copies = None if training.augmented is None else training.augmented[train]
        model = DBNClassifier(random_state=0)
        model.fit(training.X[train], labels[train], groups=speakers[train], altered=copies)
        for predicted, matrix in zip(predictions, tests):
            is_selected = np.isin(rows, test) & matrix.has_speech
            if is_selected.any():
                predicted[is_selected] = model.predict(matrix.X[is_selected])
    return predictions


def measure_mismatch(
    corpus: Corpus, pipeline: FeaturePipeline, count: int, workers: Workers, prefixes: tuple[str, ...]
) -> list[dict[str, object]]:
    """Return one row of the table for clean audio, and one for each condition that starts with one of `prefixes`."""
    rows, training = select_test_rows(corpus, count), extract_corpus_matrix(corpus, pipeline, workers, augment=True)
    tests, truth = extract_conditions(corpus, rows, pipeline, workers, prefixes), corpus.table["label"].to_numpy()[rows]
    default, unaugmented = (
        [
            f"{100 * recall_score(truth, predicted, labels=np.unique(truth), average='macro'):.1f}"
            for predicted in predict_held_out(corpus, matrix, rows, list(tests.values()))
        ]
        for matrix in (training, replace(training, augmented=None))
    )
    return [
        {
            "corpus": corpus.name,
            "features": pipeline.name,
            "condition": name,
            "anticipated": "yes" if is_anticipated else "no",
            "recordings": len(rows),
            "no speech": int((~matrix.has_speech).sum()),
            "UA": default[index],
            "UA without augmentation": unaugmented[index],
        }
        for index, ((name, is_anticipated), matrix) in enumerate(tests.items())
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpora", nargs="+")
    parser.add_argument("--features", action="append")
    parser.add_argument("--condition", action="append", help="the start of a condition's name; by default all")
    parser.add_argument("--count", type=int, default=168, help="test recordings in each condition")
    parser.add_argument("--jobs", type=int)
    arguments = parser.parse_args()
    workers, prefixes = Workers(arguments.jobs), tuple(arguments.condition or [""])
    for corpus in map(load_corpus, arguments.corpora):
        for name in arguments.features or [DEFAULT_FEATURES, "whisper-base@padded", "is10"]:
            rows = measure_mismatch(corpus, create_pipeline(name), arguments.count, workers, prefixes)
            store_rows("mismatch", rows, ("corpus", "features", "condition"))


if __name__ == "__main__":
    main()
