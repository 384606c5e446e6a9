"""Killed commands resume to the same result, SIGINT prints no traceback, and a cluster survives a lost worker."""

import os
import random
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import DBN, make_rated_table

from dbn_notebooks.utils.exceptions import InputError
from dbn_notebooks.utils.parallel import Workers

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")]
TRAINING = "t.csv --features table --set hidden_sizes=64 --set n_epochs=150 --jobs 2 --seed 0 1"
COMMANDS = {  # the command, and the file that must be identical
    "features": ("features VOICES --features is10+egemaps --jobs 2 --out OUT/f.csv", "f.csv"),
    "evaluate": (f"evaluate {TRAINING} --system dbn --system soft --out OUT", "predictions.csv"),
    "train": (f"train {TRAINING} --out OUT", "model.json"),
    "run": (f"run evaluate --corpus {TRAINING} --system soft --folds 2 --weight 0.3 0.6 --out OUT", "summary.csv"),
}


@pytest.fixture
def start_command(tmp_path, voices):
    """Start a command in a process group of its own, with a cache for each output directory."""
    make_rated_table().to_csv(tmp_path / "t.csv")
    processes = []

    def start_process(command, out, program=DBN):
        argv = [str(voices) if argument == "VOICES" else argument.replace("OUT", out) for argument in command.split()]
        env = os.environ | {"DBN_CACHE": str(tmp_path / f"cache-{out}")}
        with (tmp_path / f"{out}.log").open("w") as log:
            options = {"cwd": tmp_path, "env": env, "stdout": log, "stderr": log, "start_new_session": True}
            restore_sigint = partial(
                signal.signal, signal.SIGINT, signal.SIG_DFL
            )  # a background job inherits Ctrl-C ignored
            processes.append(subprocess.Popen([program, *argv], preexec_fn=restore_sigint, **options))
        return processes[-1]

    yield start_process
    for process in processes:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def list_checkpoints(directory, out):
    return [*directory.glob(f"{out}/.run-*/[0-9a-f]*"), *directory.glob(f"cache-{out}/features/*/[0-9a-f]*")]


def stop_process(process, signal_number):
    """Signal a command, and check that every process it started ends."""
    descendants = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, signal_number) if signal_number == signal.SIGINT else process.send_signal(signal_number)
    process.wait(10)

    def has_exited(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(has_exited, descendants)), 20)


@pytest.mark.parametrize("name", COMMANDS)
def test_interrupted_run_resumes_to_equal_output(start_command, tmp_path, name):
    (command, output_name), start_time = COMMANDS[name], time.monotonic()
    assert start_command(command, "reference").wait() == 0
    duration = time.monotonic() - start_time

    process = start_command(command, "interrupted")
    wait_until(lambda: list_checkpoints(tmp_path, "interrupted"))
    stop_process(process, signal.SIGINT)
    assert process.returncode == 130 and "Traceback" not in (tmp_path / "interrupted.log").read_text()

    rng = random.Random(name)
    for _ in range(2):
        process = start_command(command, "interrupted")
        try:
            process.wait(duration * rng.uniform(0.2, 0.8))
        except subprocess.TimeoutExpired:
            stop_process(process, signal.SIGKILL)
    assert start_command(command, "interrupted").wait() == 0, (tmp_path / "interrupted.log").read_text()
    assert (tmp_path / "interrupted" / output_name).read_bytes() == (tmp_path / "reference" / output_name).read_bytes()


@pytest.fixture
def cluster(start_command, tmp_path):
    """A scheduler's address on loopback, a function that adds a worker to it, and the scheduler's process."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    dask, address = str(Path(DBN).with_name("dask")), f"tcp://127.0.0.1:{port}"
    loopback_options = "--host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0"
    scheduler = start_command(f"scheduler --port {port} {loopback_options}", "scheduler", dask)

    def add_worker(name):
        worker = start_command(f"worker {address} --nthreads 1 --no-nanny {loopback_options}", name, dask)
        wait_until(lambda: "Registered to" in (tmp_path / f"{name}.log").read_text())
        return worker

    return address, add_worker, scheduler


def test_shared_data_survives_worker_exit(cluster):
    """The only worker dies in whichever task it takes first. Its successor must be given the large matrix again."""
    address, add_worker, _ = cluster
    first, X, tasks = add_worker("first"), np.arange(2e6), list(np.arange(4000).reshape(4, -1))
    failing_pid = first.pid

    def sum_rows(X, rows):
        return os._exit(1) if os.getpid() == failing_pid else (X[rows].sum(), os.getpid())

    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(lambda: first.wait(60) and add_worker("second"))
        results = list(Workers(scheduler=address).run(sum_rows, X, tasks, "Sums", 1))
    assert results == [(X[rows].sum(), second.result().pid) for rows in tasks]


def test_failing_task_ends_run(cluster):
    address, add_worker, _ = cluster
    for number in range(4):
        add_worker(f"worker{number}")
    with pytest.raises(ZeroDivisionError):
        list(Workers(scheduler=address).run(divmod, 1, [1, 0, 2], "Quotients", 1))
    with pytest.raises(InputError, match="Every worker that took one task died"):
        list(Workers(scheduler=address).run(lambda *_: os._exit(1), None, [0], "Crashes", 1))


def test_scheduler_exit_ends_run(cluster):
    address, add_worker, scheduler = cluster
    add_worker("first")
    with pytest.raises(InputError, match="stopped or was restarted"):
        list(Workers(scheduler=address).run(os.kill, scheduler.pid, [signal.SIGKILL], "Kills", 1))


def test_cluster_output_equals_local_output_after_worker_loss(start_command, cluster, tmp_path):
    address, add_worker, _ = cluster
    workers = [add_worker("first"), add_worker("second")]
    for name in ("evaluate", "features", "run"):
        command, output_name = COMMANDS[name]
        process = start_command(f"{command} --scheduler {address}", f"cluster-{name}")
        if name == "evaluate":
            wait_until(lambda: list_checkpoints(tmp_path, "cluster-evaluate"))
            workers[0].kill()
            assert process.poll() is None
        assert process.wait(300) == 0, (tmp_path / f"cluster-{name}.log").read_text()
        assert start_command(command, f"local-{name}").wait() == 0
        assert (tmp_path / f"cluster-{name}" / output_name).read_bytes() == (
            tmp_path / f"local-{name}" / output_name
        ).read_bytes()
