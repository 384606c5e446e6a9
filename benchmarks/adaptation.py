"""UA with and without speaker adaptation, for test speakers whose recordings have different mixes of classes.

    python benchmarks/adaptation.py EMODB EMOTALE RAVDESS

A corpus is a directory, a manifest or a feature table, and needs a class `neutral`. Each of six folds trains one system
on plain features, one on features standardised by speaker, and one on the features of `SpeakerAdapter`. All three then
predict the same sets of a held-out speaker's recordings.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import clone
from sklearn.base import BaseEstimator
from sklearn.metrics import balanced_accuracy_score

from dbn_notebooks import DBNClassifier, extract_features, load_corpus
from dbn_notebooks.inference.adaptation import SpeakerAdapter
from dbn_notebooks.models.linear import LinearClassifier
from dbn_notebooks.models.preprocessing import Scaler

FOLD_COUNT, DRAW_COUNT = 6, 10
SYSTEMS = {"ridge": LinearClassifier("ridge", clip=3.0), "dbn": DBNClassifier(random_state=0)}
OUTPUT_PATH = Path(__file__).parents[1] / "nbs/guides/measured/adaptation.csv"


def draw_sets(y: np.ndarray, neutral: int, rng: np.random.Generator) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield a condition, the enrolment rows and the test rows, as indices into one speaker's labels `y`."""
    indices = np.arange(len(y))
    yield "all, balanced", indices, indices
    for _ in range(DRAW_COUNT):
        rows = rng.choice(indices, 5, replace=False)
        yield "five at random", rows, rows
    for label in np.flatnonzero(np.bincount(y) >= 4):
        own, others = indices[y == label], rng.permutation(indices[y != label])
        for condition, other_count in [("half", len(own)), ("80%", round(len(own) / 4)), ("all", 0)]:
            rows = np.r_[own, others[:other_count]]
            yield f"{condition} of one class", rows, rows
    for _ in range(DRAW_COUNT if (y == neutral).sum() > 3 else 0):
        rows = rng.choice(indices[y == neutral], 3, replace=False)
        yield "three labelled neutral", rows, np.setdiff1d(indices, rows)


def standardize(enrolment: np.ndarray, X: np.ndarray) -> np.ndarray:
    return Scaler().fit(enrolment).transform(X)


def predict_fold(
    system: BaseEstimator, X: np.ndarray, y: np.ndarray, speakers: np.ndarray, is_test: np.ndarray, neutral: int
) -> Iterator[pd.DataFrame]:
    """Yield the truth and each method's predictions for every set of the test speakers."""
    train_X, train_y, train_speakers = X[~is_test], y[~is_test], speakers[~is_test]
    adapter, standardized = SpeakerAdapter.fit(train_X, train_y, train_speakers), train_X.copy()
    for speaker in np.unique(train_speakers):
        is_own = train_speakers == speaker
        standardized[is_own] = standardize(train_X[is_own], train_X[is_own])
    adapted = train_X - adapter.estimate_offsets(train_X, train_speakers, train_y)
    plain_model, standardized_model, adapted_model = (
        clone(system).fit(Z, train_y) for Z in (train_X, standardized, adapted)
    )
    for speaker in np.unique(speakers[is_test]):
        own_X, own_y = X[speakers == speaker], y[speakers == speaker]
        plain_labels = plain_model.predict(own_X)
        for condition, enrolment, test in draw_sets(own_y, neutral, np.random.default_rng(speaker)):
            labels = own_y[enrolment] if "labelled" in condition else np.full(len(enrolment), -1)
            profile = adapter.enrol_speaker(own_X[enrolment], labels)
            predictions = {
                "none": plain_labels[test],
                "standardised": standardized_model.predict(standardize(own_X[enrolment], own_X[test])),
                "adapted": adapted_model.predict(profile.transform(own_X[test])),
            }
            yield pd.DataFrame({"recordings": condition, "truth": own_y[test], **predictions})


def measure_corpus(system: BaseEstimator, X: np.ndarray, rows: pd.DataFrame) -> pd.DataFrame:
    """Return the UA in percent of each method (columns) in each condition (rows)."""
    (y, classes), speakers = pd.factorize(rows["label"]), pd.factorize(rows["speaker"], sort=True)[0]
    folds = [speakers % FOLD_COUNT == fold for fold in range(FOLD_COUNT)]
    table = pd.concat(
        part for fold in folds for part in predict_fold(system, X, y, speakers, fold, classes.get_loc("neutral"))
    )
    return table.groupby("recordings", sort=False).apply(
        lambda group: group.drop(columns="truth").apply(
            lambda labels: 100 * balanced_accuracy_score(group["truth"], labels)
        )
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", nargs="+")
    parser.add_argument("--features", default="whisper-base@padded")
    parser.add_argument("--no-vad", action="store_true")
    parser.add_argument("--system", choices=SYSTEMS, default="ridge")
    parser.add_argument("--out", type=Path, default=OUTPUT_PATH)
    arguments = parser.parse_args()
    tables = {}
    for corpus in map(load_corpus, arguments.corpora):
        X = extract_features(corpus, arguments.features, no_vad=arguments.no_vad).to_numpy()
        tables[corpus.name] = measure_corpus(SYSTEMS[arguments.system], X, corpus.table)
    tables["mean"] = sum(tables.values()) / len(tables)
    table = (
        pd.concat(tables, names=["corpus"])
        .round(1)
        .assign(features=arguments.features, no_vad=arguments.no_vad, system=arguments.system)
    )
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(arguments.out)
    print(table.to_string())


if __name__ == "__main__":
    main()
