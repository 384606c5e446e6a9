"""Decoding: formats, selections, damaged files and long files."""

import hashlib
import io
import struct
import tracemalloc

import av
import numpy as np
import pytest
import soundfile
import soxr
from helpers import make_tone, write_audio

from dbn_notebooks.audio import decoding
from dbn_notebooks.audio.decoding import AudioError, AudioTooLongError, Recording, count_channels, decode_audio


def read_samples(source, **selection):
    with decode_audio(Recording(source, **selection)) as audio:
        return np.concatenate(list(audio.iter_windows(30)))


def get_audio_hash(source, **selection):
    with decode_audio(Recording(source, **selection)) as audio:
        return audio.audio_hash


def encode_audio(samples, container_format, codec, rate=16_000, options=None, with_video=False):
    """Return the content of a file that holds the mono `samples`."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", container_format, options=options) as container:
        video = container.add_stream("mpeg4", 1, width=16, height=16) if with_video else None
        stream = container.add_stream(codec, rate, layout="mono")
        for _ in range(5 if with_video else 0):  # longer than the audio
            container.mux(video.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))))
        frame = av.AudioFrame.from_ndarray(samples.astype(np.float32)[None], "flt", "mono")
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return buffer.getvalue()


def create_chirp(seconds, rate=16_000):
    """Return a signal that differs at every moment, so that a wrong offset shows."""
    time = np.arange(round(seconds * rate)) / rate
    return 0.3 * np.sin(2 * np.pi * (200 * time + 300 * time**2 / seconds))


@pytest.mark.parametrize(
    ("name", "rate", "subtype", "tolerance"),
    [
        *[("a.wav", rate, "PCM_16", 1e-3) for rate in (8000, 22050, 44100, 96000)],
        *[("a.WAV", 16000, subtype, 1e-4) for subtype in ("PCM_24", "PCM_32", "FLOAT", "DOUBLE")],
        ("a.wav", 16000, "PCM_U8", 0.01),
        ("a.wav", 8000, "ULAW", 0.01),
        ("a.flac", 48000, "PCM_16", 1e-3),
        ("a.ogg", 44100, "VORBIS", 0.02),
        ("a.mp3", 44100, "MPEG_LAYER_III", 0.02),
    ],
)
def test_every_format_decodes_to_the_same_samples(tmp_path, name, rate, subtype, tolerance):
    stereo = np.c_[1.5 * make_tone(rate), 0.5 * make_tone(rate)]
    samples = read_samples(write_audio(tmp_path / name, stereo, rate, subtype=subtype))
    assert len(samples) == 16000 and np.abs(samples - make_tone())[200:-200].mean() < tolerance


@pytest.mark.parametrize(
    ("file_format", "subtype", "channel_count"),
    [
        *[
            ("WAV", subtype, 2)
            for subtype in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "ALAW")
        ],
        *[(name, "PCM_16", 1) for name in ("AIFF", "AU", "CAF", "NIST", "W64", "RF64")],
        ("FLAC", "PCM_24", 8),
        ("WAVEX", "PCM_16", 6),
        ("WAV", "PCM_16", 11),
    ],
)
def test_lossless_files_have_libsndfile_samples_and_hashes(tmp_path, file_format, subtype, channel_count):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, (70_000, channel_count))
    path = write_audio(tmp_path / "audio", noise, 22050, format=file_format, subtype=subtype)
    expected = soundfile.read(path, dtype="float32", always_2d=True)[0].mean(axis=1)
    assert get_audio_hash(path) == "a" + hashlib.sha256(expected.data).hexdigest()[:19]
    np.testing.assert_array_equal(read_samples(path), soxr.resample(expected, 22050, 16000))
    assert count_channels(Recording(path)) == channel_count


@pytest.mark.parametrize(
    ("container_format", "codec", "with_video"),
    [("ipod", "aac", False), ("adts", "aac", False), ("webm", "libopus", False), ("ogg", "libopus", False)]
    + [("mp4", "aac", True), ("matroska", "flac", True)],
)
def test_compressed_audio_and_video_are_read_under_any_name(tmp_path, container_format, codec, with_video):
    path = tmp_path / "misnamed.wav"
    path.write_bytes(encode_audio(make_tone(seconds=2), container_format, codec, with_video=with_video))
    samples = read_samples(path)
    assert 2 <= len(samples) / 16000 < 2.15 and samples.std() == pytest.approx(make_tone(seconds=2).std(), rel=0.1)


def test_amr_is_read():
    frames = b"".join(b"\x3c" + np.random.default_rng(seed).bytes(31) for seed in range(50))  # 20 ms each
    assert Recording(b"#!AMR\n" + frames).measure_duration() == 1


@pytest.mark.parametrize("is_silence_first", [False, True])
def test_variable_bit_rate_mp3_without_length_header_is_read_whole(tmp_path, is_silence_first):
    parts = [np.random.default_rng(0).normal(0, 0.1, 44100), np.zeros(3 * 44100)]
    samples = np.concatenate(parts[::-1] if is_silence_first else parts)
    content = write_audio(
        tmp_path / "a.mp3", samples, 44100, bitrate_mode="VARIABLE", compression_level=0.1
    ).read_bytes()
    assert b"Xing" in content
    headerless = content[content.index(b"\xff\xfb", 4) :]
    assert Recording(headerless).measure_duration() == pytest.approx(4, abs=0.1)


def test_concatenated_mp3_files_are_read_whole():
    parts = [encode_audio(make_tone(rate, 2), "mp3", "libmp3lame", rate) for rate in (16000, 22050)]
    assert Recording(b"".join(parts)).measure_duration() == pytest.approx(4, abs=0.25)


@pytest.mark.parametrize("size", [0, 32044, 0x7FFFFFFF, 0xFFFFFFFF])
def test_wav_with_placeholder_or_slightly_wrong_sizes_is_read_whole(tmp_path, size):
    content = bytearray(write_audio(tmp_path / "a.wav").read_bytes())
    content[4:8] = content[40:44] = struct.pack("<I", size)
    assert get_audio_hash(bytes(content)) == get_audio_hash(tmp_path / "a.wav")


def test_tags_that_are_not_utf8_are_ignored(tmp_path):
    content, tags = write_audio(tmp_path / "a.wav").read_bytes(), b"LIST\x10\0\0\0INFOINAM\x04\0\0\0Zo\xeb\0"
    tagged = b"RIFF" + struct.pack("<I", len(content) + len(tags) - 8) + content[8:36] + tags + content[36:]
    assert get_audio_hash(tagged) == get_audio_hash(content)


def test_inverted_channel_does_not_cancel(tmp_path):
    noise = np.random.default_rng(0).normal(0, 3e-4, (16000, 2))
    path = write_audio(tmp_path / "a.wav", np.c_[make_tone(), -make_tone()] + noise)
    np.testing.assert_allclose(read_samples(path), make_tone(), atol=2e-3)


def test_channel_and_segment_select_the_samples(tmp_path):
    low, high = make_tone(seconds=2, pitch=110), make_tone(seconds=2, pitch=220)
    call = write_audio(tmp_path / "call.wav", np.c_[low, high])
    assert get_audio_hash(call, start=1.5, channel=1) == get_audio_hash(write_audio(tmp_path / "a.wav", high[24000:]))
    assert get_audio_hash(call, end=1, channel=0) == get_audio_hash(write_audio(tmp_path / "b.wav", low[:16000]))


@pytest.mark.parametrize(
    ("selection", "cause"),
    [
        ({"channel": 1}, "no channel 1"),
        ({"start": 0.5, "end": 1500}, "passes the file's end at 1.00 s"),
        ({"start": 2}, "passes the file's end"),
        ({"start": 1500, "end": 2500}, "passes the file's end at 1.00 s"),
        ({"start": 0.5, "end": 0.55}, "too short"),
    ],
)
@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.mp3"])
def test_invalid_selection_is_rejected(tmp_path, name, selection, cause):
    with pytest.raises(AudioError, match=cause):
        get_audio_hash(write_audio(tmp_path / name), **selection)


@pytest.mark.parametrize(
    ("container_format", "codec", "tolerance"),
    [("wav", "pcm_s16le", 0), ("flac", "flac", 0), ("mp3", "libmp3lame", 1e-3), ("ipod", "aac", 0.01)]
    + [("ogg", "libopus", 0.01), ("matroska", "flac", 0.1)],
)
def test_late_segment_is_reached_by_seeking(monkeypatch, container_format, codec, tolerance):
    content = encode_audio(create_chirp(24), container_format, codec)
    with decode_audio(Recording(content)) as audio:
        expected = audio.read_samples(21.25, 22.5)
    decoded_seconds, decode_frames = [], decoding._decode_frames

    def record_frames(*arguments):
        for frame in decode_frames(*arguments):
            decoded_seconds.append(frame.samples / frame.sample_rate)
            yield frame

    monkeypatch.setattr(decoding, "_decode_frames", record_frames)
    assert np.abs(read_samples(content, start=21.25, end=22.5) - expected).mean() <= tolerance
    assert sum(decoded_seconds) < 10


@pytest.mark.parametrize(("rate", "peak"), [(16000, 1.0), (16000, 1.7), (44100, 1.0)])
def test_loud_peaks_do_not_wrap(tmp_path, rate, peak):
    square = peak * np.sign(np.sin(2 * np.pi * 200 * np.arange(rate) / rate + 0.1))
    samples = read_samples(write_audio(tmp_path / "loud.wav", square, rate, subtype="FLOAT"))
    assert np.abs((samples * 32768).astype(np.int16) / 32768 - samples).max() < 1e-4 and samples.max() > 0.9


@pytest.mark.parametrize(("dtype", "offset"), [(np.int16, 0), (np.int32, 0), (np.uint8, 1)])
def test_integer_arrays_are_scaled_by_their_type(dtype, offset):
    samples = ((make_tone() + offset) * 2 ** (8 * np.dtype(dtype).itemsize - 1)).astype(dtype)
    np.testing.assert_allclose(read_samples(Recording.from_array(samples, 16000).source), make_tone(), atol=0.01)


def test_paths_bytes_and_file_objects_give_the_same_audio(tmp_path):
    path = write_audio(tmp_path / "take 1: zoë %d.wav")
    with path.open("rb") as file:
        sources = [str(path), path.read_bytes(), bytearray(path.read_bytes()), file]
        assert {get_audio_hash(Recording.from_source(source).source) for source in sources} == {get_audio_hash(path)}


@pytest.mark.parametrize(
    ("container_format", "codec"),
    [("wav", "pcm_s16le"), ("aiff", "pcm_s16be"), ("au", "pcm_s16be"), ("flac", "flac"), ("mp3", "libmp3lame")]
    + [("ogg", "libopus"), ("ipod", "aac"), ("webm", "libopus")],
)
def test_truncated_file_is_rejected(container_format, codec):
    content = encode_audio(create_chirp(4), container_format, codec)
    with pytest.raises(AudioError, match="truncated"):
        get_audio_hash(content[: len(content) * 2 // 3])


def test_playlist_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(write_audio(tmp_path / "other.wav").parent)
    with pytest.raises(AudioError, match="not audio"):
        get_audio_hash(b"ffconcat version 1.0\nfile other.wav\n")


def test_windows_join_intervals_and_have_equal_lengths():
    samples = create_chirp(10).astype(np.float32)
    with decode_audio(Recording.from_array(samples, 16000)) as audio:
        windows = list(audio.iter_windows(2.5, [(1, 2), (3, 7), (8, 9)]))
    expected = np.r_[samples[16000:32000], samples[48000:112000], samples[128000:144000]]
    np.testing.assert_array_equal(windows, expected.reshape(3, -1))


def test_an_hour_is_read_in_flat_memory(tmp_path):
    with soundfile.SoundFile(tmp_path / "hour.wav", "w", 8000, 1) as file:
        minute = make_tone(8000, 60)
        for _ in range(60):
            file.write(minute)
    tracemalloc.start()
    with decode_audio(Recording(tmp_path / "hour.wav")) as audio:
        sample_count = sum(len(window) for window in audio.iter_windows(30))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sample_count == 3600 * 16000 and peak < 20e6
    with pytest.raises(AudioTooLongError, match="limit of 60 s"), decode_audio(Recording(tmp_path / "hour.wav"), 60):
        pass
