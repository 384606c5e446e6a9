"""Nothing about a fold's test rows may reach what is fitted, for any system or option."""

from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
from helpers import SMALL, get_probabilities, make_rated_table
from sklearn import model_selection
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.linear_model import Ridge

from dbn_notebooks import evaluate
from dbn_notebooks.evaluation.systems import REGRESSION_SYSTEMS, SYSTEMS

TABLE = make_rated_table().assign(split=lambda t: np.where(t["speaker"].isin(["s4", "s5"]), "test", "train"))
IS_TEST = TABLE["split"] == "test"
FEWER_TEST_ROWS = TABLE[~IS_TEST | (TABLE.index % 4 == 0)]
QUICK = {"forest.n_estimators": 10, "weights": (0, 1)} | SMALL
FEW_SYSTEMS = {"systems": ["ridge", "soft"], "overrides": SMALL}
REGRESSION = {
    "systems": [*REGRESSION_SYSTEMS, Ridge()],
    "target": ["valence", "activation"],
    "overrides": {"forest.n_estimators": 25} | SMALL,
}
TUNE = {"penalty": [0.01, 1, 100], "learning_rate": [0.001, 0.1]}


def create_other_corpus(table):
    """Other recordings of the same speakers, with the same labels, followed by those of three new speakers."""
    strangers = make_rated_table(speakers=3, seed=1).assign(speaker=lambda t: "new " + t["speaker"])
    other = pd.concat([table.drop(columns="split").assign(x0=table["x0"] + 1), strangers], ignore_index=True)
    return other.assign(file=[f"other{index}.wav" for index in other.index])


def split_table(table):
    return [table[table["split"] == part] for part in ("train", "test")]


PROTOCOLS = {  # the arguments of `evaluate` for a table
    "default": lambda t: {},
    "xia2015": lambda t: {"recipe": "xia2015"},
    "brueckner2012": lambda t: {"recipe": "brueckner2012", "overrides": QUICK | {"batch_size": 16}},
    "early stopping": lambda t: {"overrides": QUICK | {"projection": 4, "patience": 1, "backend": "ridge"}},
    "development": lambda t: {"development": True},
    "few labels": lambda t: {"labels_per_class": 12},
    "cut": lambda t: {"corpus": t.assign(label=t["valence"]), "cut": True},
    "unlabelled": lambda t: {"unlabelled": create_other_corpus(t)},
    "cross-corpus": lambda t: dict(zip(["corpus", "test"], split_table(t))),
    "regression": lambda t: REGRESSION | {"development": True},
    "auxiliary": lambda t: {"auxiliary": create_other_corpus(t)},
    "auxiliary regression": lambda t: REGRESSION | {"auxiliary": [create_other_corpus(t), t]},
    "tune": lambda t: FEW_SYSTEMS | {"tune": TUNE, "auxiliary": create_other_corpus(t)},
    "tune regression": lambda t: REGRESSION | {"systems": ["ridge", "dbn"], "overrides": SMALL, "tune": TUNE},
    "several corpora": lambda t: FEW_SYSTEMS | {"corpus": [t[t.index % 2 == 0], t[t.index % 2 == 1]]},
    "by": lambda t: FEW_SYSTEMS | {"corpus": t.assign(mood=t["label"]), "by": "mood"},
    "per speaker": lambda t: FEW_SYSTEMS | {"per_speaker": True, "tune": TUNE},
    "per speaker regression": lambda t: REGRESSION | {"per_speaker": True},
}


def predict(table, protocol):
    arguments = {"corpus": table, "systems": list(SYSTEMS), "overrides": QUICK} | PROTOCOLS[protocol](table)
    predictions = evaluate(**arguments, features="table", jobs=1).predictions
    return predictions.set_index(list(predictions.filter(items=["system", "file", "target"])))


def rotate_test_labels(table):
    changed = table.copy()
    for name in ("label", "valence", "activation"):
        changed.loc[IS_TEST, name] = np.roll(table[name][IS_TEST], 1)
    return changed


QUICK_PROTOCOLS = {"default", "regression", "auxiliary", "several corpora", "by", "per speaker"}


@pytest.mark.parametrize(
    "protocol", [name if name in QUICK_PROTOCOLS else pytest.param(name, marks=pytest.mark.slow) for name in PROTOCOLS]
)
def test_test_rows_do_not_change_predictions(protocol):
    before, after = predict(TABLE, protocol), predict(rotate_test_labels(TABLE), protocol)
    assert (before["truth"] != after["truth"]).any()
    outputs = list(before.filter(regex="^p_|^prediction$"))
    pd.testing.assert_frame_equal(before[outputs], after[outputs], check_exact=True)

    fewer = predict(FEWER_TEST_ROWS, protocol)[outputs].select_dtypes(float)
    difference = (fewer - before.loc[fewer.index, fewer.columns]).abs().max(axis=None)
    if protocol.startswith("per speaker"):  # the one protocol that reads other test features: the check can fail
        assert difference > 0.01
    else:
        assert difference < 1e-4


def test_held_out_corpus_labels_do_not_change_predictions():
    before, after = (
        evaluate(split_table(table), features="table", folds="corpus", jobs=1, **FEW_SYSTEMS)
        for table in (TABLE, rotate_test_labels(TABLE))
    )
    is_held_out = before.predictions["fold"] == "corpus-2"
    is_held_out_pair = (before.pairs["train_corpus"] == "corpus") & (before.pairs["corpus"] == "corpus-2")
    for first, second, mask in [
        (before.predictions, after.predictions, is_held_out),
        (before.pairs, after.pairs, is_held_out_pair),
    ]:
        np.testing.assert_array_equal(get_probabilities(first[mask]), get_probabilities(second[mask]))
        assert (
            mask.sum() == 2 * IS_TEST.sum()
            and (get_probabilities(first[~mask]) != get_probabilities(second[~mask])).any()
        )


class RecordingClassifier(ClassifierMixin, BaseEstimator):
    """Records the integer part of the first feature of the rows that it is fitted on and that it predicts."""

    calls: ClassVar[list] = []

    def __init__(self, setting=0):
        self.setting = setting

    def fit(self, X, y, unlabelled=None, auxiliary=()):
        self.classes_ = np.unique(y)
        self.inputs_ = {
            "train": X[:, 0],
            "unlabelled": np.zeros(0) if unlabelled is None else unlabelled[:, 0],
            "auxiliary": np.concatenate([np.zeros(0), *(task.X[:, 0] for task in auxiliary)]),
        }
        return self

    def predict(self, X):
        self.calls.append({name: set(np.floor(values)) for name, values in (self.inputs_ | {"test": X[:, 0]}).items()})
        return np.full(len(X), self.classes_[0])


@pytest.fixture
def calls():
    RecordingClassifier.calls.clear()
    return RecordingClassifier.calls


def create_marked_table(voices, names, seed):
    """Six rows for each voice, under the given speaker names. The integer part of `x0` is the voice."""
    table = make_rated_table(len(voices), 6, seed=seed)
    marks = np.repeat(voices, 6) + np.random.default_rng(seed).uniform(0.1, 0.9, len(table))
    return table.assign(x0=marks, speaker=np.repeat(names, 6), file=f"{seed}-" + table["file"])


def test_no_held_out_voice_reaches_an_outer_or_inner_fit(calls):
    main = create_marked_table([0, 1, 2, 3], ["a", "b", "c", "04"], seed=0)
    other = create_marked_table([0, 1, 3, 9], ["A", "renamed", "4", "stranger"], seed=1)
    features = list(main.filter(regex="^x"))
    other.loc[6, features] = main.loc[6, features]  # the only evidence that "renamed" is "b"
    options = {"auxiliary": other, "unlabelled": other, "tune": {"setting": [0, 1]}}
    results = evaluate(main, RecordingClassifier(), "table", jobs=1, **options)
    assert len(calls) >= 4 * (1 + 2 * 3) and "auxiliary recordings are left out" in " ".join(results.notes)
    for call in calls:
        assert not call["test"] & (call["train"] | call["auxiliary"] | call["unlabelled"])
        assert call["auxiliary"] == call["unlabelled"] == {9} | (call["train"] & {0, 1, 3})


@pytest.mark.parametrize("folds", ["speaker", "holdout", 3])
def test_equal_names_in_pooled_corpora_never_cross_a_fold(calls, folds):
    corpora = [create_marked_table(range(5), list("abcde"), seed) for seed in (0, 1)]
    evaluate(corpora, RecordingClassifier(), "table", folds=folds, jobs=1)
    assert calls and not any(call["test"] & call["train"] for call in calls)


def test_test_corpus_speakers_stay_out_of_auxiliary_data(calls):
    main, test = create_marked_table([0, 1], ["a", "b"], 0), create_marked_table([2], ["c"], 1)
    evaluate(main, RecordingClassifier(), "table", test=test, auxiliary=create_marked_table([2, 3], ["c", "d"], 2))
    assert calls[0]["auxiliary"] == {3}


@pytest.mark.slow
def test_shuffled_labels_score_at_chance():
    table = make_rated_table(speakers=6, rows_per_speaker=150, width=30)
    actual = evaluate(table, list(SYSTEMS), "table", folds=2, overrides=QUICK, jobs=1).summary["ua"]
    table["label"] = np.random.default_rng(0).permutation(table["label"].to_numpy())
    shuffled = evaluate(table, list(SYSTEMS), "table", folds=2, overrides=QUICK, jobs=1).summary["ua"]
    assert (actual > 0.5).all() and ((shuffled - 1 / 3).abs() < 3.5 * np.sqrt(2 / 9 / 900)).all()


@pytest.mark.parametrize("system", ["dbn", "dbn+pred", "soft-tuned"])
def test_inner_splits_hold_out_speakers(monkeypatch, system):
    group_counts = []

    class SpyingSplitter(model_selection.StratifiedGroupKFold):
        def split(self, X, y, groups):
            group_counts.append(len(set(groups)))
            return super().split(X, y, groups)

    monkeypatch.setattr(model_selection, "StratifiedGroupKFold", SpyingSplitter)
    evaluate(TABLE, system, "table", overrides=SMALL | {"patience": 1}, jobs=1)
    assert group_counts and max(group_counts) == 4  # the training speakers; without groups, each row would be one
