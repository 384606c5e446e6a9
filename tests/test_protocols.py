"""Folds, odd corpora, and result directories."""

import errno
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from helpers import SMALL, make_rated_table
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import recall_score
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from dbn_notebooks import DBNClassifier, InputError, compare, evaluate, load_corpus, load_results
from dbn_notebooks.evaluation import jobs
from dbn_notebooks.reporting.export import export_results


class FailingExtractor:
    def get_config(self):
        return {}

    def get_feature_names(self):
        return ["unused"]

    def extract_batch(self, waveforms):
        raise AssertionError("extraction must not start")


def evaluate_ridge(table, **options):
    return evaluate(table, "ridge", "table", **options)


@pytest.mark.parametrize(("speakers", "folds"), [(12, 12), (13, 5)])
def test_default_folds(speakers, folds):
    assert len(evaluate_ridge(make_rated_table(speakers, 6)).record.folds) == folds


def test_numbered_folds_are_consecutive_or_stratified():
    table = make_rated_table(12, 6)
    assert evaluate_ridge(table, folds=4).record.folds["4"].test_speakers == ["s9", "s10", "s11"]
    trait = evaluate_ridge(table.assign(label=table.index < 36), folds=3).predictions
    assert (pd.crosstab(trait["fold"], trait["truth"]) == 12).all(axis=None)


def test_development_part_is_not_trained_on(table):
    table["split"] = table["speaker"].map({"s0": "Test", "s1": "devel"}).fillna("train")
    results = evaluate_ridge(table)
    assert set(results.predictions["speaker"]) == {"s0"} and results.record.folds["test"].training_rows == 72
    alone = evaluate_ridge(table[table["speaker"] != "s0"])
    assert results.details("ridge", "development_ua") == [pytest.approx(alone.scores["ridge"]["ua"])]


def test_shared_speakers_require_speaker_dependent(table):
    table["split"] = np.where(table.index % 2, "train", "test")
    with pytest.raises(InputError, match="s0, s1, .* both sides.*--speaker-dependent"):
        evaluate_ridge(table)
    assert "SPEAKER-DEPENDENT" in repr(evaluate_ridge(table, speaker_dependent=True))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"speaker": "solo"}, {}, "one speaker"),
        ({"label": "sad"}, {}, "1 class"),
        ({"label": lambda t: t["x0"]}, {}, "--cut"),
        ({"label": lambda t: t["speaker"] == "s0"}, {}, "Fold s0 leaves fewer than two classes"),
        ({}, {"folds": 7}, "7 folds cannot be made from 6 speakers"),
        ({}, {"folds": "sesion"}, "no column 'sesion'"),
        ({"split": lambda t: t["speaker"].map({"s0": "tset"}).fillna("train")}, {}, "train, tset"),
        ({"label": lambda t: t["speaker"]}, {}, "No fold tests a class that it can train on"),
        ({"label": lambda t: t["valence"].round(1)}, {}, "is a rating.*--target.*--cut"),
        (
            {"label": lambda t: np.where(t.index % 5, 4, 1)},
            {"cut": True},
            "86 of 108 training ratings equal their median",
        ),
        ({"code": lambda t: t.index % 3 * 10}, {}, "'code' encode the label"),
        ({}, {"labels_per_class": 0}, "--labels-per-class must be an integer >= 1; got 0"),
        ({}, {"test": "other.csv", "folds": 3}, "--test and --folds"),
        ({"label": lambda t: t.index // 18 % 2}, {"per_speaker": True}, "speaker"),
        ({}, {"fold": 3}, "no option fold"),
        ({}, {"seeds": [-1]}, "seeds must be integers"),
    ],
)
def test_error_names_cause_of_invalid_protocol(table, change, options, message):
    with pytest.raises(InputError, match=message):
        evaluate_ridge(table.assign(**change), **options)


def test_rare_and_missing_classes_give_correct_pooled_score(table):
    table.loc[:3, "label"] = "bored"
    table = table[(table["speaker"] != "s1") | (table["label"] != "sad")]
    results = evaluate(table, ["static", "dbn"], "table", overrides=SMALL, jobs=1)
    for name, rows in results.by_system.items():
        assert results.scores[name]["ua"] == pytest.approx(
            recall_score(rows["truth"], rows["prediction"], average="macro")
        )
        assert results.scores[name]["recall"]["bored"] == 0
    assert "cannot train on, and miss it: bored" in results.notes[0]


def test_spelling_changes_no_prediction(table):
    retyped = table.assign(label=table["label"].replace("sad", "Sad"), speaker=table["speaker"].replace("s3", "S3"))
    clean, other = (evaluate(t, "dbn", "table", folds=3, overrides=SMALL, jobs=1).predictions for t in (table, retyped))
    assert clean["p_sad"].equals(other["p_Sad"])


def test_copied_audio_is_kept_out_of_training(voices, tmp_path):
    shutil.copytree(voices, tmp_path / "c")
    shutil.copy(tmp_path / "c/wav/s1_sad_1.wav", tmp_path / "c/wav/s2_sad_1.wav")
    results = evaluate(tmp_path / "c", "ridge", "egemaps")
    assert [fold.training_rows for fold in results.record.folds.values()] == [35, 35, 36, 36]
    assert len(results.predictions) == 48 and "s2_sad_1" in " ".join(results.notes)


def test_cut_uses_each_training_median(table):
    results = evaluate_ridge(table.assign(label=table["valence"]), cut=True)
    for speaker, rows in results.predictions.groupby("speaker"):
        is_tested = table["speaker"] == speaker
        assert (rows["truth"] == "high").tolist() == (
            table["valence"][is_tested] > table["valence"][~is_tested].median()
        ).tolist()


def test_cross_corpus_over_shared_classes(table):
    other = table.assign(label=table["label"].replace({"angry": "Anger", "happy": "calm"}), x0=table["x0"] + 0.1)
    with pytest.raises(InputError, match="--distinct-speakers"):
        evaluate_ridge(table, test=other)
    results = evaluate_ridge(table, test=other.iloc[:, ::-1], distinct_speakers=True)
    assert results.classes == ["angry", "sad"] and len(results.predictions) == 72
    assert "cross-corpus" in results.record.protocol and results.scores["ridge"]["ua"] > 0.8


def test_user_estimators_receive_requested_metadata(table):
    systems = {
        "no probabilities": SVC(),
        "search": GridSearchCV(LogisticRegression(), {"C": [0.1, 1]}, cv=GroupKFold(2), error_score="raise"),
        "pipeline": make_pipeline(StandardScaler(), DBNClassifier(objective="hard", **SMALL)),
        "constant": DummyClassifier(),
        "baseline": "ridge",
    }
    results = evaluate(table, systems, "table", folds=2, jobs=1)
    assert (results.summary["ua"].drop("constant") > 0.6).all() and results.notes == [
        "Predicts one class only: constant."
    ]


def test_seeds_are_averaged_and_never_pooled(table):
    one, three = evaluate_ridge(table), evaluate_ridge(table, seeds=[0, 1, 2])
    for name in ("ua", "ua_low", "ua_high"):
        assert three.scores["ridge"][name] == pytest.approx(one.scores["ridge"][name])
    forest = evaluate(table, "forest", "table", overrides={"n_estimators": 3}, seeds=[0, 1, 2], jobs=1).scores["forest"]
    assert 0 < forest["ua_sd"] == pytest.approx(np.std([s["ua"] for s in forest["per_seed"].values()], ddof=1))


def test_output_directory_accepts_one_run(table, tmp_path):
    first, files = evaluate_ridge(table, out=tmp_path / "r"), {p: p.read_bytes() for p in (tmp_path / "r").iterdir()}
    assert evaluate_ridge(table, out=tmp_path / "r").scores == first.scores
    (tmp_path / "notes.txt").touch()
    relabelled = table.assign(label=table["label"].mask(table.index == 0, "sad"))
    for other, options in [
        (table, {"folds": 3}),
        (relabelled, {}),
        (table.assign(x0=0), {}),
        (table, {"out": tmp_path}),
    ]:
        with pytest.raises(InputError, match="another run or other files"):
            evaluate_ridge(other, **{"out": tmp_path / "r"} | options)
    assert files == {p: p.read_bytes() for p in (tmp_path / "r").iterdir()}


def test_full_disk_loses_no_finished_fold(table, tmp_path, monkeypatch):
    write, fits, outcome = Path.write_bytes, [], jobs.compute_outcome

    def write_until_full(path, content):
        write(path, content[:10] if len(fits) > 3 else content)
        if len(fits) > 3:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(jobs, "compute_outcome", lambda *a: fits.append(1) or outcome(*a))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Could not write .* No space left"):
        patch.setattr(Path, "write_bytes", write_until_full)
        evaluate_ridge(table, out=tmp_path / "r")
    fits.clear()
    resumed = evaluate_ridge(table, out=tmp_path / "r")
    assert len(fits) == 3 and resumed.predictions.equals(evaluate_ridge(table).predictions)


def test_run_exceeding_memory_is_refused(table, monkeypatch):
    memory = psutil.virtual_memory()._replace(available=10**9)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    with pytest.raises(InputError, match="GB of memory.*hidden_sizes"):
        evaluate(table, "dbn", "table", overrides={"hidden_sizes": (20_000, 20_000)})


def test_markup_and_formulas_stay_text(table, tmp_path):
    labels = ["=1+1", "<b>x</b>", r"_a$\b$ & c=d"]
    table = table.assign(label=np.resize(labels, len(table)), file="@" + table["file"], speaker="-" + table["speaker"])
    results = evaluate(table, ["ridge", "soft"], "table", folds=2, overrides=SMALL, jobs=1, out=tmp_path / "r")
    cells = pd.read_csv(tmp_path / "r/predictions.csv", dtype=str)
    assert not cells.apply(lambda column: column.str.match("[=@+-]")).any(axis=None)
    pd.testing.assert_frame_equal(load_results(tmp_path / "r").predictions, results.predictions)
    page = (tmp_path / "r/report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;x" in page and "<b>x" not in page
    assert r"\_a\$\textbackslash{}b\$ \& c=d" in (export_results(results, tmp_path / "e") / "classes.tex").read_text()


def test_compare_requires_equal_rows(table):
    informed, uninformed = evaluate_ridge(table), evaluate_ridge(table.assign(**{f"x{index}": 0 for index in range(9)}))
    gain, low, _, p = compare(informed, uninformed).iloc[0]
    assert gain == pytest.approx(informed.scores["ridge"]["ua"] - uninformed.scores["ridge"]["ua"]) and (low > 0) == (
        p < 0.05
    )
    with pytest.raises(InputError, match="same recordings"):
        compare(informed, evaluate_ridge(table[1:]))


def test_filtered_corpus_keeps_features_aligned(table, tmp_path):
    corpus = load_corpus(table)
    filtered = evaluate(corpus[corpus.table["valence"] > 2], "ridge", "table", out=tmp_path / "r")
    assert filtered.predictions.equals(evaluate_ridge(table[table["valence"] > 2]).predictions)
    assert json.loads((tmp_path / "r/results.json").read_text())["command"].startswith("#")


def test_forests_accept_numeric_class_names(table):
    digits = table.assign(label=table["label"].factorize(sort=True)[0] + 1)
    systems = ["forest", RandomForestClassifier(3, class_weight="balanced")]
    named, numbered = (evaluate(t, systems, "table", overrides={"n_estimators": 3}, jobs=1) for t in (table, digits))
    assert numbered.summary["ua"].equals(named.summary["ua"]) and named.summary["ua"].nunique() == 1


def test_missing_speaker_column_is_refused(table):
    with pytest.raises(InputError, match="--one-speaker-per-file"):
        evaluate_ridge(table.drop(columns="speaker"))


def test_missing_ratings_are_reported_before_extraction(voices):
    corpus = load_corpus(voices, drop_columns=["valence", "activation"])
    with pytest.raises(InputError, match="soft needs activation and valence ratings"):
        evaluate(corpus, "soft", FailingExtractor())


def test_divergence_names_system_fold_and_parameter(table):
    with pytest.raises(InputError, match="(?i)System dbn, fold s0: .*layer 1.*pretrain_learning_rate"):
        evaluate(table, "dbn", "table", overrides=SMALL | {"pretrain_learning_rate": 1e6}, jobs=1)


def test_rows_of_one_file_are_all_scored_and_never_split(table):
    table["file"] = [f"take{index // 6}-{index % 3}.wav" for index in table.index]  # two rows a file
    table = table.drop(columns=["valence", "activation"])
    assert len(evaluate_ridge(table).predictions) == len(table)
    table["part"] = np.where(table.index % 12 < 3, "test", "train")  # one row of half of the files
    results = evaluate_ridge(table, folds="part", speaker_dependent=True)
    assert results.record.folds["test"].training_rows == len(table) // 2


def test_narrow_copies_under_other_speakers_score_at_chance():
    rng = np.random.default_rng(0)
    noise = pd.DataFrame(rng.normal(size=(200, 3))).add_prefix("x").assign(label=rng.choice(["a", "b"], 200))
    table = pd.concat([noise, noise], ignore_index=True).assign(speaker=np.arange(400) // 50)
    results = evaluate(table, KNeighborsClassifier(1), "table", jobs=1)
    assert results.summary["ua"].item() < 0.62 and "copies" in results.notes[0]


def test_numbered_test_parts_are_tested_together(table):
    table["split"] = table["speaker"].map({"s0": "Test1", "s1": "Test2", "s2": "Development"}).fillna("Train")
    assert evaluate_ridge(table).record.folds["test"].test_speakers == ["s0", "s1"]


@pytest.mark.parametrize("kept_fraction", [0, 0.5])
def test_truncated_predictions_are_recomputed(table, tmp_path, kept_fraction):
    expected, path = evaluate_ridge(table, out=tmp_path / "r"), tmp_path / "r/predictions.csv"
    content = path.read_bytes()
    path.write_bytes(content[: int(kept_fraction * len(content))])
    assert evaluate_ridge(table, out=tmp_path / "r").scores == expected.scores and path.read_bytes() == content


def test_two_estimators_of_one_class_both_run(table):
    results = evaluate(table, [LogisticRegression(C=1e-3), LogisticRegression(), "ridge", "ridge"], "table", jobs=1)
    assert list(results.scores) == ["LogisticRegression", "LogisticRegression-2", "ridge"]
    assert [system.get("C") for system in results.record.systems.values()] == [1e-3, 1, None]


def test_subclass_keeps_ratings_and_history(table):
    class CustomClassifier(DBNClassifier):
        pass

    systems = {"base": DBNClassifier(objective="soft", **SMALL), "custom": CustomClassifier(objective="soft", **SMALL)}
    results = evaluate(table, systems, "table", folds=2, jobs=1)
    base, custom = (rows["predicted_valence"].tolist() for _, rows in results.ratings.groupby("system"))
    assert base == custom and np.isfinite(custom).all()
    assert results.details("custom", "history") == results.details("base", "history") != []


@pytest.mark.parametrize(("batch_size", "expected"), [(64, True), (4, False)])
def test_note_on_too_few_fine_tuning_steps(table, batch_size, expected):
    overrides = {"hidden_sizes": 8, "pretrain_epochs": 1, "batch_size": batch_size}
    results = evaluate(table, ["static", "dbn"], "table", recipe="xia2015", overrides=overrides, folds=2, jobs=1)
    notes = [note for note in results.notes if "too few steps" in note]
    assert bool(notes) == expected and all("at most 8 steps" in note and "static" not in note for note in notes)
