"""How far the acoustic signature separates copies of a recording from different recordings.

Usage: python benchmarks/duplicates.py CORPUS...
"""

import io
import sys
from collections.abc import Callable
from functools import partial

import av
import numpy as np
import pandas as pd
import soxr
from common import MEASURED

from dbn_notebooks import load_corpus
from dbn_notebooks.audio.decoding import SAMPLE_RATE, Recording, decode_audio
from dbn_notebooks.data.duplicates import SIGNATURE_SECONDS, compute_signature, find_duplicate_groups
from dbn_notebooks.data.loading import get_recordings

COPIED_RECORDING_COUNT = 60


def read_samples(recording: Recording) -> np.ndarray:
    with decode_audio(recording) as audio:
        return audio.read_samples(0, SIGNATURE_SECONDS)


def transcode(container_format: str, codec: str, rate: int, bit_rate: int, samples: np.ndarray) -> np.ndarray:
    file = io.BytesIO()
    with av.open(file, "w", container_format) as container:
        stream = container.add_stream(codec, rate, layout="mono", bit_rate=bit_rate)
        resampled = soxr.resample(samples, SAMPLE_RATE, rate)
        for start in range(0, len(resampled), 1024):
            frame = av.AudioFrame.from_ndarray(resampled[None, start : start + 1024], "flt", "mono")
            frame.sample_rate, frame.pts = rate, start
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return read_samples(Recording(file.getvalue()))


COPIES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "gain -12 dB, 16 bit": lambda samples: np.round(samples * 8192) / 32768,
    "MP3, 64 kbit/s": partial(transcode, "mp3", "libmp3lame", 44_100, 64_000),
    "MP3, 32 kbit/s": partial(transcode, "mp3", "libmp3lame", 16_000, 32_000),
    "AAC, 48 kbit/s": partial(transcode, "adts", "aac", 16_000, 48_000),
    "Opus, 16 kbit/s": partial(transcode, "ogg", "libopus", 16_000, 16_000),
    "8 kHz μ-law": partial(transcode, "wav", "pcm_mulaw", 8000, 64_000),
}


def count_different_bits(first: list[str], second: list[str]) -> np.ndarray:
    words = [np.frombuffer(bytes.fromhex("".join(item[1:] for item in items)), np.uint64) for items in (first, second)]
    return np.bitwise_count(words[0].reshape(-1, 1, 4) ^ words[1].reshape(1, -1, 4)).sum(axis=2)


def measure_corpus(source: str) -> list[dict[str, object]]:
    corpus = load_corpus(source)
    recordings = get_recordings(corpus)
    signatures = [compute_signature(read_samples(recording)) for recording in recordings]

    def summarize(pairs: str, distances: np.ndarray, grouped_count: int) -> dict[str, object]:
        bits = dict(zip(["min bits", "median bits", "max bits"], np.percentile(distances, [0, 50, 100]).astype(int)))
        return {"corpus": corpus.layout, "pairs": pairs, "count": len(distances), "grouped": grouped_count, **bits}

    distances = count_different_bits(signatures, signatures)
    groups = find_duplicate_groups([corpus], [""] * len(corpus), signatures)
    texts = pd.factorize(corpus.table["speaker"] + corpus.table["label"] + corpus.table["sentence"])[0]
    is_pair, is_grouped = np.triu(np.ones_like(distances, bool), 1), groups[:, None] == groups
    print("Grouped:", corpus.table["file"][pd.Series(groups).duplicated(keep=False).to_numpy()].tolist())
    rows = [
        summarize(name, distances[mask], is_grouped[mask].sum())
        for name, mask in {
            "all files": is_pair,
            "same speaker, text and emotion": is_pair & (texts[:, None] == texts),
        }.items()
    ]
    indices = np.random.default_rng(0).choice(len(corpus), COPIED_RECORDING_COUNT, replace=False)
    originals, names = [read_samples(recordings[index]) for index in indices], corpus[: len(indices)].table["file"]
    copies = load_corpus(pd.DataFrame({"file": "copy of " + names, "speaker": "a"}), labelled=False, check_files=False)
    for name, make_copy in COPIES.items():
        copied = [compute_signature(make_copy(samples)) for samples in originals]
        groups = find_duplicate_groups([corpus, copies], [], signatures + copied)
        copy_distances = count_different_bits([signatures[index] for index in indices], copied).diagonal()
        rows.append(summarize(f"copy: {name}", copy_distances, (groups[indices] == groups[len(corpus) :]).sum()))
    return rows


if __name__ == "__main__":
    table = pd.DataFrame([row for source in sys.argv[1:] for row in measure_corpus(source)])
    table.to_csv(MEASURED / "duplicates.csv", index=False)
    print(table.to_string(index=False))
