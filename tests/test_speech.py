"""Speech detection and segmentation."""

import numpy as np
import pytest
import soundfile
from helpers import write_audio

from dbn_notebooks.audio.decoding import Recording, decode_audio
from dbn_notebooks.audio.segmentation import UtteranceSegmenter, WindowSegmenter
from dbn_notebooks.audio.vad import detect_speech
from dbn_notebooks.utils.exceptions import InputError

RATE = 16_000
TIME = np.arange(3 * RATE) / RATE


def find_intervals(samples):
    with decode_audio(Recording.from_array(samples, RATE)) as audio:
        return np.array(detect_speech(audio))


def create_noise(seconds, level=0.002):
    return np.random.default_rng(round(seconds * 1000)).normal(0, level, round(seconds * RATE))


@pytest.fixture(scope="module")
def utterances(voices):
    return [soundfile.read(path)[0] for path in sorted(voices.rglob("*neutral*.wav"))]


@pytest.fixture(scope="module")
def real_utterances(emodb):
    return [soundfile.read(path)[0] for path in sorted(emodb.rglob("*.wav"))[::18]]


NON_SPEECH = {
    "white noise": create_noise(3, 0.1),
    "room tone": np.convolve(create_noise(3), np.ones(20) / 20),
    "tone": np.sin(2 * np.pi * 200 * TIME) / 2,
    "beep": np.sin(2 * np.pi * 220 * TIME) * (np.abs(TIME - 1.5) < 0.5) / 2,
    "hum": sum(np.sin(2 * np.pi * 100 * harmonic * TIME) / (4 * harmonic) for harmonic in range(1, 5)),
    "clicks": (np.arange(3 * RATE) % 7000 == 0) + create_noise(3),
}


@pytest.mark.parametrize("name", NON_SPEECH)
def test_non_speech_is_rejected(name):
    assert len(find_intervals(NON_SPEECH[name])) == 0


@pytest.mark.parametrize(("pause_seconds", "interval_count"), [(0.2, 1), (3, 2)])
def test_short_pauses_are_kept_and_long_ones_dropped(utterances, pause_seconds, interval_count):
    first, second = utterances[:2]
    intervals = find_intervals(np.r_[create_noise(2), first, create_noise(pause_seconds), second, create_noise(2)])
    speech_seconds = (len(first) + len(second)) / RATE
    assert len(intervals) == interval_count
    np.testing.assert_allclose(intervals.ravel()[[0, -1]], [2, 2 + speech_seconds + pause_seconds], atol=0.3)
    assert speech_seconds < np.diff(intervals).sum() < speech_seconds + 0.8


def test_detection_ignores_gain_and_offset(utterances):
    samples = np.r_[create_noise(1), utterances[0], create_noise(1)]
    np.testing.assert_allclose(find_intervals(samples / 100 + 0.05), find_intervals(samples), atol=0.033)


def test_real_speech_keeps_its_energy(real_utterances):
    for samples in real_utterances:
        kept = [samples[round(start * RATE) : round(end * RATE)] for start, end in find_intervals(samples)]
        assert np.sum(np.concatenate(kept) ** 2) > 0.99 * np.sum(samples**2)


def test_utterances_of_a_noisy_call_are_found(real_utterances, tmp_path):
    pauses = np.random.default_rng(0).uniform(0.8, 3, len(real_utterances))
    parts = [part for pause, samples in zip(pauses, real_utterances) for part in (np.zeros(int(pause * RATE)), samples)]
    expected = (np.cumsum([len(part) for part in parts]) / RATE).reshape(-1, 2)
    call = np.concatenate(parts) / 2
    path = write_audio(tmp_path / "call.wav", call + create_noise(len(call) / RATE, 0.005))
    actual = np.array([(part.start, part.end) for part in UtteranceSegmenter().split_recording(Recording(path))])
    overlaps = np.minimum(actual[:, None, 1], expected[:, 1]) - np.maximum(actual[:, None, 0], expected[:, 0])
    assert (overlaps.max(axis=0) > 0.75 * np.diff(expected).ravel()).sum() >= len(expected) - 1
    assert (overlaps.max(axis=1) > 0.5 * np.diff(actual).ravel()).all()


def test_monologue_is_split_without_gaps(utterances):
    samples = np.concatenate(utterances)
    parts = UtteranceSegmenter(max_seconds=4).split_recording(Recording.from_array(samples, RATE))
    lengths = [part.end - part.start for part in parts]
    assert min(lengths) >= 1 and max(lengths) <= 4 and sum(lengths) == pytest.approx(len(samples) / RATE, abs=0.2)


def test_segments_keep_the_channel_and_the_time_in_the_file(utterances, tmp_path):
    speech = np.r_[np.zeros(3 * RATE), utterances[0], np.zeros(RATE)]
    path = write_audio(tmp_path / "call.wav", np.c_[np.zeros_like(speech), speech])
    (part,) = UtteranceSegmenter().split_recording(Recording(path, start=2, channel=1))
    assert part.channel == 1 and part.start == pytest.approx(3, abs=0.2)
    assert UtteranceSegmenter().split_recording(Recording(path, channel=0)) == []
    windows = WindowSegmenter(1).split_recording(Recording(path, 2, 4.4, channel=1))
    assert [(window.start, window.end) for window in windows] == [(2, 3), (3, 4.4)]


@pytest.mark.parametrize("seconds", [0.4, float("nan"), float("inf")])
def test_invalid_window_is_rejected(seconds):
    with pytest.raises(InputError, match="--window must be at least 0.5"):
        WindowSegmenter(seconds)
