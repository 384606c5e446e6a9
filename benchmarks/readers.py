"""The time of `load_corpus` for each kind of corpus. It opens no audio, so the recordings are empty files.

Usage: python benchmarks/readers.py WORK_DIRECTORY [NAME_PATTERN]
The inputs (1.2 GB) are written to WORK_DIRECTORY, and reused by later runs.
"""

import re
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from common import MEASURED

from dbn_notebooks import load_corpus

SMALL_ROW_COUNT = 550


def create_files(directory: Path, names: Iterable[str]) -> Path:
    for path in (directory / name for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return directory


def create_manifest(row_count: int) -> pd.DataFrame:
    index = np.arange(row_count)
    return pd.DataFrame({"file": [f"{row}.wav" for row in index], "speaker": index % 90, "label": index % 4})


def write_manifest(name: str, directory: Path, row_count: int) -> Path:
    table = create_manifest(row_count)
    path = create_files(directory, table["file"]) / name
    (table.to_excel if path.suffix == ".xlsx" else table.to_csv)(path, index=False)
    return path


def write_features(name: str, width: int, directory: Path, row_count: int) -> Path:
    values = pd.DataFrame(np.random.default_rng(0).standard_normal((row_count, width), np.float32)).add_prefix("x")
    table, path = pd.concat([create_manifest(row_count), values], axis=1), directory / name
    if path.suffix == ".parquet":
        table.to_parquet(path, index=False)
        return path
    attributes = "".join(f"@attribute {column} numeric\n" for column in table)
    with path.open("wb") as stream:
        stream.write(
            (f"@relation f\n{attributes}@data\n" if path.suffix == ".arff" else ",".join(table) + "\n").encode()
        )
        options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
        pyarrow.csv.write_csv(pa.Table.from_pandas(table), stream, options)
    return path


def write_named_files(make_name: Callable[[int], str], directory: Path, row_count: int) -> Path:
    return create_files(directory, map(make_name, range(row_count)))


def write_iemocap(directory: Path, row_count: int) -> Path:
    for index in range(row_count // 50):
        session, dialog = directory / f"Session{index % 5 + 1}", f"Ses0{index % 5 + 1}F_impro{index:02}"
        turns = [f"{dialog}_{'FM'[turn % 2]}{turn:03}" for turn in range(50)]
        create_files(session / "sentences/wav" / dialog, (f"{turn}.wav" for turn in turns))
        path = create_files(session / "dialog/EmoEvaluation", [f"{dialog}.txt"]) / f"{dialog}.txt"
        path.write_text("".join(f"[1.0 - 2.0]\t{turn}\tang\t[2.0, 3.0, 3.0]\n" for turn in turns))
    return directory


def write_audformat(directory: Path, row_count: int) -> Path:
    import audformat

    table, database = create_manifest(row_count), audformat.Database("example")
    create_files(directory, table["file"])
    database["files"] = audformat.Table(audformat.filewise_index(table.pop("file").tolist()))
    for name, values in table.items():
        database["files"][name] = audformat.Column()
        database["files"][name].set(values.astype(str).tolist())
    database.save(str(directory))
    return directory


WRITERS: dict[str, tuple[Callable[[Path, int], Path], int]] = {
    "manifest, CSV": (partial(write_manifest, "manifest.csv"), 50_000),
    "manifest, Excel": (partial(write_manifest, "manifest.xlsx"), 50_000),
    "labels in the file names": (
        partial(write_named_files, lambda row: f"{row % 1000:04}_DF{chr(65 + row // 1000)}_ANG_XX.wav"),
        20_000,
    ),
    "class directories": (partial(write_named_files, lambda row: f"{'abcd'[row % 4]}/s{row % 90}_{row}.wav"), 20_000),
    "IEMOCAP": (write_iemocap, 10_000),
    "audformat": (write_audformat, 50_000),
    "1,582 features, Parquet": (partial(write_features, "features.parquet", 1582), 5500),
    "1,582 features, CSV": (partial(write_features, "features.csv", 1582), 5500),
    "1,582 features, ARFF": (partial(write_features, "features.arff", 1582), 5500),
    "40,960 features, Parquet": (partial(write_features, "features.parquet", 40_960), 1100),
    "40,960 features, CSV": (partial(write_features, "features.csv", 40_960), 1100),
}


def measure_loading(name: str, row_count: int, work_directory: Path) -> str:
    directory = work_directory / f"{list(WRITERS).index(name)}-{row_count}"
    source_record = directory.with_suffix(".source")
    if not source_record.exists():
        directory.mkdir(parents=True, exist_ok=True)
        source_record.write_text(str(WRITERS[name][0](directory, row_count)))
    options = {"speaker_pattern": r"(s\d+)_"} if name == "class directories" else {}
    start = time.perf_counter()
    corpus = load_corpus(source_record.read_text(), **options)
    assert len(corpus) == row_count
    return f"{time.perf_counter() - start:.2f}"


def measure_readers(work_directory: Path, pattern: str = "") -> None:
    """Measure the corpora whose name matches `pattern`, and replace their rows in the stored table."""
    path = MEASURED / "readers.csv"
    table = pd.read_csv(path, dtype=str, index_col="corpus").reindex(list(WRITERS))
    for name in ("manifest, Excel", "audformat"):  # import their libraries
        measure_loading(name, SMALL_ROW_COUNT, work_directory)
    for name, (_, row_count) in WRITERS.items():
        if re.search(pattern, name):
            seconds = [measure_loading(name, count, work_directory) for count in (SMALL_ROW_COUNT, row_count)]
            table.loc[name] = [*seconds, f"{row_count:,}"]
            print(name, *table.loc[name], sep=" | ", flush=True)
            table.to_csv(path)


if __name__ == "__main__":
    measure_readers(Path(sys.argv[1]).resolve(), *sys.argv[2:])
