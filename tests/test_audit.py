"""Columns that encode the label or the row order, and rows that hold the same audio."""

import io

import numpy as np
import pandas as pd
import pytest
import soundfile
import soxr
from sklearn.neighbors import KNeighborsClassifier

from dbn_notebooks import evaluate, load_corpus
from dbn_notebooks.data.audit import audit_features
from dbn_notebooks.data.corpus import Corpus
from dbn_notebooks.data.duplicates import compute_signature, find_duplicate_groups, find_similar_signatures
from dbn_notebooks.data.summary import summarize_corpus
from dbn_notebooks.utils.exceptions import InputError

ROW_COUNT = 240
INDEX = np.arange(ROW_COUNT)
CODE = INDEX // 80
NOISE = np.random.default_rng(1).normal(size=ROW_COUNT)


def make_noise_table(**columns):
    """Seven features of pure noise, in rows that are sorted by class."""
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(ROW_COUNT, 7))).add_prefix("f")
    labels = np.array(["a", "b", "c"])[CODE]
    return table.assign(file=[f"clip{index}.wav" for index in INDEX], speaker=INDEX % 6, label=labels).assign(**columns)


@pytest.mark.parametrize(
    "values",
    [
        pytest.param(CODE, id="code"),
        pytest.param(np.array([0.7, -3.2, 0.1])[CODE], id="mean encoding"),
        pytest.param((CODE == 1).astype(int), id="one-hot"),
        pytest.param(np.where(INDEX % 25 == 0, 2 - CODE, CODE), id="code with errors"),
        pytest.param(CODE + 0.01 * NOISE, id="code with noise"),
        pytest.param(np.array([[5, 1], [0, 3], [4, 2]])[CODE, (NOISE > 0).astype(int)], id="finer code"),
        pytest.param(np.cumsum(np.abs(NOISE)), id="time stamp"),
    ],
)
def test_encoded_label_is_refused_until_dropped_or_kept(values):
    table = make_noise_table(x=values)
    with pytest.raises(InputError, match="column 'x' encode.*--drop-column x"):
        audit_features(load_corpus(table))
    dropped, kept = load_corpus(table, drop_columns="x"), load_corpus(table, keep_columns="x")
    audit_features(dropped)
    audit_features(kept)
    assert "x" not in dropped.numeric and "x" in kept.numeric


@pytest.mark.parametrize(
    "values",
    [
        pytest.param(10 * CODE + NOISE, id="separates every row"),
        pytest.param(np.round(100 + 50 * CODE + 6 * NOISE), id="integers that separate every row"),
        pytest.param((CODE + 0.45 * NOISE > 1).astype(int), id="good binary"),
        pytest.param(np.where(INDEX == 3, 1, 0), id="sparse"),
        pytest.param(np.ones(ROW_COUNT), id="constant"),
    ],
)
def test_good_or_harmless_feature_passes(values):
    corpus = load_corpus(make_noise_table(x=values))
    audit_features(corpus)
    assert "x" in corpus.numeric


def test_speaker_attribute_passes_where_the_label_is_a_trait():
    audit_features(
        load_corpus(make_noise_table(speaker=INDEX // 20, x=np.random.default_rng(0).permutation(12)[INDEX // 20]))
    )


@pytest.mark.parametrize(
    "values",
    [
        pytest.param(INDEX + 1 + INDEX // 7, id="gaps"),
        pytest.param(1000 - INDEX, id="descending"),
        pytest.param(INDEX % 80, id="restarts"),
        pytest.param(INDEX // 10, id="repeats"),
        pytest.param(INDEX * 0.025, id="seconds"),
        pytest.param(1_700_000_000 + np.cumsum(np.ceil(np.abs(NOISE) * 9)), id="clock"),
        pytest.param(np.argsort(NOISE) * 3, id="shuffled"),
    ],
)
def test_row_counter_is_not_a_feature(values):
    table = make_noise_table(X=values)
    corpus = load_corpus(table)
    assert list(corpus.numeric) == [f"f{index}" for index in range(7)] and "count the rows: X" in corpus.notes[0]
    assert "X" in load_corpus(table, keep_columns=["x"]).numeric


@pytest.mark.parametrize(
    ("values", "is_leak"),
    [(3 - 2 * NOISE, True), (NOISE > 0.2, True), (NOISE.round(), True), (NOISE + INDEX % 2 / 4, False)],
)
@pytest.mark.parametrize("column", ["label", "warmth"])
def test_copy_of_a_numeric_target_is_refused(column, values, is_leak):
    table = make_noise_table(**{column: NOISE, "x": values.astype(float)})
    corpus = load_corpus(table, target=None if column == "label" else column)
    if is_leak:
        with pytest.raises(InputError, match="column 'x' encode"):
            audit_features(corpus)
    else:
        audit_features(corpus)


def find_groups(*tables, X=None):
    corpora = [Corpus(pd.DataFrame(table).assign(speaker=lambda rows: rows.index)) for table in tables]
    unknown = [""] * sum(map(len, corpora))
    return find_duplicate_groups(corpora, unknown, unknown, X).tolist()


def test_overlapping_segments_share_a_group():
    segments = [
        (0, 10, 0),
        (1, 2, 0),
        (9, 12, 0),
        (11.99, 14, 0),
        (0, 5, 1),
        (20, 22, 0),
        (20, 21, 1),
        (20.5, 23, None),
    ]
    table = pd.DataFrame(segments, columns=["start", "end", "channel"]).assign(file="call.wav")
    assert find_groups(table) == [0, 0, 0, 1, 2, 3, 3, 3]
    assert find_groups({"file": ["a.wav", "b.wav", "./a.wav"], "start": [None, None, 5]}) == [0, 1, 0]


def test_equal_names_in_two_corpora_match_only_if_the_file_exists(tmp_path):
    (tmp_path / "a.wav").touch()
    table = {"file": [str(tmp_path / "a.wav"), "missing.wav"]}
    assert find_groups(table, table) == [0, 1, 0, 2]


@pytest.mark.parametrize(("width", "decimals"), [(1, 7), (3, 2), (7, 1)])
def test_equal_feature_rows_share_a_group(width, decimals):
    X = np.random.default_rng(0).normal(size=(40, width)).round(decimals).astype(np.float32)
    assert find_groups({"file": range(80)}, X=np.r_[X, X]) == [*range(40)] * 2


def test_rows_that_are_equal_by_chance_are_not_copies():
    X = np.random.default_rng(0).integers(3, size=(80, 3)).astype(np.float32)
    assert find_groups({"file": range(80)}, X=X) == [*range(80)]


def test_search_finds_what_comparing_every_pair_finds():
    rng = np.random.default_rng(0)
    bits = rng.random((2000, 256)) < 0.5
    bits[1000:1050] = bits[:50] ^ (rng.random((50, 256)) < 0.12)
    pairs = find_similar_signatures(["", *("s" + np.packbits(row).tobytes().hex() for row in bits)])
    assert {tuple(sorted(pair)) for pair in pairs.tolist()} == {(index, index + 1000) for index in range(1, 51)}


def transcode(samples, **options):
    stream = io.BytesIO()
    soundfile.write(stream, samples, 16_000, **options)
    return soundfile.read(io.BytesIO(stream.getvalue()))[0]


def test_signature_separates_copies_from_other_takes(emodb):
    takes = [soundfile.read(path)[0] for path in sorted(emodb.rglob("1[13]a0[12]*.wav"))]
    copies = [
        0.1 * takes[0],
        np.pad(transcode(takes[1], format="MP3"), (1105, 0)),
        transcode(takes[2], format="OGG", subtype="OPUS"),
        soxr.resample(soxr.resample(takes[3], 16_000, 8000), 8000, 16_000),
    ]
    signatures = [compute_signature(samples) for samples in takes + copies]
    corpus = Corpus(pd.DataFrame({"file": range(len(signatures)), "speaker": "a"}))
    groups = find_duplicate_groups([corpus], [""] * len(corpus), signatures)
    assert len(takes) > 20 and groups.tolist() == [*range(len(takes)), 0, 1, 2, 3]


@pytest.mark.parametrize(
    ("change", "problem", "is_usable"),
    [
        (lambda table: table, "--features table", True),
        (lambda table: table.assign(x=CODE), "column 'x' encode", False),
        (lambda table: table.assign(f3=table["f3"].mask(INDEX == 5)), "column 'f3', row 6", False),
        (lambda table: table.assign(label=NOISE.round(1)), "--target label", False),
        (lambda table: table.filter(["file", "speaker", "label"]), "Files not found", False),
        (lambda table: pd.concat([table, table.assign(file="copy" + table["file"])]), "clip0.wav, copyclip0.wav", True),
    ],
)
def test_summary_reports_what_an_evaluation_would_refuse(change, problem, is_usable):
    text, status = summarize_corpus(load_corpus(change(make_noise_table()), check_files=False))
    assert problem in text.partition("problems")[2] and status == is_usable and len(text.splitlines()) < 25


def test_code_of_classes_in_rotation_is_refused_and_not_taken_for_a_counter():
    with pytest.raises(InputError, match="column 'x' encode"):
        evaluate(
            make_noise_table(label=np.array(list("abcdef"))[INDEX % 6], speaker=CODE, x=INDEX % 6), "ridge", "table"
        )


@pytest.mark.parametrize("case", ["counter", "copies", "frames"])
def test_noise_scores_at_chance_despite_a_leak(case):
    table = make_noise_table()
    tables = {
        "counter": table.assign(X=INDEX + 1).drop(index=7),
        "copies": pd.concat([table, table.assign(speaker=table["speaker"] + 6, file="copy_" + table["file"])]),
        "frames": pd.concat([table, table.assign(speaker=table["speaker"] + 6, f0=table["f0"] + 1e-3)]),
    }
    results = evaluate(tables[case], {"nearest": KNeighborsClassifier(1)}, "table", folds=3, jobs=1)
    predictions = results.predictions
    assert len(predictions) == len(tables[case]) and (predictions["truth"] == predictions["prediction"]).mean() < 0.45
