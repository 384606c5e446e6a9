"""The experiment notebooks, through `dbn run` and plain papermill."""

import ast
import json
import shutil
from pathlib import Path

import nbformat
import pandas as pd
import papermill
import pytest
from helpers import SMALL, SMALL_FLAGS

import dbn_notebooks
from dbn_notebooks import evaluate, load_results
from dbn_notebooks.commands.experiments import copy_notebooks
from dbn_notebooks.models.rbm import RBM
from dbn_notebooks.papers.batch import EXPERIMENTS, get_experiment_path
from dbn_notebooks.papers.experiment import load_corpora
from dbn_notebooks.papers.learning_curve import compute_label_curve, plot_label_curve
from dbn_notebooks.papers.multitask import QUOTED


@pytest.mark.slow
def test_batch_keeps_finished_settings_and_resumes_after_correction(table, dbn):
    file_name = 'a=b {c} "$d$.csv'
    table.to_csv(file_name, sep=";", decimal=",")
    table.drop(columns="valence").to_csv("unrated.csv")
    command = [
        "run",
        "multitask",
        "--corpus",
        file_name,
        "unrated.csv",
        "--weight",
        0.5,
        "--param",
        "sweep=0.5,1",
        "--out",
        "b{x}",
    ]
    command += ["--features", "table", "--folds", 2, "--jobs", 1, *SMALL_FLAGS]
    status, out, err = dbn(*command)
    assert (
        status == 1 and "unrated-weight-0.5 failed: The system static+pred needs valence" in err and "soft-tuned" in out
    )

    directory = Path("b{x}/a_b_c_d_-weight-0.5")
    results, table_2 = load_results(directory), pd.read_csv(directory / "table-2.csv", index_col="system")
    assert table_2[QUOTED].tolist() == [59.7, 60.5, 60.7, 61.1, 62.2, 62.5]
    assert (
        results.scores["hard"] == results.scores["hard@0.5"] and results.info["systems"]["soft"]["task_weight"] == 0.5
    )
    direct = evaluate(table, "soft@0.5", "table", recipe="xia2015", overrides=SMALL, folds=2, jobs=1)
    assert table_2.loc["soft", "UA"] == float(direct.table().loc["soft@0.5", "UA"])
    assert pd.read_csv(directory / "weight-choice.csv")["weight chosen on"].str.contains("optimistic").sum() == 2

    table.to_csv("unrated.csv")
    modification_time = (directory / "results.json").stat().st_mtime_ns
    assert dbn(*command)[0] == 0 and (directory / "results.json").stat().st_mtime_ns == modification_time
    assert pd.read_csv("b{x}/summary.csv")["setting"].nunique() == len(list(Path("b{x}").glob("*.ipynb"))) == 2


def test_settings_share_pre_training_across_runs(table, tmp_path, monkeypatch):
    fits, fit = [], RBM.fit
    monkeypatch.setattr(RBM, "fit", lambda *args, **kwargs: fits.append(1) or fit(*args, **kwargs))
    options = {"features": "table", "folds": 2, "overrides": SMALL, "jobs": 1}
    evaluate(table, ["dbn", "hard@0.2", "dbn:12-5"], shared=tmp_path, **options)
    later = evaluate(table, "soft@0.7", shared=tmp_path, **options)
    assert len(fits) == 2 * 2  # two layers on each of two folds
    assert later.predictions.equals(evaluate(table, "soft@0.7", **options).predictions)


@pytest.mark.slow
def test_likability_on_cut_rating(table, dbn):
    table.drop(columns="label").to_csv("t.csv")
    options = [
        "--column",
        "label=valence",
        "--cut",
        "--features",
        "table",
        "--set",
        "hidden_sizes=32",
        "--set",
        "n_epochs=3",
    ]
    assert dbn("run", "likability", "--corpus", "t.csv", *options, "--out", "b")[0] == 0
    first, second = (pd.read_csv(f"b/t/table-{number}.csv", index_col="system") for number in (1, 2))
    assert first["widths"].tolist()[2:] == ["32", "32-32", "32-32-32", "32-32-32-32"] and len(second) == 4
    assert first["development UA (optimistic)"].notna().all() and 0 < first.loc["dbn 1 layer", "weights left (%)"] < 30
    assert "one split by speaker; label cut" in load_results("b/t").info["protocol"]


@pytest.mark.slow
def test_plain_papermill(voices, tmp_path):
    parameters = {"corpus": str(voices), "systems": "static,ridge", "features": "egemaps", "out": str(tmp_path / "r")}
    papermill.execute_notebook(get_experiment_path("evaluate"), tmp_path / "out.ipynb", parameters, progress_bar=False)
    assert load_results(tmp_path / "r").scores == evaluate(voices, ["static", "ridge"], "egemaps").scores
    with pytest.raises(papermill.PapermillExecutionError, match="Unknown parameter sistems"):
        papermill.execute_notebook(get_experiment_path("evaluate"), None, {"sistems": "ridge"}, progress_bar=False)


def test_run_executes_user_notebook(dbn):
    cells = [nbformat.v4.new_code_cell("corpus = None", metadata={"tags": ["parameters"]})]
    cells.append(nbformat.v4.new_code_cell("print(corpus.upper())"))
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"language_info": {"name": "python"}}), "mine.ipynb")
    assert dbn("run", "mine.ipynb", "--corpus", "voices", "--out", "b")[0] == 0
    assert nbformat.read("b/voices.ipynb", 4).cells[-1].outputs[0].text == "VOICES\n"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["multitask", "likability", "evaluate"])
def test_experiments_run_with_defaults(name, tmp_path):
    papermill.execute_notebook(get_experiment_path(name), None, cwd=tmp_path, progress_bar=False)
    (directory,) = (tmp_path / "results").iterdir()
    results = load_results(directory)
    assert results.summary["ua"].max() > results.chance + 0.1
    assert results.record.no_vad == (name != "evaluate")


@pytest.mark.slow
def test_every_interface_reads_messy_manifest_identically(voices, tmp_path, dbn):
    clean = pd.read_csv(voices / "manifest.csv")
    shutil.copytree(voices / "wav", tmp_path / "my wavs")
    messy = clean.assign(file=clean["file"].str.replace("wav/", "my wavs\\"), label=" " + clean["label"])
    text = messy.rename(columns={"file": "Path", "label": "Emotion "}).to_csv(index=False, sep=";", decimal=",")
    (tmp_path / "m.csv").write_text("Recordings;;\n\n" + text, encoding="utf-8-sig")
    options = ["--system", "ridge", "--features", "egemaps"]
    assert dbn("evaluate", tmp_path / "m.csv", *options, "--out", "shell")[0] == 0
    assert dbn("run", "evaluate", "--corpus", tmp_path / "m.csv", *options, "--out", "batch")[0] == 0
    expected = evaluate(voices, "ridge", "egemaps").scores
    assert load_results("shell").scores == load_results("batch/m").scores == expected

    (tmp_path / "my wavs/s1_sad_1.wav").write_bytes(b"")
    for command in (["evaluate"], ["run", "evaluate", "--corpus"]):
        status, _, err = dbn(*command, tmp_path / "m.csv", *options)
        assert status == 1 and "s1_sad_1.wav (row 13): empty file" in err


@pytest.mark.slow
def test_batch_runs_regression_by_group_with_tuning(table, dbn):
    table.drop(columns="label").assign(who=table["speaker"], sex=table["speaker"] > "s2").drop(
        columns="speaker"
    ).to_csv("t.csv")
    options = "--target valence --by sex --tune ridge.penalty=0.1,10 --system ridge --features table --folds 3 --out b"
    status, out, err = dbn("run", "evaluate", "--corpus", "t.csv --column speaker=who", *options.split())
    assert status == 0 and "CCC" in out, err
    results = load_results("b/t")
    assert results.scores["ridge"]["ccc"] > 0.8 and len(results.tuned) == 3 and len(results.score_groups("sex")) == 2
    assert pd.read_csv("b/summary.csv")["CCC"].item() == pytest.approx(results.scores["ridge"]["ccc"], abs=0.001)


def test_label_curve_compares_with_and_without_auxiliary(table):
    auxiliary = table[54:].assign(file="other-" + table["file"])
    options = {"features": "table", "folds": 3, "jobs": 1}
    curve = compute_label_curve(table[:54], [1, None], "ridge", auxiliary=auxiliary, **options)
    assert curve["auxiliary"].tolist() == [False, True] * 2 and curve["ua"][1] > curve["ua"][0]
    assert curve["ua"][2] == evaluate(table[:54], "ridge", **options).scores["ridge"]["ua"]
    ax = plot_label_curve(curve)
    assert [label.get_text() for label in ax.get_xticklabels()] == ["1", "all"]
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["ridge", "ridge + auxiliary"]


@pytest.mark.parametrize("name", ["tour", *EXPERIMENTS])
def test_copied_notebooks_import_only_public_names(name):
    modules = [
        "data.voices",
        "lab",
        "reporting.descriptions",
        "papers.experiment",
        "papers.multitask",
        "papers.learning_curve",
    ]
    names = {"": dbn_notebooks.__all__, "evaluation": ["figures"], "papers": ["multitask", "likability"]}
    names["evaluation.figures"] = ["plot_learning"]
    code = "\n".join(
        cell.source for cell in nbformat.read(get_experiment_path(name), 4).cells if cell.cell_type == "code"
    )
    imports = [node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.ImportFrom)]
    assert imports
    for node in imports:
        module = node.module.partition(".")[2]
        assert module in modules or {alias.name for alias in node.names} <= set(names[module])


def test_notebook_of_earlier_release_is_refused_then_kept_beside_new_copy(dbn):
    cells = [nbformat.v4.new_code_cell("corpus = 'mine'", metadata={"tags": ["parameters"]})]
    cells.append(nbformat.v4.new_code_cell("from dbn_notebooks.evaluation.batches import check_parameters, keep"))
    nbformat.write(nbformat.v4.new_notebook(cells=cells), "evaluate.ipynb")
    original = Path("evaluate.ipynb").read_bytes()
    status, _, err = dbn("run", "evaluate.ipynb", "--corpus", "voices")
    assert status == 1 and "release 0.3.0 or earlier" in err and "Run dbn lab" in err
    copy_notebooks(Path())
    assert (
        Path("evaluate-old-1.ipynb").read_bytes() == original and b"load_corpora" in Path("evaluate.ipynb").read_bytes()
    )
    assert not any(cell.get("outputs") for cell in json.loads(Path("tour.ipynb").read_bytes())["cells"])


def test_relative_corpus_path_may_start_where_lab_was_started(voices, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DBN_LAB_START", str(voices.parent))
    assert len(load_corpora(f"{voices.name}/manifest.csv")) == 48


def test_run_passes_corpus_options_to_notebook(dbn, monkeypatch):
    calls = []
    monkeypatch.setattr("dbn_notebooks.papers.batch.run_batch", lambda *arguments: calls.append(arguments) or [])
    assert dbn("run", "evaluate", "--corpus", "a.csv --scale 1,7", "--auxiliary", "b.csv --column label=mood")[0] == 0
    _, corpora, _, _, parameters = calls[0]
    assert corpora == [{"source": "a.csv", "scale": [1, 7]}]
    assert parameters == {"protocol": {"auxiliary": [{"source": "b.csv", "columns": {"label": "mood"}}]}}
