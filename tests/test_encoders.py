"""Checkpoints, the Whisper encoder in float32 and int8, its cache, and the encoders that transformers runs."""

import json
import pickle
import shutil
import subprocess
import sys
from dataclasses import replace

import httpx2
import huggingface_hub
import numpy as np
import onnxruntime
import pytest
import soundfile
import torch
import transformers
from helpers import make_tone
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError
from safetensors.torch import load_file, save_file
from tiny_encoders import ARCHITECTURES, save_encoder

from dbn_notebooks import InputError
from dbn_notebooks.features import encoders, quantization, runtime
from dbn_notebooks.features.encoders import ADVISORY_KEYS, create_encoder
from dbn_notebooks.features.graph import GraphBuilder
from dbn_notebooks.features.hub import BUILT_IN_ENCODERS, find_checkpoint, is_encoder_name, normalize_encoder_name

SAMPLES = (make_tone() + np.random.default_rng(0).normal(0, 0.003, 16_000)).astype(np.float32)


def pool_frames(frames):
    return torch.cat([frames.mean(0), frames.std(0, correction=0)]).numpy()


def compute_error(features, expected):
    return np.linalg.norm(features - expected) / np.linalg.norm(expected)


@pytest.fixture(scope="module")
def whisper_directory(tmp_path_factory):
    save_encoder("whisper", directory := tmp_path_factory.mktemp("whisper"))
    return directory


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DBN_CACHE", str(tmp_path / "cache"))
    runtime.open_session.cache_clear()
    return tmp_path / "cache"


class FakeHub:
    """Serves directories as the commits of any repository, into a cache with the hub's layout."""

    def __init__(self, cache):
        self.cache, self.commits, self.main, self.downloads = cache, {}, None, []

    def publish(self, commit, directory):
        self.commits[commit], self.main = directory, commit

    def download(self, repository, filename, revision=None):
        commit = revision or self.main
        if not (source := self.commits[commit] / filename).is_file():
            response = httpx2.Response(404, request=httpx2.Request("GET", "http://localhost"))
            raise RemoteEntryNotFoundError("404", response=response)
        root = self.cache / f"models--{repository.replace('/', '--')}"
        for directory in (root / "snapshots" / commit, root / "refs"):
            directory.mkdir(parents=True, exist_ok=True)
        if revision is None:
            (root / "refs" / "main").write_text(commit)
        self.downloads.append(filename)
        return shutil.copy(source, root / "snapshots" / commit)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    fake = FakeHub(tmp_path / "hub")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(fake.cache))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fake.download)
    return fake


def test_built_in_name_ignores_the_main_branch(hub, whisper_directory, tmp_path):
    pinned = BUILT_IN_ENCODERS["whisper-base"].revision
    hub.publish(pinned, whisper_directory)
    hub.publish("b" * 40, tmp_path)
    for name in ("whisper-base", "openai/whisper-base@1-2"):
        assert create_encoder(name, device="cpu").get_config()["revision"] == pinned


def test_saved_config_fetches_its_own_revision(hub, whisper_directory, tmp_path):
    hub.publish("a" * 40, whisper_directory)
    saved = create_encoder("lab/encoder", device="cpu").get_config()
    save_encoder("whisper", tmp_path / "retrained", seed=1)
    hub.publish("b" * 40, tmp_path / "retrained")
    assert create_encoder("lab/encoder", device="cpu").get_config() == saved
    assert hub.downloads == ["config.json", "model.safetensors"]

    shutil.rmtree(hub.cache)  # as on another machine
    assert create_encoder("lab/encoder", device="cpu").get_config()["weights"] != saved["weights"]
    assert create_encoder("lab/encoder", device="cpu", saved_config=saved).get_config() == saved


@pytest.mark.parametrize(
    ("config", "suffix", "message"),
    [
        ({"model_type": "bert"}, "", "of type 'bert'. The supported speech encoders are whisper, wav2vec2"),
        ({"model_type": "hubert", "num_hidden_layers": 3}, "@padded", "@padded applies to Whisper models only"),
        ({"model_type": "hubert", "num_hidden_layers": 3}, "@2-4", "layers 2 to 4. Choose from 1 to 3"),
        ({"model_type": "hubert"}, "", "config.json of lab/encoder lacks num_hidden_layers"),
        ({"model_type": "whisper", "encoder_layers": 4, "encoder_attention_heads": 1, "d_model": 8}, "@3-2", "3 to 2"),
        ([], "", "is not a JSON object"),
    ],
)
def test_unusable_model_is_refused_before_its_weights_are_downloaded(hub, tmp_path, config, suffix, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").touch()
    hub.publish("a" * 40, tmp_path)
    with pytest.raises(InputError, match=message):
        create_encoder(f"lab/encoder{suffix}", device="cpu").get_config()
    assert hub.downloads == ["config.json"]


@pytest.mark.parametrize("architecture", ["whisper", "hubert"])
def test_unpickled_extractor_fetches_the_checkpoint_on_its_own_machine(architecture, hub, tmp_path):
    save_encoder(architecture, tmp_path / "model", seed=2)
    hub.publish("a" * 40, tmp_path / "model")
    extractor = create_encoder("lab/encoder", device="cpu", float32=True)
    extractor.get_config()
    shutil.rmtree(hub.cache)
    features = pickle.loads(pickle.dumps(extractor)).extract_batch([SAMPLES])
    assert np.isfinite(features).all() and hub.downloads.count("model.safetensors") == 2


def test_failed_download_names_its_cause(hub, monkeypatch):
    def fail_download(*args, **kwargs):
        raise LocalEntryNotFoundError("An error happened") from httpx2.ConnectError("certificate verify failed")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail_download)
    with pytest.raises(InputError, match=r"openai/whisper-small .*\(ConnectError: certificate verify failed\)"):
        find_checkpoint("whisper-small")


def test_directory_names(whisper_directory, monkeypatch):
    monkeypatch.chdir(whisper_directory.parent)
    name = f"{whisper_directory.name}@1-2@padded"
    assert is_encoder_name(name) and not is_encoder_name("is10")
    assert normalize_encoder_name(name) == f"{whisper_directory.as_posix()}@1-2@padded"
    with pytest.raises(InputError, match="There is no directory ./absent/encoder"):
        create_encoder("./absent/encoder")


def test_config_follows_the_weights_and_not_the_directory(whisper_directory, tmp_path):
    config = create_encoder(str(whisper_directory), device="cpu").get_config()
    copy = shutil.copytree(whisper_directory, tmp_path / "copy")
    assert create_encoder(str(copy), device="cpu").get_config() == config
    float32_config = create_encoder(str(copy), device="cpu", float32=True).get_config()
    assert {key for key in config if config[key] != float32_config[key]} == {"precision"} < ADVISORY_KEYS
    save_encoder("whisper", copy, seed=1)
    assert create_encoder(str(copy), device="cpu").get_config()["weights"] != config["weights"]


@pytest.mark.parametrize("architecture", ["whisper", "hubert"])
@pytest.mark.parametrize("damage", ["truncated", "incomplete", "absent"])
def test_damaged_weights_are_refused(architecture, damage, tmp_path):
    save_encoder(architecture, tmp_path)
    path = tmp_path / "model.safetensors"
    content, weights = path.read_bytes(), {key: value.clone() for key, value in load_file(path).items()}
    path.unlink()
    if damage == "truncated":
        path.write_bytes(content[:-1000])
    elif damage == "incomplete":
        save_file({key: value for key, value in weights.items() if "encoder.layers.1." not in key}, path)
    message = {"truncated": "is damaged", "incomplete": "lacks the weights .*layers.1", "absent": "has no model"}
    with pytest.raises(InputError, match=message[damage]):
        create_encoder(str(tmp_path), device="cpu").extract_batch([SAMPLES])


@torch.no_grad()
def test_float32_whisper_matches_transformers_at_true_length():
    extractor = create_encoder("whisper-tiny", device="cpu", float32=True)
    encoder = transformers.WhisperModel.from_pretrained(extractor.spec.weights_path.parent).encoder
    encoder.config.max_source_positions, encoder.layer_norm = 50, torch.nn.Identity()
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(encoder.embed_positions.weight[:50])
    attention = []
    for layer in encoder.layers[:2]:
        layer.self_attn.out_proj.register_forward_pre_hook(lambda _, inputs: attention.append(inputs[0]))
    inputs = transformers.WhisperFeatureExtractor()(
        SAMPLES, sampling_rate=16_000, padding="longest", return_tensors="pt"
    )
    layers = encoder(inputs.input_features, output_hidden_states=True).hidden_states[1:]
    expected = pool_frames(torch.cat([*layers, *attention], 2)[0])
    np.testing.assert_allclose(extractor.extract_batch([SAMPLES])[0], expected, atol=2e-3, rtol=1e-3)
    assert len(extractor.get_feature_names()) == len(expected) == 4608

    second = create_encoder("whisper-tiny@2-2", device="cpu", float32=True)
    np.testing.assert_allclose(second.extract_batch([SAMPLES])[0], pool_frames(attention[1][0]), atol=2e-3)
    assert second.get_feature_names()[383:385] == ["attention2_mean_383", "attention2_std_0"]


@torch.no_grad()
def test_padded_whisper_matches_transformers_when_every_padding_frame_is_run(tmp_path):
    model, preprocessor = save_encoder("whisper", tmp_path)
    samples = np.resize(SAMPLES, 29 * 16_000 + 8000)  # 25 frames of padding
    inputs = preprocessor(samples, sampling_rate=16_000, return_tensors="pt")
    expected = model.encoder(inputs.input_features, output_hidden_states=True).hidden_states[1][0, :1475].mean(0)
    features = create_encoder(f"{tmp_path}@padded", device="cpu", float32=True).extract_batch([samples])
    np.testing.assert_allclose(features[0, :64], expected, atol=1e-4)


@pytest.mark.parametrize("suffix", ["", "@padded"])
def test_graph_with_float_products_matches_torch(suffix, whisper_directory, empty_cache, monkeypatch):
    """Without the rounding, every other step of the graph can be checked to float32's precision."""
    monkeypatch.setattr(
        quantization, "add_int8_product", lambda graph, x, W, b, mean: graph.add("Add", graph.add("MatMul", x, W), b)
    )
    extractor = create_encoder(f"{whisper_directory}{suffix}", device="cpu")
    waveforms = [np.resize(SAMPLES, length) for length in (800, 15_999, 16_000, 16_159, 16_160, 472_000, 480_001)]
    expected = replace(extractor, precision="float32").extract_batch(waveforms)
    np.testing.assert_allclose(extractor.extract_batch(waveforms), expected, atol=1e-3)
    runtime.open_session.cache_clear()


def test_int8_product_does_not_saturate():
    x, W = np.ones((3, 64), np.float32), np.ones((64, 16), np.float32)
    graph = GraphBuilder("product")
    graph.add("Identity", quantization.add_int8_product(graph, "x", W, np.zeros(16), x[0]), output="y")
    session = onnxruntime.InferenceSession(graph.create_model({"x": [3, 64]}, {"y": [3, 16]}).SerializeToString())
    np.testing.assert_allclose(session.run(None, {"x": x})[0], 64, rtol=1e-5)


def test_int8_error_is_small_beside_the_differences_between_recordings(emodb):
    waveforms = [soundfile.read(path, dtype="float32")[0] for path in sorted(emodb.rglob("*.wav"))[::54]]
    extractor = create_encoder("whisper-tiny@padded", device="cpu")
    expected = replace(extractor, precision="float32").extract_batch(waveforms)
    errors = (extractor.extract_batch(waveforms) - expected) / expected.std(0, ddof=1)
    assert extractor.precision == "int8" and np.sqrt(np.mean(errors**2)) < 0.13


def test_int8_features_do_not_depend_on_batch_threads_or_preparation(tmp_path, monkeypatch):
    waveforms, results = [SAMPLES[:900], np.resize(SAMPLES, 90_000), SAMPLES], []
    extractor, default_threads = create_encoder("whisper-tiny@2-2@padded", device="cpu"), torch.get_num_threads()
    for thread_count in (1, 5):
        monkeypatch.setenv("DBN_CACHE", str(tmp_path / str(thread_count)))
        monkeypatch.setenv("OMP_NUM_THREADS", str(thread_count))
        torch.set_num_threads(min(thread_count, 2))
        runtime.open_session.cache_clear()
        results.append(extractor.extract_batch(waveforms))
    torch.set_num_threads(default_threads)
    np.testing.assert_array_equal(*results)
    np.testing.assert_array_equal(extractor.extract_batch(waveforms[2:]), results[0][2:])


def test_waveform_length_limits(whisper_directory):
    extractor = create_encoder(str(whisper_directory), device="cpu")
    features = extractor.extract_batch([SAMPLES[:100], SAMPLES, np.zeros(1600)])
    assert np.isnan(features[0]).all() and np.isfinite(features[1:]).all()
    with pytest.raises(ValueError, match="at most 480000 samples; got 496000"):
        extractor.extract_batch([np.zeros(496_000)])


@pytest.mark.parametrize("damage", ["interrupted", "deleted", "truncated"])
def test_damaged_graph_is_prepared_again(damage, whisper_directory, empty_cache):
    extractor = create_encoder(str(whisper_directory), device="cpu")
    expected = extractor.extract_batch([SAMPLES])
    runtime.open_session.cache_clear()
    (data_path,) = empty_cache.rglob("encoder.data")
    content = data_path.read_bytes()
    data_path.unlink()
    if damage == "interrupted":
        data_path.parent.rename(data_path.parent.with_suffix(".part"))
    elif damage == "truncated":
        data_path.write_bytes(content[:5000])
    np.testing.assert_array_equal(extractor.extract_batch([SAMPLES]), expected)
    assert list(empty_cache.rglob("encoder.data")) == [data_path] and not list(empty_cache.rglob("*.part"))


def test_int8_encoder_works_without_a_writable_cache(whisper_directory, empty_cache, caplog):
    empty_cache.write_text("a file, so no directory can be created here")
    extractor = create_encoder(str(whisper_directory), device="cpu")
    expected = replace(extractor, precision="float32").extract_batch([SAMPLES])
    assert compute_error(extractor.extract_batch([SAMPLES]), expected) < 0.05
    assert "cannot be cached" in caplog.text


WORKER = """
import sys
import numpy as np
from dbn_notebooks.features.encoders import create_encoder
extractor = create_encoder(sys.argv[1], device="cpu")
print(extractor.extract_batch([np.sin(np.arange(8000))]).sum(), "torch" in sys.modules)
"""


@pytest.mark.slow
def test_one_of_two_processes_prepares_the_graph_and_the_other_imports_no_torch(whisper_directory, empty_cache):
    argv = [sys.executable, "-c", WORKER, str(whisper_directory)]
    processes = [subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    totals, imported_torch = zip(*(process.communicate()[0].split() for process in processes))
    assert totals[0] == totals[1] and sorted(imported_torch) == ["False", "True"]


@pytest.mark.parametrize("architecture", [name for name in ARCHITECTURES if name != "whisper"])
@torch.no_grad()
def test_transformers_encoder_pools_the_selected_layers(architecture, tmp_path):
    model, preprocessor = save_encoder(architecture, tmp_path)
    outputs = []
    for layer in model.base_model.encoder.layers:
        layer.register_forward_hook(lambda _, __, out: outputs.append(out[0] if isinstance(out, tuple) else out))
    model.base_model(**preprocessor(SAMPLES, sampling_rate=16_000, return_tensors="pt"))
    for suffix, layers in [("", outputs), ("@2-2", outputs[1:2])]:
        extractor = create_encoder(f"{tmp_path}{suffix}", device="cpu")
        features = extractor.extract_batch([SAMPLES[:800], SAMPLES])
        np.testing.assert_allclose(features[1], pool_frames(torch.cat(layers, 2)[0]), atol=1e-5)
        assert np.isfinite(features[0]).all() and len(extractor.get_feature_names()) == features.shape[1]


def test_repository_without_safetensors_is_read_from_its_torch_file(hub, tmp_path):
    model, _ = save_encoder("wavlm", directory := tmp_path / "wavlm")
    expected = create_encoder(str(directory), device="cpu").extract_batch([SAMPLES])
    torch.save(model.state_dict(), directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()
    hub.publish("a" * 40, directory)
    np.testing.assert_allclose(create_encoder("lab/wavlm", device="cpu").extract_batch([SAMPLES]), expected, atol=1e-6)


def test_missing_transformers_names_the_extra(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"model_type": "wavlm"}')
    monkeypatch.setattr(encoders, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"\[encoders\] extra"):
        create_encoder(str(tmp_path), device="cpu")
