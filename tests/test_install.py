"""The package works from a wheel and from a git URL, in a new environment outside the checkout."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from urllib.request import urlopen

import pytest
from helpers import ROOT, SMALL_FLAGS

pytestmark = pytest.mark.slow
ENVIRONMENT = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}


def run_command(*argv):
    process = subprocess.run(list(map(str, argv)), env=ENVIRONMENT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]
    return process.stdout


def copy_repository(destination):
    """Commit the working tree to a new repository, so that uncommitted work is tested too."""
    for name in run_command("git", "-C", ROOT, "ls-files", "--cached", "--others", "--exclude-standard").splitlines():
        if (ROOT / name).is_file():
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, destination / name)
    git = ["git", "-C", destination, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "test"]):
        run_command(*git, *arguments)


def request_served_page(dbn, model):
    """Start `dbn serve` on loopback, and return its front page."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with subprocess.Popen([dbn, "serve", model, "--port", str(port)], env=ENVIRONMENT) as server:
        try:
            deadline = time.monotonic() + 120
            while server.poll() is None and time.monotonic() < deadline:
                with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/", timeout=10) as response:
                    return response.read().decode()
                time.sleep(0.5)
            pytest.fail("dbn serve did not respond")
        finally:
            server.kill()


def test_new_environment_runs_every_main_command(tmp_path, voices, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source, scripts = tmp_path / "source", tmp_path / "env" / ("Scripts" if os.name == "nt" else "bin")
    copy_repository(source)
    run_command(sys.executable, "-m", "build", "--outdir", "dist", source)
    run_command(sys.executable, "-m", "venv", "env")
    install = [scripts / "python", "-m", "pip", "install", "--no-compile", "-c", ROOT / "constraints.txt"]
    dbn, (wheel,) = scripts / "dbn", (tmp_path / "dist").glob("*.whl")

    run_command(*install, wheel)
    options = ["--features", "whisper-tiny", "--folds", 2, "--jobs", 1, *SMALL_FLAGS]
    assert "synthetic" in run_command(dbn, "demo", "--out", "demo")
    run_command(dbn, "train", voices, *options, "--out", "model")
    assert len(run_command(dbn, "predict", "model", voices).splitlines()) == 1 + 48
    run_command(dbn, "export", "model", "--out", "model.onnx")
    assert (tmp_path / "model.onnx").stat().st_size > 1e6

    run_command(*install, f"{wheel}[serve]")
    assert "<html" in request_served_page(dbn, "model")

    run_command(*install, "--force-reinstall", "--no-deps", f"git+{source.as_uri()}")
    assert "ridge" in run_command(dbn, "run", "evaluate", "--corpus", voices, *options, "--out", "batch")
    shutil.rmtree(tmp_path / "env")
