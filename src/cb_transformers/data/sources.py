"""Reading a table from a file, a folder, the Hub or memory."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from datasets import ClassLabel, Dataset, DownloadManager, load_dataset, load_dataset_builder, load_from_disk

from .chats import TEMPLATE_COLUMNS, as_written
from .concept_labels import COLUMN, label_sources, stored_names
from .grids import (
    Lines,
    read_delimited,
    read_workbook,
)
from .json_tables import read_json
from .table import CHAT_NAMES, LABEL_NAMES, Needs, Table, TableFormat, column_key, join_tables

DELIMITED = (".csv", ".tsv", ".tab")
JSON = (".json", ".jsonl", ".ndjson")
EXCEL = (".xlsx", ".xlsm")
SUFFIXES = (*DELIMITED, *JSON, *EXCEL, ".parquet", ".txt")
HUB_NAME = r"[\w-]+(/[\w.-]+)?"
CHUNK_ROWS = 16_384

Source: TypeAlias = str | os.PathLike | Dataset | pd.DataFrame | list[str]


def source_name(source: Source) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else f"the {type(source).__name__}"


def require_model_name(name: str | os.PathLike) -> str:
    if not os.path.isdir(name := os.fspath(name)) and not re.fullmatch(HUB_NAME, name):
        raise FileNotFoundError(f"There is no folder {name}.")
    return name


def read_table(source: Source, form: TableFormat, needs: Needs, splits: Sequence[str] = ("train",)) -> Table:
    """Read every row. Of a Hub data set or a folder, read the first of `splits` that it has."""
    return as_table(read_source(source, form, needs, splits), source_name(source))


def read_source(source: Source, form: TableFormat, needs: Needs, splits: Sequence[str]) -> Table | Dataset:
    """A data set where `source` has typed columns, which may hold images; else a table."""
    parts = list(_parts(source, form, needs, splits, None))
    if not parts:
        raise ValueError(f"{source_name(source)} has no rows.")
    return parts[0] if isinstance(parts[0], Dataset) else join_tables(parts, source_name(source))


def read_chunks(source: Source, form: TableFormat, needs: Needs, splits: Sequence[str]) -> Iterator[Table]:
    """The rows of `read_table`, some at a time. Only a workbook and a file of one JSON value are read whole."""
    done = 0
    for part in _parts(source, form, needs, splits, CHUNK_ROWS):
        table = _from_dataset(part, source_name(source), done) if isinstance(part, Dataset) else part
        done += len(table.rows)
        if table.rows:
            yield table
    if not done:
        raise ValueError(f"{source_name(source)} has no rows.")


def as_table(rows: Table | Dataset, source: str) -> Table:
    table = _from_dataset(rows, source) if isinstance(rows, Dataset) else rows
    if not table.rows:
        raise ValueError(f"{table.source} has no rows.")
    return table


def _parts(
    source: Source, form: TableFormat, needs: Needs, splits: Sequence[str], size: int | None
) -> Iterator[Table | Dataset]:
    if isinstance(source, pd.DataFrame):
        yield _from_frame(source)
    elif isinstance(source, list):
        yield Table(source_name(source), ["text"], [[text] for text in source], range(1, len(source) + 1), named=False)
    elif isinstance(source, Dataset):
        yield from _in_parts(source, size)
    elif isinstance(source, str | os.PathLike):
        yield from _stored_parts(os.fspath(source), form, needs, splits, size)
    else:
        raise TypeError(f"Expected a path, a Hub name, a `Dataset` or a `DataFrame`, got {type(source).__name__}.")


def _in_parts(data: Dataset, size: int | None) -> Iterator[Dataset]:
    step = size or max(len(data), 1)
    return (data.select(range(at, min(at + step, len(data)))) for at in range(0, len(data), step))


def _stored_parts(
    source: str, form: TableFormat, needs: Needs, splits: Sequence[str], size: int | None
) -> Iterator[Table | Dataset]:
    path, suffix = Path(source), Path(source).suffix.lower()
    if path.is_dir() or (not path.exists() and suffix not in SUFFIXES and re.fullmatch(HUB_NAME, source)):
        yield from _data_set_parts(source, form, needs, splits, size)
        return
    if not path.exists():
        raise FileNotFoundError(f"There is no file {source}.")
    if suffix not in SUFFIXES:
        raise ValueError(f"Cannot read {path}: save it as one of {', '.join(SUFFIXES)}.")
    if suffix in EXCEL:
        yield read_workbook(path, form, needs)
    elif suffix == ".parquet":
        yield from _read_parquet(path, size)
    elif suffix in JSON:
        yield from read_json(_lines(path, form.encoding), source, size)
    elif suffix in DELIMITED or _is_delimited(_lines(path, form.encoding), form, needs):
        yield from read_delimited(_lines(path, form.encoding), source, form, needs, size)
    else:
        filled = ((number, line) for number, line in enumerate(_lines(path, form.encoding)(), 1) if line.strip())
        while chunk := dict(islice(filled, size)):
            yield Table(source, ["text"], [[line] for line in chunk.values()], list(chunk), "Line", named=False)


def _lines(path: Path, encoding: str) -> Lines:
    def lines() -> Iterator[str]:
        try:
            with path.open(encoding=encoding) as file:
                yield file.readline().removeprefix("\ufeff")
                yield from file
        except (UnicodeError, LookupError) as error:
            raise ValueError(
                f"Cannot decode {path}: {error}. Save it as UTF-8, or name its encoding with `encoding`, such as "
                "cp1252 or utf-16."
            ) from error

    return lines


def _is_delimited(lines: Lines, form: TableFormat, needs: Needs) -> bool:
    """A .txt file holds a text per line, unless it has a header with tabs, as Excel writes."""
    first = next((line for line in lines() if line.strip()), "").split("\t")
    names = {column_key(name) for names in (*needs, LABEL_NAMES) for name in names}
    has_header = len(first) > 1 and not names.isdisjoint(map(column_key, first))
    return has_header or form.header_row is not None or form.separator is not None


def _read_parquet(path: Path, size: int | None) -> Iterator[Dataset]:
    try:
        with pq.ParquetFile(path) as file:
            batches = file.iter_batches(size) if size else ()
            for table in (
                (pa.Table.from_batches([batch], file.schema_arrow) for batch in batches) if size else [file.read()]
            ):
                table.validate(full=True)
                yield Dataset(table)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise ValueError(f"Cannot read {path} as Parquet: {error}") from error


def _data_set_parts(
    source: str, form: TableFormat, needs: Needs, splits: Sequence[str], size: int | None
) -> Iterator[Table | Dataset]:
    """`datasets` would take the labels 01 and 1 for one number, and the text "null" for none. So it only finds the
    files of CSV and JSON, unless the data set declares its columns' types."""
    files: list[str] = []
    try:
        if any(Path(source, name).exists() for name in ("state.json", "dataset_dict.json")):
            found = load_from_disk(source)
        elif (builder := load_dataset_builder(source, form.subset)).name in (
            "csv",
            "json",
        ) and not builder.info.features:
            found = builder.config.data_files
        else:
            settings = {"keep_default_na": False, "na_values": [""]} if builder.name == "csv" else {}
            found = load_dataset(source, form.subset, **settings)
        data = found if isinstance(found, Dataset) else next((found[name] for name in splits if name in found), None)
        if isinstance(data, list):
            manager = DownloadManager()
            files = list(manager.iter_files(manager.download_and_extract(list(data))))
    except Exception as error:  # of any kind, from the Hub's client or a format's builder
        raise ValueError(f"{source} is no file, and did not load as a data set: {error}") from error
    if data is None:
        raise ValueError(f"{source} has no split {splits[0]!r}. Its splits are {list(map(str, found))}.")
    for file in map(str, files):
        lines = _lines(Path(file), form.encoding)
        yield from (
            read_json(lines, file, size) if builder.name == "json" else read_delimited(lines, file, form, needs, size)
        )
    if isinstance(data, Dataset):
        yield from _in_parts(data, size)


def _from_dataset(data: Dataset, source: str, rows_before: int = 0) -> Table:
    columns, table = [], data.with_format("arrow")[:]
    for name, feature in data.features.items():
        values = table[name].to_pylist()
        if name in (*CHAT_NAMES, *TEMPLATE_COLUMNS):  # which may hold JSON, and keys that only other rows have
            values = [as_written(value, feature) for value in data.with_format(None, columns=[name])[:][name]]
        if isinstance(feature := getattr(feature, "feature", feature), ClassLabel):
            names = dict(enumerate(feature.names))  # and -1 is the Hub's "no label"
            values = [list(map(names.get, value)) if isinstance(value, list) else names.get(value) for value in values]
        elif name == COLUMN and (concepts := stored_names(data)):
            values = [
                dict(zip(concepts, value, strict=True)) if isinstance(value, list) else value for value in values
            ]
        columns.append(values)
    numbers = range(rows_before + 1, rows_before + len(data) + 1)
    return Table(source, data.column_names, list(zip(*columns, strict=True)), numbers, scorers=label_sources(data))


def _from_frame(frame: pd.DataFrame) -> Table:
    cells = frame.astype(object).where(frame.notna(), None).itertuples(index=False)
    rows: list[Sequence[Any]] = [
        [cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in row] for row in cells
    ]
    return Table(source_name(frame), list(map(str, frame.columns)), rows, range(1, len(rows) + 1))
