"""The CPU rows of the speed page: `speed.py [ROW...]`. Whole commands need EmoDB, at DBN_EMODB or by download."""

import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import joblib
import numpy as np
from common import DBN, EMODB, ROOT, make_ratio_row, store_rows, time_call, time_command
from everyday import make_feature_table, time_commands, time_large_corpora, time_systems
from training import Rows, Workload, benchmark_cd, benchmark_fine_tuning

from dbn_notebooks import evaluate, load_corpus
from dbn_notebooks.papers.multitask import list_sweep_systems

PEER_PYTHON = str(ROOT / ".bench/bin/python")
NKULULEKO_CONFIG = """
[EXP]
root = {directory}
name = peer
[DATA]
databases = ['emodb']
emodb = {directory}/manifest.csv
emodb.type = csv
emodb.absolute_path = True
emodb.split_strategy = speaker_split
target = emotion
[FEATS]
type = ['os']
set = ComParE_2016
scale = standard
[MODEL]
type = svm
kernel = linear
class_weight = True
logo = 10
n_jobs = {core_count}
"""
OPENSMILE_SCRIPT = """
import sys, glob, joblib, opensmile
def extract_files(files):
    smile = opensmile.Smile(opensmile.FeatureSet.ComParE_2016, opensmile.FeatureLevel.Functionals)
    return [smile.process_file(file) for file in files]
files, core_count = glob.glob(sys.argv[1] + "/**/*.wav", recursive=True), joblib.cpu_count()
joblib.Parallel(core_count)(joblib.delayed(extract_files)(files[index::core_count]) for index in range(core_count))
"""


def write_manifest(directory: Path) -> Path:
    """Write a manifest of EmoDB that both `dbn` and nkululeko read."""
    corpus, path = load_corpus(EMODB), directory / "manifest.csv"
    table = corpus.table.assign(file=f"{corpus.root}/" + corpus.table["file"], speaker="s" + corpus.table["speaker"])
    table.rename(columns={"label": "emotion"})[["file", "speaker", "emotion"]].to_csv(path, index=False)
    return path


def benchmark_command(directory: Path) -> Rows:
    """Compare a whole evaluation with nkululeko's. It uses whole recordings without augmentation, so `dbn` does too."""
    options = ["--features", "compare", "--system", "static", "--no-vad"]
    dbn_argv = [DBN, "evaluate", write_manifest(directory), *options]
    (directory / "peer.ini").write_text(NKULULEKO_CONFIG.format(directory=directory, core_count=joblib.cpu_count()))
    peer_argv = [PEER_PYTHON, "-m", "nkululeko.nkululeko", "--config", directory / "peer.ini"]
    opensmile_argv = [sys.executable, "-c", OPENSMILE_SCRIPT, load_corpus(EMODB).root]

    def time_cold_runs(cache_name: str) -> list[float]:
        shutil.rmtree(directory / "peer", ignore_errors=True)
        return [time_command(*argv, cache=directory / cache_name)[0] for argv in (opensmile_argv, dbn_argv, peer_argv)]

    extraction, cold, peer_cold = np.min([time_cold_runs(cache_name) for cache_name in "abc"], axis=0)
    cached, output = time_command(*dbn_argv, cache=directory / "c", repeats=3)
    peer_cached, peer_output = time_command(*peer_argv, repeats=3)
    ua = float(re.search(r"static +([\d.]+)", output)[1])
    peer_ua = 100 * float(re.findall(r"UAR: ([\d.]+)", peer_output)[-1])
    assert abs(ua - peer_ua) < 3, (ua, peer_ua)
    work, agreement = "EmoDB, compare, static, leave one speaker out", f"UA {ua:.1f}; nkululeko {peer_ua:.1f}"
    yield make_ratio_row(f"{work}: cached", cached, "nkululeko", peer_cached, 5, agreement)
    yield make_ratio_row(f"{work}: cold", cold, "bare extraction on all cores", extraction, 1 / 1.3, "")
    yield make_ratio_row(f"{work}: cold", cold, "nkululeko", peer_cold, 2, agreement)


def benchmark_startup(directory: Path) -> Rows:
    yield make_ratio_row("dbn --help", time_command(DBN, "--help", repeats=5)[0], "its budget", 0.3, 1, "")
    seconds, _ = time_command(DBN, "info", write_manifest(directory), repeats=3)
    yield make_ratio_row("dbn info, EmoDB manifest", seconds, "its budget", 1.5, 1, "")


def benchmark_sweep(row_count: int, fold_count: int) -> Rows:
    """Compare Figure 2 in one call of `evaluate` with one call for each setting. With one fold, a tenth is tested."""
    table = make_feature_table(row_count, speakers=18 if fold_count > 1 else 10, split=fold_count == 1)
    options = {"recipe": "xia2015", "folds": fold_count if fold_count > 1 else None, "device": "cpu"}
    corpus, systems = load_corpus(table), list_sweep_systems()

    def compute_scores(*calls: list[str]) -> list[float]:
        return [ua for names in calls for ua in evaluate(corpus, names, "table", **options).summary["ua"]]

    evaluate(corpus, "dbn:8", "table", **options)  # both sides start with the workers running
    seconds, scores = time_call(lambda: compute_scores(systems))
    separate_seconds, separate_scores = time_call(lambda: compute_scores(*([system] for system in systems)))
    assert scores == separate_scores
    work = f"Figure 2 sweep, {row_count:,} × 1,582, " + ("1 fold" if fold_count == 1 else f"{fold_count} folds")
    yield make_ratio_row(work, seconds, "each setting by itself", separate_seconds, 3, "equal scores")


BENCHMARKS: dict[str, Callable[[Path], Rows | None]] = {
    "cd-wide": lambda _: benchmark_cd(PEER_PYTHON, Workload(394, 6125, 2048, 20, 3), 2.5),
    "cd-tall": lambda _: benchmark_cd(PEER_PYTHON, Workload(4978, 1582, 1024, 64, 5), 2.5),
    "fine-tune-1": lambda _: benchmark_fine_tuning(1, 20),
    "fine-tune-3": lambda _: benchmark_fine_tuning(3, 3),
    "sweep": lambda _: benchmark_sweep(800, 6),
    "sweep-large": lambda _: benchmark_sweep(5531, 1),
    "command": benchmark_command,
    "start-up": benchmark_startup,
    "scale": lambda _: time_large_corpora(),
    "everyday": time_commands,
    "systems": lambda _: time_systems(),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or BENCHMARKS:
        with tempfile.TemporaryDirectory() as directory:
            for row in BENCHMARKS[name](Path(directory)) or ():
                store_rows("speed", [row], ("work", "against"))
