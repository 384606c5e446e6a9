"""Speaker adaptation on synthetic features whose speakers have large offsets."""

import numpy as np
import pandas as pd
import pytest

from dbn_notebooks import InputError, evaluate, load_model, train
from dbn_notebooks.inference.adaptation import SpeakerAdapter, check_speaker_labels

CLASSES = np.array(["angry", "happy", "neutral", "sad"])


def create_table(speaker_count=40, recordings_per_speaker=60):
    rng, row_count = np.random.default_rng(0), speaker_count * recordings_per_speaker
    speakers, y = np.arange(row_count) // recordings_per_speaker, np.arange(row_count) % 4
    causes = np.c_[2.0 * np.eye(4)[y], rng.normal(size=row_count)]
    X = np.tile(causes + rng.normal(0, 0.9, (speaker_count, 5))[speakers], 4) + rng.normal(size=(row_count, 20))
    rows = {"file": [f"r{index}.wav" for index in range(row_count)], "speaker": speakers, "label": CLASSES[y]}
    return pd.DataFrame(rows | {"valence": (3 + 0.4 * causes[:, 4]).clip(1, 5)}).join(pd.DataFrame(X).add_prefix("x"))


TABLE = create_table()
TRAINING, HELD_OUT = TABLE[TABLE["speaker"] < 16], TABLE[TABLE["speaker"] >= 16]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A plain model, and a per-speaker model that was saved and read back."""
    directory = tmp_path_factory.mktemp("per-speaker")
    train(TRAINING, "ridge", "table", folds=2, per_speaker=True, jobs=1, out=directory)
    return train(TRAINING, "ridge", "table", folds=2, jobs=1), load_model(directory)


def measure_gain(models, select_enrolment, select_test):
    """Return the points of accuracy that enrolment adds, over the held-out speakers."""
    gains = []
    for speaker, rows in HELD_OUT.groupby("speaker"):
        test = select_test(rows, CLASSES[speaker % 4])
        adapted = models[1].predict_table(test, enrol=select_enrolment(rows, test))["prediction"]
        plain, truth = models[0].predict_table(test)["prediction"], test["label"].to_numpy()
        gains.append(100 * ((adapted == truth).mean() - (plain == truth).mean()))
    return np.mean(gains)


@pytest.mark.parametrize(
    ("select_test", "min_gain"),
    [
        (lambda rows, label: rows, 10),
        (lambda rows, label: rows[rows["label"] == label], -2),
        (lambda rows, label: pd.concat([rows[rows["label"] == label], rows[rows["label"] != label][:4]]), -2),
        (lambda rows, label: rows.sample(5, random_state=rows.index[0]), -2),
    ],
    ids=["balanced", "one class", "80% of one class", "five recordings"],
)
def test_unlabelled_adaptation_helps_when_balanced_and_is_safe_otherwise(models, select_test, min_gain):
    assert measure_gain(models, lambda rows, test: test.drop(columns="label"), select_test) > min_gain


def test_three_labelled_neutral_recordings_help(models):
    assert measure_gain(models, lambda rows, test: rows[2:12:4], lambda rows, label: rows[12:]) > 5


def test_score_adapts_each_speaker_as_enrolment_does(models):
    rows = HELD_OUT[:60]
    scored = models[1].score(HELD_OUT[:120], jobs=1)
    enrolled = models[1].predict_table(rows, enrol=rows.drop(columns="label"))
    np.testing.assert_allclose(scored.predictions["p_sad"][:60], enrolled["p_sad"], atol=1e-5)
    assert "per-speaker" in scored.info["protocol"]


@pytest.mark.parametrize(
    ("enrol", "message"),
    [
        (None, "trained with --per-speaker"),
        (HELD_OUT[:2].drop(columns="label"), "3 or more recordings without labels; got 2"),
        (HELD_OUT[:90], "one speaker, and its table has 16, 17"),
        (HELD_OUT[:3].assign(label="bored"), "labels bored; the model's are angry"),
        (HELD_OUT[:3].assign(x0=[1, np.nan, 2]), "r961.wav: column x0 is not a finite number"),
    ],
)
def test_unusable_enrolment_is_refused(models, enrol, message):
    with pytest.raises(InputError, match=message):
        models[1].predict_table(HELD_OUT[:5], enrol=enrol)


def test_ratings_are_adapted_too():
    model = train(TRAINING, "ridge", "table", target="valence", folds=2, per_speaker=True, jobs=1)
    plain = train(TRAINING, "ridge", "table", target="valence", folds=2, jobs=1)
    errors = []
    for _, rows in HELD_OUT.groupby("speaker"):
        predictions = [
            plain.predict_table(rows[10:]),
            model.predict_table(rows[10:], enrol=rows[:10]),
            model.predict_table(rows[10:], enrol=rows.drop(columns=["label", "valence"])),
        ]
        errors.append([np.abs(table["valence"] - rows["valence"][10:].to_numpy()).mean() for table in predictions])
    plain_error, labelled_error, unlabelled_error = np.mean(errors, axis=0)
    assert labelled_error < 0.85 * plain_error and unlabelled_error < 0.95 * plain_error


def test_label_that_belongs_to_the_speaker_is_refused():
    one_class_each = TRAINING[TRAINING["label"] == CLASSES[TRAINING["speaker"] % 4]]
    with pytest.raises(InputError, match="belongs to the speaker: 0%"):
        evaluate(one_class_each, "ridge", "table", per_speaker=True, jobs=1)
    speakers = TRAINING["speaker"].to_numpy()
    with pytest.raises(InputError, match="belongs to the speaker"):
        check_speaker_labels(np.c_[TRAINING["valence"], speakers + 0.1 * TRAINING["x0"]], speakers)
    with pytest.raises(InputError, match="belongs to the speaker"):
        check_speaker_labels(np.arange(10) % 2, np.arange(10))


def test_offset_depends_only_on_the_rows_of_its_speaker():
    X, y, speakers = TABLE.filter(regex="^x").to_numpy(), np.arange(len(TABLE)) % 4, TABLE["speaker"].to_numpy()
    adapter = SpeakerAdapter.fit(X[speakers < 16], y[speakers < 16], speakers[speakers < 16])
    together = adapter.estimate_offsets(X, speakers, np.where(speakers < 16, y, -1))[speakers == 20]
    np.testing.assert_array_equal(together, adapter.estimate_offsets(X[speakers == 20], speakers[speakers == 20]))
    assert np.abs(together).max() > 0.5
