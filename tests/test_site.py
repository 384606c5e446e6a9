"""The built site, in Chromium and Firefox at the width of a phone. `make test-slow` builds it first."""

import json
import queue
import re
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urldefrag

import psutil
import pytest
from helpers import PHONE_WIDTH, ROOT, find_browser

from dbn_notebooks import DBNClassifier
from dbn_notebooks.cli import app

pytestmark = pytest.mark.slow
SITE, NOTEBOOKS = ROOT / "_docs", ROOT / "nbs"
TEX = re.compile(r"\\[a-zA-Z]{2,}|\$\$|\$\w+[_^]")
# A function of a page's window. It lists the formulas that are not typeset, are cut off, or lack KaTeX's fonts.
FIND_FORMULA_DEFECTS = """async window => {
  const {document} = window, formulas = [...document.querySelectorAll(".formula")];
  document.body.getBoundingClientRect();  // layout starts the loading of fonts
  await document.fonts.ready;
  const hasFonts = [...document.fonts].some(font => font.family.includes("KaTeX") && font.status === "loaded");
  const isCutOff = node => node.scrollWidth > node.clientWidth + 2 && node.matches(".formula-display")
    || node.getBoundingClientRect().right > window.innerWidth;
  return formulas.filter(node => !hasFonts || !node.querySelector(".katex-html") || isCutOff(node))
    .map(node => node.dataset.tex);
}"""
INSPECT_PAGE = """() => {
  const main = document.querySelector("main").cloneNode(true);
  main.querySelectorAll("math, pre, code, script, style").forEach(node => node.remove());
  return {
    text: main.textContent,
    imageCount: document.images.length,
    brokenImages: [...document.images].filter(image => !image.naturalWidth).map(image => image.src),
    links: [...document.querySelectorAll("a[href]")].map(link => link.href),
    ids: [...document.querySelectorAll("[id]")].map(node => node.id),
    overflows: document.documentElement.scrollWidth > window.innerWidth + 1,
    inSidebar: document.querySelector("#quarto-sidebar .sidebar-link.active") !== null,
  };
}"""
# Playwright cannot drive a distribution's Firefox, so this page loads each page in a frame and posts the defects.
FIREFOX_DRIVER = """<!doctype html><iframe width="%d" height="800"></iframe><script type="module">
const frame = document.querySelector("iframe"), defects = {};
for (const name of %s) {
  await new Promise(resolve => { frame.onload = resolve; frame.src = name; });
  defects[name] = await (%s)(frame.contentWindow);
}
fetch("/", {method: "POST", body: JSON.stringify(defects)});
</script>"""
FIREFOX_OFFLINE_PREFERENCES = {
    "network.dns.disabled": True,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "app.normandy.enabled": False,
}


def get_pages():
    """Map the path of each page to the source of its notebook."""
    paths = sorted(path for path in NOTEBOOKS.rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts)
    names = (re.sub(r"\d\d_", "", path.relative_to(NOTEBOOKS).with_suffix(".html").as_posix()) for path in paths)
    return {name: path.read_text(encoding="utf-8") for name, path in zip(names, paths)}


def get_formula_pages():
    return [name for name in get_pages() if "data-tex=" in (SITE / name).read_text(encoding="utf-8")]


class SiteHandler(SimpleHTTPRequestHandler):
    """Serves the site and the Firefox driver, and queues what the driver posts."""

    def do_GET(self):
        if self.path != "/driver":
            return super().do_GET()
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write((FIREFOX_DRIVER % (PHONE_WIDTH, get_formula_pages(), FIND_FORMULA_DEFECTS)).encode())

    def do_POST(self):
        self.server.reports.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def server():
    assert (SITE / "index.html").is_file(), "build the site first: make docs"
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SiteHandler, directory=SITE)) as server:
        server.url, server.reports = f"http://127.0.0.1:{server.server_port}/", queue.Queue()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def find_dead_links(reports, site_url):
    for name, report in reports.items():
        for link in {link for link in report["links"] if link.startswith(site_url)}:
            target, anchor = urldefrag(unquote(link.removeprefix(site_url)))
            target = target or "index.html"
            if target not in reports or (anchor and anchor not in reports[target]["ids"]):
                yield f"{name}: dead link to {target}#{anchor}"


def test_every_page_is_complete_in_chromium(page, server):
    reports, failures = {}, []
    for name, source in get_pages().items():
        assert page.goto(server.url + name).ok, name
        formula_defects = page.evaluate(f"({FIND_FORMULA_DEFECTS})(window)")
        report = reports[name] = page.evaluate(INSPECT_PAGE)
        draws_figure = "= create_axes(" in source and name.startswith("models/")
        expected_image_count = max(draws_figure, source.count('"image/png"'))
        defects = {
            "raw TeX": TEX.findall(report["text"]),
            "formula defects": formula_defects,
            "missing figure": report["brokenImages"] or report["imageCount"] < expected_image_count,
            "prose in the title cell, which nbdev drops": len(json.loads(source)["cells"][0]["source"]) > 3,
            "wider than a phone": report["overflows"],
            "not in the sidebar": not report["inSidebar"],
        }
        failures += [f"{name}: {defect}: {evidence}" for defect, evidence in defects.items() if evidence]
    assert [*failures, *find_dead_links(reports, server.url)] == []


def test_formulas_fit_a_phone_in_firefox(server, tmp_path):
    preferences = (f'user_pref("{name}", {json.dumps(value)});' for name, value in FIREFOX_OFFLINE_PREFERENCES.items())
    (tmp_path / "user.js").write_text("\n".join(preferences))
    argv = [find_browser("firefox", "firefox-esr"), "--headless", "--no-remote", "--profile", tmp_path]
    with psutil.Popen([*argv, server.url + "driver"], stderr=subprocess.DEVNULL) as firefox:
        try:
            defects = server.reports.get(timeout=300)
        finally:
            firefox.terminate()
    assert "models/energy.html" in defects
    assert {name: formulas for name, formulas in defects.items() if formulas} == {}


def test_search_finds_a_page_and_shows_no_tex(page, server):
    entries = json.loads((SITE / "search.json").read_text(encoding="utf-8"))
    formula_pages = set(get_formula_pages())
    assert [e["href"] for e in entries if urldefrag(e["href"]).url in formula_pages and TEX.search(e["text"])] == []
    page.set_viewport_size({"width": 1300, "height": 900})
    page.goto(server.url + "models/energy.html")
    page.locator("#quarto-search input").fill("annealed importance")
    page.locator(".aa-Panel a[href*='annealing']").first.wait_for()


def test_sidebar_is_in_reading_order(page, server):
    page.goto(server.url)
    sections = page.locator("#quarto-sidebar .sidebar-menu-container > ul > li > .sidebar-item-container")
    titles = [text.strip() for text in sections.all_text_contents()]
    assert titles == ["Start", "Guides", "The method", "Experiments", "Results", "Reference", "Internals"]


def test_reference_lists_every_parameter_and_command(page, server):
    page.goto(server.url + "guides/api.html")
    names = ", ".join(page.locator("#dbnclassifier table").first.locator("td:first-child").all_text_contents())
    assert set(re.findall(r"\w+", names)) >= set(DBNClassifier().get_params())
    assert page.locator("[id='dbn.sample'] table").count() == 1
    page.goto(server.url + "guides/commands.html")
    headings = [text.strip() for text in page.locator("main h2").all_text_contents()]
    assert headings[:-1] == [f"dbn {command}" for command in app if not command.startswith("-")]
