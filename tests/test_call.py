"""A call built from real speech, as `benchmarks/call.py` measures it."""

import runpy

import numpy as np
import pytest
from helpers import ROOT

from dbn_notebooks import load_corpus


@pytest.mark.slow
def test_utterances_of_a_noisy_call_are_found_and_labelled_as_separate_clips_are(emodb):
    benchmark, corpus = runpy.run_path(str(ROOT / "benchmarks/call.py")), load_corpus(emodb)
    model = benchmark["train_model"](
        corpus[corpus.table["speaker"].isin(benchmark["HELD_OUT_SPEAKERS"]) | (corpus.table.index % 2 == 0)]
    )
    counts = benchmark["measure_call"](model, *benchmark["build_call"](corpus, snr=30, seed=0))
    assert counts["found"] >= 29 and counts["labelled silences"] == 0
    assert counts["correct in the call"] >= max(22, counts["correct as clean clips"] - 1)

    hum, noise = (
        0.1 * np.sin(2 * np.pi * 50 * np.arange(48_000) / 16_000),
        np.random.default_rng(0).normal(0, 0.05, 48_000),
    )
    assert model.predict([hum, noise], 16_000)["problem"].tolist() == ["no speech", "no speech"]
