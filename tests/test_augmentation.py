"""Augmented copies: which recordings get them, which systems train on them, and how a feature table stores them."""

import functools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, SMALL, SMALL_FLAGS, get_probabilities, make_tone, write_audio
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dbn_notebooks import DBNClassifier, evaluate, load_corpus, load_model, train
from dbn_notebooks.evaluation.systems import SYSTEMS
from dbn_notebooks.features import batching, extraction
from dbn_notebooks.features.base import ExtractorTraits
from dbn_notebooks.features.extraction import extract_corpus_matrix, resolve_pipeline
from dbn_notebooks.features.pipeline import create_pipeline
from dbn_notebooks.features.tables import build_feature_table
from dbn_notebooks.models.holdout import select_holdout
from dbn_notebooks.models.validation import draw_seeds
from dbn_notebooks.utils.exceptions import InputError
from dbn_notebooks.utils.parallel import Workers

COPY_COLUMNS = "^dbn_altered_(?!check)"


class BandEnergies:
    """A quick extractor: the log energy of 16 frequency bands."""

    name = "bands"

    def __init__(self, copies_per_recording=1.5):
        self.traits = ExtractorTraits(copies_per_recording=copies_per_recording)

    def get_config(self):
        return {"band_count": 16}

    def get_feature_names(self):
        return [f"band{index}" for index in range(16)]

    def extract_batch(self, waveforms):
        spectra = [np.abs(np.fft.rfft(waveform, 2**15)[1:]) ** 2 for waveform in waveforms]
        return np.log(np.reshape(spectra, (len(waveforms), 16, -1)).mean(axis=2))


@pytest.fixture(scope="module")
def stored(voices):
    """The voices' feature table. The last speaker is the test part, and the one before is for development."""
    table = build_feature_table(load_corpus(voices), create_pipeline(BandEnergies()), Workers(1))
    return table.assign(split=table["speaker"].map({"s3": "dev", "s4": "test"}).fillna("train"))


def evaluate_small(corpus, systems="dbn", features=None, overrides=SMALL, **options):
    return evaluate(corpus, systems, features, overrides=overrides, jobs=1, **options)


def extract_copies(corpus, features=None):
    return extract_corpus_matrix(corpus, resolve_pipeline(corpus, features), Workers(1), augment=True).augmented


def test_copies_depend_only_on_their_recording(voices, tmp_path, monkeypatch):
    corpus = load_corpus(voices)
    full, quarter = extract_copies(corpus, BandEnergies(2)), extract_copies(corpus, BandEnergies(0.25))
    has_copy = np.isfinite(quarter[:, 0, 0])
    assert len(np.unique(full.reshape(96, 16), axis=0)) == 96 and 6 <= has_copy.sum() <= 18
    np.testing.assert_array_equal(quarter[has_copy, 0], full[has_copy, 0])
    monkeypatch.setenv("DBN_CACHE", str(tmp_path))
    np.testing.assert_array_equal(extract_copies(corpus[20:40], BandEnergies(0.25)), quarter[20:40])


@pytest.mark.parametrize(
    "options",
    [
        {},
        *(
            pytest.param(options, marks=pytest.mark.slow)
            for options in ({"per_speaker": True}, {"labels_per_class": 4})
        ),
    ],
    ids=str,
)
def test_only_copies_of_training_speakers_are_used(stored, options):
    def evaluate_with_scaled_copies(*speakers):
        table, columns = stored.copy(), stored.filter(regex=COPY_COLUMNS).columns
        table.loc[table["speaker"].isin(speakers), columns] *= 2
        overrides = SMALL | {"forest.n_estimators": 5, "weights": (0, 1)}
        return evaluate_small(table, list(SYSTEMS), overrides=overrides, **options)

    results = [evaluate_with_scaled_copies(*speakers) for speakers in ([], ["s3", "s4"], ["s1"])]
    augmented_systems = results[0].info["augmented"]
    assert "dbn" in augmented_systems and "forest" not in augmented_systems
    for name in SYSTEMS:
        expected, held_out, trained = (get_probabilities(result.by_system[name]) for result in results)
        assert np.array_equal(expected, held_out), name
        assert np.array_equal(expected, trained) == (name not in augmented_systems), name


def test_speakers_held_out_for_early_stopping_are_not_augmented(table):
    X, y, groups = table.filter(like="x").to_numpy(), table["label"], table["speaker"].to_numpy()

    def fit_with_scaled_copies(*speakers):
        copies = (X * np.where(np.isin(groups, speakers), 3, 1)[:, None])[:, None]
        model = DBNClassifier(patience=1, random_state=0, **SMALL)
        return model.fit(X, y, groups=groups, altered=copies).predict_proba(X)

    expected = set(groups[select_holdout(y.factorize()[0], groups, 0.2, draw_seeds(0, 1)[0])])
    baseline = fit_with_scaled_copies()
    assert {name for name in set(groups) if np.array_equal(baseline, fit_with_scaled_copies(name))} == expected


def test_copies_are_extracted_only_for_systems_that_use_them(voices, tmp_path, monkeypatch):
    def evaluate_audio(systems="dbn", **options):
        return evaluate_small(voices, systems, BandEnergies(), folds=2, **options).info["augmented"]

    monkeypatch.setenv("DBN_CACHE", str(tmp_path))
    monkeypatch.setattr(batching, "augment_samples", None)
    wrapped = make_pipeline(StandardScaler(), DBNClassifier(**SMALL))
    assert not evaluate_audio(["static", {"wrapped": wrapped}], overrides={})
    assert not evaluate_audio(recipe="xia2015")
    assert not evaluate_audio(overrides=SMALL | {"augment": False})
    with pytest.raises(TypeError, match="not callable"):
        evaluate_audio()


def test_large_corpus_gets_no_copies(voices, monkeypatch):
    monkeypatch.setattr(extraction, "MAX_AUGMENTED_ROWS", 47)
    assert extract_copies(load_corpus(voices), BandEnergies()) is None


def test_per_speaker_adaptation_moves_copies_with_their_recording(stored, monkeypatch):
    differences, fit = [], DBNClassifier.fit

    @functools.wraps(fit)
    def record_fit(self, X, y, **parameters):
        differences.append((X, parameters["altered"] - X[:, None]))
        return fit(self, X, y, **parameters)

    monkeypatch.setattr(DBNClassifier, "fit", record_fit)
    for per_speaker in (False, True):
        evaluate_small(stored, per_speaker=per_speaker)
    (X, expected), (adapted_X, actual) = differences
    assert not np.allclose(X, adapted_X)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_table_keeps_copies_through_harmless_edits(stored, voices, tmp_path):
    expected = extract_copies(load_corpus(voices), BandEnergies())
    stored.to_excel(tmp_path / "t.xlsx", index=False)
    stored.to_csv(tmp_path / "t.csv", sep=";", decimal=",", float_format="%.6g")
    rewritten = build_feature_table(load_corpus(stored), create_pipeline("bands"), Workers(1))
    for source in (tmp_path / "t.xlsx", tmp_path / "t.csv", rewritten, stored.rename(columns={"label": "emotion"})):
        np.testing.assert_allclose(extract_copies(load_corpus(source)), expected, atol=1e-3)
    reordered = extract_copies(load_corpus(stored[::-1].iloc[3:, ::-1]))
    np.testing.assert_array_equal(reordered, expected[::-1][3:, ::-1, ::-1])


def test_edited_features_are_not_mixed_with_stale_copies(stored, caplog):
    values = stored.filter(like="bands:")
    edited = stored.assign(**(values - values.mean()) / values.std())
    assert extract_copies(load_corpus(edited)) is None and "were edited" in caplog.text


def test_format_1_table_opens_with_its_copies():
    path = ROOT / "tests" / "formats" / "1" / "features-altered.csv"
    expected = [pd.read_csv(path).filter(like=f"dbn_altered_{kind}_") for kind in ("faster", "noisy", "echo")]
    np.testing.assert_allclose(extract_copies(load_corpus(path)), np.stack(expected, axis=1), rtol=1e-6)
    assert resolve_pipeline(load_corpus(path)).no_vad


@pytest.mark.slow
def test_table_of_two_sets_gives_the_results_of_each(voices, dbn):
    rows = ["--where", "speaker=s1,s2", "--where", "label=sad,happy", "--jobs", 1]
    assert dbn("features", voices, "--features", "egemaps+is10", "--out", "f.parquet", *rows)[0] == 0
    for source, out in [(voices, "audio"), ("f.parquet", "table")]:
        output = dbn("evaluate", source, "--features", "is10", "--system", "dbn", "--out", out, *rows, *SMALL_FLAGS)[1]
        assert "Trained with augmentation: dbn" in output
    assert Path("audio/predictions.csv").read_bytes() == Path("table/predictions.csv").read_bytes()
    assert extract_copies(load_corpus("f.parquet"), "egemaps") is None
    assert dbn("features", voices, "--features", "is10", "--no-altered", "--out", "g.csv", *rows)[0] == 0
    assert "dbn_altered" not in Path("g.csv").read_text(encoding="utf-8")


def test_model_needs_no_copies_to_predict(stored, voices, tmp_path):
    train(stored, overrides=SMALL, jobs=1, out=tmp_path / "model")
    model = load_model(tmp_path / "model", features=BandEnergies())
    from_audio = model.predict([voices / file for file in stored["file"]], jobs=1)
    from_table = model.predict_table(stored.filter(regex="^file$|^bands:"))
    np.testing.assert_array_equal(get_probabilities(from_audio), get_probabilities(from_table))


def test_shortest_and_loudest_recordings_can_be_augmented(tmp_path):
    write_audio(tmp_path / "short.wav", make_tone(seconds=0.1))
    write_audio(tmp_path / "loud.wav", make_tone() / np.abs(make_tone()).max(), subtype="FLOAT")
    files = pd.DataFrame({"file": [tmp_path / "short.wav", tmp_path / "loud.wav"], "speaker": "s", "label": "x"})
    table = build_feature_table(load_corpus(files.astype(str)), create_pipeline("is10", no_vad=True), Workers(1))
    assert np.isfinite(table.filter(regex=COPY_COLUMNS).to_numpy()).all()
    loudness = table.filter(regex="loudness_sma_amean$").iloc[1]
    assert len(loudness) > 1 and loudness.max() < 2 * loudness.min()


@pytest.mark.parametrize("shape", [(108, 10), (107, 3, 10), (108, 3, 9)])
def test_wrong_shape_is_rejected(table, shape):
    with pytest.raises(InputError, match=r"shape \(108, n_copies, 10\)"):
        DBNClassifier(**SMALL).fit(table.filter(like="x"), table["label"], altered=np.zeros(shape))
