"""What a user waits for where there is no peer: commands, systems, the report, and large corpora."""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile
from common import DBN, EMODB, ROOT, make_synthetic_features, store_rows, time_call, time_command

from dbn_notebooks import evaluate, load_corpus
from dbn_notebooks.evaluation.systems import SYSTEMS


def make_feature_table(rows: int, speakers: int = 10, split: bool = False) -> pd.DataFrame:
    """A rated corpus of 1,582 synthetic features. With `split`, its first speaker is the test part."""
    X, y, rated = make_synthetic_features(rows, 1582)
    metadata = pd.DataFrame({"speaker": np.arange(rows) % speakers, "label": y, **rated})
    metadata = metadata.assign(split=np.where(metadata["speaker"], "train", "test")) if split else metadata
    return pd.concat([pd.DataFrame(X).add_prefix("x"), metadata], axis=1)


def time_systems() -> None:
    """One fold of every named system by the default recipe, and the report of three."""
    from dbn_notebooks.reporting.html import render_report

    corpora = {f"{rows:,} rows (s)": load_corpus(make_feature_table(rows, split=True)) for rows in (550, 5500)}
    results = {size: evaluate(corpus, features="table", device="cpu") for size, corpus in corpora.items()}
    for name in SYSTEMS:
        if (
            not name.startswith("soft-") and name != "hard-activation"
        ):  # each of these costs the same as one in the table
            times = {
                size: time_call(partial(evaluate, c, name, "table", device="cpu"))[0] for size, c in corpora.items()
            }
            store_rows("systems", [{"system": name} | {size: f"{t:.1f}" for size, t in times.items()}], ("system",))
    times = {size: f"{time_call(partial(render_report, result))[0]:.1f}" for size, result in results.items()}
    store_rows("systems", [{"system": "the report of static, ridge and dbn", **times}], ("system",))


LARGE_CORPUS_SCRIPT = """
import json, pathlib, sys
sys.path.insert(0, sys.argv[1])
from common import time_call
from everyday import make_feature_table
from dbn_notebooks import evaluate, load_corpus
corpus = load_corpus(make_feature_table(int(sys.argv[2]), split=True))
seconds, _ = time_call(lambda: evaluate(corpus, sys.argv[3], "table", device="cpu"))
# Linux's own count for this process. ru_maxrss would start from the peak of the one that launched it.
peak = pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
print(json.dumps([seconds, int(peak) / 1e6]))
"""


def time_large_corpora() -> None:
    """One fold at the size of IEMOCAP and at ten times that, with the whole process's peak memory."""
    for system in ("static", "ridge", "dbn"):
        row = {"system": system}
        for rows in (5500, 55_000):
            output = time_command(sys.executable, "-c", LARGE_CORPUS_SCRIPT, ROOT / "benchmarks", rows, system)[1]
            seconds, memory = json.loads(output.splitlines()[0])
            row |= {f"{rows:,} rows (s)": f"{seconds:.1f}", f"{rows:,} rows (GB)": f"{memory:.1f}"}
        store_rows("scale", [row], ("system",))


def write_uncached_audio(paths: list[Path], path: Path, pause_seconds: float = 0) -> Path:
    """Join 16 kHz recordings, each followed by a pause, under new noise so that no cache holds their features."""
    parts = [np.pad(soundfile.read(source)[0], (0, round(pause_seconds * 16_000))) for source in paths]
    samples = np.concatenate(parts)
    soundfile.write(path, 0.9 * samples + np.random.default_rng().normal(0, 3e-4, len(samples)), 16_000)
    return path


def time_commands(directory: Path) -> None:
    """What a user waits for, with the default features. Those of EmoDB are cached first."""
    corpus, model = load_corpus(EMODB), directory / "model"
    paths = [corpus.root / file for file in corpus.table["file"]]
    time_command(DBN, "features", EMODB, "--out", "features.parquet")
    one_file, hour = (
        write_uncached_audio(paths[:1], directory / "a.wav"),
        write_uncached_audio(paths, directory / "hour.wav", pause_seconds=3.95),
    )
    commands = {
        "dbn features, EmoDB cached, to Parquet": ["features", EMODB, "--out", "features.parquet"],
        "dbn evaluate, EmoDB cached": ["evaluate", EMODB],
        "dbn run evaluate, EmoDB cached": ["run", "evaluate", "--corpus", EMODB],
        "dbn train, EmoDB cached": ["train", EMODB, "--out", model],
        "dbn export, a model": ["export", model, "--out", "model.onnx"],
        "dbn predict, one new file": ["predict", model, one_file],
        "dbn predict, 1,000 cached files": ["predict", model, *(2 * paths)[:1000]],
        "dbn predict --segment, a new hour with 25 minutes of speech": ["predict", model, hour, "--segment"],
    }
    seconds = {"dbn demo, nothing cached": time_command(DBN, "demo", cache=directory / "cache")[0]}
    seconds |= {name: time_command(DBN, *argv)[0] for name, argv in commands.items()}
    store_rows("everyday", [{"command": name, "seconds": f"{seconds[name]:.1f}"} for name in seconds], ("command",))
