"""Build the package from the metadata in settings.ini."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

parser = ConfigParser()
parser.read("settings.ini", encoding="utf-8")
settings = parser["DEFAULT"]
EXTRAS = ("lab", "cluster", "encoders", "serve", "dev")

setup(
    **{key: settings[key] for key in ("name", "version", "description", "author", "license", "python_requires")},
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    install_requires=settings["requirements"].split(),
    extras_require={extra: settings[f"{extra}_requirements"].split() for extra in EXTRAS},
    entry_points={"console_scripts": settings["console_scripts"].split()},
    packages=[*find_packages(include=["dbn_notebooks*"]), "dbn_notebooks.experiments"],
    package_dir={"dbn_notebooks.experiments": "nbs/experiments"},
    package_data={"dbn_notebooks": ["py.typed"], "dbn_notebooks.experiments": ["*.ipynb"]},
)
