"""What a released format stored must open to the same values in every later release. Never regenerate these files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
from helpers import get_probabilities

from dbn_notebooks import evaluate, extract_features, load_corpus, load_model, load_results
from dbn_notebooks.reporting.html import render_report
from dbn_notebooks.utils.exceptions import InputError

STORED = Path(__file__).parent / "formats" / "1"
STORED_2 = STORED.with_name("2")


@pytest.mark.parametrize("system", ["soft", "combined", "rbf", "soft-tuned", "static", "hard", "joint", "brueckner"])
def test_stored_model_gives_stored_predictions(system):
    name = f"model-{system}"
    model, expected = load_model(STORED / name), pd.read_csv(STORED / f"{name}.csv").drop(columns="problem")
    predictions = model.predict_table(STORED / "features.csv")
    pd.testing.assert_frame_equal(predictions.drop(columns="problem"), expected, atol=1e-4)
    np.testing.assert_allclose(
        get_probabilities(model.predict(STORED / "voice.flac")), get_probabilities(expected)[:1], atol=0.02
    )


def test_stored_whisper_model_gives_stored_prediction():
    predictions = load_model(STORED / "model-whisper").predict(STORED / "voice.flac")
    expected = pd.read_csv(STORED / "model-whisper.csv")
    np.testing.assert_allclose(get_probabilities(predictions), get_probabilities(expected), atol=1e-3)


def test_stored_per_speaker_model_gives_stored_prediction():
    samples, rate = soundfile.read(STORED / "voice.flac")
    count = len(samples)
    enrolment = [samples[: count // 2], samples[count // 4 : 3 * count // 4], samples[count // 2 :]]
    predictions = load_model(STORED / "model-per-speaker").predict(STORED / "voice.flac", rate, enrol=enrolment)
    expected = pd.read_csv(STORED / "model-per-speaker.csv")
    np.testing.assert_allclose(get_probabilities(predictions), get_probabilities(expected), atol=0.02)


def test_stored_features_give_the_stored_result():
    corpus = load_corpus(STORED / "features.csv")
    np.testing.assert_allclose(
        extract_features(corpus), pd.read_csv(STORED / "features.csv").filter(like="egemaps:"), 1e-6
    )
    stored = load_results(STORED / "results").by_system["ridge"]
    np.testing.assert_allclose(
        get_probabilities(evaluate(corpus, "ridge").predictions), get_probabilities(stored), atol=1e-4
    )


def test_stored_results_give_their_stored_scores():
    results, stored = load_results(STORED / "results"), json.loads((STORED / "results/results.json").read_text("utf-8"))
    for name, scores in stored["scores"].items():
        assert results.summary.loc[name].dropna().to_dict() == pytest.approx(
            {key: scores[key] for key in results.summary if key != "ua_sd"}
        )
    assert "The last hidden layer" in render_report(results)


def test_newer_format_is_refused_by_name(tmp_path):
    shutil.copytree(STORED / "results", tmp_path / "r")
    (tmp_path / "r/results.json").write_text('{"format": 99}')
    pd.read_csv(STORED / "features.csv").assign(dbn_format=99).to_parquet(tmp_path / "f.parquet")
    for read, path in [(load_results, "r"), (load_corpus, "f.parquet")]:
        with pytest.raises(InputError, match="is in format 99.*Upgrade"):
            read(tmp_path / path)


def test_row_of_units_is_not_taken_for_a_newer_format():
    table = pd.read_csv(STORED / "features.csv", dtype=str)
    with pytest.raises(InputError, match="'-' where the number of its format"):
        load_corpus(pd.concat([table[:1].map(lambda _: "-"), table], ignore_index=True))


@pytest.mark.parametrize("name", ["soft", "regression", "ridge-regression", "per-speaker", "auxiliary"])
def test_format_2_model_gives_stored_predictions(name):
    model, table = load_model(STORED_2 / f"model-{name}"), pd.read_csv(STORED_2 / "features.csv")
    predictions = model.predict_table(table, enrol=table[:3] if model.metadata.per_speaker else None)
    expected = pd.read_csv(STORED_2 / f"model-{name}.csv", dtype={"problem": str}).fillna({"problem": ""})
    pd.testing.assert_frame_equal(predictions, expected, atol=1e-4)


def test_format_2_whisper_model_gives_stored_prediction_and_requires_speech():
    predictions = load_model(STORED_2 / "model-whisper").predict([STORED / "voice.flac", np.zeros(16_000)], 16_000)
    expected = pd.read_csv(STORED_2 / "model-whisper.csv")
    np.testing.assert_allclose(get_probabilities(predictions)[:1], get_probabilities(expected), atol=0.02)
    assert predictions["problem"].tolist() == ["", "no speech"]


def test_model_refuses_a_feature_table_of_the_other_format():
    for model_directory, table_directory in [(STORED, STORED_2), (STORED_2, STORED)]:
        with pytest.raises(InputError, match="--no-vad"):
            load_model(model_directory / "model-soft").predict_table(table_directory / "features.csv")


@pytest.mark.parametrize(
    ("name", "metric", "target"), [("results", "ua", None), ("results-regression", "ccc", "valence")]
)
def test_format_2_results_give_their_stored_scores_and_follow_from_the_stored_features(name, metric, target):
    results, stored = load_results(STORED_2 / name), json.loads((STORED_2 / name / "results.json").read_text("utf-8"))
    assert results.scores["ridge"][metric] == pytest.approx(stored["scores"]["ridge"][metric])
    repeated = evaluate(STORED_2 / "features.csv", "ridge", folds=2, target=target, jobs=1)
    assert repeated.scores["ridge"][metric] == pytest.approx(stored["scores"]["ridge"][metric], abs=1e-4)


@pytest.mark.parametrize("directory", [STORED / "model-soft", STORED_2 / "model-regression"])
def test_saving_a_loaded_model_keeps_every_stored_key_and_prediction(directory, tmp_path):
    load_model(directory).save(tmp_path)
    stored, saved = json.loads((directory / "model.json").read_text("utf-8")), load_model(tmp_path)
    for key in stored.keys() - {"format", "weights", "estimator", "trained_on"}:
        assert saved.info[key] == stored[key]
    table = directory.with_name("features.csv")
    pd.testing.assert_frame_equal(saved.predict_table(table), load_model(directory).predict_table(table))
