"""`Results` with simulated predictions, for tests of scores, figures and reports that need no fitting."""

import numpy as np
import pandas as pd

from dbn_notebooks.evaluation.records import RunRecord
from dbn_notebooks.evaluation.results import Results


def _build_rows(speaker_count, recordings_per_speaker):
    index = np.arange(speaker_count * recordings_per_speaker)
    speakers = index // recordings_per_speaker
    return pd.DataFrame(
        {
            "file": [f"r{number}.wav" for number in index],
            "speaker": [f"s{number:02}" for number in speakers],
            "fold": (speakers % 3 + 1).astype(str),
            "sex": np.array(["female", "male"])[speakers % 2],
        }
    )


def _build_results(tables, **fields):
    record = RunRecord(corpus="simulated", features="table", protocol="simulated", **fields)
    return Results(pd.concat(tables, ignore_index=True), record.to_json())


def simulate_classification(accuracies, classes="abc", speaker_count=8, recordings_per_speaker=30, **fields):
    """Each system in `accuracies` is right with that probability, and otherwise predicts the next class."""
    rng, rows, tables = np.random.default_rng(0), _build_rows(speaker_count, recordings_per_speaker), []
    truth, names = np.arange(len(rows)) % len(classes), np.array(list(classes), object)
    for system, accuracy in accuracies.items():
        for seed in fields.get("seeds", [0]):
            prediction = np.where(rng.random(len(rows)) < accuracy, truth, (truth + 1) % len(classes))
            confidence = rng.uniform(0.5, 1, (len(rows), 1))
            p = np.where(np.eye(len(classes))[prediction], confidence, (1 - confidence) / (len(classes) - 1))
            table = rows.assign(system=system, seed=seed, truth=names[truth], prediction=names[prediction])
            tables.append(table.join(pd.DataFrame(p.round(6), columns=[f"p_{name}" for name in names])))
    return _build_results(tables, classes=list(classes), **fields)


def simulate_regression(errors, targets=("valence", "activation"), speaker_count=8, **fields):
    """Each system in `errors` predicts the truth plus noise of that deviation. A tenth of the ratings are missing."""
    rng, tables = np.random.default_rng(0), []
    rows = pd.concat([_build_rows(speaker_count, 20).assign(target=target) for target in targets], ignore_index=True)
    rows = rows.assign(truth=rng.normal(3, 1, len(rows)).round(2))[rng.random(len(rows)) > 0.1]
    for system, error in errors.items():
        for seed in fields.get("seeds", [0]):
            prediction = (rows["truth"] + rng.normal(0, error, len(rows))).round(4)
            tables.append(rows.assign(system=system, seed=seed, prediction=prediction))
    return _build_results(tables, targets=list(targets), **fields)
