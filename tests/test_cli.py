"""The command line, end to end."""

import json
import shlex
from pathlib import Path

import pandas as pd
import pytest
from helpers import SMALL_FLAGS, write_audio

from dbn_notebooks import load_results


@pytest.mark.slow
def test_emodb_scores(emodb, dbn):
    assert dbn("evaluate", emodb, "--features", "is10", "--system", "static", "--no-vad", "--out", "whole")[0] == 0
    assert load_results("whole").scores["static"]["ua"] == pytest.approx(0.765, abs=0.01)
    status, out, _ = dbn("evaluate", emodb, "--features", "is10", "--system", "dbn", "--out", "r")
    scores = json.loads(Path("r/results.json").read_text(encoding="utf-8"))["scores"]
    assert status == 0 and "leave one speaker out" in out
    assert scores["dbn"]["ua"] >= 0.79
    header = "file,speaker,fold,system,seed,truth,prediction,p_anger,"
    assert Path("r/predictions.csv").read_text(encoding="utf-8").startswith(header)


def test_demo(dbn):
    status, out, err = dbn("demo", "--out", "r")
    summary = load_results("r").summary
    assert status == 0 and "synthetic" in out and "dbn evaluate emodb" in err and Path("r/export/plane.png").is_file()
    assert list(summary.index) == ["static", "dbn", "hard", "soft"] and summary["ua"].between(0.45, 0.95).all()


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_feature_table_gives_the_result_of_its_audio(voices, dbn, suffix):
    manifest = pd.read_csv(voices / "manifest.csv")
    manifest.assign(
        file=f"{voices}/" + manifest["file"], age=manifest.index % 7, valence=manifest["valence"] * 20
    ).to_csv("m.csv")
    options = ["--system", "static", "--system", "soft", "--folds", 2, "--jobs", 1, *SMALL_FLAGS]
    assert dbn("features", "m.csv", "--scale", "0,100", "--features", "egemaps", "--out", f"f.{suffix}")[0] == 0
    assert dbn("evaluate", "m.csv", "--scale", "0,100", "--features", "egemaps", "--out", "audio", *options)[0] == 0
    assert dbn("evaluate", f"f.{suffix}", "--out", "table", *options)[0] == 0
    assert Path("audio/predictions.csv").read_bytes() == Path("table/predictions.csv").read_bytes()


def test_recorded_command_repeats_the_run(table, dbn):
    table.rename(columns={"label": "my mood"}).to_csv("a table.csv")
    options = [
        "--column",
        "label=my mood",
        "--merge",
        "loud=angry,happy",
        "--scale",
        "-5,5",
        "--per-speaker",
        "--seed",
        1,
        2,
    ]
    assert (
        dbn("evaluate", "a table.csv", "--features", "table", "--out", "a", "--jobs", 1, *options, *SMALL_FLAGS)[0] == 0
    )
    assert dbn(*shlex.split(load_results("a").info["command"])[1:], "--out", "b", "--jobs", 1)[0] == 0
    assert Path("a/predictions.csv").read_bytes() == Path("b/predictions.csv").read_bytes()
    assert dbn("compare", "a", "b")[1].count("1.000") >= 3
    assert dbn("export", "a")[0] == 0 and Path("a/export/systems.pdf").read_bytes().startswith(b"%PDF")


def test_info_lists_the_problems(dbn):
    for name in ("a.wav", "b.flac"):
        write_audio(Path(name), subtype="FLOAT" if name == "a.wav" else "PCM_24")
    Path("c.wav").write_bytes(Path("a.wav").read_bytes())
    Path("m.csv").write_text("file,speaker,label\na.wav,1,x\nb.flac,2,x\nc.wav,2,x\nlost.wav,2,y\n")
    status, out, _ = dbn("info", "m.csv")
    assert status == 1
    for fact in (
        "x 3, y 1",
        "lost.wav (row 5): not found",
        "the same audio: a.wav, b.flac, c.wav",
        "only one speaker has the class y",
    ):
        assert fact in out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("evaluate nowhere", "no file or directory nowhere"),
        ("evaluate .", "Files not found"),
        ("evalute t.csv", "evalute"),
        ("evaluate t.csv --sistem dbn", "--sistem"),
        ("evaluate t.csv --jobs many", "--jobs"),
        ("evaluate t.csv --jobs 0", "--jobs"),
        ("evaluate t.csv --system deep", "Unknown system 'deep'"),
        ("evaluate t.csv --features is11", "Unknown feature set 'is11'"),
        ("evaluate t.csv --recipe xia", "Unknown recipe"),
        ("evaluate t.csv --set hidden_sizes", "KEY=VALUE"),
        ("evaluate t.csv --set hidden_sizes=big", "hidden_sizes must be"),
        ("evaluate t.csv --system ridge --set n_epochs=3", "belongs to none of the systems"),
        ("evaluate t.csv --system hard", "needs activation ratings"),
        ("evaluate t.csv --device tpu", "'tpu' is not available"),
        ("evaluate t.csv --scale 5", "LOW,HIGH"),
        ("evaluate t.csv", "give --features table"),
        ("evaluate t.csv --features table --out t.csv", "Choose a new or empty directory"),
        ("features t.csv --features table --out t.csv", "is an input of this command"),
        ("features t.csv --features table --out f.txt", ".parquet or .csv"),
        ("predict nowhere a.wav", "no model.json"),
        ("run nothing --corpus t.csv", "not a notebook"),
        ("run multitask --corpus t.csv --param wieght=1", "Unknown parameter wieght"),
    ],
)
def test_invalid_command_prints_one_error_line(table, dbn, command, message):
    table.drop(columns="activation").to_csv("t.csv")
    status, out, err = dbn(*command.split())
    assert status != 0 and out == "" and message in err and len(err.splitlines()) == 1
    assert [path.name for path in Path().iterdir()] == ["t.csv"]
