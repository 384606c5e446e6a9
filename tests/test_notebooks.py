"""Every notebook runs to its end, so that its assertions hold.

The notebooks share the test process, each with a new namespace: a kernel for each would import torch a hundred times.
"""

import json
import os
import sys
import types

import matplotlib as mpl
import matplotlib.pyplot as plt
import pandas as pd
import pytest
import torch
from helpers import ROOT
from IPython.display import display

NOTEBOOKS = ROOT / "nbs"


def read_code_cells(path):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


def collect_notebooks():
    """The notebooks as test parameters. One that reads EmoDB is slow; the experiments have their own tests."""
    for path in sorted(NOTEBOOKS.rglob("*.ipynb")):
        if path.parent.name != "experiments" and ".ipynb_checkpoints" not in path.parts:
            marks = []
            if any("DBN_EMODB" in source for source in read_code_cells(path)):
                reason = "EmoDB is not available: set DBN_EMODB to its directory"
                marks = [pytest.mark.slow, pytest.mark.skipif(not os.environ.get("DBN_EMODB"), reason=reason)]
            yield pytest.param(path, id=path.relative_to(NOTEBOOKS).as_posix(), marks=marks)


@pytest.mark.parametrize("path", list(collect_notebooks()))
def test_notebook_runs(path, monkeypatch):
    module = types.ModuleType("__main__")
    module.display = display
    monkeypatch.setitem(sys.modules, "__main__", module)
    monkeypatch.chdir(path.parent)
    environment, dtype = os.environ.copy(), torch.get_default_dtype()
    try:
        with mpl.rc_context(), pd.option_context("display.max_colwidth", 50):
            for index, source in enumerate(read_code_cells(path), 1):
                exec(compile(source, f"{path.name}, code cell {index}", "exec"), vars(module))
    finally:
        plt.close("all")
        torch.set_default_dtype(dtype)
        os.environ.clear()
        os.environ.update(environment)
