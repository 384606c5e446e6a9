"""Batched and half-precision encoders against float32, on the CPU and, where there is one, on a CUDA device."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import make_tone
from tiny_encoders import save_encoder

from dbn_notebooks.features import whisper
from dbn_notebooks.features.encoders import create_encoder

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=requires_cuda)]
WAVEFORMS = [
    make_tone(seconds=seconds, pitch=100 + 50 * seconds).astype(np.float32) for seconds in (0.5, 2.013, 0.11, 1)
]


def compute_errors(features, expected):
    return np.linalg.norm(features - expected, axis=1) / np.linalg.norm(expected, axis=1)


@pytest.fixture(scope="module")
def whisper_directory(tmp_path_factory):
    save_encoder("whisper", directory := tmp_path_factory.mktemp("whisper"))
    return directory


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("suffix", ["", "@padded"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.float16, 5e-3)])
def test_whisper_batch_matches_single_recordings(whisper_directory, device, suffix, dtype, tolerance):
    extractor = create_encoder(f"{whisper_directory}{suffix}", device="cpu", float32=True)
    weights = {name: weight.to(device) for name, weight in whisper.load_weights(extractor.spec).items()}
    features = whisper.encode_batch(weights, extractor.spec, list(map(torch.tensor, WAVEFORMS)), dtype)
    assert compute_errors(features, extractor.extract_batch(WAVEFORMS)).max() < tolerance


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ["whisper", "wav2vec2", "wavlm", "w2v-bert"])
def test_float16_extractor_matches_float32(architecture, device, tmp_path, monkeypatch):
    save_encoder(architecture, tmp_path)
    monkeypatch.setattr(whisper, "GPU_BATCH_FRAMES", 210)  # two batches, neither in the input's order
    reference = create_encoder(str(tmp_path), device="cpu", float32=True)
    features = replace(reference, device=device, precision="float16").extract_batch(WAVEFORMS)
    errors = compute_errors(features, reference.extract_batch(WAVEFORMS))
    assert 0 < errors.max() < 0.01


@requires_cuda
def test_gpu_default_is_batched_float16(whisper_directory):
    extractor = create_encoder(f"{whisper_directory}@padded")
    assert extractor.get_config()["precision"] == "float16" and extractor.traits.batch_size > 1
    waveforms = [np.resize(WAVEFORMS[1], 30 * 16_000), *WAVEFORMS]
    expected = create_encoder(extractor.name, device="cpu", float32=True).extract_batch(waveforms)
    assert compute_errors(extractor.extract_batch(waveforms), expected).max() < 5e-3
