"""Build the site in _docs from the notebooks' stored outputs.

Needs Quarto on the PATH and KaTeX in .tools; `make docs` provides both.
"""

import re
import shutil
from pathlib import Path

from nbdev.quarto import nbdev_docs

ROOT = Path(__file__).parents[1]
SITE = ROOT / "_docs"
KATEX = ROOT / ".tools/node_modules/katex"
# Quarto links jQuery and RequireJS from a CDN into any page with an HTML table. No page uses them.
CDN_SCRIPT = re.compile(r"^<script.*(cdn\.jsdelivr|cdnjs\.cloudflare|define\(.jquery).*\n", re.MULTILINE)


def copy_katex(destination: Path) -> None:
    """Copy the script, the style sheet, the licence, and the fonts in the one format that current browsers load."""
    shutil.copytree(KATEX / "dist/fonts", destination / "fonts", ignore=shutil.ignore_patterns("*.ttf", "*.woff"))
    for name in ("dist/katex.min.js", "dist/katex.min.css", "LICENSE"):
        shutil.copy(KATEX / name, destination)


def build_site() -> None:
    shutil.rmtree(ROOT / "_proc", ignore_errors=True)
    nbdev_docs(n_workers=1)
    copy_katex(SITE / "site_libs/katex")
    for page in SITE.rglob("*.html"):
        page.write_text(CDN_SCRIPT.sub("", page.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    build_site()
