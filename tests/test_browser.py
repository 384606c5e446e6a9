"""The report and the lab in Chromium."""

import os
import shutil
import signal
import socket
import subprocess
import time

import numpy as np
import pytest
import soundfile
from helpers import DBN, SMALL
from simulated_results import simulate_classification

from dbn_notebooks import evaluate
from dbn_notebooks.reporting.export import export_results
from dbn_notebooks.reporting.html import save_results

pytestmark = pytest.mark.slow
INSPECT_REPORT = """() => ({
  images: [...document.images].map(image => ({ alt: image.alt, scale: image.width / image.naturalWidth })),
  hiddenCells: [...document.querySelectorAll("td")].filter(td => td.getBoundingClientRect().right > innerWidth).length,
  overflows: document.documentElement.scrollWidth > innerWidth,
})"""
ALL_PLAYERS_LOADED = """count => {
  const players = [...document.querySelectorAll("audio")];
  return players.length == count && players.every(player => player.duration > 0.5);
}"""


def test_report_fits_screen_and_plays_mistakes(page, voices, tmp_path):
    shutil.copytree(voices, tmp_path / "project/my voices #1")
    options = {"overrides": SMALL, "folds": 2, "jobs": 1, "out": tmp_path / "project/results"}
    results = evaluate(tmp_path / "project/my voices #1", ["ridge", "soft"], "egemaps", **options)
    export_results(results, tmp_path / "export", embed_audio=True)
    shutil.copy(results.folder / "report.html", tmp_path / "copy.html")
    page.set_default_timeout(120_000)
    mistake_count = len(results.mistakes())
    assert mistake_count > 0

    def open_report(name):
        page.goto((tmp_path / name).as_uri())
        page.wait_for_function(ALL_PLAYERS_LOADED, arg=mistake_count)

    open_report("copy.html")  # the absolute links
    (tmp_path / "project").rename(tmp_path / "moved")
    for width in (390, 820, 1300):
        page.set_viewport_size({"width": width, "height": 800})
        open_report("moved/results/report.html")  # the relative links
        report = page.evaluate(INSPECT_REPORT)
        assert len(report["images"]) == 12 and not report["hiddenCells"] and not report["overflows"]
        assert all(0.85 < image["scale"] < 1.2 and len(image["alt"].split()) > 6 for image in report["images"])
    shutil.rmtree(tmp_path / "moved")
    open_report("export/report.html")  # the embedded clips


def test_report_carries_its_japanese_glyphs(page, tmp_path):
    save_results(simulate_classification({"ridge": 0.8}, ["怒り", "calm"]), tmp_path)
    page.goto((tmp_path / "report.html").as_uri())
    page.evaluate("async () => { await document.fonts.ready }")
    page.screenshot(path=tmp_path / "report.png", full_page=True)
    session = page.context.new_cdp_session(page)
    session.send("DOM.enable")
    session.send("CSS.enable")
    query = {"nodeId": session.send("DOM.getDocument")["root"]["nodeId"], "selector": "td[data-heading=class]"}
    (font,) = session.send("CSS.getPlatformFontsForNode", session.send("DOM.querySelector", query))["fonts"]
    assert font["isCustomFont"] and font["glyphCount"] == 2


def wait_for_port(port, timeout=120):
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.2)
    raise TimeoutError(f"JupyterLab did not listen on port {port} within {timeout} s.")


@pytest.fixture
def tour_url(voices, tmp_path):
    """Start `dbn lab` beside a corpus, with a tour that names that corpus by a relative path."""
    from dbn_notebooks.commands.experiments import copy_notebooks

    shutil.copytree(voices, tmp_path / "my-corpus")
    copy_notebooks(tmp_path / "dbn-lab")
    tour = tmp_path / "dbn-lab/tour.ipynb"
    tour.write_text(tour.read_text("utf-8").replace("source = synthetic_voices()", "source = 'my-corpus'"), "utf-8")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = ["--no-browser", "--ip=127.0.0.1", f"--port={port}", "--IdentityProvider.token=test"]
    options += ["--expose-app-in-browser", "--LabApp.news_url=", "--LabApp.extension_manager=readonly"]
    environment = os.environ | {name: str(tmp_path / name) for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR")}
    environment.pop("TQDM_DISABLE", None)
    environment.pop("MPLBACKEND", None)
    command = [DBN, "lab", *(f"--jupyter={option}" for option in options)]
    with subprocess.Popen(command, cwd=tmp_path, env=environment, start_new_session=True) as process:
        try:
            wait_for_port(port)
            yield f"http://127.0.0.1:{port}/lab/tree/tour.ipynb?token=test"
        finally:
            os.killpg(process.pid, signal.SIGTERM)


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
def test_tour_runs_in_jupyterlab(page, tour_url, voices, tmp_path):
    page.set_viewport_size({"width": 1300, "height": 7000})
    page.goto(tour_url)
    page.get_by_text("| Idle").wait_for(timeout=180_000)
    page.evaluate("() => { window.jupyterapp.commands.execute('notebook:run-all-cells') }")
    page.locator(".jp-RenderedImage img").nth(3).wait_for(timeout=600_000)  # the timeline
    page.get_by_text("my-corpus: 48 recordings").wait_for()
    page.get_by_role("slider").first.press("ArrowRight")
    page.get_by_text("hard@0.4: UA").wait_for()

    samples, rate = soundfile.read(voices / "wav/s1_sad_1.wav")
    soundfile.write(tmp_path / "mine.flac", np.resize(samples, 40 * rate), rate)
    with page.expect_file_chooser() as chooser:
        page.locator(".widget-upload").click()
    chooser.value.set_files(tmp_path / "mine.flac")
    page.get_by_role("cell", name="mine.flac").wait_for(timeout=120_000)
    page.wait_for_function("() => [...document.querySelectorAll('audio')].some(audio => audio.duration == 40)")
    page.screenshot(path=tmp_path / "tour.png")
    assert page.evaluate("() => [...document.querySelectorAll('audio')].filter(a => a.duration > 0.5).length") >= 7
    assert page.locator("[data-mime-type='application/vnd.jupyter.stderr']").all_inner_texts() == []
