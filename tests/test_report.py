"""Stored results, figures, the report and its export, on simulated predictions."""

import base64
import io
import json
import re
import shutil
import warnings
from dataclasses import replace
from html import unescape
from urllib.parse import unquote

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import soundfile
from helpers import ROOT
from simulated_results import simulate_classification, simulate_regression
from sklearn.metrics import balanced_accuracy_score

from dbn_notebooks import InputError, load_results
from dbn_notebooks.evaluation import figures
from dbn_notebooks.evaluation.metrics import compute_ccc
from dbn_notebooks.evaluation.records import FitRecord
from dbn_notebooks.evaluation.storage import DamagedResultsError
from dbn_notebooks.reporting.descriptions import describe_results
from dbn_notebooks.reporting.export import export_results
from dbn_notebooks.reporting.gallery import list_figures
from dbn_notebooks.reporting.html import render_report, save_results
from dbn_notebooks.reporting.tables import build_tables, format_latex

FORMAT_1 = ROOT / "tests/formats/1/results"
LABELS = ["_other", "[laughter]", "*sigh*", "怒り", "a\rb", "=1+1", "NA", "<b>$x$</b>"]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def get_legend_texts(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def add_pairs(results):
    """Split the speakers into the corpora x and y. Training on `train_corpus` x reverses the predictions' order."""
    rows = results.predictions.assign(corpus=np.where(results.predictions["sex"] == "male", "x", "y"))
    reversed_rows = rows.assign(prediction=rows["prediction"].to_numpy()[::-1])
    pairs = pd.concat([reversed_rows.assign(train_corpus="x"), rows.assign(train_corpus="y")], ignore_index=True)
    return replace(results, predictions=rows, pairs=pairs)


def test_format_1_opens_to_stored_scores():
    results, stored = load_results(FORMAT_1), json.loads((FORMAT_1 / "results.json").read_text("utf-8"))
    assert results.scores == stored["scores"] and results.notes == stored["notes"]
    assert results.summary.loc["ridge", "ua_low"] == stored["scores"]["ridge"]["ua_low"]
    assert "release 0.3.0 or earlier" in repr(results)
    assert replace(results, stored_scores=None).scores["soft"]["ua"] == pytest.approx(stored["scores"]["soft"]["ua"])


@pytest.mark.parametrize("version", [1, 2])
def test_truncated_predictions_are_refused(version, tmp_path):
    if version == 1:
        shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    else:
        save_results(simulate_classification({"ridge": 0.8}), tmp_path)
    path = tmp_path / "predictions.csv"
    content = path.read_bytes()
    for damaged in (content[:-3], b"".join(content.splitlines(True)[:-1]), content[:9], b""):
        path.write_bytes(damaged)
        with pytest.raises(DamagedResultsError, match="predictions.csv is missing, truncated"):
            load_results(tmp_path)
    path.write_bytes(content.replace(b"\n", b"\r\n"))  # as git or an editor on Windows may save it
    assert load_results(tmp_path).summary["ua"].max() > 0.7


def test_labels_stay_text_and_legible(tmp_path):
    results = simulate_classification({"_mine": 0.7}, LABELS, 4, 16)
    ratings = results.predictions[["system", "seed", "truth"]].assign(valence=2.0, activation=3.0)
    results, expected = replace(results, ratings=ratings), [label.replace("\r", r"\r") for label in LABELS]
    with warnings.catch_warnings(action="error"):  # a missing glyph is a warning
        save_results(results, tmp_path)
        for ax in (figures.plot_plane(results), figures.plot_confusion(results)):
            ax.figure.savefig(io.BytesIO(), format="pdf")
    pd.testing.assert_frame_equal(load_results(tmp_path).predictions, results.predictions)
    assert get_legend_texts(figures.plot_plane(results)) == expected
    assert get_legend_texts(figures.plot_classes(results)) == ["_mine"]
    page, latex = (tmp_path / "report.html").read_text("utf-8"), format_latex(build_tables(results)["classes"])
    assert "<b>" not in page and all(label in unescape(page) for label in expected)
    assert not re.search(r"\\\\\s*[\[*]|\r|(?<!\\)[_$]", latex) and "LuaLaTeX" in latex


def test_equal_fractions_print_equally():
    results = simulate_classification({"ridge": 1}, "abcd", 6, 40)
    rows = results.predictions
    for first_error in range(4):  # the order of the sums decides on which side of 91.25 the float lies
        is_wrong = rows.index.isin(range(first_error, first_error + 42, 2))
        wrong = rows["truth"].map({"a": "b", "b": "a", "c": "a", "d": "a"})
        table = replace(results, predictions=rows.assign(prediction=rows["truth"].mask(is_wrong, wrong))).table()
        assert table.loc["ridge", ["UA", "accuracy"]].tolist() == ["91.3", "91.3"]


def test_best_system_and_worst_speakers_are_shown():
    results = simulate_classification({f"system {index}": 0.5 for index in range(6)} | {"last": 0.9}, "ab", 60, 6)
    rows = results.predictions
    rows.loc[rows["speaker"] == "s41", "prediction"] = rows["truth"].map({"a": "b", "b": "a"})
    speakers, tables = figures.plot_speakers(results), build_tables(results)
    assert get_legend_texts(speakers)[0] == get_legend_texts(figures.plot_classes(results))[0] == "last"
    assert len(speakers.get_yticklabels()) == 60 and speakers.get_yticklabels()[0].get_text() == "s41"
    assert tables["speakers"].iloc[0, :3].tolist() == ["s41", "6", "0.0"] and "last" in tables["folds"]
    assert "last" in {spec.name: spec.alternative_text for spec in list_figures(results)}["confusion-1"]


def test_each_lead_has_an_interval_and_a_p_value():
    results = simulate_classification({"weak": 0.5, "strong": 0.9, "close": 0.88})
    _, close, weak, _ = describe_results(results)
    assert re.search(r"over \w+, \d\.\d points \(95% interval -[\d.]+ to [\d.]+, adjusted p = 0.\d+\), could be", close)
    assert weak.startswith("Its lead over weak") and weak.endswith("adjusted p < 0.001), is more than noise.")
    assert "cannot be tested" in describe_results(simulate_classification({"a": 0.9, "b": 0.5}, speaker_count=1))[1]


def test_groups_pairs_tuning_and_augmentation_are_reported(tmp_path):
    details = {"dbn": [FitRecord(fold=fold, seed=0, tuned={"k": k}) for fold, k in [("1", 5), ("2", None)]]}
    results = simulate_classification({"ridge": 0.7, "dbn": 0.9}, by=["sex"], augmented=["dbn"], details=details)
    results.predictions.loc[results.predictions["speaker"] == "s00", "sex"] = ""
    save_results(add_pairs(results), tmp_path)
    results = load_results(tmp_path)
    rows, groups = results.by_system["dbn"].query("sex == 'male'"), results.score_groups("sex")
    expected = balanced_accuracy_score(rows["truth"], rows["prediction"])
    assert groups.loc[("dbn", "male"), ["ua", "speakers", "recordings"]].tolist() == pytest.approx([expected, 4, 120])
    assert groups.loc[("dbn", "male"), "ua_low"] < expected and np.isnan(groups.loc[("dbn", "(missing)"), "ua_low"])
    matrix = figures.plot_pairs(results).images[0].get_array()
    assert matrix[1, 0] == pytest.approx(expected) and matrix[0].max() < 0.5
    tables = build_tables(results)
    assert tables["tuned"]["k"].tolist() == ["5", "None"]
    assert tables["descriptions"]["augmentation"].tolist() == ["no", "yes"]
    assert all(text in repr(results) for text in ("female", "train_corpus", "Trained with augmentation: dbn."))
    page = (tmp_path / "report.html").read_text("utf-8")
    assert all(f"<h2>{title}</h2>" in page for title in ("Groups", "Pairs of corpora", "Tuned parameters"))


def test_rating_heads_are_in_summary():
    results = replace(load_results(FORMAT_1), stored_scores=None)
    rows = results.ratings.query("system == 'soft'")
    expected = compute_ccc(rows["valence"].to_numpy(), rows["predicted_valence"].to_numpy())
    assert results.summary["valence_ccc"].tolist() == pytest.approx([np.nan, expected], nan_ok=True)
    assert results.table().loc["soft", "valence CCC"] == f"{expected:.3f}"


def test_regression_is_stored_reported_and_compared(tmp_path, dbn):
    results = add_pairs(simulate_regression({"ridge": 0.5, "constant": 0}, seeds=[0, 1], by=["sex"]))
    results.predictions.loc[results.predictions["system"] == "constant", "prediction"] = 3.1
    save_results(results, tmp_path / "r")
    loaded = load_results(tmp_path / "r")
    assert loaded.scores == results.scores and loaded.notes == ["Predicts one value only: constant."]
    assert loaded.scores["constant"]["ccc"] == 0 and loaded.scores["constant"]["pearson"] is None
    assert "NaN" not in (tmp_path / "r/results.json").read_text("utf-8")
    page = (tmp_path / "r/report.html").read_text("utf-8")
    assert "Scatter plot of activation as predicted by ridge" in page and "The largest errors" in page
    assert abs(loaded.mistakes()["error"]).min() > 0.8
    status, out, _ = dbn("compare", tmp_path / "r", tmp_path / "r", "--metric", "mae")
    assert status == 0 and re.search(r"ridge +constant +valence +-0\.\d+ +-0\.\d+ to -0\.\d+", out)
    with pytest.raises(InputError, match="hold no classes"):
        figures.plot_confusion(loaded)


def test_audio_is_linked_unless_embedding_is_requested(tmp_path):
    root = tmp_path / "my corpus #1"
    results = simulate_classification({"ridge": 0.5}, "ab", 2, 4, audio_roots={"simulated": str(root)})
    results = replace(results, predictions=results.predictions.assign(start=0.5, end=0.75, channel=1))
    root.mkdir()
    for file in results.predictions["file"]:
        soundfile.write(root / file, np.sin(np.arange(16_000) / 9)[:, None] * [0.1, 0.5], 16_000)
    page = render_report(results, tmp_path / "r")
    links = [unquote(link) for link in re.findall(r'<audio [^>]*><source src="(.*?)#t=0.500,0.750"', page)]
    assert links == [f"../{root.name}/{file}" for file in results.mistakes()["file"]] and "data:audio" not in page

    export_results(results, tmp_path / "e", embed_audio=True)
    clips = re.findall('data:audio/wav;base64,(.*?)"', (tmp_path / "e/report.html").read_text("utf-8"))
    samples, rate = soundfile.read(io.BytesIO(base64.b64decode(clips[0])))
    assert len(clips) == len(links) and len(samples) == rate / 4 and samples.max() == pytest.approx(0.5, abs=0.01)


def test_timeline_leaves_gaps_and_separates_channels():
    table = pd.DataFrame({"file": "a.wav", "channel": [0, 0, 1], "start": [1, 5, 2], "end": [2, 7, 3], "p__a": 0.25})
    ax = figures.plot_timeline(table[:2].assign(p_b=0.75))
    spans = [path.get_extents().extents.tolist() for path in ax.collections[1].get_paths()]
    assert spans == [[1, 0.25, 2, 1], [5, 0.25, 7, 1]] and get_legend_texts(ax) == ["_a", "b"]
    heights = [len(plt.imread(io.BytesIO(figures.render_timelines(rows)))) for rows in (table[:2], table)]
    assert heights[1] == 2 * heights[0]
    ratings = table[:2].drop(columns="p__a").assign(valence=[2, None], valence_low=[1, None], valence_high=[3, None])
    assert get_legend_texts(figures.plot_timeline(ratings)) == ["valence", "no prediction"]
