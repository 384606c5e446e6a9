"""Manifests and feature tables in the forms that users save."""

import unicodedata

import numpy as np
import pandas as pd
import pytest
from helpers import write_audio

from dbn_notebooks import evaluate, extract_features, load_corpus
from dbn_notebooks.data import tables
from dbn_notebooks.data.loading import get_recordings, load_manifest
from dbn_notebooks.utils.exceptions import InputError


def format_table(table, **options):
    return table.to_csv(**{"index": False, "lineterminator": "\n"} | options)


def change_case(table):
    names = {"file": " Path ", "speaker": "SPEAKER", "label": "Emotion", "activation": "Arousal"}
    return table.assign(label=" " + table["label"].mask(table.index % 7 == 6, table["label"].str.title())).rename(
        columns=names
    )


VARIANTS = {
    "semicolons and decimal commas": lambda t: format_table(t, sep=";", decimal=","),
    "quoted decimal commas": lambda t: format_table(t, decimal=","),
    "tabs": lambda t: format_table(t, sep="\t"),
    "a byte-order mark and CRLF": lambda t: "\ufeff" + format_table(t, lineterminator="\r\n"),
    "a title": lambda t: "Speaker, emotion and more\n\nrecorded in May,,,\n" + format_table(t),
    "empty rows": lambda t: format_table(t).replace("\nr5.", "\n\n,,,\n \nr5.") + ",,\n",
    "trailing separators": lambda t: format_table(t).replace("\n", ",,\n"),
    "two files joined": lambda t: format_table(t[:50]) + format_table(t[50:]),
    "repeated rows": lambda t: format_table(pd.concat([t, t[:3]])),
    "row numbers": lambda t: format_table(t, index=True),
    "other headers and cases": lambda t: format_table(change_case(t)),
}


def assert_same_rows(corpus, table):
    pd.testing.assert_frame_equal(corpus.table[list(table)[:5]].reset_index(drop=True), table.iloc[:, :5])
    np.testing.assert_array_equal(extract_features(corpus, "table"), table.iloc[:, 5:].astype(np.float32))


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_reads_as_the_clean_table(tmp_path, table, variant):
    (tmp_path / "t.csv").write_bytes(VARIANTS[variant](table).encode())
    assert_same_rows(load_corpus(tmp_path / "t.csv"), table)


def test_excel_and_parquet(tmp_path, table):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as workbook:
        pd.DataFrame({"About": ["my corpus"]}).to_excel(workbook, sheet_name="Notes")
        table.to_excel(workbook, sheet_name="Data", index=False, startrow=2, startcol=1)
    table.set_index("file").to_parquet(tmp_path / "t.parquet")
    assert_same_rows(load_corpus(tmp_path / "t.xlsx"), table)
    assert_same_rows(load_corpus(tmp_path / "t.parquet"), table)


def test_names_survive_retyping(tmp_path):
    (tmp_path / "t.csv").write_text("file,speaker,label\na,03,NA\nb,3,None\nc,3.0,na\nd,NA,None\ne,03,NA\n")
    corpus = load_corpus(tmp_path / "t.csv", check_files=False)
    assert (len(corpus), corpus.speakers, corpus.classes) == (5, ["03", "NA"], ["NA", "None"])


def test_paths_start_from_the_table(tmp_path, dbn):
    path = write_audio(tmp_path / "my audio" / unicodedata.normalize("NFD", "José 1.wav"))
    (tmp_path / "t.csv").write_text("file,speaker,label\nmy audio\\José 1.wav,a,x\n", encoding="utf-8")
    assert get_recordings(load_corpus("../t.csv"))[0].source.samefile(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"file,speaker,label\nabsent.wav,a,x\n\nmissing.wav,a,x\n", r"absent.wav \(row 2\), missing.wav \(row 4\)"),
        (b"file,speaker,label\na,a,x\nb,a,\nc,a\n", "label is empty in rows 3, 4"),
        (b"file,speaker,label\na,a,x\nb,a,x\na,a,y\n", "different labels or ratings in rows 2, 4"),
        (b"file,speaker,label,valence\na,a,x,70\n", "outside 1 to 5 in row 2.*--scale"),
        (b"file,speaker,label,valence\na,a,x,high\n", "'high', which is not a number, in row 2"),
        (b"file,speaker,label,valence\na,a,x,2,5\n", "Row 2 .* has 5 cells"),
        (b"file,label\na,x\n", "--one-speaker-per-file"),
        (b"file,speaker,mood\na,a,x\n", "--column label=NAME"),
        (b"file,speaker,label,Label\na,a,x,y\n", "more than one column"),
        ("file,speaker,label\né,a,x\n".encode("cp1252"), "not UTF-8.*Save it as"),
        ("file,speaker,label\na,a,x\n".encode("utf-16-le"), "not UTF-8"),
        (b'file,speaker,label\na,a,"x\nb,a,y\nc,a,y\n', "quote"),
        (b"file,speaker,label\na,a,x\nb,a,#N/A\nc,a,#VALUE!\n", r"spreadsheet error \(#N/A, #VALUE!\) in rows 3, 4"),
        (b"file,speaker,label\na,#REF!,x\n", "speaker is a spreadsheet error"),
        (b'file,speaker,label\na,a,"[{""start"": 0, ""labels"": [""x""]}]"\n', "JSON list or object in row 2"),
        (b"file,speaker,label\n", "no rows"),
        (b"", "no rows"),
    ],
)
def test_invalid_table_names_the_cause(tmp_path, content, message):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_corpus(tmp_path / "t.csv")


@pytest.mark.parametrize("cell", ["", "NaN", "inf", "#DIV/0!", "1e99"])
def test_missing_feature_value_names_column_and_row(tmp_path, table, cell):
    table["x3"] = table["x3"].astype(str).mask(table.index == 5, cell)
    table.to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(InputError, match="column 'x3', row 7"):
        evaluate(tmp_path / "t.csv", "ridge", "table")


def test_bookkeeping_never_becomes_a_feature(table):
    y = pd.factorize(table["label"])[0]
    extra = {"Serial": table.index + 1, "frameTime": y, "class": y, "label_id": y, "cv_fold": y, "dominance": y}
    table = table.assign(**extra, Block=table.index // 54, mood=y, constant=1.0)
    results = evaluate(load_corpus(table, columns={"label": "Mood"}), "ridge", "table", folds="block")
    assert results.info["columns"] == [f"x{index}" for index in range(10)] + ["constant"] and results.classes == list(
        "012"
    )


@pytest.mark.parametrize("last", ["class unknown", "class numeric", "emotion {a,b}", None])
def test_opensmile_files_with_labels_beside_them(tmp_path, table, last):
    values, names = table.filter(regex="^x"), "'" + table["file"].str.removesuffix(".wav") + "'"
    if last:
        head = ["@relation openSMILE_features", "", "@attribute name string", "@attribute frameTime numeric"]
        head += [*(f"@attribute {name}[1] numeric" for name in values), f"@attribute {last}", "", "@data", ""]
        rows = names + ",0.0," + values.map("{:e}".format).agg(",".join, axis=1) + ",?"
    else:
        head, rows = [";".join(["name", "frameTime", *values])], names + ";0.0;" + values.map(str).agg(";".join, axis=1)
    path = tmp_path / ("f.arff" if last else "f.csv")
    path.write_text("\n".join([*head, *rows]))
    table.iloc[::-1, :5].assign(age=table.index % 5).to_csv(tmp_path / "labels.csv", index=False)
    corpus = load_corpus(path, labels=tmp_path / "labels.csv")
    np.testing.assert_array_equal(extract_features(corpus), values.astype(np.float32))
    assert corpus.table["label"].tolist() == table["label"].tolist()


def test_labels_by_speaker_and_contradictions(table):
    traits, unlabelled = (
        pd.DataFrame({"speaker": [f"S{n}" for n in range(6)], "liked": range(6)}),
        table.drop(columns="label"),
    )
    corpus = load_corpus(unlabelled, labels=traits, columns={"label": "liked"})
    assert corpus.table["label"].tolist() == table["speaker"].str[1].tolist()
    for invalid, message in [
        (traits[1:], "nothing for the speaker"),
        (pd.concat([traits, traits.assign(liked=9)]), "different"),
    ]:
        with pytest.raises(InputError, match=message):
            load_corpus(unlabelled, labels=invalid, columns={"label": "liked"})


def test_table_past_the_limit_is_refused(tmp_path, table, monkeypatch):
    table.to_csv(tmp_path / "t.csv")
    for limit in ("MAX_TABLE_ROWS", "MAX_TABLE_BYTES"):
        monkeypatch.setattr(tables, limit, 50)
        with pytest.raises(InputError, match="rows, the limit" if "ROWS" in limit else "GB, the limit"):
            load_corpus(tmp_path / "t.csv")


def test_json_lines(tmp_path, table):
    table.to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    assert_same_rows(load_corpus(tmp_path / "t.jsonl"), table)
    record = '{"audio_filepath": "a.wav", "offset": 2, "duration": 1.5, "speaker": 3, "label": "sad"}'
    (tmp_path / "t.json").write_text(record)
    assert load_corpus(tmp_path / "t.json", check_files=False).table[["start", "end"]].sum().tolist() == [2, 3.5]
    (tmp_path / "t.jsonl").write_text(f"{record}\n{record[:-9]}")
    with pytest.raises(InputError, match="row 2 is not one JSON object"):
        load_corpus(tmp_path / "t.jsonl")


@pytest.mark.parametrize("quoted", [{3: '"Never closed.'}, {3: '"Opens', 4: 'closes."'}, {107: '"Last'}])
def test_unbalanced_quote_in_tab_separated_text(tmp_path, table, quoted):
    cells = table.astype(str)
    cells.insert(1, "sentence", [quoted.get(row, "Plain.") for row in table.index])
    (tmp_path / "t.tsv").write_text("\n".join(map("\t".join, [cells.columns, *cells.to_numpy()])))
    assert_same_rows(load_corpus(tmp_path / "t.tsv"), table)


def test_pandas_segment_index_selects_the_whole_file(tmp_path):
    (tmp_path / "t.csv").write_text("file,start,end,speaker,label\na,0 days,,p,x\nb,0 days 00:00:01.5,NaT,p,x\n")
    recordings = get_recordings(load_corpus(tmp_path / "t.csv", check_files=False))
    assert [(recording.start, recording.end) for recording in recordings] == [(0, None), (1.5, None)]


@pytest.mark.parametrize("column", ["file", "speaker", "label", "valence", "start"])
def test_error_for_huge_cells_fits_on_a_screen(table, column):
    with pytest.raises(InputError) as error:
        load_corpus(table.iloc[:, :5].assign(**{column: '[{"' + "x" * 10_000 + table["file"]}))
    assert len(str(error.value)) < 1000


def test_every_row_of_one_file_is_kept(table):
    frames = table.assign(file=(table.index // 6).astype(str))
    assert len(load_corpus(frames)) == len(load_corpus(pd.concat([frames, frames[:3]]))) == len(table)
    with pytest.raises(InputError, match="different labels or ratings in rows 1, 109"):
        load_corpus(pd.concat([frames, frames[:1].assign(label="sad")]))


def test_rating_as_label_names_both_options(table):
    with pytest.raises(InputError, match="--target label.*--cut"):
        evaluate(table.assign(label=table["valence"].round(1)), "ridge", "table")
    load_corpus(table.assign(label=table.index % 7)).check_labels()


@pytest.mark.parametrize("at_load", [True, False])
def test_targets_need_no_label_and_never_become_features(table, at_load):
    table = table.drop(columns="label").assign(Warmth=table["x0"].mask(table.index == 2), valence_std=table["x1"])
    names = ["warmth", "arousal"]
    corpus = load_corpus(table, target=names) if at_load else load_corpus(table).with_targets(names)
    assert corpus.targets == corpus.with_targets(names).targets == ("Warmth", "activation")
    assert list(corpus.numeric) == [f"x{index}" for index in range(10)]
    np.testing.assert_array_equal(corpus.table["Warmth"], table["Warmth"])
    with pytest.raises(InputError, match="has no labels.*--target"):
        corpus.check_labels()


def test_raters_are_averaged_only_on_request(table):
    ratings = pd.concat([table[["file"]].assign(rater=name, warmth=value) for name, value in [("a", 1), ("b", 4)]])
    with pytest.raises(InputError, match="--average-raters"):
        load_corpus(table, labels=ratings, target="warmth")
    with pytest.raises(InputError, match="--average-raters"):
        load_corpus(table.merge(ratings), target="warmth")
    for source, labels in [(table, ratings), (table.merge(ratings), None)]:
        corpus = load_corpus(source, labels=labels, target="warmth", average_raters=True)
        assert corpus.table["warmth"].tolist() == [2.5] * len(table)


def test_manifest_for_prediction_keeps_every_row(tmp_path):
    (tmp_path / "t.csv").write_text("path,start,label\nb.wav,1,\na.wav,,x\nb.wav,1,y\n")
    assert load_manifest(tmp_path / "t.csv").table["file"].tolist() == ["b.wav", "a.wav", "b.wav"]


@pytest.mark.parametrize("options", [{}, {"sep": ";", "decimal": ","}, None], ids=["CSV", "decimal commas", "Parquet"])
def test_wide_table_keeps_its_values_and_identifiers(tmp_path, table, options):
    values = pd.DataFrame(np.random.default_rng(0).normal(size=(len(table), 150)).round(3)).add_prefix("activation_")
    wide = pd.concat([values, table.iloc[:, :3].assign(session="007")], axis=1)
    path = tmp_path / ("t.parquet" if options is None else "t.csv")
    path.write_bytes(wide.to_parquet() if options is None else format_table(wide, **options).encode())
    corpus = load_corpus(path)
    np.testing.assert_array_equal(corpus.numeric, values.astype(np.float32))
    assert list(corpus.table) == ["file", "speaker", "label", "session"] and set(corpus.column("session")) == {"007"}
