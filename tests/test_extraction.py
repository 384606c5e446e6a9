"""The feature pipeline, its cache, and the commands `features` and `cache`."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import opensmile
import pandas as pd
import pytest
import soundfile
from helpers import make_tone, write_audio

from dbn_notebooks import extract_features, load_corpus
from dbn_notebooks.audio.decoding import NoSpeechError, Recording
from dbn_notebooks.features import batching, cache
from dbn_notebooks.features.base import ExtractorTraits
from dbn_notebooks.features.extraction import extract_cached, extract_corpus_matrix, resolve_pipeline
from dbn_notebooks.features.pipeline import FeaturePipeline, create_pipeline
from dbn_notebooks.utils.exceptions import InputError
from dbn_notebooks.utils.parallel import Workers

FEW_ROWS = ["--where", "speaker=s1", "--where", "label=sad,happy", "--features", "egemaps", "--jobs", 1]


class WaveformStatistics:
    """An extractor of each waveform's duration, level and mean step, which records the size of its batches."""

    def __init__(self, name="statistics", version=1, **traits):
        self.name, self.version, self.traits, self.batch_sizes = name, version, ExtractorTraits(**traits), []

    def get_config(self):
        return {"name": self.name, "version": self.version}

    def get_feature_names(self):
        return ["seconds", "level", "step"]

    def extract_batch(self, waveforms):
        self.batch_sizes.append(len(waveforms))
        return np.array([[len(x) / 16000, x.std(), np.abs(np.diff(x)).mean()] for x in waveforms])


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("DBN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def recordings(voices):
    return [Recording(path) for path in sorted(voices.rglob("*.wav"))[:6]]


def extract_files(*paths, features="egemaps", no_vad=False, **columns):
    corpus = load_corpus(pd.DataFrame({"file": [str(path) for path in paths], "speaker": "a", "label": "x", **columns}))
    return extract_features(corpus, features, no_vad=no_vad, jobs=1).to_numpy()


def extract_recordings(recordings, *extractors, no_vad=False, **options):
    return extract_cached(recordings, create_pipeline(extractors, no_vad=no_vad), Workers(1), **options)


def count_calls(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(arguments) or function(*arguments))
    return calls


def test_lossless_copies_have_the_same_features(tmp_path):
    samples = (make_tone(44100) * 32768).astype(np.int16)
    paths = [
        write_audio(tmp_path / "a.wav", samples, 44100),
        write_audio(tmp_path / "b.flac", samples, 44100),
        write_audio(tmp_path / "c.wav", np.c_[samples, samples] / 32768, 44100, subtype="FLOAT"),
    ]
    assert len(np.unique(extract_files(*paths), axis=0)) == 1


def test_channel_and_segment_are_part_of_the_cache_key(tmp_path):
    low, high = make_tone(seconds=2, pitch=110), make_tone(seconds=2, pitch=220)
    call = write_audio(tmp_path / "call.wav", np.c_[low, high])
    parts = [low[:16000], high[:16000], high[24000:]]
    expected = extract_files(*(write_audio(tmp_path / f"{index}.wav", part) for index, part in enumerate(parts)))
    selection = {"channel": [0, 1, "right"], "start": ["0", "", "0:01.5"], "end": [1, 1, None]}
    for _ in ("extracted", "cached"):
        np.testing.assert_array_equal(extract_files(call, call, call, **selection), expected)


def test_silence_and_gain_do_not_reach_the_extractor(recordings, tmp_path):
    samples = soundfile.read(recordings[0].source)[0]
    padded = Recording(write_audio(tmp_path / "padded.wav", np.pad(samples, 32000) / 10))
    clean, trimmed = extract_recordings([recordings[0], padded], WaveformStatistics()).X
    assert 0 <= trimmed[0] - clean[0] < 0.4 and trimmed[1] == pytest.approx(clean[1])
    (whole,) = extract_recordings([padded], WaveformStatistics(), no_vad=True).X
    np.testing.assert_allclose(whole[:2], [len(samples) / 16000 + 4, np.pad(samples, 32000).std() / 10], rtol=0.01)


def test_recording_without_speech_is_used_whole_unless_speech_is_required(tmp_path, caplog):
    path = write_audio(tmp_path / "noise.wav", np.random.default_rng(0).normal(0, 0.1, 32000))
    extractor = WaveformStatistics()
    for _ in ("extracted", "cached"):
        matrix = extract_recordings([Recording(path)], extractor, require_speech=True)
        assert isinstance(matrix.problems[0], NoSpeechError) and np.isnan(matrix.X).all() and not matrix.has_speech[0]
        assert extract_files(path, features=extractor)[0, 0] == 2
    assert extractor.batch_sizes == [1] and "No speech was found" in caplog.text and "noise.wav" in caplog.text


def test_all_bad_files_are_named_at_once_and_good_work_is_kept(tmp_path, monkeypatch):
    good = write_audio(tmp_path / "good.wav")
    write_audio(tmp_path / "silent.wav", np.zeros(16000) + 0.01)
    write_audio(tmp_path / "short.wav", make_tone(seconds=0.02))
    write_audio(tmp_path / "none.wav", np.zeros(0))
    write_audio(tmp_path / "nan.wav", np.r_[make_tone(), np.nan], subtype="FLOAT")
    causes = {"silent.wav": "silent", "short.wav": "too short", "none.wav": "empty", "nan.wav": "NaN"}
    for suffix in ("wav", "flac", "ogg", "mp3"):
        content = write_audio(tmp_path / f"cut.{suffix}", make_tone(seconds=8)).read_bytes()
        (tmp_path / f"cut.{suffix}").write_bytes(content[: len(content) * 2 // 3])
        causes[f"cut.{suffix}"] = "truncated"
    for name, content, cause in [
        ("empty.wav", b"", "empty"),
        ("lfs.wav", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("text.wav", b"hello", "not audio"),
        ("page.mp3", b"<html><body>404</body></html>" * 100, "not audio"),
        ("memo.m4a", b"\0\0\0\x20ftypM4A " + bytes(99), "damaged"),
    ]:
        (tmp_path / name).write_bytes(content)
        causes[name] = cause
    with pytest.raises(InputError) as error:
        extract_files(good, *(tmp_path / name for name in causes))
    for line, (name, cause) in zip(str(error.value).splitlines()[1:], causes.items(), strict=True):
        assert name in line and cause in line.partition("): ")[2], line
    decodings = count_calls(monkeypatch, batching, "decode_audio")
    assert np.isfinite(extract_files(good)).all() and not decodings


def test_whisper_pools_all_of_a_long_recording():
    halves = [make_tone(seconds=16, pitch=pitch) for pitch in (110, 240)]
    recordings = [Recording.from_array(samples, 16000) for samples in (*halves, np.concatenate(halves))]
    X = create_pipeline("whisper-tiny", no_vad=True, device="cpu").extract(recordings).X
    means, deviations = np.split(X[:2], 2, axis=1)
    np.testing.assert_allclose(X[2], np.r_[means.mean(0), np.sqrt((deviations**2).mean(0) + means.var(0))], atol=1e-4)


def test_each_file_is_decoded_once_for_all_sets_and_copies(recordings, monkeypatch):
    decodings = count_calls(monkeypatch, batching, "decode_audio")
    extractors = WaveformStatistics("a", copies_per_recording=2), WaveformStatistics("b", copies_per_recording=3)
    matrix = extract_recordings(recordings, *extractors, augment=True)
    assert len(decodings) == 6 and matrix.augmented.shape == (6, 2, 6)
    np.testing.assert_array_equal(matrix.augmented[..., :3], matrix.augmented[..., 3:])


def test_adding_copies_or_sets_reuses_the_cached_vectors(recordings):
    first, second = WaveformStatistics("a", copies_per_recording=1), WaveformStatistics("b", copies_per_recording=1)
    clean = extract_recordings(recordings, first)
    both = extract_recordings(recordings, first, second, augment=True)
    assert len(first.batch_sizes) == len(second.batch_sizes) == 12
    np.testing.assert_array_equal(both.select(clean.columns).X, clean.X)


def test_batches_span_recordings_and_do_not_change_features(recordings):
    single, batched = (WaveformStatistics(f"n{size}", window_seconds=0.5, batch_size=size) for size in (1, 4))
    inputs = [*recordings[:2], Recording(b"not audio"), *recordings[2:]]
    np.testing.assert_array_equal(extract_recordings(inputs, single).X, extract_recordings(inputs, batched).X)
    assert max(batched.batch_sizes) == 4 and sum(batched.batch_sizes) == len(single.batch_sizes) > 6


def test_pipeline_is_restored_from_its_config():
    pipeline = create_pipeline(["IS10", WaveformStatistics()], no_vad=True)
    config = json.loads(json.dumps(pipeline.get_config()))
    assert FeaturePipeline.from_config(config, extractors=[WaveformStatistics()]).get_config() == config
    with pytest.raises(InputError, match="statistics need their extractor object"):
        FeaturePipeline.from_config(config)


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ("is11", "Unknown feature set 'is11'. Choose from: is10"),
        (len, "an object with get_config"),
        (WaveformStatistics, "an object with get_config"),
        ([WaveformStatistics(), WaveformStatistics(version=2)], "Two feature sets are named"),
    ],
)
def test_invalid_features_are_rejected(recordings, features, message):
    with pytest.raises(InputError, match=message):
        extract_files(recordings[0].source, features=features)


@pytest.mark.parametrize("shape", [(1, 2), (3,)])
def test_wrong_output_shape_is_rejected(recordings, shape):
    extractor = WaveformStatistics()
    extractor.extract_batch = lambda waveforms: np.ones(shape)
    with pytest.raises(InputError, match=r"must return shape \(1, 3\)"):
        extract_recordings(recordings, extractor)
    assert np.isfinite(extract_recordings(recordings, WaveformStatistics()).X).all()  # nothing wrong was cached


def test_opensmile_works_under_an_accented_path(tmp_path, monkeypatch):
    recordings, pipeline = [Recording(write_audio(tmp_path / "a.wav"))], create_pipeline("is10")
    expected = pipeline.extract(recordings).X
    root = shutil.copytree(opensmile.Smile().default_config_root, tmp_path / "zoë" / "config")
    monkeypatch.setattr(opensmile.Smile, "default_config_root", str(root))
    with pytest.raises(UnicodeEncodeError):
        opensmile.Smile()
    np.testing.assert_array_equal(pipeline.extract(recordings).X, expected)


def test_cache_follows_content_and_config_and_survives_damage(tmp_path, cache_directory):
    path, extractor = write_audio(tmp_path / "a.wav"), WaveformStatistics()
    expected = extract_files(path, features=extractor)
    for entry in cache_directory.glob("features/*/*"):
        entry.write_bytes(entry.read_bytes()[:-4])
        np.testing.assert_array_equal(extract_files(path, features=extractor), expected)
    np.testing.assert_array_equal(extract_files(path.rename(tmp_path / "b.wav"), features=extractor), expected)
    assert len(extractor.batch_sizes) == 2
    assert not np.array_equal(extract_files(write_audio(path, make_tone(pitch=200)), features=extractor), expected)
    extractor.version = 2
    extract_files(path, features=extractor)
    assert len(extractor.batch_sizes) == 4


def test_read_only_cache_is_read_and_warns_once(recordings, monkeypatch, caplog):
    def raise_read_only(*arguments):
        raise OSError(errno.EROFS, "Read-only file system")

    extractor = WaveformStatistics()
    extract_recordings(recordings[:2], extractor)
    monkeypatch.setattr(cache, "write_file", raise_read_only)
    monkeypatch.setattr(os, "utime", raise_read_only)
    assert np.isfinite(extract_recordings(recordings, extractor).X).all()
    assert len(extractor.batch_sizes) == 6 and caplog.text.count("not being cached") == 1


def test_cache_drops_the_least_recently_used_entries(recordings, cache_directory, monkeypatch):
    extractor = WaveformStatistics()
    extract_recordings(recordings[:2], extractor)
    limit = cache.measure_cache(cache_directory)["features"]
    for entry in cache_directory.glob("features/*/*"):
        os.utime(entry, (0, 0))
    monkeypatch.setenv("DBN_CACHE_GB", str((limit + 10) / 1e9))
    extract_recordings([recordings[0], recordings[2]], extractor)
    assert cache.measure_cache(cache_directory)["features"] <= limit + 10
    extract_recordings([recordings[0], recordings[2]], extractor)
    assert len(extractor.batch_sizes) == 3


def test_cache_command_clears_only_generated_files(dbn, recordings, cache_directory):
    extract_recordings(recordings, WaveformStatistics())
    kept = [write_audio(cache_directory / name) for name in ("features/mine/a.wav", "corpora/emodb/b.wav", "c.wav")]
    status, output, _ = dbn("cache")
    assert status == 0 and str(cache_directory) in output and "10 GB" in output and len(list_files(cache_directory)) > 3
    assert dbn("cache", "--clear")[0] == 0 and list_files(cache_directory) == set(kept)


def list_files(directory):
    return {path for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("name", "no_vad"), [("t.csv", False), ("t.parquet", True)])
def test_table_stores_its_settings(dbn, voices, name, no_vad):
    assert dbn("features", voices, *FEW_ROWS, "--out", name, *(["--no-vad"] if no_vad else []))[0] == 0
    stored, audio = load_corpus(name), load_corpus(voices, where={"speaker": ["s1"], "label": ["sad", "happy"]})
    pipeline = resolve_pipeline(stored)
    actual, expected = (extract_corpus_matrix(corpus, pipeline, Workers(1)) for corpus in (stored, audio))
    assert pipeline.no_vad == no_vad and actual.config == expected.config
    assert (actual.audio_hashes, actual.signatures) == (expected.audio_hashes, expected.signatures)
    np.testing.assert_array_equal(actual.X, expected.X)
    with pytest.raises(InputError, match="--no-vad"):
        extract_corpus_matrix(stored, create_pipeline("egemaps", no_vad=not no_vad), Workers(1))


def test_table_remembers_recordings_without_speech(dbn, recordings):
    write_audio(Path("noise.wav"), np.random.default_rng(0).normal(0, 0.1, 16000))
    Path("m.csv").write_text(f"file,speaker,label\n{recordings[0].source},a,x\nnoise.wav,b,y\n")
    assert "noise.wav" in dbn("features", "m.csv", "--features", "egemaps", "--out", "t.csv")[2]
    matrix = extract_corpus_matrix(load_corpus("t.csv"), create_pipeline("egemaps"), Workers(1))
    assert matrix.has_speech.tolist() == [True, False]


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_features_command_replaces_only_a_table_of_the_same_recordings(dbn, voices, tmp_path, name):
    for _ in range(2):
        assert dbn("features", voices, *FEW_ROWS, "--out", name)[0] == 0
    content, other = Path(name).read_bytes(), shutil.copytree(voices, tmp_path / "other")
    for path in other.rglob("s1*.wav"):
        write_audio(path, soundfile.read(path)[0][100:])
    for arguments, message in [
        ([name, "--classes", "sad"], "is an input"),
        ([voices, *FEW_ROWS, "--classes", "sad"], "holds 3 rows that the new table would lack"),
        ([other, *FEW_ROWS], "features of other audio"),
    ]:
        status, _, error = dbn("features", *arguments, "--out", name)
        assert status == 1 and message in error and Path(name).read_bytes() == content
    Path(name).write_text("file,label\nmine.wav,sad\n")
    assert "not a feature table" in dbn("features", voices, *FEW_ROWS, "--out", name)[2]
