"""`predict --segment` on a call built from 30 utterances of two held-out EmoDB speakers, with pauses and noise.

    python benchmarks/call.py EMODB

The pauses last 0.7 to 3 s, and white noise runs through the whole call. A labelled segment belongs to the utterance
that holds its middle, and labels silence if there is none. An utterance is found if its segments cover half of it.
Sad speech has pauses as long as those between utterances, and is split there: such an utterance gets the label of its
longest segment.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile

from dbn_notebooks import Corpus, load_corpus, train
from dbn_notebooks.evaluation.model import Model

RATE, UTTERANCE_COUNT, HELD_OUT_SPEAKERS = 16_000, 30, ["03", "08"]
OUTPUT_PATH = Path(__file__).parents[1] / "nbs/guides/measured/call.csv"


def train_model(corpus: Corpus, system: str = "dbn", features: str = "whisper-base@padded") -> Model:
    return train(corpus[~corpus.table["speaker"].isin(HELD_OUT_SPEAKERS)], system, features, folds=2, jobs=1)


def build_call(corpus: Corpus, snr: float, seed: int) -> tuple[np.ndarray, pd.DataFrame]:
    """Return the samples of a call with noise `snr` dB below its speech, and each utterance's file, label and times."""
    rng, rows = np.random.default_rng(seed), corpus.where(speaker=HELD_OUT_SPEAKERS).table
    rows = rows.sample(UTTERANCE_COUNT, random_state=seed)[["file", "label"]].reset_index(drop=True)
    rows["file"] = [corpus.root / file for file in rows["file"]]
    utterances = [0.5 * soundfile.read(file)[0] for file in rows["file"]]
    pauses = [np.zeros(int(RATE * rng.uniform(0.7, 3))) for _ in utterances]
    parts = [part for pair in zip(pauses, utterances) for part in pair]
    edges = np.cumsum([len(part) for part in parts]) / RATE
    samples = np.concatenate([*parts, np.zeros(2 * RATE)])
    noise = rng.normal(0, np.concatenate(utterances).std() * 10 ** (-snr / 20), len(samples))
    return samples + noise, rows.assign(start=edges[::2], end=edges[1::2])


def measure_call(model: Model, samples: np.ndarray, utterances: pd.DataFrame) -> dict[str, int]:
    """Count the utterances found, the labelled silences, and the correct labels in the call and on separate clips."""
    timeline = model.predict(samples, RATE, segment=True, jobs=1).dropna(subset="prediction")
    spans = pd.IntervalIndex.from_arrays(utterances["start"], utterances["end"])
    timeline["utterance"] = spans.get_indexer((timeline["start"] + timeline["end"]) / 2)
    timeline["seconds"] = timeline["end"] - timeline["start"]
    segments = timeline[timeline["utterance"] >= 0].sort_values("seconds").groupby("utterance")
    is_found = segments["seconds"].sum().reindex(utterances.index) >= spans.length / 2
    noisy_clips = [samples[round(RATE * span.left) : round(RATE * span.right)] for span in spans]

    def count_correct(predictions: pd.DataFrame) -> int:
        return int((predictions["prediction"].reindex(utterances.index) == utterances["label"]).sum())

    return {
        "found": int(is_found.sum()),
        "split": int((segments.size() > 1).sum()),
        "labelled silences": int((timeline["utterance"] < 0).sum()),
        "correct in the call": count_correct(segments.last()),
        "correct as noisy clips": count_correct(model.predict(noisy_clips, RATE, jobs=1)),
        "correct as clean clips": count_correct(model.predict(list(utterances["file"]), jobs=1)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("emodb")
    corpus = load_corpus(parser.parse_args().emodb)
    model = train_model(corpus)
    table = pd.DataFrame(
        {"SNR (dB)": snr, "seed": seed, **measure_call(model, *build_call(corpus, snr, seed))}
        for snr in (30, 20, 10)
        for seed in range(3)
    )
    table.to_csv(OUTPUT_PATH, index=False)
    print(table.to_string(index=False))


if __name__ == "__main__":
    main()
