"""Training, saving and using a model."""

import io
import json
import logging
import re
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import soundfile
from helpers import ROOT, SMALL, get_probabilities, make_rated_table, write_audio
from sklearn.metrics import balanced_accuracy_score

from dbn_notebooks import InputError, evaluate, load_corpus, load_model, train
from dbn_notebooks.evaluation.systems import SYSTEMS
from dbn_notebooks.features.encoders import create_encoder
from dbn_notebooks.features.pipeline import create_pipeline

TRAINING_SPEAKERS = ["s1", "s2", "s3"]
NOISE = np.random.default_rng(0).normal(0, 0.02, 32_000)


@pytest.fixture(scope="module")
def saved(voices, tmp_path_factory):
    """The directory of a model with rating heads, which labels only speech."""
    directory, corpus = tmp_path_factory.mktemp("model"), load_corpus(voices).where(speaker=TRAINING_SPEAKERS)
    train(corpus, "soft", "egemaps", overrides=SMALL, jobs=1, out=directory)
    assert load_model(directory).metadata.requires_speech
    return directory


@pytest.fixture(scope="module")
def call(voices, tmp_path_factory):
    """A stereo file of 9 s in faint noise, with utterances at 1 and 6 s on channel 0, and at 3.5 s on channel 1."""
    samples = np.random.default_rng(0).normal(0, 0.001, (9 * 16_000, 2))
    for onset, channel, name in [(1, 0, "neutral_1"), (3.5, 1, "happy_1"), (6, 0, "neutral_2")]:
        utterance = soundfile.read(voices / f"wav/s4_{name}.wav")[0]
        samples[int(onset * 16_000) :][: len(utterance), channel] += utterance
    return write_audio(tmp_path_factory.mktemp("call") / "call.wav", samples)


def read_output(text):
    return pd.read_csv(io.StringIO(text), dtype={"problem": str}).fillna({"problem": ""})


def copy_with_changes(directory, destination, change):
    shutil.copytree(directory, destination)
    content = json.loads((directory / "model.json").read_text("utf-8"))
    (destination / "model.json").write_text(json.dumps(content | change(content)))
    return destination


# Saving


@pytest.mark.parametrize("system", [name for name in SYSTEMS if name != "forest"])
def test_saved_system_is_the_one_that_was_evaluated(table, tmp_path, system):
    is_test = table["speaker"] == "s5"
    options = {"jobs": 1, "overrides": {} if system in ("static", "ridge", "static+pred") else SMALL}
    model = train(table[~is_test], system, "table", folds=2, out=tmp_path / "m", **options)
    predictions = load_model(tmp_path / "m").predict_table(table[is_test])
    pd.testing.assert_frame_equal(predictions, model.predict_table(table[is_test]), check_exact=True)
    results = evaluate(table.assign(split=np.where(is_test, "test", "train")), system, "table", **options)
    tempered = get_probabilities(results.predictions) ** (1 / model.info["temperature"])
    np.testing.assert_allclose(get_probabilities(predictions), tempered / tempered.sum(1, keepdims=True), atol=1e-3)


def test_forest_is_refused_before_training(table, tmp_path):
    with pytest.raises(InputError, match="cannot be saved"):
        train(table, "forest", "table", out=tmp_path / "m")
    assert not (tmp_path / "m").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 99}, "format 99.*Upgrade"),
        ({"weights": "other"}, "damaged"),
        ({"trained_on": None}, "no model that this release knows"),
        ({"estimator": {"estimator": "os.system", "state": {"dict": {}}}}, "no model that this release knows"),
    ],
)
def test_damaged_or_newer_model_is_refused(saved, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        load_model(copy_with_changes(saved, tmp_path / "m", lambda _: change))


# Calibration


@pytest.mark.parametrize("system", ["static", "ridge", "dbn"])
def test_confidence_is_calibrated_for_new_speakers(system):
    table, options = (
        make_rated_table(speakers=120, rows_per_speaker=15, width=4),
        {"overrides": SMALL} if system == "dbn" else {},
    )
    predictions = train(table[:900], system, "table", jobs=1, **options).predict_table(table[900:])
    is_correct = predictions["prediction"].to_numpy() == table["label"][900:].to_numpy()
    assert get_probabilities(predictions).max(1).mean() == pytest.approx(is_correct.mean(), abs=0.05)


@pytest.mark.parametrize(("system", "width"), [("static", 6), ("ridge", 6), ("ridge", 600), ("dbn", 6)])
def test_probabilities_follow_the_class_frequencies_and_labels_maximise_ua(system, width):
    rng = np.random.default_rng(0)
    y = np.tile(np.repeat([0, 1, 2], [18, 10, 2]), 80)
    X = rng.normal(size=(len(y), width)) + (np.arange(width) % 3 == y[:, None]) * 1.3 / (width / 3) ** 0.4
    table = pd.DataFrame(X).add_prefix("x").assign(speaker=np.arange(len(y)) // 30, label=np.array(list("abc"))[y])
    options = {"overrides": {"hidden_sizes": (12,), "pretrain_epochs": 2}} if system == "dbn" else {}
    predictions = train(table[:600], system, "table", folds=4, jobs=1, **options).predict_table(table[600:])
    np.testing.assert_allclose(
        get_probabilities(predictions).mean(0), [18 / 30, 10 / 30, 2 / 30], rtol=0.12, atol=0.005
    )
    truth, most_probable = table["label"][600:], np.array(list("abc"))[get_probabilities(predictions).argmax(1)]
    ua = balanced_accuracy_score(truth, predictions["prediction"])
    assert ua >= balanced_accuracy_score(truth, most_probable) + (0.01 if width == 6 else -0.01)


@pytest.mark.parametrize("system", ["ridge", "dbn"])
def test_saved_regression_model_gives_intervals_that_cover_new_speakers(system, tmp_path):
    table, targets = (
        make_rated_table(speakers=100, rows_per_speaker=12, width=6).drop(columns="label"),
        ["valence", "activation"],
    )
    table[targets] = (table[targets] + np.random.default_rng(0).normal(0, [0.2, 0.6], (len(table), 2))).clip(1, 5)
    training, held_out = table[:480].assign(valence=table["valence"].mask(table.index % 7 == 0)), table[480:]
    options = {"overrides": SMALL} if system == "dbn" else {}
    train(training, system, "table", target=targets, folds=4, jobs=1, out=tmp_path / "m", **options)
    model = load_model(tmp_path / "m")
    predictions = model.predict_table(held_out).set_index(held_out.index)
    for name in targets:
        coverage = held_out[name].between(predictions[f"{name}_low"], predictions[f"{name}_high"]).mean()
        assert coverage == pytest.approx(0.9, abs=0.05)
    scored = model.score(held_out, jobs=1).predictions.query("target == 'valence'")
    np.testing.assert_allclose(
        scored[["truth", "prediction"]], np.c_[held_out["valence"], predictions["valence"]], 1e-5
    )
    assert "CCC" in repr(model) and list(predictions)[:4] == ["file", "valence", "valence_low", "valence_high"]


# Inputs


def test_every_form_of_a_recording_gives_the_same_row(saved, voices):
    model, path = load_model(saved), voices / "wav/s4_sad_2.wav"
    in_directory = model.predict(voices, jobs=1).loc[lambda table: table["file"] == str(path)].reset_index(drop=True)
    with path.open("rb") as file:
        sources = [path, path.read_bytes(), io.BytesIO(path.read_bytes()), file, soundfile.read(path, dtype="int16")[0]]
        for source in sources:
            alone = model.predict(source, 16_000)
            pd.testing.assert_frame_equal(
                alone.drop(columns="file"), in_directory.drop(columns="file"), check_exact=True
            )
    assert 1 <= in_directory["valence"].item() <= 5 and get_probabilities(in_directory).sum() == pytest.approx(1)


def test_predict_labels_the_usable_files_and_then_fails(saved, voices, tmp_path, dbn):
    silent, noise = write_audio(tmp_path / "=silent.wav", np.zeros(16_000)), write_audio(tmp_path / "noise.wav", NOISE)
    status, output, error = dbn("predict", saved, silent, noise, voices / "wav/s4_sad_1.wav", "lost.wav")
    predictions = read_output(output)
    assert status == 1 and "noise.wav: no speech" in error and "lost.wav: not found" in error
    assert predictions["problem"].tolist()[:3] == ["no speech", "no speech", ""]
    assert predictions["prediction"].notna().tolist() == [False, False, True, False]
    assert list(predictions)[:2] == ["file", "prediction"] and np.isnan(get_probabilities(predictions)[:2]).all()


@pytest.mark.parametrize(
    ("noise_count", "no_vad", "is_labelled"), [(2, False, False), (6, False, True), (0, True, True)]
)
def test_noise_is_labelled_only_by_a_model_trained_on_such_audio(voices, tmp_path, noise_count, no_vad, is_labelled):
    rows = load_corpus(voices).where(speaker=TRAINING_SPEAKERS).table[["file", "speaker", "label"]]
    rows = rows.assign(file=[str(voices / file) for file in rows["file"]])
    for index in range(noise_count):
        path = write_audio(tmp_path / f"{index}.wav", np.random.default_rng(index + 1).normal(0, 0.02, 16_000))
        rows.loc[100 + index] = [str(path), TRAINING_SPEAKERS[index % 3], "sad"]
    model = train(rows, "static", "egemaps", no_vad=no_vad, jobs=1)
    predictions = model.predict([NOISE, np.zeros(16_000)], 16_000)
    assert predictions["problem"].tolist() == (["", "silent"] if is_labelled else ["no speech", "no speech"])


def test_windows_without_speech_are_marked_and_are_no_error(saved, call, tmp_path, dbn):
    for _ in range(2):  # the command may replace its own output
        assert dbn("predict", saved, call, "--window", 3, "--channel", 1, "--out", tmp_path / "t.csv")[0] == 0
    timeline = read_output((tmp_path / "t.csv").read_text("utf-8-sig"))
    assert timeline[["start", "problem"]].to_numpy().tolist() == [[0, "no speech"], [3, ""], [6, "no speech"]]
    window = load_model(saved).predict(soundfile.read(call)[0][48_000:96_000, 1], 16_000)
    np.testing.assert_array_equal(get_probabilities(timeline)[[1]], get_probabilities(window))
    assert (tmp_path / "t.png").read_bytes().startswith(b"\x89PNG")
    for option in ("--window=1", "--segment"):
        assert dbn("predict", saved, write_audio(tmp_path / "noise.wav", NOISE), option)[0] == 1


def test_segments_of_all_channels_can_be_predicted_again_from_a_manifest(saved, call, tmp_path, dbn):
    assert dbn("predict", saved, call, "--segment", "--channel", "all", "--out", tmp_path / "t.csv")[0] == 0
    timeline = read_output((tmp_path / "t.csv").read_text("utf-8-sig"))
    np.testing.assert_allclose(timeline["start"], [1, 3.5, 6], atol=0.25)
    assert timeline["channel"].tolist() == [0, 1, 0] and timeline["prediction"].notna().all()

    expected = timeline.iloc[[2, 0, 0, 1]].assign(file=call.name).reset_index(drop=True)
    expected[["file", "start", "end", "channel"]].to_csv(manifest := call.with_name("segments.csv"), index=False)
    status, output, _ = dbn("predict", saved, manifest)
    pd.testing.assert_frame_equal(read_output(output), expected)
    assert status == 0 and "has a channel column" in dbn("predict", saved, manifest, "--channel", 0)[2]


def test_timeline_is_written_as_labels_or_textgrid_by_suffix(saved, call, tmp_path, dbn):
    timeline = load_model(saved).predict(call, segment=True, channel="all")
    labels_path, textgrid_path = tmp_path / "labels.txt", tmp_path / "call.TextGrid"
    for _ in range(2):
        assert dbn("predict", saved, call, "--segment", "--channel", 0, "--out", labels_path)[0] == 0
    labels = pd.read_csv(labels_path, sep="\t", names=["start", "end", "prediction"])
    assert labels.to_dict("list") == timeline.query("channel == 0")[list(labels)].to_dict("list")

    assert dbn("predict", saved, call, "--segment", "--channel", "all", "--out", textgrid_path)[0] == 0
    tiers = textgrid_path.read_text("utf-8").split('class = "IntervalTier"')[1:]
    for tier, (_, rows) in zip(tiers, timeline.groupby("channel"), strict=True):
        starts, ends, texts = zip(*re.findall(r'xmin = (\S+)\s+xmax = (\S+)\s+text = "(.*)"', tier))
        assert (float(starts[0]), float(ends[-1])) == (0, 9) and starts[1:] == ends[:-1]
        assert [text for text in texts if text] == rows["prediction"].tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--segment", "--out", "mine.txt"], "holds something else"),
        (["--out", "t.TextGrid"], "with --segment or --window"),
        (["other.wav", "--segment", "--out", "t.txt"], "the inputs give 2"),
        (["--segment", "--window", 2], "Give one of them"),
        (["--plot", "t.png"], "--plot draws a timeline"),
        (["--enrol", "a.wav"], "trained without --per-speaker"),
    ],
)
def test_unusable_option_is_refused(saved, call, tmp_path, dbn, options, message):
    (own_labels := tmp_path / "cwd/mine.txt").write_text("1.0\t2.0\tcough\n")
    status, output, error = dbn("predict", saved, call, *options)
    assert (status, output) == (1, "") and message in error and own_labels.read_text() == "1.0\t2.0\tcough\n"


def test_enrolment_labels_come_from_arguments_a_manifest_or_a_mapping(voices, tmp_path, dbn):
    options = [
        "--system",
        "ridge",
        "--features",
        "egemaps",
        "--per-speaker",
        "--where",
        "speaker=s1,s2,s3",
        "--jobs",
        1,
    ]
    assert dbn("train", voices, *options, "--out", tmp_path / "m")[0] == 0
    model, path, files = load_model(tmp_path / "m"), voices / "wav/s4_sad_1.wav", sorted(voices.glob("wav/s4_neutral*"))
    pd.DataFrame({"file": files, "label": "Neutral"}).to_csv(tmp_path / "enrol.csv", index=False)
    expected = get_probabilities(model.predict(path, enrol={"neutral": files}))
    for arguments in ([tmp_path / "enrol.csv"], [f"neutral={file}" for file in files]):
        output = dbn("predict", tmp_path / "m", path, "--enrol", *arguments)[1]
        np.testing.assert_array_equal(get_probabilities(read_output(output)), expected)
    assert not np.allclose(get_probabilities(model.predict(path, enrol=files)), expected)


# The feature contract


def test_model_from_a_reordered_feature_table_carries_its_contract(voices, tmp_path, dbn):
    path, file = tmp_path / "features.csv", voices / "wav/s4_sad_1.wav"
    assert dbn("features", voices, "--features", "egemaps", "--jobs", 1, "--out", path)[0] == 0
    table = pd.read_csv(path)
    model = train(table[table.columns[::-1]], "static", jobs=1)
    assert model.info["extractors"] == [create_pipeline("egemaps").extractors[0].get_config()]
    from_table = model.predict(path).loc[lambda rows: rows["file"].str.endswith(file.name)]
    np.testing.assert_allclose(get_probabilities(model.predict(file)), get_probabilities(from_table), atol=1e-4)

    assert model.predict_table(table.assign(dbn_speech=0))["problem"].eq("no speech").all()
    for old, new, message in [
        ('"opensmile": "', '"opensmile": "0.', "opensmile"),
        ('vad": false', 'vad": true', "no-vad"),
    ]:
        with pytest.raises(InputError, match=message):
            model.predict_table(table.assign(dbn_config=table["dbn_config"].str.replace(old, new)))
    for option in ({"window": 1}, {"segment": True}, {"channel": 0}):
        with pytest.raises(InputError, match="cannot be used with a feature table"):
            model.predict(path, **option)


@pytest.mark.parametrize("key", ["extractors", "preprocessing"])
def test_other_settings_are_refused_before_audio_is_read(saved, tmp_path, key):
    changed = copy_with_changes(saved, tmp_path / "m", lambda content: {key: [content[key][0] | {"window": 7}]})
    with pytest.raises(InputError, match="trained on egemaps features with window=7"):
        load_model(changed).predict("lost.wav")


def test_another_major_version_of_an_audio_library_is_reported(saved, tmp_path, caplog):
    changed = copy_with_changes(
        saved, tmp_path / "m", lambda content: {"versions": content["versions"] | {"soxr": "0.3"}}
    )
    with caplog.at_level(logging.WARNING):
        load_model(changed).predict(NOISE, 16_000)
    assert "trained with soxr 0.3" in caplog.text


def test_own_extractor_must_be_supplied_with_the_same_settings(voices, tmp_path):
    class BandEnergies:
        def __init__(self, band_count):
            self.band_count = band_count

        def get_config(self):
            return {"bands": (0, self.band_count)}

        def get_feature_names(self):
            return [f"band{index}" for index in range(self.band_count)]

        def extract_batch(self, waveforms):
            spectra = [np.abs(np.fft.rfft(waveform)) for waveform in waveforms]
            return np.log([[band.mean() for band in np.array_split(spectrum, self.band_count)] for spectrum in spectra])

    file = voices / "wav/s4_sad_1.wav"
    model = train(load_corpus(voices)[::2], "static", BandEnergies(4), folds=2, jobs=1, out=tmp_path / "m")
    pd.testing.assert_frame_equal(
        load_model(tmp_path / "m", features=BandEnergies(4)).predict(file), model.predict(file)
    )
    with pytest.raises(InputError, match="need their extractor object"):
        load_model(tmp_path / "m").predict(file)
    with pytest.raises(InputError, match=r"bands=\[0, 4\]"):
        load_model(tmp_path / "m", features=BandEnergies(5))


@pytest.mark.parametrize(("padding", "other_padding"), [("", "@padded"), ("@padded", "")])
def test_model_finds_its_whisper_layers_in_a_moved_directory(voices, tmp_path, padding, other_padding):
    corpus, file = load_corpus(voices).where(speaker=["s1", "s2"])[::7], voices / "wav/s4_sad_1.wav"
    model = train(corpus, "static", f"whisper-tiny@2-3{padding}", jobs=1, out=tmp_path / "m")
    directory = create_encoder("whisper-tiny").spec.weights_path.parent
    assert model.info["extractors"][0]["revision"] == directory.name
    moved = load_model(tmp_path / "m", features=f"{directory}@2-3{padding}")
    pd.testing.assert_frame_equal(moved.predict(file), model.predict(file))
    for features, message in [
        (f"{directory}", "other layers.*End its name in @2-3"),
        (f"{directory}@1-2", "other layers.*End its name in @2-3"),
        (f"{directory}@2-3{other_padding}", f"trained {'with' if padding else 'without'} padding"),
        ("egemaps", "trained on whisper features, not egemaps"),
    ]:
        with pytest.raises(InputError, match=message):
            load_model(tmp_path / "m", features=features)
    other_weights = replace(model.metadata, extractors=[model.metadata.extractors[0] | {"weights": "other"}])
    with pytest.raises(InputError, match="does not hold the weights"):
        replace(model.predictor, metadata=other_weights).warm_up()
    with pytest.raises(InputError, match="Choose from 1 to 4"):
        evaluate(corpus, "ridge", "whisper-tiny@3-9")


# Scoring


def test_scoring_refuses_the_training_speakers(saved, voices, tmp_path, dbn):
    status, _, error = dbn("score", saved, voices, "--distinct-speakers", "--jobs", 1)
    assert status == 1 and "trained on speakers or recordings of s1, s2, s3" in error
    assert dbn("score", saved, voices, "--where", "speaker=s4", "--out", tmp_path / "r")[0] == 0
    scored = pd.read_csv(tmp_path / "r/predictions.csv")
    predicted = load_model(saved).predict([voices / file for file in scored["file"]])
    np.testing.assert_allclose(get_probabilities(scored), get_probabilities(predicted))


def test_scoring_uses_and_names_a_recording_without_speech(saved, voices, tmp_path):
    files = [str(voices / "wav/s4_sad_1.wav"), str(write_audio(tmp_path / "whisper.wav", NOISE))]
    rows = pd.DataFrame({"file": files, "speaker": "s4", "label": ["sad", "angry"], "room": ["a", "b"]})
    results = load_model(saved).score(rows, by="room")
    assert results.predictions["room"].tolist() == ["a", "b"] and results.info["no_speech"] == files[1:]


def test_new_corpus_is_cut_at_the_training_median():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(40, 10))).add_prefix("x").assign(speaker=np.arange(40) % 4, label=range(40))
    model = train(rows, "ridge", "table", cut=True)
    new = rows.assign(speaker=rows["speaker"] + 4, label=rows["label"] + 10, x0=rows["x0"] + 1)
    assert model.score(new).predictions["truth"].tolist() == ["low"] * 10 + ["high"] * 30


def test_scoring_a_table_notices_training_rows_under_other_speakers(table):
    model = train(table, "ridge", "table", folds=2, jobs=1)
    with pytest.raises(InputError, match="trained on speakers or recordings of new-s0"):
        model.score(table.assign(speaker="new-" + table["speaker"]))


# Export


def test_export_writes_a_model_as_onnx_and_results_as_tables(saved, tmp_path, dbn):
    import onnxruntime

    stored = ROOT / "tests/formats/1"
    for _ in range(2):
        assert dbn("export", stored / "model-whisper", "--out", tmp_path / "m.onnx")[0] == 0
    samples = soundfile.read(stored / "voice.flac", dtype="float32")[0]
    (exported,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["probabilities"], {"samples": samples})
    np.testing.assert_allclose(
        exported.ravel(), get_probabilities(pd.read_csv(stored / "model-whisper.csv"))[0], atol=0.02
    )
    for arguments, message in [
        ([saved, "--out", "other.onnx"], "egemaps"),
        ([saved], "--out model.onnx"),
        ([stored / "results", "--out", "other.onnx"], "needs a model"),
        ([stored / "results", "--out", tmp_path], "is not empty"),
    ]:
        status, _, error = dbn("export", *arguments)
        assert status == 1 and message in error
