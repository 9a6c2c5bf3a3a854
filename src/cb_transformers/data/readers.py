"""Reading a table from a file, a folder or the Hub."""

import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import ClassLabel, Dataset, load_dataset, load_from_disk

from .columns import is_empty
from .grids import read_delimited, read_excel
from .table import CHAT_NAMES, LABEL_NAMES, TEXT_NAMES, Table, column_key

DELIMITED = (".csv", ".tsv", ".tab")
JSON = (".json", ".jsonl", ".ndjson")
EXCEL = (".xlsx", ".xlsm")
SUFFIXES = (*DELIMITED, *JSON, *EXCEL, ".parquet", ".txt")
HUB_NAME = r"[\w-]+(/[\w.-]+)?"


@dataclass
class TableFormat:
    """How to read a user's tables.

    Args:
        text_columns, label_column: By default, those with the usual names.
        label_separator: What stands between a cell's labels. With it, an empty cell means that none applies.
        subset: A Hub data set's configuration.
    """

    text_columns: Sequence[str] = ()
    label_column: str | None = None
    label_separator: str | None = None
    encoding: str = "utf-8"
    sheet: str | None = None
    subset: str | None = None


def read_table(source: str | os.PathLike, form: TableFormat, splits: Sequence[str] = ("train",)) -> Table:
    """Read every row that is not wholly empty. Of a Hub data set or a folder, read the first of `splits` it has."""
    return as_table(read_source(source, form, splits), str(source))


def as_table(rows: Table | Dataset, source: str) -> Table:
    table = from_dataset(rows, source) if isinstance(rows, Dataset) else rows
    if not table.rows:
        raise ValueError(f"{table.source} has no rows.")
    return table


def read_source(source: str | os.PathLike, form: TableFormat, splits: Sequence[str]) -> Table | Dataset:
    """A data set where `source` has typed columns, which may hold pictures; else a table."""
    path, encoding = Path(source), form.encoding
    expected = expected_columns(form)
    suffix = path.suffix.lower()
    if path.is_dir() or (not path.exists() and suffix not in SUFFIXES and re.fullmatch(HUB_NAME, str(source))):
        return _load_split(str(source), form.subset, splits)
    if not path.exists():
        raise FileNotFoundError(f"There is no file {source}.")
    if suffix in EXCEL:
        return read_excel(path, expected, form.sheet)
    if suffix == ".parquet":
        return _read_parquet(path)
    if suffix in DELIMITED:
        return read_delimited(_read_text(path, encoding), str(path), expected)
    if suffix in JSON:
        return _read_json(_read_text(path, encoding), str(path))
    if suffix == ".txt":
        return _read_lines(_read_text(path, encoding), str(path), expected)
    raise ValueError(f"Cannot read {path}: save it as one of {', '.join(SUFFIXES)}.")


def expected_columns(form: TableFormat) -> list[str]:
    """The names by which a header is told from a title."""
    return [*form.text_columns, *filter(None, [form.label_column]), *TEXT_NAMES, *LABEL_NAMES, *CHAT_NAMES]


@contextmanager
def decoding(path: Path) -> Iterator[None]:
    advice = "Save it as UTF-8, or name its encoding with --encoding, such as cp1252 or utf-16."
    try:
        yield
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"Cannot decode {path}: {error}. {advice}") from error


def _read_text(path: Path, encoding: str) -> str:
    with decoding(path):
        return path.read_text(encoding).removeprefix("\ufeff")


def _numbered_lines(text: str) -> list[tuple[int, str]]:
    # Not `splitlines`, which also splits at characters that may stand inside a text.
    return [(number, line) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]


def _read_lines(text: str, source: str, expected: Collection[str]) -> Table:
    """A text per line, unless the first line is a header with tabs, as Excel writes into a .txt file."""
    lines = _numbered_lines(text)
    if has_tabbed_header(lines, expected):
        return read_delimited(text, source, expected)
    return Table(source, ["text"], [[line] for _, line in lines], [number for number, _ in lines], "Line")


def has_tabbed_header(lines: Sequence[tuple[int, str]], expected: Collection[str]) -> bool:
    first = lines[0][1].split("\t") if lines else []
    return len(first) > 1 and bool(set(map(column_key, first)) & set(map(column_key, expected)))


def is_json_lines(lines: Sequence[tuple[int, str]]) -> bool:
    return not lines or (len(lines) > 1 and bool(re.fullmatch(r'\s*(\{.*\}|".*")\s*', lines[0][1])))


def parse_json(text: str, source: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text, parse_int=str, strict=False)
    except json.JSONDecodeError as error:
        raise ValueError(f"Line {first_line + error.lineno - 1} of {source} is not JSON: {error.msg}.") from error
    except RecursionError as error:
        raise ValueError(f"{source} is nested too deeply to be a table.") from error


def _read_json(text: str, source: str) -> Table:
    """JSON Lines, or one value: a list of records or of texts, bare or under one key, or a mapping of columns."""
    lines = _numbered_lines(text)
    if is_json_lines(lines):
        return from_records([(number, parse_json(line, source, number)) for number, line in lines], source, "Line")
    content = parse_json(text, source)
    if isinstance(content, dict):
        content = _records_in(content, source)
    return from_records(enumerate(content if isinstance(content, list) else [content], start=1), source, "Record")


def _records_in(content: dict[str, Any], source: str) -> list[Any]:
    lists = [key for key, value in content.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if any(isinstance(value, str) and column_key(key) == "text" for key, value in content.items()):
        return [content]
    if len(lists) > 1:
        raise ValueError(f"{source} holds several lists of records, under {lists}. Save one of them alone.")
    if lists:
        return content[lists[0]]
    if not all(isinstance(value, list | dict) for value in content.values()):
        return [content]
    columns = {key: value if isinstance(value, dict) else dict(enumerate(value)) for key, value in content.items()}
    if len(set(map(len, columns.values()))) > 1:
        raise ValueError(f"The columns {list(columns)} of {source} differ in length.")
    rows = dict.fromkeys(row for column in columns.values() for row in column)
    return [{key: column.get(row) for key, column in columns.items()} for row in rows]


def from_records(records: Iterable[tuple[int, Any]], source: str, unit: str, header: Sequence[str] = ()) -> Table:
    """The table starts with the columns in `header`, whether these records have them or not."""
    table, columns = Table(source, list(header), [], [], unit), dict[tuple[str, int], int]()
    for index, name in enumerate(header):
        columns[column_key(name), sum(key == column_key(name) for key, _ in columns)] = index
    numbers = []
    for number, record in records:
        if isinstance(record, list):
            raise ValueError(f"{unit} {number} of {source} is a list, not a text or a mapping from column to value.")
        if record is None or record == {}:
            continue
        cells: dict[int, Any] = {}
        for name, value in (record if isinstance(record, dict) else {"text": record}).items():
            # Records may spell a key differently. Two spellings in one record stay two columns.
            key = (column_key(name), 0)
            while columns.get(key) in cells:
                key = (key[0], key[1] + 1)
            if key not in columns:
                columns[key] = len(table.header)
                table.header.append(name)
            cells[columns[key]] = value
        table.rows.append([cells.get(index) for index in range(len(columns))])
        numbers.append(number)
    table.numbers = numbers
    return table


@contextmanager
def parquet_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise ValueError(f"Cannot read {path} as Parquet: {error}") from error


def _read_parquet(path: Path) -> Dataset:
    with parquet_errors(path):
        table = pq.read_table(path)
        table.validate(full=True)
        return Dataset(table)


def _load_split(source: str, subset: str | None, splits: Sequence[str]) -> Dataset:
    saved = any(Path(source, name).exists() for name in ("state.json", "dataset_dict.json"))
    try:
        data = load_from_disk(source) if saved else load_dataset(source, subset)
    except Exception as error:  # of any kind, from the Hub's client or a format's builder
        raise ValueError(f"{source} is no file, and did not load as a data set: {error}") from error
    if isinstance(data, Dataset):
        return data
    for split in splits:
        if split in data:
            return data[split]
    raise ValueError(f"{source} has no split {splits[0]!r}. Its splits are {list(data)}.")


def from_dataset(data: Dataset, source: str) -> Table:
    columns = []
    for name in data.column_names:
        values, feature = data.with_format("arrow")[name].to_pylist(), data.features[name]
        if isinstance(feature := getattr(feature, "feature", feature), ClassLabel):
            names = dict(enumerate(feature.names))  # and -1 is the Hub's "no label"
            values = [list(map(names.get, value)) if isinstance(value, list) else names.get(value) for value in values]
        columns.append(values)
    rows = {number: row for number, row in enumerate(zip(*columns, strict=True), 1) if not all(map(is_empty, row))}
    return Table(source, data.column_names, list(rows.values()), list(rows))
