"""Continuous targets, several corpora, auxiliary corpora, metadata columns, tuning, and the recorded command."""

import shlex

import numpy as np
import pandas as pd
import pytest
import soundfile
from helpers import SMALL, get_probabilities, make_rated_table
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier

from dbn_notebooks import DBNClassifier, InputError, evaluate, load_corpus, load_model, load_results, train
from dbn_notebooks.features.base import ExtractorTraits


def evaluate_table(corpus, systems="ridge", **options):
    return evaluate(corpus, systems, "table", jobs=1, **options)


@pytest.fixture
def ratings(table):
    """A table without labels, with a second numeric target that has gaps."""
    liking = 50 + 10 * table["x2"] + np.random.default_rng(1).normal(0, 3, len(table))
    return table.drop(columns="label").assign(Liking=liking.round(1).mask(table.index % 4 == 0))


@pytest.fixture
def corpora(tmp_path):
    """Three tables of one synthetic task. They differ in class spelling, classes, label column and rating scale."""
    table = make_rated_table(speakers=9)
    table["sex"] = np.where(table.index // 18 % 2, "f", "m")
    first, second, third = (table[table.index // 54 == index] for index in range(3))
    second = second.assign(label=second["label"].replace({"angry": "Anger"}), valence=25 * (second["valence"] - 1))
    third = third.assign(label=third["label"].replace({"happy": "bored"}))
    for name, rows in [("a", first), ("b c", second.rename(columns={"label": "mood"})), ("d", third)]:
        rows.drop(columns="activation").to_csv(tmp_path / f"{name}.csv", index=False)
    options = {"source": str(tmp_path / "b c.csv"), "columns": {"label": "mood"}, "scale": [0, 100]}
    return [str(tmp_path / "a.csv"), options, str(tmp_path / "d.csv")]


def test_user_regressor_equals_cross_val_predict_on_rated_rows(ratings):
    predictions = evaluate_table(ratings, Ridge(), target=["arousal", "liking"]).predictions
    assert list(predictions) == ["file", "speaker", "fold", "system", "seed", "target", "truth", "prediction"]
    for name, actual in predictions.groupby("target"):
        rated = ratings.dropna(subset=name)
        X, groups = rated.filter(regex="^x"), rated["speaker"]
        expected = cross_val_predict(Ridge(), X, rated[name], groups=groups, cv=LeaveOneGroupOut())
        np.testing.assert_allclose(actual["prediction"], expected, rtol=1e-4)
        assert actual["truth"].tolist() == rated[name].tolist() and actual["file"].tolist() == rated["file"].tolist()


def test_every_regression_system_learns(ratings, tmp_path):
    systems, overrides = ["static", "ridge", "forest", "dbn"], {"n_estimators": 20, "hidden_sizes": 16, "n_epochs": 20}
    options = {"target": ["valence", "Liking"], "overrides": overrides, "folds": 3, "out": tmp_path / "r"}
    results = evaluate_table(ratings, systems, **options)
    assert len(results.summary) == 8 and (results.summary["ccc"] > 0.5).all()
    assert "Liking" not in results.record.columns
    pd.testing.assert_frame_equal(load_results(tmp_path / "r").predictions, results.predictions)


def test_rows_without_any_target_are_left_out(ratings):
    results = evaluate_table(load_corpus(ratings, target="liking"))
    assert len(results.predictions) == 81 and "27 rows of corpus have no target value" in results.notes[0]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"target": "warmth"}, "no column 'warmth'"),
        ({}, {"target": "valence", "systems": "hard"}, "Unknown regression system 'hard'"),
        ({}, {"target": "valence", "systems": LogisticRegression()}, "not a scikit-learn regressor"),
        ({}, {"target": "valence", "labels_per_class": 3}, "--labels-per-class applies to classes"),
        (
            {"valence": lambda t: t["valence"].where(t["speaker"] == "s2")},
            {"target": ["valence", "activation"]},
            "Fold s2",
        ),
        ({"scaled": lambda t: 2 * t["valence"]}, {"target": "valence"}, "'scaled' encode the target valence"),
        ({"valence": lambda t: 1 + t.index // 18 / 2}, {"target": "valence", "per_speaker": True}, "speaker"),
        ({}, {"systems": Ridge()}, "not a scikit-learn classifier"),
        ({}, {"by": "accent"}, "no column 'accent'"),
        ({"system": "x"}, {"by": "system"}, "would replace a column of predictions.csv"),
        ({}, {"tune": {"penalty": [1]}}, "two or more different values"),
        ({}, {"tune": {"penalty": [1, -1]}}, "penalty must be"),
        ({}, {"tune": {"penalty": [1, 2]}, "overrides": {"penalty": 3}}, "both set and tuned"),
        ({}, {"tune": {"pretrain_epochs": [1, 2]}, "systems": "mlp"}, "belongs to none of the systems mlp"),
        ({}, {"tune": {"penalty": range(1, 300)}}, "limit is 256"),
        ({}, {"auxiliary": make_rated_table(seed=1), "systems": "forest"}, "--auxiliary has no effect on forest"),
        ({}, {"auxiliary": make_rated_table(seed=1).filter(regex="^(x|file|speaker)")}, "no labels or ratings"),
        ({}, {"auxiliary": make_rated_table(seed=1, width=8)}, r"different feature columns \(x8, x9\)"),
    ],
)
def test_error_names_invalid_option(table, change, options, message):
    with pytest.raises(InputError, match=message):
        evaluate_table(table.assign(**change), **options)


def test_pooled_corpora_match_classes_and_scales(corpora):
    results = evaluate_table(corpora, folds=3)
    assert results.classes == ["angry", "bored", "happy", "sad"] and "one corpus only" in results.notes[0]
    assert (results.predictions.groupby("fold")["corpus"].nunique() == 3).all()
    actual = results.ratings.set_index("file")["valence"]
    np.testing.assert_allclose(actual, make_rated_table(speakers=9).set_index("file")["valence"][actual.index])


def test_equal_speaker_names_in_pooled_corpora_are_different_people():
    tables = [make_rated_table(3, seed=seed).assign(file=lambda t, seed=seed: f"{seed}" + t["file"]) for seed in (0, 1)]
    results = evaluate_table(tables)
    assert results.predictions["speaker"].nunique() == len(results.record.folds) == 6
    assert evaluate_table(tables, distinct_speakers=True).record.folds["corpus/s0"].training_rows == 5 * 18
    assert "count as different people" in evaluate_table(tables, folds="corpus").notes[0]


def test_parts_of_one_corpus_share_their_speakers(corpora):
    corpus = load_corpus(corpora[0])
    with pytest.raises(InputError, match="s0, s1, s2 are on both sides"):
        evaluate_table([corpus[::2], corpus[1::2]], folds="corpus")


def test_corpus_without_shared_classes_is_refused(table):
    with pytest.raises(InputError, match="shares no class"):
        evaluate_table([table, make_rated_table(seed=1).assign(label=lambda t: "x" + t["label"])])


def test_corpus_folds_and_pairs_equal_separate_runs(corpora):
    results = evaluate_table(corpora, folds="corpus")
    assert results.classes == ["angry", "happy", "sad"] and len(results.score_pairs()) == 9
    held_out = evaluate_table([corpora[0], corpora[2]], test=corpora[1]).predictions
    np.testing.assert_array_equal(
        get_probabilities(results.predictions.query("fold == 'b c'")), get_probabilities(held_out)
    )

    pair = results.pairs.query("train_corpus == 'a' and corpus == 'd'")
    assert pair["p_sad"].tolist() == evaluate_table(corpora[0], test=corpora[2]).predictions["p_sad"].tolist()
    diagonal = results.pairs.query("train_corpus == 'a' and corpus == 'a'")
    assert diagonal["p_sad"].tolist() == evaluate_table(corpora[0]).predictions["p_sad"].tolist()


def test_auxiliary_corpus_helps_few_labels_and_is_not_tested():
    table = make_rated_table(speakers=16, width=40).drop(columns=["valence", "activation"])
    main, other = table[:72], table[72:].assign(label=lambda t: t["label"].replace({"angry": "Anger"}))
    alone = evaluate_table(main, labels_per_class=1)
    helped = evaluate_table(main, ["ridge", LogisticRegression()], labels_per_class=1, auxiliary=other)
    assert helped.scores["ridge"]["ua"] > alone.scores["ridge"]["ua"] + 0.05
    assert set(helped.predictions["file"]) == set(main["file"]) and "second tasks from" in helped.record.protocol
    assert "cannot use: LogisticRegression" in " ".join(helped.notes)


def test_metadata_columns_reach_predictions_and_change_none(table, tmp_path):
    annotated = table.assign(Group=np.where(table.index % 2, "01", "NA"), age=20 + table.index // 36)
    evaluate_table(annotated, by=["group", "age", "speaker"], out=tmp_path / "r")
    stored = load_results(tmp_path / "r")
    assert stored.record.by == ["Group", "age", "speaker"] and set(stored.predictions["age"]) == {"20", "21", "22"}
    assert stored.predictions["Group"].tolist() == annotated["Group"].tolist()
    np.testing.assert_array_equal(
        get_probabilities(stored.predictions), get_probabilities(evaluate_table(table).predictions)
    )


def test_tuned_fold_equals_run_with_its_chosen_value(table):
    grid = {"ridge.penalty": [1e-3, 1, 1e3], "n_neighbors": [1, 15]}
    results = evaluate_table(table, ["ridge", KNeighborsClassifier(), LogisticRegression()], tune=grid)
    assert [list(choice) for choice in results.details("KNeighborsClassifier", "tuned")] == [["n_neighbors"]] * 6
    assert results.details("LogisticRegression", "tuned") == []
    assert len({choice["ridge.penalty"] for choice in results.details("ridge", "tuned")}) > 1
    for fit in results.record.details["ridge"]:
        fixed = evaluate_table(table, overrides=fit.tuned).predictions
        actual, expected = (rows[rows["fold"] == fit.fold] for rows in (results.by_system["ridge"], fixed))
        np.testing.assert_array_equal(get_probabilities(actual), get_probabilities(expected))


def test_trained_model_is_tuned_and_needs_no_auxiliary_corpus(corpora, tmp_path):
    options = {"auxiliary": corpora[2], "tune": {"clip": [1e-3, 3]}, "overrides": SMALL, "by": "sex", "folds": 2}
    trained = train(corpora[:2], "dbn", "table", out=tmp_path / "m", jobs=1, **options)
    new_rows = pd.read_csv(corpora[2])
    (tmp_path / "d.csv").unlink()
    model = load_model(tmp_path / "m")
    pd.testing.assert_frame_equal(model.predict_table(new_rows), trained.predict_table(new_rows))
    assert "tuned to clip=3." in " ".join(model.info["notes"]) and "By sex" in " ".join(model.info["notes"])
    with pytest.raises(InputError, match="trained on speakers or recordings"):
        model.score(new_rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    "create_options",
    [
        lambda c: {"corpus": c, "folds": "corpus", "by": "sex", "no_vad": True},
        lambda c: {"corpus": c[1], "target": "valence", "auxiliary": [c[0], c[2]], "tune": {"penalty": [1e-2, 10]}},
        lambda c: {"corpus": c[0], "test": c[1], "unlabelled": c[2], "per_speaker": True, "seeds": [3, 4]},
        lambda c: {
            "corpus": c[0],
            "systems": "dbn",
            "auxiliary": c[1],
            "overrides": {"n_epochs": 2, "pretrain_epochs": 1},
            "tune": {"hidden_sizes": [(4,), (4, 3)], "clip": [None, 2.5]},
            "folds": "holdout",
        },
    ],
)
def test_recorded_command_repeats_run(dbn, corpora, tmp_path, create_options):
    expected = evaluate_table(**create_options(corpora), out=tmp_path / "python")
    status, _, error = dbn(*shlex.split(expected.record.command)[1:], "--jobs", 1, "--out", tmp_path / "shell")
    actual = load_results(tmp_path / "shell") if status == 0 else pytest.fail(error)
    assert (actual.record.run, actual.record.command) == (expected.record.run, expected.record.command)
    pd.testing.assert_frame_equal(actual.predictions, expected.predictions)


class BandEnergies:
    """A user's extractor that asks for one augmented copy of each recording."""

    traits = ExtractorTraits(copies_per_recording=1)

    def get_config(self):
        return {"bands": 8}

    def get_feature_names(self):
        return [f"band{index}" for index in range(8)]

    def extract_batch(self, waveforms):
        spectra = [np.abs(np.fft.rfft(waveform)) for waveform in waveforms]
        return np.log([[band.mean() + 1e-9 for band in np.array_split(spectrum, 8)] for spectrum in spectra])


def test_user_extractor_and_its_augmented_copies(voices):
    received = []

    class SpyingClassifier(DBNClassifier):
        def fit(self, X, y, altered=None):
            received.append({copy.tobytes() for copy in altered[:, 0]})
            return super().fit(X, y, altered=altered)

    corpus = load_corpus(voices, classes=["sad", "angry"])
    results = evaluate(corpus, ["static", SpyingClassifier(**SMALL)], BandEnergies(), folds=2, jobs=1)
    assert results.record.features == "BandEnergies" and results.record.command.startswith("#")
    assert results.record.augmented == ["SpyingClassifier"] and results.scores["static"]["ua"] > 0.7
    assert evaluate(corpus, "ridge", BandEnergies(), folds=2).record.augmented == ["ridge"]
    assert evaluate(corpus, "ridge", BandEnergies(), folds=2, overrides={"augment": False}).record.augmented == []
    assert [len(copies) for copies in received] == [12, 12] and not received[0] & received[1]


def test_model_with_user_extractor_predicts(voices):
    corpus = load_corpus(voices, classes=["sad", "angry"])
    predictions = train(corpus, "ridge", BandEnergies(), no_vad=True, folds=2, jobs=1).predict(
        voices / "wav/s1_sad_1.wav"
    )
    assert predictions["prediction"].tolist() == ["sad"]


@pytest.mark.parametrize("no_vad", [False, True])
def test_recordings_without_speech_are_kept_and_named(tmp_path, no_vad):
    rng, names = np.random.default_rng(0), [f"{index}.wav" for index in range(8)]
    for name in names:
        soundfile.write(tmp_path / name, rng.normal(0, 0.05, 8000), 16_000)
    table = pd.DataFrame({"file": names, "speaker": np.arange(8) // 4, "label": ["hiss", "hum"] * 4})
    table.to_csv(tmp_path / "manifest.csv", index=False)
    results = evaluate(tmp_path, "ridge", BandEnergies(), no_vad=no_vad, jobs=1)
    assert len(results.predictions) == 8 and results.record.no_vad == no_vad
    assert results.record.no_speech == ([] if no_vad else names)
    assert any("No speech was found in 8 of 8" in note for note in results.notes) != no_vad
