"""A loaded model's latency for one 3 s recording, and `dbn serve` under load from eight clients on loopback.

    python benchmarks/server.py latency MODEL AUDIO_DIRECTORY
    python benchmarks/server.py load MODEL AUDIO_DIRECTORY

Under load, each client sends its next request as soon as it has a response. One request in four is a bad file.
"""

import argparse
import http.client
import io
import json
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import soundfile

from dbn_notebooks import load_model
from dbn_notebooks.audio.containers import find_audio_files
from dbn_notebooks.audio.decoding import Recording

CLIENT_COUNT, LOAD_SECONDS, REPEAT_COUNT = 8, 60, 11
MEASURED = Path(__file__).parents[1] / "nbs/guides/measured"


def measure_seconds(function: Callable[[], object]) -> float:
    time.sleep(0.3)  # BLAS threads spin after a call, and would slow the next one
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure_latency(model_directory: str, paths: list[Path]) -> dict[str, object]:
    """Time extraction alone and `Model.predict` in turn. The audio is passed as bytes, which are never cached."""
    model, content = (
        load_model(model_directory),
        min(paths, key=lambda path: abs(soundfile.info(path).duration - 3)).read_bytes(),
    )
    model.predictor.warm_up()
    functions = [lambda: model.predictor.extract_features([Recording(content)]), lambda: model.predict(content)]
    times = np.array([[measure_seconds(function) for function in functions] for _ in range(REPEAT_COUNT)])
    extraction, prediction = np.median(times, axis=0)
    return {
        "system": model.metadata.system,
        "extraction (ms)": round(1000 * extraction),
        "prediction (ms)": round(1000 * prediction),
        "ratio": round(prediction / extraction, 2),
    }


def create_bad_uploads(recording: bytes) -> list[tuple[bytes, int]]:
    """Return uploads that must be refused, each with its status."""
    ten_minutes = io.BytesIO()
    soundfile.write(ten_minutes, np.zeros(600 * 8000), 8000, format="FLAC")
    unusable = [b"", b"not audio" * 1000, recording[: len(recording) // 2], b"ffconcat version 1.0\nfile a.wav\n"]
    return [*((content, 422) for content in unusable), (ten_minutes.getvalue(), 413)]


def run_client(
    port: int, recordings: list[bytes], bad_uploads: list[tuple[bytes, int]], seed: int
) -> list[dict[str, object]]:
    rng, deadline, outcomes = np.random.default_rng(seed), time.monotonic() + LOAD_SECONDS, []
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    while time.monotonic() < deadline:
        is_good = rng.random() < 0.75
        content, expected = (
            (recordings[rng.integers(len(recordings))], 200) if is_good else bad_uploads[rng.integers(len(bad_uploads))]
        )
        connection.request("POST", "/predict", content)
        response = connection.getresponse()
        body = json.load(response)
        is_correct = response.status == expected and (not is_good or body[0]["problem"] == "")
        outcomes.append({"is_good": is_good, "is_correct": is_correct})
    return outcomes


def measure_load(model_directory: str, paths: list[Path]) -> dict[str, object]:
    """Start the server, load it, and sample its resident memory once a second."""
    recordings = [path.read_bytes() for path in paths[:: max(1, len(paths) // 50)]]
    bad_uploads, megabytes = create_bad_uploads(recordings[0]), []
    command = [str(Path(sys.executable).with_name("dbn")), "serve", model_directory, "--port", "0"]
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server,
        ThreadPoolExecutor(CLIENT_COUNT) as pool,
    ):
        try:
            port = next(int(match[1]) for line in server.stderr or [] if (match := re.search(r"http://.*:(\d+)", line)))
            clients = [pool.submit(run_client, port, recordings, bad_uploads, seed) for seed in range(CLIENT_COUNT)]
            for _ in range(LOAD_SECONDS):
                time.sleep(1)
                megabytes.append(psutil.Process(server.pid).memory_info().rss / 1e6)
            outcomes = pd.DataFrame([outcome for client in clients for outcome in client.result()])
        finally:
            server.send_signal(signal.SIGINT)
    good, bad = outcomes[outcomes["is_good"]], outcomes[~outcomes["is_good"]]
    return {
        "good requests": len(good),
        "failed": int((~good["is_correct"]).sum()),
        "bad requests": len(bad),
        "not refused": int((~bad["is_correct"]).sum()),
        **{f"peak MB, {start}-{start + 20} s": round(max(megabytes[start : start + 20])) for start in (0, 20, 40)},
    }


def main() -> None:
    measurements = {"latency": measure_latency, "load": measure_load}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("model")
    parser.add_argument("audio", type=Path)
    arguments = parser.parse_args()
    row = {"features": load_model(arguments.model).metadata.features}
    table = pd.DataFrame(
        [row | measurements[arguments.measurement](arguments.model, find_audio_files(arguments.audio))]
    )
    print(table.T.to_string(header=False))
    if (path := MEASURED / f"server-{arguments.measurement}.csv").exists():
        table = pd.concat([pd.read_csv(path), table]).drop_duplicates(
            table.filter(["features", "system"]).columns, keep="last"
        )
    table.to_csv(path, index=False)


if __name__ == "__main__":
    main()
