"""Speed, memory and accuracy of the speech encoders, against release 0.3.0, transformers and CTranslate2.

    python benchmarks/encoders.py ROW... --emodb DIRECTORY [--ravdess DIRECTORY] [--baseline CHECKOUT] [--count N]

Speed rows go to encoders.csv; `gpu`, `precision`, `accuracy` and `rate` each have a table, encoders-ROW.csv.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import onnxruntime
import psutil
import torch
from common import DBN, MEASURED, make_ratio_row, store_rows, time_call
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import GroupKFold

import dbn_notebooks as dbn
from dbn_notebooks.audio.decoding import SAMPLE_RATE, Recording, decode_audio
from dbn_notebooks.features.base import FeatureExtractor
from dbn_notebooks.features.encoders import WhisperExtractor, create_encoder
from dbn_notebooks.features.runtime import create_session_options, prepare_encoder
from dbn_notebooks.features.whisper import count_frames
from dbn_notebooks.models.linear import LinearClassifier
from dbn_notebooks.utils.files import get_cache_directory
from dbn_notebooks.utils.parallel import Workers

DEFAULT = "whisper-turbo@padded"
THREAD_COUNT = create_session_options().intra_op_num_threads  # OMP_NUM_THREADS=1 measures one worker
Rows = Iterator[dict[str, object]]


def select_files(source: str, count: int) -> list[Path]:
    """Return `count` recordings, evenly spaced through the corpus."""
    corpus = dbn.load_corpus(source)
    return [
        corpus.root / file for file in corpus.table["file"].iloc[np.linspace(0, len(corpus) - 1, count).astype(int)]
    ]


def read_waveforms(paths: Sequence[Path]) -> list[np.ndarray]:
    waveforms = []
    for path in paths:
        with decode_audio(Recording(path)) as audio:
            waveforms.append(audio.read_samples(0, 30))
    return waveforms


def describe_audio(waveforms: Sequence[np.ndarray]) -> str:
    return f"{len(waveforms):,} recordings, {sum(map(len, waveforms)) / SAMPLE_RATE:,.0f} s"


def load_whisper(name: str, waveform: np.ndarray, device: str = "cpu") -> WhisperExtractor:
    """Return the extractor `name`, with its weights loaded."""
    extractor = create_encoder(name, device=device)
    assert isinstance(extractor, WhisperExtractor)
    extractor.extract_batch([waveform[:SAMPLE_RATE]])
    return extractor


def run_uncached(argv: Sequence[object], directory: Path) -> tuple[float, float]:
    """Run a command with no cached features. Return its seconds, and its processes' peak memory in GB (PSS)."""
    cache = directory / "cache"
    cache.mkdir(parents=True)
    for name in ("encoders", "hashes"):  # prepared once for each installation, like the download
        (get_cache_directory() / name).mkdir(parents=True, exist_ok=True)
        (cache / name).symlink_to(get_cache_directory() / name)
    start, peak = time.perf_counter(), 0
    process = psutil.Popen(
        list(map(str, argv)), env=os.environ | {"DBN_CACHE": str(cache)}, cwd=directory, stdout=subprocess.DEVNULL
    )
    while True:
        try:
            assert process.wait(timeout=2) == 0
            return time.perf_counter() - start, peak / 1e9
        except psutil.TimeoutExpired:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(item.memory_full_info().pss for item in [process, *process.children(True)]))


def compare_commands(options: argparse.Namespace, argv: Sequence[object]) -> tuple[float, float, str]:
    """Return the seconds of `dbn ARGV` here and in the baseline, and a description of their memory."""
    with tempfile.TemporaryDirectory() as directory:
        ours, our_memory = run_uncached([DBN, *argv], Path(directory, "ours"))
        theirs, their_memory = run_uncached([options.baseline / ".venv/bin/dbn", *argv], Path(directory, "theirs"))
    return ours, theirs, f"peak memory {our_memory:.2f} GB; 0.3.0 {their_memory:.2f} GB"


def write_manifest(paths: Sequence[Path], manifest: Path) -> Path:
    manifest.write_text("file,speaker,label\n" + "".join(f'"{path}",s,c\n' for path in paths), encoding="utf-8")
    return manifest


def benchmark_features(options: argparse.Namespace, name: str, source: str, target: float) -> Rows:
    with tempfile.TemporaryDirectory() as directory:
        for count in (1, options.count):  # the first pass hashes and quantises the weights
            manifest = write_manifest(select_files(source, count), Path(directory, "manifest.csv"))
            ours, theirs, memory = compare_commands(
                options, ["features", manifest, "--no-altered", "--out", "x.parquet"]
            )
    yield make_ratio_row(f"dbn features, {options.count} {name} recordings", ours, "0.3.0", theirs, target, memory)


def benchmark_evaluate(options: argparse.Namespace) -> Rows:
    ours, theirs, memory = compare_commands(options, ["evaluate", dbn.load_corpus(options.emodb).root])
    yield make_ratio_row("dbn evaluate, all of EmoDB, nothing cached", ours, "0.3.0", theirs, 1.7, memory)


def benchmark_products(options: argparse.Namespace) -> Rows:
    """Compare the encoder with its int8 products, whose times the runtime's profiler gives in a second pass."""
    waveforms = read_waveforms(select_files(options.emodb, options.count))
    extractor = load_whisper(DEFAULT, waveforms[0])
    seconds, _ = time_call(lambda: extractor.extract_batch(waveforms))
    with tempfile.TemporaryDirectory() as directory:
        session_options = create_session_options()
        session_options.enable_profiling, session_options.profile_file_prefix = True, f"{directory}/profile"
        path = prepare_encoder(extractor.spec, get_cache_directory() / "encoders")
        session = onnxruntime.InferenceSession(path, session_options)
        for waveform in waveforms:
            session.run(None, {"samples": waveform})
        events = json.loads(Path(session.end_profiling()).read_text())
    products = sum(event["dur"] for event in events if event["args"].get("op_name") == "MatMulIntegerToFloat") / 1e6
    work = f"{DEFAULT}, {describe_audio(waveforms)}, threads: {THREAD_COUNT}"
    yield make_ratio_row(work, seconds, "its int8 products alone", products, 1 / 1.25, "")


class TransformersWhisper:
    """transformers' encoder, cut after the layers that `extractor` runs, pooling the same activations."""

    def __init__(self, extractor: WhisperExtractor, dtype: torch.dtype) -> None:
        from transformers import WhisperFeatureExtractor, WhisperModel

        spec, self.device, self.dtype = extractor.spec, extractor.device, dtype
        model = WhisperModel.from_pretrained(
            spec.weights_path.parent, encoder_layers=spec.layer_count, decoder_layers=0, dtype=dtype
        )
        self.encoder, self.outputs = model.encoder.to(self.device), list[torch.Tensor]()
        self.positions = self.encoder.embed_positions.weight
        self.preprocessor = WhisperFeatureExtractor(feature_size=model.config.num_mel_bins)
        for layer in self.encoder.layers[-len(spec.parts) :]:
            layer.self_attn.out_proj.register_forward_pre_hook(lambda _, inputs: self.outputs.append(inputs[0]))

    @torch.inference_mode()
    def extract_batch(self, waveforms: Sequence[np.ndarray], padding: str) -> np.ndarray:
        """Return the means and deviations, with `padding` "max_length" (30 s, the stock call) or "longest"."""
        inputs = self.preprocessor(
            list(waveforms), sampling_rate=SAMPLE_RATE, padding=padding, return_tensors="pt", device=self.device
        ).input_features
        length = self.encoder.config.max_source_positions = (inputs.shape[2] + 1) // 2
        inputs = torch.nn.functional.pad(inputs, (0, inputs.shape[2] % 2))
        self.encoder.embed_positions = torch.nn.Embedding.from_pretrained(self.positions[:length])
        self.outputs.clear()
        self.encoder(inputs.to(self.device, self.dtype))
        activations = torch.cat(self.outputs, 2)
        frames = (item[: count_frames(len(waveform))].float() for item, waveform in zip(activations, waveforms))
        return torch.stack([torch.cat([x.mean(0), x.std(0, correction=0)]) for x in frames]).cpu().numpy()


def describe_agreement(ours: np.ndarray, theirs: np.ndarray, tolerance: float) -> str:
    error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    assert error < tolerance, error
    return f"features differ by {error:.1%}"


def benchmark_transformers(options: argparse.Namespace) -> Rows:
    waveforms = read_waveforms(select_files(options.emodb, options.count))
    extractor = load_whisper("whisper-turbo", waveforms[0])
    peer = TransformersWhisper(extractor, torch.float32)
    peer.extract_batch([waveforms[0][:SAMPLE_RATE]], "longest")
    ours, features = time_call(lambda: extractor.extract_batch(waveforms))
    theirs, expected = time_call(
        lambda: np.vstack([peer.extract_batch([waveform], "longest") for waveform in waveforms])
    )
    work, agreement = (
        f"whisper-turbo, {describe_audio(waveforms)}, threads: {THREAD_COUNT}",
        describe_agreement(features, expected, 0.2),
    )
    yield make_ratio_row(work, ours, "transformers, float32, true length, 24 layers", theirs, 2, agreement)


CTRANSLATE2_SCRIPT = """
import sys, time, ctranslate2, numpy
model = ctranslate2.models.Whisper(sys.argv[1], compute_type="int8", intra_threads=int(sys.argv[2]))
inputs = [numpy.random.rand(1, model.n_mels, int(frames)).astype("float32") for frames in sys.argv[3:]]
model.encode(ctranslate2.StorageView.from_array(inputs[0]))
start = time.perf_counter()
for spectrogram in inputs:
    model.encode(ctranslate2.StorageView.from_array(spectrogram))
print(time.perf_counter() - start)
"""


def benchmark_ctranslate2(options: argparse.Namespace) -> Rows:
    """CTranslate2 returns only its last layer, so both sides run all the layers, on inputs of the same length."""
    waveforms = read_waveforms(select_files(options.emodb, options.count))
    extractor = load_whisper("whisper-turbo@17-32", waveforms[0])
    ours, _ = time_call(lambda: extractor.extract_batch(waveforms))
    argv = [options.peers, "-c", CTRANSLATE2_SCRIPT, options.ctranslate2_model, THREAD_COUNT]
    theirs = float(subprocess.check_output([*map(str, argv), *(str(len(waveform) // 160) for waveform in waveforms)]))
    layer_count = 31.25  # of the last layer we need only the attention, a quarter of its products
    work = f"whisper-turbo, 32 layers, {describe_audio(waveforms)}, threads: {THREAD_COUNT}"
    yield make_ratio_row(work, ours * 32 / layer_count, "CTranslate2, int8, true length", theirs, 1, "")


def benchmark_gpu(options: argparse.Namespace) -> Rows:
    """Time an encoder of whisper-turbo's shape with random weights, on noise with the lengths of short utterances."""
    from transformers import WhisperConfig, WhisperModel

    rng = np.random.default_rng(0)
    lengths = (rng.lognormal(np.log(2.6), 0.35, 1024) * SAMPLE_RATE).astype(int)
    waveforms = [rng.normal(0, 0.05, length).astype(np.float32) for length in lengths]
    shape = {"d_model": 1280, "encoder_layers": 24, "encoder_attention_heads": 20, "encoder_ffn_dim": 5120}
    with tempfile.TemporaryDirectory() as directory:
        with torch.device("cuda"):
            model = WhisperModel(WhisperConfig(**shape, num_mel_bins=128, decoder_layers=0))
        model.half().save_pretrained(directory)
        extractor = load_whisper(f"{directory}@9-24@padded", waveforms[0], "cuda")
        peer = TransformersWhisper(extractor, torch.float16)
        expected = replace(extractor, device="cpu", precision="float32").extract_batch(waveforms[:4])

    def time_batches(extract: Callable[[list[np.ndarray]], np.ndarray], items: list[np.ndarray], size: int) -> float:
        return time_call(lambda: [extract(items[start : start + size]) for start in range(0, len(items), size)], 2)[0]

    ours = time_batches(extractor.extract_batch, waveforms, extractor.traits.batch_size)
    agreement = describe_agreement(extractor.extract_batch(waveforms[:64])[:4], expected, 0.01) + " from float32"
    work = f"{DEFAULT}'s shape, random weights, {describe_audio(waveforms)} of noise"
    for against, padding, items, target in [
        ("transformers, float16, batches of 64, 24 layers", "max_length", waveforms, 2),
        ("the same, patched to true length and sorted", "longest", sorted(waveforms, key=len), None),
    ]:
        theirs = time_batches(lambda batch, padding=padding: peer.extract_batch(batch, padding), items, 64)
        yield make_ratio_row(work, ours, against, theirs, target, agreement) | {"card": torch.cuda.get_device_name()}


def extract_matrix(options: argparse.Namespace, corpus: "dbn.Corpus", extractor: FeatureExtractor) -> np.ndarray:
    from dbn_notebooks.features.extraction import extract_corpus_matrix  # the GPU row needs no audio library
    from dbn_notebooks.features.pipeline import create_pipeline

    return extract_corpus_matrix(corpus, create_pipeline(extractor), Workers(options.jobs), augment=False).X


def cross_validate(
    corpus: "dbn.Corpus", system: str, train_X: np.ndarray, test_Xs: Sequence[np.ndarray]
) -> list[float]:
    """Return the UA in percent on each of `test_Xs`, over six folds of speakers, without augmentation."""
    y, speakers = (corpus.table[column].to_numpy(str) for column in ("label", "speaker"))
    predictions = np.empty((len(test_Xs), len(y)), y.dtype)
    for train, test in GroupKFold(6).split(y, groups=speakers):
        model = LinearClassifier("ridge") if system == "ridge" else dbn.DBNClassifier(device="cpu", random_state=0)
        model.fit(train_X[train], y[train])
        predictions[:, test] = [model.predict(X[test]) for X in test_Xs]
    return [round(100 * balanced_accuracy_score(y, row), 1) for row in predictions]


def iter_corpora(options: argparse.Namespace) -> Iterator[tuple[str, "dbn.Corpus"]]:
    for name in ("EmoDB", "EmoTale", "RAVDESS"):
        if source := getattr(options, name.lower()):
            yield name, dbn.load_corpus(source)


def benchmark_precision(options: argparse.Namespace) -> Rows:
    """Train in each precision and predict in each. The error is in standard deviations of the corpus."""
    for (name, corpus), features in product(iter_corpora(options), options.features):
        extractors = [create_encoder(features, device="cpu", float32=flag) for flag in (True, False)]
        float32, int8 = (extract_matrix(options, corpus, extractor) for extractor in extractors)
        error = np.sqrt(np.mean(((int8 - float32) / float32.std(0)) ** 2))
        for system in ("ridge", "dbn"):
            scores = [ua for X in (float32, int8) for ua in cross_validate(corpus, system, X, [float32, int8])]
            columns = ["float32", "float32 to int8", "int8 to float32", "int8"]
            row = {"features": features, "corpus": name, "system": system, "feature error": f"{error:.3f}"}
            yield row | dict(zip(columns, scores))


def benchmark_accuracy(options: argparse.Namespace) -> Rows:
    for (name, corpus), features in product(iter_corpora(options), options.features):
        X = extract_matrix(options, corpus, create_encoder(features, device="cpu"))
        scores = {f"UA, {system}": cross_validate(corpus, system, X, [X])[0] for system in ("ridge", "dbn")}
        yield {"features": features, "corpus": name, "values": X.shape[1], **scores}


def benchmark_rate(options: argparse.Namespace) -> Rows:
    """Measure processor time for each second of audio, in the default precision and in float32."""
    waveforms = read_waveforms(select_files(options.emodb, options.count))
    duration = sum(map(len, waveforms)) / SAMPLE_RATE
    for features in options.features:
        extractors = [create_encoder(features, device="cpu", float32=flag) for flag in (False, True)]
        for extractor in dict.fromkeys(extractors):
            extractor.extract_batch([waveforms[0][:SAMPLE_RATE]])
            start = time.process_time()
            extractor.extract_batch(waveforms)
            rate = f"{(time.process_time() - start) / duration:.3f}"
            row = {"features": features, "precision": extractor.precision, "core seconds per second of audio": rate}
            yield row | {"audio": describe_audio(waveforms)}


SPEED_BENCHMARKS: dict[str, Callable[[argparse.Namespace], Rows]] = {
    "emodb": lambda options: benchmark_features(options, "EmoDB", options.emodb, 2.2),
    "ravdess": lambda options: benchmark_features(options, "RAVDESS", options.ravdess, 3.5),
    "evaluate": benchmark_evaluate,
    "products": benchmark_products,
    "transformers": benchmark_transformers,
    "ctranslate2": benchmark_ctranslate2,
}
BENCHMARKS = SPEED_BENCHMARKS | {
    "gpu": benchmark_gpu,
    "precision": benchmark_precision,
    "accuracy": benchmark_accuracy,
    "rate": benchmark_rate,
}
KEY_COLUMNS = ("work", "against", "features", "corpus", "system", "precision")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="+", choices=BENCHMARKS)
    for name in ("emodb", "ravdess", "emotale"):
        parser.add_argument(f"--{name}", help="the corpus's directory, or its name if it can be downloaded")
    for name, description in {
        "baseline": "a checkout of release 0.3.0, with its environment in .venv",
        "peers": "a Python interpreter that has ctranslate2",
        "ctranslate2-model": "whisper-large-v3-turbo, converted by ct2-transformers-converter",
    }.items():
        parser.add_argument(f"--{name}", type=lambda text: Path(text).absolute(), help=description)
    parser.add_argument("--features", nargs="+", default=[DEFAULT], help="for precision, accuracy and rate")
    parser.add_argument("--count", type=int, default=100, help="the number of recordings")
    parser.add_argument("--jobs", type=int, help="processes for precision and accuracy; by default one a core")
    parser.add_argument("--output", type=Path, default=MEASURED, help="the directory of the tables")
    options = parser.parse_args()
    for name in options.rows:
        table = "encoders" if name in SPEED_BENCHMARKS else f"encoders-{name}"
        for row in BENCHMARKS[name](options):
            store_rows(table, [row], tuple(key for key in KEY_COLUMNS if key in row), options.output)


if __name__ == "__main__":
    main()
