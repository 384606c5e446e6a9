import os
import re
from pathlib import Path

import pytest
from helpers import PHONE_WIDTH, find_browser, make_rated_table

os.environ["MPLBACKEND"] = "agg"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DBN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def voices(tmp_path_factory):
    """48 synthetic recordings: four speakers, four emotions, with ratings."""
    from dbn_notebooks.data.voices import synthetic_voices

    return synthetic_voices(tmp_path_factory.mktemp("voices") / "voices", speakers=4, takes=3)


@pytest.fixture
def table():
    return make_rated_table()


@pytest.fixture(scope="session")
def emodb():
    if not os.environ.get("DBN_EMODB"):
        pytest.skip("EmoDB is not available: set DBN_EMODB to its directory")
    return Path(os.environ["DBN_EMODB"])


@pytest.fixture
def dbn(capsys, tmp_path, monkeypatch):
    """Run the command line in this process, in an empty directory. Returns the status, stdout and stderr."""
    from dbn_notebooks.cli import main

    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")

    def run_command(*argv):
        capsys.readouterr()
        status = main([str(argument) for argument in argv])
        return status, *capsys.readouterr()

    return run_command


@pytest.fixture
def page():
    """A Chromium page with a fake microphone, at the width of a phone. The test fails if it requests another host."""
    from playwright.sync_api import sync_playwright

    executable, external_urls = find_browser("chromium", "chromium-browser", "google-chrome"), []
    flags = ["--disable-background-networking", "--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=flags)
        page = browser.new_page(viewport={"width": PHONE_WIDTH, "height": 800})
        external = re.compile(r"^https?://(?!127\.0\.0\.1)")
        page.route(external, lambda route: external_urls.append(route.request.url) or route.abort())
        yield page
    assert external_urls == []
