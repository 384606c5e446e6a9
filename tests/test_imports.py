"""Imports point one way between packages, and backwards in the reading order within a package."""

import ast

import pytest
from helpers import ROOT

LAYERS = ["utils", "audio", "data", "features", "inference", "evaluation", "reporting", "papers"]
ALLOWED = {name: {*LAYERS[:index], "models"} for index, name in enumerate(LAYERS)}
ALLOWED |= {name: ALLOWED[name] - {"models"} for name in LAYERS[:4]} | {"models": {"utils"}}
# These modules are optimisations or output steps that an earlier notebook calls; a reader can skip them.
FORWARD_IMPORTS = {"models.lazy_sgd", "models.cuda_graph", "models.svm", "models.gpu_linalg", "reporting.html"}


def find_imported_modules(module):
    """The `package.module` names that the exported `module` imports, also inside functions."""
    package, name = module.split(".")
    tree = ast.parse((ROOT / "dbn_notebooks" / package / f"{name}.py").read_text(encoding="utf-8"))
    imported = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            parents = [[], ["dbn_notebooks", package], ["dbn_notebooks"]][node.level]
            path = [*parents, *(node.module.split(".") if node.module else [])]
            if path[0] == "dbn_notebooks":
                imported |= {".".join([*path, alias.name][1:3]) for alias in node.names}
    return {name for name in imported if "." in name}


def get_reading_order(package):
    return [f"{package}.{path.stem.partition('_')[2]}" for path in sorted((ROOT / "nbs" / package).glob("*.ipynb"))]


@pytest.mark.parametrize("package", ALLOWED)
def test_package_imports_only_earlier_modules(package):
    modules = get_reading_order(package)
    assert modules
    violations = [
        f"{module} imports {imported}"
        for index, module in enumerate(modules)
        if (ROOT / "dbn_notebooks" / f"{module.replace('.', '/')}.py").exists()
        for imported in find_imported_modules(module) - FORWARD_IMPORTS
        if imported not in modules[:index] and imported.split(".")[0] not in ALLOWED[package]
    ]
    assert violations == []
