"""Test conditions for `mismatch.py`. They share no code with the package's augmentation."""

import io
from collections.abc import Callable, Sequence

import av
import numpy as np
import soxr
from numpy.random import Generator
from scipy.signal import butter, fftconvolve, lfilter, sosfilt

from dbn_notebooks.audio.decoding import SAMPLE_RATE, Recording, iter_windows

Condition = Callable[[np.ndarray, Generator], np.ndarray]


def create_room_tone(seconds: float, speech: np.ndarray, rng: Generator) -> np.ndarray:
    "Return low-pass noise 35 dB below the level of `speech`."
    noise = lfilter([1], [1, -0.9], rng.normal(size=round(seconds * SAMPLE_RATE)))
    return noise * speech.std() / noise.std() * 10 ** (-35 / 20)


def pad_with_room_tone(samples: np.ndarray, rng: Generator) -> np.ndarray:
    return np.r_[create_room_tone(2, samples, rng), samples, create_room_tone(2, samples, rng)]


def insert_pause(samples: np.ndarray, rng: Generator) -> np.ndarray:
    "Insert 3 s of room tone at the midpoint, even if that is inside a word."
    return np.insert(samples, len(samples) // 2, create_room_tone(3, samples, rng))


def mix_at_snr(samples: np.ndarray, noise: np.ndarray, snr_db: float) -> np.ndarray:
    return samples + noise * samples.std() / noise.std() * 10 ** (-snr_db / 20)


def reverberate(samples: np.ndarray, rng: Generator) -> np.ndarray:
    "Add a tail with the energy of the direct sound, which decays by 60 dB in 0.6 s."
    tail = rng.normal(size=round(0.6 * SAMPLE_RATE)) * np.geomspace(1, 1e-3, round(0.6 * SAMPLE_RATE))
    return fftconvolve(samples, np.r_[1, tail / np.linalg.norm(tail)])[: len(samples)] / 2


def transcode(samples: np.ndarray, container_format: str, codec: str, rate: int, bit_rate: int) -> np.ndarray:
    "Encode 16 kHz `samples` at `rate`, and decode them again."
    buffer, resampled = io.BytesIO(), soxr.resample(samples / np.abs(samples).max() * 0.7, SAMPLE_RATE, rate)
    with av.open(buffer, "w", container_format) as container:
        stream = container.add_stream(codec, rate, layout="mono", bit_rate=bit_rate)
        frame = av.AudioFrame.from_ndarray(resampled.astype(np.float32)[None], "flt", "mono")
        frame.sample_rate = rate
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return np.concatenate(list(iter_windows(Recording(buffer.getvalue()))))


def transmit_by_telephone(samples: np.ndarray, rng: Generator) -> np.ndarray:
    "Limit the band to 300-3,400 Hz, and encode as 8 kHz mu-law."
    band = butter(6, [300, 3400], "bandpass", fs=SAMPLE_RATE, output="sos")
    return transcode(sosfilt(band, samples), "wav", "pcm_mulaw", 8000, 64_000)


def create_conditions(talkers: Sequence[np.ndarray]) -> dict[str, tuple[bool, Condition]]:
    "Return each condition by name, with whether the defaults are designed for its kind. Babble mixes `talkers`."

    def add_babble(samples: np.ndarray, rng: Generator) -> np.ndarray:
        voices = [talkers[index] for index in rng.choice(len(talkers), 6, replace=False)]
        shifted = [np.roll(voice, rng.integers(len(voice))) / voice.std() for voice in voices]
        return mix_at_snr(samples, np.sum([np.resize(voice, len(samples)) for voice in shifted], axis=0), 15)

    return {
        "2 s of room tone at each end": (True, pad_with_room_tone),
        "3 s pause inside": (True, insert_pause),
        "white noise, 10 dB": (True, lambda samples, rng: mix_at_snr(samples, rng.normal(size=len(samples)), 10)),
        "telephone": (True, transmit_by_telephone),
        "reverberation, 0.6 s": (True, reverberate),
        "babble, 15 dB": (False, add_babble),
        "Opus, 8 kbit/s": (False, lambda samples, rng: transcode(samples, "ogg", "libopus", SAMPLE_RATE, 8000)),
        "clipping at 20% of peak": (False, lambda samples, rng: np.clip(5 * samples / np.abs(samples).max(), -1, 1)),
    }
