"""Exported models, run by ONNX Runtime with its default options, against the predictor."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
import soundfile
from helpers import ROOT, SMALL
from onnxruntime import InferenceSession
from sklearn.datasets import make_classification, make_regression
from sklearn.neighbors import KNeighborsClassifier
from tiny_encoders import save_encoder

import dbn_notebooks
from dbn_notebooks import DBNClassifier, DBNRegressor, InputError
from dbn_notebooks.audio.decoding import Recording, decode_audio
from dbn_notebooks.audio.vad import detect_speech
from dbn_notebooks.features.graph import GraphBuilder
from dbn_notebooks.features.pipeline import create_pipeline
from dbn_notebooks.inference import onnx as export
from dbn_notebooks.inference.estimator_graph import add_estimator
from dbn_notebooks.models.auxiliary import AuxiliaryTask
from dbn_notebooks.models.linear import LinearClassifier
from dbn_notebooks.models.linear_regressor import LinearRegressor

FEATURES = "whisper-tiny@2-2@padded"


def run_estimator_graph(estimator, X):
    graph = GraphBuilder("estimator")
    graph.add("Identity", add_estimator(estimator, graph, "X"), output="outputs")
    model = graph.create_model({"X": X.shape}, {"outputs": ["rows", "columns"]})
    return InferenceSession(model.SerializeToString()).run(None, {"X": X.astype(np.float32)})[0]


def read_speech(recording):
    with decode_audio(recording) as audio:
        return np.concatenate(list(audio.iter_windows(30, detect_speech(audio))))


def predict_recording(predictor, recording):
    return predictor.predict_matrix(predictor.pipeline.extract([recording]).X[:, predictor.column_indices])


def export_session(predictor, path):
    export.export_onnx(predictor, path)
    return InferenceSession(path)


@pytest.fixture(scope="module")
def model_directory(voices, tmp_path_factory):
    directory = tmp_path_factory.mktemp("onnx") / "model"
    dbn_notebooks.train(voices, "dbn", FEATURES, overrides=SMALL, folds=2, jobs=1, device="cpu", out=directory)
    return directory


@pytest.fixture(scope="module")
def predictor(model_directory):
    return dbn_notebooks.load_model(model_directory, "cpu").predictor


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize(
    "classifier",
    [
        *(LinearClassifier(kind) for kind in ("svm", "ridge", "discriminant")),
        DBNClassifier(**SMALL, projection=8),
        DBNClassifier(**SMALL | {"hidden_sizes": (12, 6)}, first_layer="rbf", shortcut=0),
        DBNClassifier.from_recipe("xia2015", **SMALL),
        DBNClassifier.from_recipe("brueckner2012", **SMALL),
    ],
    ids=["svm", "ridge", "discriminant", "default", "rbf", "xia2015", "brueckner2012"],
)
def test_classifier_graph_gives_the_logits(classifier, class_count):
    X, y = make_classification(100, 20, n_informative=8, n_classes=class_count, random_state=0)
    X[80:] *= 4  # so that clipping matters
    expected = classifier.fit(X[:80], y[:80]).predict_logits(X[80:])
    np.testing.assert_allclose(run_estimator_graph(classifier, X[80:]), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("classifier", [LinearClassifier("ridge"), DBNClassifier(**SMALL)], ids=["ridge", "dbn"])
def test_classifier_graph_includes_the_auxiliary_outputs(classifier):
    X, y = make_classification(150, 20, n_informative=8, n_classes=3, random_state=0)
    classifier.fit(X[:40], y[:40], auxiliary=[AuxiliaryTask(X[40:130], y[40:130])])
    np.testing.assert_allclose(run_estimator_graph(classifier, X[130:]), classifier.predict_logits(X[130:]), atol=1e-4)


@pytest.mark.parametrize(
    "regressor",
    [
        LinearRegressor("ridge"),
        LinearRegressor("svm"),
        DBNRegressor(**SMALL),
        DBNRegressor.from_recipe("xia2015", **SMALL),
    ],
    ids=["ridge", "svm", "default", "xia2015"],
)
def test_regressor_graph_gives_the_predictions(regressor):
    X, y = make_regression(100, 20, n_targets=2, bias=50, random_state=0)
    expected = regressor.fit(X[:80], y[:80]).predict(X[80:])
    np.testing.assert_allclose(run_estimator_graph(regressor, X[80:]), expected, atol=1e-2)


def test_regression_model_is_exported_with_ratings(voices, tmp_path):
    targets = ["activation", "valence"]
    predictor = dbn_notebooks.train(voices, "ridge", FEATURES, target=targets, folds=2, jobs=1, device="cpu").predictor
    session, recording = export_session(predictor, tmp_path / "model.onnx"), Recording(min(voices.rglob("*.wav")))
    (ratings,) = session.run(["ratings"], {"samples": read_speech(recording)})
    names = json.loads(session.get_modelmeta().custom_metadata_map["targets"])
    expected = predict_recording(predictor, recording).values
    assert dict(zip(names, ratings)) == pytest.approx({name: expected[name][0] for name in targets}, abs=1e-3)


def test_export_command_writes_a_file_that_agrees_with_the_predictor(dbn, model_directory, predictor, voices):
    assert dbn("export", model_directory, "--out", "model.onnx")[0] == 0
    onnx.checker.check_model("model.onnx")
    session = InferenceSession("model.onnx")
    properties = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    assert properties["classes"] == ["angry", "happy", "neutral", "sad"]
    assert properties["sample_rate"] == 16_000 and properties["preprocessing"]["vad"]["detector"] == "silero-vad"
    for path in sorted(voices.rglob("*.wav"))[::7]:
        (probabilities,) = session.run(["probabilities"], {"samples": read_speech(Recording(path))})
        expected = predict_recording(predictor, Recording(path))
        np.testing.assert_allclose(probabilities, expected.probabilities[0], atol=1e-3)
        assert np.argmax(np.log(probabilities) - properties["log_priors"]) == expected.labels[0]
    assert np.isnan(session.run(None, {"samples": np.zeros(16_000, np.float32)})[0]).all()


@pytest.mark.slow
@pytest.mark.parametrize("no_vad", [False, True])
def test_long_recording_is_windowed_and_pooled_as_in_the_pipeline(no_vad, voices, tmp_path):
    save_encoder("whisper", tmp_path)
    pipeline = create_pipeline(f"{tmp_path}@1-2@padded", no_vad=no_vad, device="cpu")
    speech = np.concatenate([soundfile.read(path, dtype="float32")[0] for path in sorted(voices.rglob("*.wav"))])
    samples = np.r_[speech[:500_000], np.zeros(900_001, np.float32), speech[-100_000:] * 30]  # a silent window; peaks
    recording = Recording.from_array(samples, 16_000)
    graph = GraphBuilder("features")
    graph.add("Identity", export.add_features(graph, pipeline.extractors[0], no_vad), output="features")
    session = InferenceSession(graph.create_model({"samples": ["n"]}, {"features": [1, 256]}).SerializeToString())
    (features,) = session.run(None, {"samples": samples if no_vad else read_speech(recording)})
    np.testing.assert_allclose(features, pipeline.extract([recording]).X, atol=1e-4)


def test_format_1_model_is_exported_in_float32(voices, tmp_path):
    predictor = dbn_notebooks.load_model(ROOT / "tests/formats/1/model-whisper", "cpu").predictor
    session, path = export_session(predictor, tmp_path / "model.onnx"), min(voices.rglob("*.wav"))
    (probabilities,) = session.run(None, {"samples": soundfile.read(path, dtype="float32")[0]})
    np.testing.assert_allclose(probabilities, predict_recording(predictor, Recording(path)).probabilities[0], atol=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])["vad"] is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"features": f"is10+{FEATURES}"}, "The features is10 cannot be exported"),
        ({"features": "table"}, "The features table cannot be exported"),
        ({"options": {"per_speaker": True}}, "--per-speaker cannot be exported"),
    ],
)
def test_unsupported_model_is_refused_by_name(predictor, changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        export.export_onnx(replace(predictor, metadata=replace(predictor.metadata, **changes)), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_unsupported_system_is_refused_by_name(predictor, tmp_path):
    other = replace(predictor, estimator=KNeighborsClassifier(), metadata=replace(predictor.metadata, system="knn"))
    with pytest.raises(InputError, match="The system knn cannot be exported"):
        export.export_onnx(other, tmp_path / "model.onnx")


def test_other_encoder_trains_and_predicts_but_is_refused_by_name(voices, tmp_path):
    save_encoder("hubert", tmp_path / "hubert")
    name = f"{tmp_path / 'hubert'}@2-3"
    trained = dbn_notebooks.train(voices, "ridge", name, folds=2, jobs=1, device="cpu", out=tmp_path / "model")
    model, path = dbn_notebooks.load_model(tmp_path / "model", "cpu"), min(voices.rglob("*.wav"))
    assert model.predict(path).equals(trained.predict(path)) and len(model.metadata.columns) == 2 * 2 * 32
    with pytest.raises(InputError, match="hubert@2-3 cannot be exported"):
        export.export_onnx(model.predictor, tmp_path / "model.onnx")


def test_model_over_the_size_limit_is_refused(predictor, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "MAX_FILE_BYTES", 3_000_000)  # the encoder's two layers alone exceed this
    with pytest.raises(InputError, match="an ONNX file holds 2 GB"):
        export.export_onnx(predictor, tmp_path / "model.onnx")
