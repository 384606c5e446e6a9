"""Properties that must hold for any input."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy.sparse.csgraph import connected_components

from dbn_notebooks.commands.arguments import parse_value
from dbn_notebooks.data.corpus import Corpus
from dbn_notebooks.data.duplicates import find_duplicate_groups
from dbn_notebooks.data.parsing import normalize_name, parse_numbers, parse_seconds
from dbn_notebooks.data.tables import escape_formula, read_table, unescape_formula, write_table
from dbn_notebooks.evaluation.splits import split_by_speaker
from dbn_notebooks.utils.exceptions import InputError
from dbn_notebooks.utils.serialization import read_cache_entry, write_cache_entry

quick = settings(max_examples=30, derandomize=True, deadline=None, database=None)
texts = st.text(st.characters(categories=["L", "N", "P", "S"]) | st.sampled_from(" ,;'\"=\\"), min_size=1, max_size=8)
cells = texts.map(str.strip).filter(bool)
floats = st.floats(allow_nan=False, allow_infinity=False)


@quick
@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 2)), min_size=12), st.sampled_from(["speaker", 2, 3, 5]))
def test_folds_test_each_row_once_on_a_held_out_speaker(rows, folds):
    speakers, labels = np.array(rows).T
    assume(len(set(speakers)) >= 5)
    groups, strata = (np.unique(values, return_inverse=True)[1] for values in (speakers, labels))
    splits, _ = split_by_speaker(speakers.astype(str), groups, strata, folds)
    assert sorted(np.concatenate([split.test for split in splits])) == list(range(len(rows)))
    for split in splits:
        assert len(split.train) + len(split.test) == len(rows)
        assert not set(speakers[split.train]) & set(speakers[split.test])


@quick
@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 6), st.sampled_from([None, 0, 1])), min_size=1))
def test_duplicate_groups_are_the_components_of_pairwise_overlap(segments):
    start, length, channel = np.array(segments, float).T
    table = pd.DataFrame({"file": "a", "speaker": range(len(start)), "start": start, "end": start + length})
    overlaps = (start[:, None] < start + length) & (start < (start + length)[:, None])
    expected = connected_components(overlaps & ~(np.abs(channel[:, None] - channel) > 0))[1]
    assert find_duplicate_groups([Corpus(table.assign(channel=channel))], [], []).tolist() == expected.tolist()


@quick
@given(st.lists(st.tuples(cells, cells, floats), min_size=1, max_size=5), st.sampled_from([".csv", ".parquet"]))
def test_tables_round_trip(rows, suffix):
    table = pd.DataFrame(rows, columns=["file", "label", "x"])
    with tempfile.TemporaryDirectory() as directory:
        write_table(table, Path(directory, "t" + suffix))
        restored = read_table(Path(directory, "t" + suffix), ["file", "label"])
    text = restored[["file", "label"]].map(unescape_formula if suffix == ".csv" else str)
    assert text.to_numpy().tolist() == table[["file", "label"]].to_numpy().tolist()
    assert parse_numbers(restored[["x"]])["x"].tolist() == table["x"].tolist()


@quick
@given(st.lists(st.tuples(cells, floats), min_size=1, max_size=5))
def test_arff_round_trips(rows):
    escaped = [name.replace("\\", "\\\\").replace("'", "\\'") for name, _ in rows]
    lines = ["@RELATION r", "@ATTRIBUTE name string", "@attribute 'a b' numeric", "@DATA", "% a comment"]
    assume("?" not in escaped)
    with tempfile.TemporaryDirectory() as directory:
        data = [f"'{name}',{value!r}" for name, (_, value) in zip(escaped, rows)]
        Path(directory, "t.arff").write_text("\n".join(lines + data), encoding="utf-8")
        restored = read_table(Path(directory, "t.arff"))
    assert list(zip(restored["name"], parse_numbers(restored)["a b"])) == rows


@quick
@given(
    st.lists(st.integers(-(10**8), 10**8), min_size=1, max_size=5),
    st.integers(0, 4),
    st.sampled_from(["", ",", " "]),
    st.booleans(),
)
def test_number_is_read_correctly_or_refused(digits, decimals, separator, european):
    values = [digit / 10**decimals for digit in digits]
    formatted = [f"{value:,.{decimals}f}".replace(",", separator) for value in values]
    formatted = [cell.translate(str.maketrans(",.", ".,")) for cell in formatted] if european else formatted
    try:
        parsed = parse_numbers(pd.DataFrame({"a": formatted, "b": "0,5" if european else "0.5"}))["a"]
    except InputError:
        assert separator == "," and decimals == 0
    else:
        assert parsed.tolist() == pytest.approx(values)


@quick
@given(texts, st.integers(0, 10**5), st.lists(st.integers(1, 999), min_size=2))
def test_small_parsers(text, number, sizes):
    assert unescape_formula(escape_formula(text)) == text and normalize_name(f" 00{number}.0") == str(number)
    assert parse_seconds(pd.Series([f"{number // 3600}:{number // 60 % 60:02}:{number % 60:02}"])).item() == number
    assert parse_value(",".join(map(str, sizes))) == tuple(sizes)


leaves = st.none() | st.booleans() | floats | st.text() | arrays(np.float32, array_shapes(min_dims=0, min_side=0))


@quick
@given(
    st.recursive(leaves, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(texts, inner), max_leaves=6)
)
def test_cache_entries_round_trip(value):
    with tempfile.TemporaryDirectory() as directory:
        write_cache_entry(Path(directory, "entry"), value)
        np.testing.assert_equal(read_cache_entry(Path(directory, "entry")), value)
