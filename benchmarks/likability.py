"""Run Brueckner and Schuller's experiment with seed 0, and store its tables for the results page.

python benchmarks/likability.py --nsc Subjective_Speaker_Characteristics --emodb EMODB

The calls are those of `dbn run likability`. A table whose corpus is not given stays as it is.
"""

import argparse
from pathlib import Path

import pandas as pd
from common import MEASURED

from dbn_notebooks import Corpus, evaluate, load_corpus
from dbn_notebooks.papers import likability
from dbn_notebooks.papers.experiment import choose_paper_features

AROUSAL = {"high": ["anger", "fear", "happiness"], "low": ["boredom", "neutral", "sadness"]}


def load_nsc(directory: Path) -> Corpus:
    """Return NSC's eGeMAPS features, labelled with each speaker's mean likability from 0 to 100."""
    table = pd.concat(map(pd.read_csv, sorted(directory.glob("data/speech_features/eGeMAPS*.csv"))), ignore_index=True)
    ratings = pd.read_csv(directory / "data/subjective_ratings/SC_ratings.csv")
    speakers = table["sample_heard"].str[1:4].astype(int)
    labels = 100 - speakers.map(ratings.groupby("speaker_ID")["unsympathisch"].mean())
    return load_corpus(table.rename(columns={"sample_heard": "file"}).assign(speaker=speakers, label=labels))


def run_experiment(name: str, corpus: Corpus, features: str, options: dict[str, bool], shared: Path | None) -> None:
    """Write both tables of the experiment on `corpus` to `likability-<name>.csv`."""
    results = evaluate(
        corpus,
        likability.list_systems({}),
        recipe="brueckner2012",
        shared=shared,
        jobs=1,  # one fold
        **choose_paper_features(corpus, features, "is12", None),
        **likability.build_protocol(corpus, None, options),
    )
    table = likability.build_table(results, likability.TABLE_1 + likability.TABLE_2)
    table.to_csv(MEASURED / f"likability-{name}.csv")
    epochs = {system: len(history["loss"]) for system in table.index for history in results.details(system, "history")}
    print(results, f"Epochs of fine-tuning: {epochs}", sep="\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nsc", type=Path, help="a clone of laufergall/Subjective_Speaker_Characteristics")
    parser.add_argument("--emodb", help="EmoDB's directory")
    parser.add_argument("--shared", type=Path, help="a directory for checkpoints, so that a stopped run resumes")
    arguments = parser.parse_args()
    if arguments.nsc:
        run_experiment("nsc", load_nsc(arguments.nsc), "table", {"cut": True}, arguments.shared)
    if arguments.emodb:
        corpus = load_corpus(arguments.emodb, merge=AROUSAL, classes=list(AROUSAL))
        run_experiment("emodb", corpus, "is12", {}, arguments.shared)
