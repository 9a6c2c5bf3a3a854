"""Reading a table of any length a chunk at a time, with the rules of `readers`."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset

from .grids import delimited_chunks
from .readers import (
    DELIMITED,
    JSON,
    TableFormat,
    decoding,
    expected_columns,
    from_dataset,
    from_records,
    has_tabbed_header,
    is_json_lines,
    parquet_errors,
    parse_json,
    read_source,
)
from .table import Table

CHUNK_ROWS = 16_384


def read_chunks(source: str | os.PathLike, form: TableFormat, splits: Sequence[str]) -> Iterator[Table]:
    """The rows of `read_table`, in order. Only a workbook and a file of one JSON value are read whole.

    The first chunk settles the separator and the header.
    """
    chunks = (chunk for chunk in _chunks(Path(source), str(source), form, splits) if chunk.rows)
    if (first := next(chunks, None)) is None:
        raise ValueError(f"{source} has no rows.")
    return chain([first], chunks)


def _chunks(path: Path, source: str, form: TableFormat, splits: Sequence[str]) -> Iterator[Table]:
    suffix, expected = path.suffix.lower() if path.is_file() else "", expected_columns(form)

    def lines() -> Iterator[str]:
        with decoding(path), path.open(encoding=form.encoding) as file:
            yield file.readline().removeprefix("\ufeff")
            yield from file

    numbered = ((number, line.rstrip("\n")) for number, line in enumerate(lines(), 1) if line.strip())
    opening = list(islice(numbered, 2)) if suffix in (*JSON, ".txt") else []
    whole = chain(opening, numbered)
    runs = iter(lambda: list(islice(whole, CHUNK_ROWS)), [])
    if suffix in DELIMITED or (suffix == ".txt" and has_tabbed_header(opening, expected)):
        yield from delimited_chunks(lines, source, expected, CHUNK_ROWS)
    elif suffix == ".txt":
        for run in runs:
            yield Table(source, ["text"], [[line] for _, line in run], [number for number, _ in run], "Line")
    elif suffix in JSON and is_json_lines(opening):
        header: list[str] = []
        for run in runs:
            records = [(number, parse_json(line, source, number)) for number, line in run]
            yield (table := from_records(records, source, "Line", header))
            header = table.header
    elif suffix == ".parquet":
        yield from _numbered(_parquet_parts(path), source)
    elif isinstance(rows := read_source(source, form, splits), Dataset):
        starts = range(0, len(rows), CHUNK_ROWS)
        yield from _numbered((rows.select(range(at, min(at + CHUNK_ROWS, len(rows)))) for at in starts), source)
    else:
        yield rows


def _parquet_parts(path: Path) -> Iterator[Dataset]:
    with parquet_errors(path), pq.ParquetFile(path) as file:
        for batch in file.iter_batches(CHUNK_ROWS):
            batch.validate(full=True)
            yield Dataset(pa.Table.from_batches([batch], file.schema_arrow))


def _numbered(parts: Iterator[Dataset], source: str) -> Iterator[Table]:
    done = 0
    for part in parts:
        table = from_dataset(part, source)
        yield replace(table, numbers=[done + number for number in table.numbers])
        done += len(part)
