"""The accuracy tables of the results page: `accuracy.py EMODB RAVDESS EMOTALE [PART...]`, with corpus directories."""

import sys
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd
from common import MEASURED, store_rows

from dbn_notebooks import Corpus, DBNClassifier, evaluate, load_corpus
from dbn_notebooks.features.pipeline import DEFAULT_FEATURES
from dbn_notebooks.utils.plotting import render_figure

DIRECTORIES = dict(zip(["EmoDB", "RAVDESS", "EmoTale"], sys.argv[1:4]))
CORPORA = {name: load_corpus(directory) for name, directory in DIRECTORIES.items()}
FOLDS = {"EmoDB": "speaker", "RAVDESS": 6, "EmoTale": 6}
SMALL_FEATURES = "whisper-base@padded"
EMOBOX_TEST_ACTORS = ["01 11 20 21", "04 10 12 14", "08 09 19 23", "03 05 07 24", "02 15 16 18", "06 13 17 22"]
ABLATIONS = {
    "no pre-training": {"pretrain_epochs": 0},
    "no shortcut": {"shortcut": 0},
    "no shortcut, no pre-training": {"shortcut": 0, "pretrain_epochs": 0},
    "shortcut alone": {"shortcut": 1, "n_epochs": 0},
}


def score_corpus(part: str, name: str, corpus: Corpus, features: str, systems: Any, **options: Any) -> None:
    """Evaluate `systems` with seed 0, and store their UA and its interval in per cent."""
    summary = evaluate(corpus, systems, features, **options).summary
    rows = (100 * summary[["ua", "ua_low", "ua_high"]]).round(1).reset_index().to_dict("records")
    labels = {"part": part, "corpus": name, "features": features}
    store_rows("accuracy", [labels | row for row in rows], ("part", "corpus", "features", "system"))


def score_corpora(part: str, features: str, systems: Any, **options: Any) -> None:
    for name, corpus in CORPORA.items():
        score_corpus(part, name, corpus, features, systems, folds=FOLDS[name], **options)


def score_emobox_folds() -> None:
    corpus = CORPORA["RAVDESS"]
    folds = {actor: number for number, actors in enumerate(EMOBOX_TEST_ACTORS, 1) for actor in actors.split()}
    corpus = replace(corpus, table=corpus.table.assign(emobox=corpus.table["speaker"].map(folds)))
    score_corpus("EmoBox folds", "RAVDESS", corpus, DEFAULT_FEATURES, ["ridge", "dbn"], folds="emobox")


def score_default_features() -> None:
    """The default systems, the network with one parameter changed, and each second task where there are ratings."""
    variants = {label: DBNClassifier(objective="plain", **parameters) for label, parameters in ABLATIONS.items()}
    for name, corpus in CORPORA.items():
        systems = ["static", "ridge", "dbn", variants, *(["hard", "soft"] if corpus.ratings else [])]
        score_corpus("defaults", name, corpus, DEFAULT_FEATURES, systems, folds=FOLDS[name])


def score_corpus_pairs() -> None:
    for source, corpus in CORPORA.items():
        for target in [name for name in CORPORA if name != source]:
            pair = f"{source} → {target}"
            score_corpus("cross-corpus", pair, corpus, DEFAULT_FEATURES, ["ridge", "dbn"], test=CORPORA[target])


def score_regression() -> None:
    targets = ["valence", "activation", "dominance"]
    summary = evaluate(CORPORA["EmoTale"], ["static", "ridge", "dbn"], target=targets, folds=6).summary
    rows = summary[["ccc", "ccc_low", "ccc_high", "pearson", "mae"]].round(3).reset_index().to_dict("records")
    store_rows("regression", rows, ("system", "target"))


def draw_headline(ax: Any) -> None:
    """The figure of the front page and the README."""
    table = pd.read_csv(MEASURED / "accuracy.csv").set_index(["part", "features", "system"]).sort_index()
    bars = {
        "linear SVM, is10": (("defaults", "is10", "static"), "0.8"),
        "DBN, is10": (("defaults", "is10", "dbn"), "0.6"),
        "DBN, Whisper base": (("defaults", SMALL_FEATURES, "dbn"), "#56B4E9"),
        "ridge, Whisper turbo": (("defaults", DEFAULT_FEATURES, "ridge"), "#E69F00"),
        "DBN, Whisper turbo (default)": (("defaults", DEFAULT_FEATURES, "dbn"), "#0072B2"),
    }
    for index, (label, (key, color)) in enumerate(bars.items()):
        rows = table.loc[key].set_index("corpus").loc[list(CORPORA)]
        errors = [rows["ua"] - rows["ua_low"], rows["ua_high"] - rows["ua"]]
        positions = [corpus_index + 0.18 * (index - 2) for corpus_index in range(len(CORPORA))]
        container = ax.bar(positions, rows["ua"], 0.17, yerr=errors, color=color, label=label, error_kw={"lw": 0.8})
        ax.bar_label(container, fmt="%.1f", label_type="center", color="w" if index == 4 else "k", rotation=90)
    ax.set_xticks(range(3), [f"{name}\n{len(corpus.classes)} emotions" for name, corpus in CORPORA.items()])
    ax.set(ylabel="Unweighted accuracy (%)", ylim=(0, 100))
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="small")


PARTS = {
    "default": score_default_features,
    "small": partial(score_corpora, "defaults", SMALL_FEATURES, ["ridge", "dbn"]),
    "is10": partial(score_corpora, "defaults", "is10", ["static", "ridge", "dbn"]),
    "emobox": score_emobox_folds,
    "regression": score_regression,
    "cross-corpus": score_corpus_pairs,
    "headline": lambda: (MEASURED / "headline.svg").write_bytes(render_figure(draw_headline, (8, 2.9), "svg")),
}

if __name__ == "__main__":
    for part in sys.argv[4:] or PARTS:
        PARTS[part]()
