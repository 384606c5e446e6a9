"""Each corpus layout on a small directory tree, and downloads from a local server."""

import hashlib
import json
import re
import shlex
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import audformat
import pandas as pd
import pytest

from dbn_notebooks import load_corpus
from dbn_notebooks.commands.corpus_options import CORPUS_DEFAULTS
from dbn_notebooks.data.corpus import have_disjoint_speakers
from dbn_notebooks.data.downloads import DOWNLOADS, Download
from dbn_notebooks.data.loading import get_recordings
from dbn_notebooks.data.parsing import get_class_key, match_class
from dbn_notebooks.utils.exceptions import InputError
from dbn_notebooks.utils.files import write_file


def create_files(root, *names):
    for name in names:
        write_file(root / name, "")
    return root


def get_rows(corpus, *columns):
    return corpus.table[["speaker", "label", *columns]].to_numpy().tolist()


def get_paths(corpus, root):
    return [recording.source.resolve().relative_to(root).as_posix() for recording in get_recordings(corpus)]


def load_with_suggested_command(error):
    """Run the reading options of the command that `error` proposes."""
    source, *options = shlex.split(re.search(r"dbn info (.*)", str(error.value))[1])
    return CORPUS_DEFAULTS.load_corpus(f"{source} {shlex.join(options)}")


def test_iemocap(tmp_path):
    turns = {
        "Ses02F_impro04": [("M003", "exc", "5.5000"), ("F001", "fru", "2.0000"), ("F002", "neu", "3.0000")],
        "Ses05M_script01_1b": [("F010", "ang", "1.5000"), ("M011", "xxx", "3.0000")],
    }
    for dialog, lines in turns.items():
        session = tmp_path / "IEMOCAP_full_release" / f"Session{dialog[4]}"
        create_files(session, *(f"sentences/wav/{dialog}/{dialog}_{turn}.wav" for turn, _, _ in lines))
        blocks = [
            f"[3.1000 - 5.4200]\t{dialog}_{turn}\t{code}\t[{valence}, 3.5000, 2.0000]\nC-E1:\tExcited;\t()\n"
            for turn, code, valence in lines
        ]
        directory = create_files(session / "dialog/EmoEvaluation", f"Categorical/{dialog}_e2_cat.txt")
        write_file(directory / f"{dialog}.txt", "% [START_TIME - END_TIME] TURN_NAME EMOTION\n\n" + "\n".join(blocks))
        write_file(directory / f"._{dialog}.txt", b"\x00\x05\x16\x07\xff")
    corpus = load_corpus(tmp_path)
    assert get_rows(corpus, "valence", "activation", "dominance", "session", "sex", "improvised") == [
        ["Ses02M", "happy", 5, 3.5, 2, 2, "M", True],
        ["Ses02F", "neutral", 3, 3.5, 2, 2, "F", True],
        ["Ses05F", "angry", 1.5, 3.5, 2, 5, "F", False],
    ]
    assert "texts are shared across folds" in corpus.notes[0]
    assert len(load_corpus(tmp_path, where={"improvised": "true"})) == 2
    assert load_corpus(tmp_path, target="valence").table["valence"].tolist() == [5, 2, 3, 1.5, 3]


@pytest.mark.parametrize(
    ("layout", "files", "expected"),
    [
        (
            "RAVDESS",
            ["Actor_12/03-01-06-01-02-01-12.wav", "again/03-01-06-01-02-01-12.wav", "03-01-02-01-02-01-01.wav"],
            [["01", "calm"], ["12", "fearful"]],
        ),
        ("CREMA-D", ["1001_DFA_ANG_XX.wav", "__MACOSX/a.wav", "._b.wav"], [["1001", "anger"]]),
        (
            "ESD",
            ["0011/Angry/train/0011_000401.wav", "0011/Sad/test/0011_001071.wav", "0012/Sad/train/0012_001101.wav"],
            [["0011", "Angry"], ["0011", "Sad"], ["0012", "Sad"]],
        ),
        ("ESD", ["ESD/0001/Happy/0001_000701.wav"], [["0001", "Happy"]]),
        (
            "TESS",
            ["OAF_neutral/OA_bite_neutral.wav", "YAF_pleasant_surprised/YAF_back_ps.wav"],
            [["OAF", "neutral"], ["YAF", "surprise"]],
        ),
        (
            "SAVEE",
            ["AudioData/DC/a01.wav", "AudioData/JE/a01.wav", "ALL/DC_a01.wav", "ALL/KL_sa02.wav"],
            [["DC", "anger"], ["JE", "anger"], ["KL", "sadness"]],
        ),
    ],
)
def test_labels_in_paths(tmp_path, layout, files, expected):
    corpus = load_corpus(create_files(tmp_path, *files))
    assert (corpus.layout, get_rows(corpus)) == (layout, expected) and "split" not in corpus.table


def test_wav_is_preferred_to_its_copy(tmp_path):
    corpus = load_corpus(create_files(tmp_path, "AudioMP3/1001_DFA_ANG_XX.mp3", "AudioWAV/1001_DFA_ANG_XX.wav"))
    assert corpus.table["file"].tolist() == ["AudioWAV/1001_DFA_ANG_XX.wav"]


def test_emotale(tmp_path):
    create_files(tmp_path, "wav/DK_004_A_5.wav", "wav/EN_004_B_1.wav")
    lines = ["file,a1_A,a1_V,a2_A,a2_V,gt_emotion", "EN_004_B_1.wav,1,2,2,,B", "DK_004_A_5.wav,4,1,5,2,A"]
    write_file(tmp_path / "annotations.csv", "\n".join(lines))
    write_file(tmp_path / "speaker_info.csv", "speaker,gender,age\n4,F,22\n")
    for root in (tmp_path, tmp_path / "wav"):
        assert get_rows(load_corpus(root), "valence", "activation", "sex") == [
            ["004", "anger", 1.5, 4.5, "F"],
            ["004", "boredom", 2, 1.5, "F"],
        ]


def test_msp_podcast(tmp_path):
    rows = ["a.wav,A,6.5,2,4,1,Train", "b.wav,X,3,3,4,1,Train", "c.wav,S,2,2,3,2,Test1", "d.wav,N,4,4,4,3,Test2"]
    lines = ["FileName,EmoClass,EmoAct,EmoVal,EmoDom,SpkrID,Split_Set", *rows, "e.wav,A,6,2,4,Unknown,Train"]
    write_file(tmp_path / "Labels/labels_consensus.csv", "\n".join(lines))
    create_files(tmp_path / "Audios", *(f"{name}.wav" for name in "abcde"))
    for source in (tmp_path, tmp_path / "Labels/labels_consensus.csv"):
        corpus = load_corpus(source, where={"Split_Set": ["Train", "Test2"]})
        assert get_rows(corpus, "activation", "split") == [["1", "angry", 6.5, "Train"], ["3", "neutral", 4, "Test2"]]
        assert get_paths(corpus, tmp_path) == ["Audios/a.wav", "Audios/d.wav"] and corpus.numeric is None
    assert "Test1, Test2 are pooled" in load_corpus(tmp_path).notes[-1]
    assert load_corpus(tmp_path, target="EmoVal").table["valence"].tolist() == [2, 3, 2, 4]


def test_meld_partitions_reuse_file_names(tmp_path):
    directories = {"dev": "dev_splits_complete", "test": "output_repeated_splits_test", "train": "train_splits"}
    for (subset, directory), emotion in zip(directories.items(), ["joy", "anger", "fear"]):
        missing_row = "Ross,joy,110,7,1\n" if subset == "dev" else ""
        header = "Speaker,Emotion,Dialogue_ID,Utterance_ID,Season"
        write_file(tmp_path / f"{subset}_sent_emo.csv", f"{header}\nRoss,{emotion},0,1,3\n{missing_row}")
        create_files(tmp_path / directory, "dia0_utt1.mp4")
    corpus = load_corpus(tmp_path)
    assert get_rows(corpus, "subset") == [["Ross", "joy", "dev"], ["Ross", "anger", "test"], ["Ross", "fear", "train"]]
    assert get_paths(corpus, tmp_path) == [f"{directory}/dia0_utt1.mp4" for directory in directories.values()]
    assert "split" not in corpus.table and corpus.numeric is None
    assert get_paths(load_corpus(tmp_path / "train_sent_emo.csv"), tmp_path) == ["train_splits/dia0_utt1.mp4"]


def test_nsc_ratings_are_averaged_and_are_not_features(tmp_path):
    for sex, file in [("female", "w001_a.wav"), ("male", "m002_b.wav")]:
        path = tmp_path / f"data/speech_features/eGeMAPSv01a_88_{sex}spk.csv"
        write_file(path, f"sample_heard,F0_sma3,loudness_sma3\n{file},30.5,0.4\n")
    rows = ["R1,w001_a.wav,001,10,1", "R2,w001_a.wav,001,30,2", "R1,m002_b.wav,002,80,3"]
    lines = ["listener_pseudonym,sample_heard,speaker_ID,unsympathisch,sicher", *rows]
    write_file(tmp_path / "data/subjective_ratings/SC_ratings.csv", "\n".join(lines))
    corpus = load_corpus(tmp_path, target="unsympathisch")
    assert corpus.table[["speaker", "unsympathisch"]].to_numpy().tolist() == [["001", 20], ["002", 80]]
    assert list(corpus.numeric) == ["F0_sma3", "loudness_sma3"] and corpus.features == "table"


@pytest.mark.parametrize(("test_speaker", "has_split"), [("bo", True), ("ann", False)])
@pytest.mark.parametrize("location", ["root", "partitions", "json lines"])
def test_audio_folder(tmp_path, location, test_speaker, has_split):
    create_files(tmp_path, "train/1.wav", "test/1.wav")
    table = pd.DataFrame({"file_name": ["test/1.wav", "train/1.wav"], "speaker": [test_speaker, "ann"]})
    table["label"] = ["sad", "calm"]
    if location == "root":
        table.to_csv(tmp_path / "metadata.csv", index=False)
    elif location == "json lines":
        table.to_json(tmp_path / "metadata.jsonl", orient="records", lines=True)
    else:
        for index, subset in enumerate(["test", "train"]):
            table.iloc[[index]].assign(file_name="1.wav").to_csv(tmp_path / subset / "metadata.csv", index=False)
    corpus = load_corpus(tmp_path)
    assert get_rows(corpus, "subset") == [[test_speaker, "sad", "test"], ["ann", "calm", "train"]]
    assert get_paths(corpus, tmp_path) == ["test/1.wav", "train/1.wav"] and ("split" in corpus.table) == has_split


def test_parquet_shards_with_embedded_audio_and_class_names(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["calm", "sad"]}}}})}
    for index, subset in enumerate(["test", "train"]):
        audio = [{"bytes": f"{subset}{take}".encode(), "path": "../same.wav"} for take in range(2)]
        table = pa.table({"audio": audio, "speaker": [subset] * 2, "label": [index, 1]}, metadata=metadata)
        pq.write_table(table, tmp_path / f"{subset}-00000-of-00001.parquet")
    corpus = load_corpus(tmp_path)
    assert corpus.table["label"].tolist() == ["calm", "sad", "sad", "sad"] and "split" in corpus.table
    contents = [recording.source.read_bytes() for recording in get_recordings(corpus)]
    assert contents == [b"test0", b"test1", b"train0", b"train1"]


def test_kaldi(tmp_path):
    create_files(tmp_path, "audio/my call.wav", "audio/other.wav")
    for subset, file, speaker in [("test", "other", "bo"), ("train", "my call", "ann")]:
        contents = {
            "wav.scp": f"rec audio/{file}.wav",
            "segments": "u1 rec 0 1.5\nu2 rec 1.5 -1",
            "utt2spk": f"u1 {speaker}\nu2 {speaker}",
            "spk2utt": f"{speaker} u1 u2",
            "spk2gender": f"{speaker} f",
            "utt2emo": "u2 sad\nu1 calm",
        }
        for name, content in contents.items():
            write_file(tmp_path / "data" / subset / name, content)
    corpus = load_corpus(tmp_path / "data/train")
    assert get_rows(corpus, "start", "gender") == [["ann", "calm", 0, "f"], ["ann", "sad", 1.5, "f"]]
    assert [recording.end for recording in get_recordings(corpus)] == [1.5, None]
    assert get_paths(corpus, tmp_path) == ["audio/my call.wav"] * 2
    assert load_corpus(tmp_path / "data").table["split"].tolist() == ["test", "test", "train", "train"]

    write_file(tmp_path / "data/train/wav.scp", f"rec touch {tmp_path}/executed |")
    with pytest.raises(InputError, match="never run"):
        load_corpus(tmp_path / "data/train")
    assert not (tmp_path / "executed").exists()


def add_audformat_table(database, name, index, column, values, split_id=None):
    database[name] = audformat.Table(index, split_id=split_id)
    database[name][column] = audformat.Column()
    database[name][column].set(values)


def test_audformat_joins_files_segments_and_splits(tmp_path):
    database = audformat.Database("tiny")
    add_audformat_table(database, "files", audformat.filewise_index(["a.wav", "b.wav"]), "speaker", [3, 8])
    for split, file, labels in [("train", "a.wav", ["sad", "glad"]), ("test", "b.wav", ["glad", None])]:
        database.splits[split] = audformat.Split(split)
        index = audformat.segmented_index([file] * 2, ["0s", "1.5s"], ["1.5s", "2s"])
        add_audformat_table(database, split, index, "emotion", labels, split)
    database.save(str(create_files(tmp_path, "a.wav", "b.wav")))
    assert sorted(get_rows(load_corpus(tmp_path), "start", "end", "split")) == [
        ["3", "glad", 1.5, 2, "train"],
        ["3", "sad", 0, 1.5, "train"],
        ["8", "glad", 0, 1.5, "test"],
    ]


def test_audformat_tables_that_disagree_need_a_choice(tmp_path):
    database, index = audformat.Database("tiny"), audformat.filewise_index(["a.wav", "b.wav"])
    add_audformat_table(database, "files", index, "speaker", [3, 8])
    add_audformat_table(database, "ratings", index, "arousal", [2.5, 4.0])
    add_audformat_table(database, "intended", index, "emotion", ["sad", "glad"])
    add_audformat_table(database, "perceived", index, "emotion", ["calm", "glad"])
    database.save(str(create_files(tmp_path, "a.wav", "b.wav")))
    with pytest.raises(InputError, match="intended, perceived.*--table intended"):
        load_corpus(tmp_path)
    assert get_rows(load_corpus(tmp_path, table="perceived")) == [["3", "calm"], ["8", "glad"]]


def test_class_directories_merged_and_selected(tmp_path):
    create_files(tmp_path, "Happy/p1-a.WAV", "excited/p2-a.flac", "sad/p1-b.wav", "bored/p2-b.wav")
    options = {"speaker_pattern": r"p(\d)", "merge": {"up": ["happiness", "excited"]}, "classes": ["up", "sad"]}
    assert get_rows(load_corpus(tmp_path, **options)) == [["1", "up"], ["2", "up"], ["1", "sad"]]
    assert len(load_corpus(tmp_path, one_speaker_per_file=True).speakers) == 4
    with pytest.raises(InputError, match="No row has label = calm"):
        load_corpus(tmp_path, speaker_pattern=r"p(\d)", classes=["calm"])


def create_tree(root, template):
    """Two speakers with two classes, each with a recording in two partitions. Returns the expected rows."""
    rows = [[speaker, label] for speaker in ("ann", "bo") for label in ("angry", "sad") for _ in range(2)]
    for index, (speaker, label) in enumerate(rows):
        subset = ["train", "test"][index % 2]
        create_files(root, template.format(speaker=speaker, label=label, subset=subset, index=index))
    return rows


@pytest.mark.parametrize(
    "template",
    [
        "{speaker}/{label}/{subset}/{index}.wav",
        "{speaker}_{label}/{index}.wav",
        "{label}-{speaker}/{index}.wav",
        "wav/{label}/{speaker}/{index}.wav",
        "{subset}/{label}/{speaker}_{index}.wav",
        "{speaker}/{label}_{index}.wav",
        "{speaker}_{label}_{index}.wav",
    ],
)
def test_error_for_an_unknown_directory_shows_a_working_command(tmp_path, template):
    expected = create_tree(tmp_path, template)
    with pytest.raises(InputError, match="paths look like") as error:
        load_corpus(tmp_path)
    assert sorted(get_rows(load_with_suggested_command(error))) == expected


@pytest.mark.parametrize(
    ("template", "is_ambiguous"),
    [
        ("{speaker}/{label}/{subset}/{speaker}+{index}.wav", False),
        ("{label}/{speaker}/{speaker}+{index}.wav", False),
        ("{speaker}_{label}/{speaker}+{index}.wav", True),
        ("{label}/room_{subset}/{speaker}+{index}.wav", True),
        ("{subset}/{speaker}+{index}.wav", True),
    ],
)
def test_only_an_unambiguous_level_becomes_the_class(tmp_path, template, is_ambiguous):
    expected = create_tree(tmp_path, template)
    if is_ambiguous:
        with pytest.raises(InputError, match="do not identify the class"):
            load_corpus(tmp_path, speaker_pattern=r"^(\w+)\+")
    else:
        assert sorted(get_rows(load_corpus(tmp_path, speaker_pattern=r"^(\w+)\+"))) == expected


def test_pattern_reports_the_files_that_it_leaves_out(tmp_path):
    create_files(tmp_path, "ann/de/sad/1.wav", "noise.wav")
    corpus = load_corpus(tmp_path, pattern=r"(?P<speaker>\w+)/(?P<language>\w+)/(?P<emotion>\w+)/")
    assert get_rows(corpus, "language") == [["ann", "sad", "de"]] and "noise.wav" in corpus.warnings[0]
    for pattern, message in [("(?P<label>", "regular expression"), ("(?P<label>xyz)", "no path"), ("ann", "named")]:
        with pytest.raises(InputError, match=message):
            load_corpus(tmp_path, pattern=pattern)


def test_label_table_beside_the_audio_is_used_or_reported(tmp_path):
    create_files(tmp_path, "batch1/03a01Fa.wav", "batch2/16b10Wb.wav")
    write_file(tmp_path / "ratings.csv", "file,speaker,label\n03a01Fa.wav,ann,calm\n")
    assert "ratings.csv" in load_corpus(tmp_path).warnings[0]
    corpus = load_corpus(tmp_path, table="ratings.csv")
    assert get_rows(corpus) == [["ann", "calm"]] and "16b10Wb.wav" in corpus.warnings[0]

    root = create_files(tmp_path / "other", "batch1/a.wav", "batch2/b.wav")
    write_file(root / "first.csv", "file,speaker,label\na.wav,ann,calm\nb,bo,sad\n")
    assert get_rows(load_corpus(root)) == [["ann", "calm"], ["bo", "sad"]]
    write_file(root / "second.csv", "file,speaker,label\na.wav,ann,sad\nb,bo,sad\n")
    with pytest.raises(InputError, match="first.csv, second.csv") as error:
        load_corpus(root)
    assert get_paths(load_with_suggested_command(error), root) == ["batch1/a.wav", "batch2/b.wav"]


@pytest.mark.parametrize(
    ("table_path", "cell", "audio_path"),
    [
        ("labels.csv", "a.wav", "clips/a.wav"),
        ("labels/labels.csv", "a.wav", "clips/a.wav"),
        ("labels/labels.csv", "clips/a.wav", "clips/a.wav"),
        ("labels.csv", "a", "clips/ann/a.flac"),
        ("labels.csv", "D:\\corpus\\clips\\a.wav", "clips/a.wav"),
    ],
)
def test_audio_is_found_near_its_table(tmp_path, table_path, cell, audio_path):
    write_file(create_files(tmp_path, audio_path) / table_path, f"file,speaker,label\n{cell},ann,sad\n")
    assert get_paths(load_corpus(tmp_path / table_path), tmp_path) == [audio_path]


def test_audio_search_does_not_guess(tmp_path):
    manifest = "file,speaker,label,age\na.wav,ann,sad,31\n"
    write_file(create_files(tmp_path, "one/clean/a.wav", "one/noisy/a.wav") / "one/labels.csv", manifest)
    with pytest.raises(InputError, match="clean/a.wav, noisy/a.wav.*--audio-directory"):
        load_corpus(tmp_path / "one/labels.csv")
    corpus = load_corpus(tmp_path / "one/labels.csv", audio_directory="noisy")
    assert get_paths(corpus, tmp_path) == ["one/noisy/a.wav"]

    write_file(tmp_path / "two/labels.csv", manifest)
    with pytest.raises(InputError, match="Files not found.*--audio-directory") as error:
        load_corpus(tmp_path / "two/labels.csv")
    assert "--features table" not in str(error.value)


def test_table_without_a_file_column_needs_a_template(tmp_path):
    create_files(tmp_path, "call7_01.wav", "call7_02.wav")
    write_file(tmp_path / "turns.csv", "Call,Turn,Speaker,Emotion,Words\n7,1,ann,sad,12\n7,2,bo,calm,4\n")
    for source in (tmp_path, tmp_path / "turns.csv"):
        with pytest.raises(InputError, match="--file-template"):
            load_corpus(source)
        corpus = load_corpus(source, file_template="call{call}_{Turn:02}.wav")
        assert get_rows(corpus, "file") == [["ann", "sad", "call7_01.wav"], ["bo", "calm", "call7_02.wav"]]
    with pytest.raises(InputError, match="The columns are: Call, Turn"):
        load_corpus(tmp_path, file_template="{Call.__class__}.wav")


def test_classes_and_speakers_across_corpora():
    assert [match_class(name, ["neutral", "sadness"]) for name in ["01Neutral", "02_Sad", "03Angry"]] == [
        "neutral",
        "sadness",
        None,
    ]
    assert get_class_key("04 Happy") == get_class_key("happiness") and get_class_key("1star") != get_class_key("2star")
    assert have_disjoint_speakers("EmoDB", "TESS") and not have_disjoint_speakers("EmoDB", "pattern")


def test_emodb_in_full(emodb):
    corpus = load_corpus(emodb)
    assert len(corpus.speakers) == 10 and corpus.table["sex"].value_counts().to_dict() == {"F": 302, "M": 233}
    assert corpus.table["label"].value_counts()[corpus.classes].tolist() == [127, 81, 46, 69, 71, 79, 62]


def test_downloads(tmp_path, monkeypatch):
    monkeypatch.setenv("DBN_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    shutil.make_archive(tmp_path / "files/e", "zip", create_files(tmp_path / "source", "wav/03a01Fa.wav"))
    md5 = hashlib.md5((tmp_path / "files/e.zip").read_bytes()).hexdigest()
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        for archive, checksum, cause in [("e.zip", "0" * 32, "checksum"), ("missing.zip", md5, "HTTPError: 404")]:
            monkeypatch.setitem(DOWNLOADS, "emodb", Download(url, archive, checksum, "a test"))
            with pytest.raises(InputError, match=f"{cause}.*Get {archive} from {url}"):
                load_corpus("emodb")
        monkeypatch.setitem(DOWNLOADS, "emodb", Download(url, "e.zip", md5, "a test"))
        assert get_rows(load_corpus("emodb")) == [["03", "happiness"]]
        server.shutdown()
    assert len(load_corpus("emodb")) == 1
