"""Tables that are grids of cells under a header: delimited text and Excel sheets."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from .columns import as_text, is_empty
from .table import MAX_TEXT_CHARACTERS, Table, column_key

# Many programs write tabs without quoting, and a text may then start with a quotation mark.
DIALECTS = [*((separator, csv.QUOTE_MINIMAL) for separator in ",;\t|"), ("\t", csv.QUOTE_NONE)]
HEADER_SEARCH_ROWS = 30

NumberedRow = tuple[int, Sequence[Any]]


class Header(NamedTuple):
    """A row that may be the header. The greatest is the likeliest."""

    known_names: int
    width: int
    earliness: int


def read_delimited(text: str, source: str, expected: Collection[str]) -> Table:
    """Read CSV or its kin. The separator is the one under which a header with the `expected` columns appears."""
    return next(delimited_chunks(lambda: io.StringIO(text, newline=""), source, expected, None))


def delimited_chunks(
    lines: Callable[[], Iterator[str]], source: str, expected: Collection[str], size: int | None
) -> Iterator[Table]:
    """The same, `size` rows at a time. `lines` starts the text afresh at each call."""
    dialects, declared = DIALECTS, re.match(r'"?sep=(.)', next(lines(), ""), re.IGNORECASE)
    if declared:
        dialects = [dialect for dialect in DIALECTS if dialect[0] == declared[1]] or [(declared[1], csv.QUOTE_MINIMAL)]

    def body() -> Iterator[str]:
        return chain(["\n"], islice(lines(), 1, None)) if declared else lines()

    headers = {dialect: _find_header(_opening(body(), *dialect), expected)[:2] for dialect in dialects}
    readings, errors = [], []
    for separator, quoting in (dialect for dialect in dialects if headers[dialect] == max(headers.values())):
        try:
            records = _records(body(), source, separator, quoting)
            rows = list(islice(records, size and size + HEADER_SEARCH_ROWS))
            table = _under_header(rows, source, expected, unit="Line")
            _refuse_overflow(table, separator)
            readings.append((table, rows, records, separator))
        except ValueError as error:
            errors.append(error)
    if not readings:
        raise errors[0]
    table, rows, records, separator = max(readings, key=lambda reading: _plausibility(reading[0]))
    yield table
    header = rows[-_find_header(rows, expected).earliness][1] if rows else ()
    while rows := list(islice(records, size)):
        table = _table(header, rows, source, "Line")
        _refuse_overflow(table, separator)
        yield table


def _plausibility(table: Table) -> tuple[bool, int]:
    """Read the wrong way, a quoted line break leaves rows short of cells, and a stray quotation mark swallows rows.

    It takes several columns to show that the rows are whole.
    """
    return all(len(row) >= len(table.header) for row in table.rows), len(table.rows) * (len(table.header) > 1)


def _records(
    lines: Iterable[str], source: str, separator: str, quoting: Any, strict: bool = True
) -> Iterator[NumberedRow]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_CHARACTERS))
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"Line {line} of {source} cannot be read: {error}. Is a quotation mark unclosed, or not doubled?"
        ) from error


def _opening(lines: Iterator[str], separator: str, quoting: Any) -> list[NumberedRow]:
    text = ""
    while len(text) < MAX_TEXT_CHARACTERS and (line := next(lines, "")):
        text += line[: MAX_TEXT_CHARACTERS - len(text)]
    return list(
        islice(_records(io.StringIO(text, newline=""), "", separator, quoting, strict=False), HEADER_SEARCH_ROWS)
    )


def _refuse_overflow(table: Table, separator: str) -> None:
    for index, row in enumerate(table.rows):
        if not all(map(is_empty, row[len(table.header) :])):
            raise ValueError(
                f"{table.place(index)} has {len(row)} cells, and the header {table.header} has {len(table.header)}. "
                f"Put quotation marks around a text that holds {separator!r}."
            )


def _find_header(rows: Sequence[NumberedRow], expected: Collection[str]) -> Header:
    keys = set(map(column_key, expected))
    candidates = []
    for index, (_, cells) in enumerate(rows[:HEADER_SEARCH_ROWS]):
        names = [column_key(cell) for cell in cells if not is_empty(cell)]
        candidates.append(Header(len(keys.intersection(names)), len(names), -index))
    if not candidates:
        return Header(0, 0, 0)
    # A title is narrower than the header, and what follows the header is data, whatever words it holds.
    named = [header for header in candidates if header.known_names]
    widest = max(header.width for header in named or candidates)
    return next(header for header in named or candidates if header.width == widest)


def _under_header(rows: Sequence[NumberedRow], source: str, expected: Collection[str], unit: str) -> Table:
    if not rows:
        return Table(source, [], [], [], unit)
    start = -_find_header(rows, expected).earliness
    return _table(rows[start][1], rows[start + 1 :], source, unit)


def _table(header: Sequence[Any], rows: Sequence[NumberedRow], source: str, unit: str) -> Table:
    # Files that were joined repeat their header.
    body = [row for row in rows if row[1] != header or len(header) == 1]
    names = ["" if is_empty(cell) else as_text(cell) for cell in header]
    return Table(source, names, [cells for _, cells in body], [number for number, _ in body], unit)


def read_excel(path: Path, expected: Collection[str], sheet: str | None) -> Table:
    """Read `sheet`, or else the one visible sheet that has the `expected` columns."""
    import openpyxl

    try:
        with path.open("rb") as file:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            names = [page.title for page in book.worksheets]
            sheets = {
                page.title: list(_sheet_rows(page))
                for page in book.worksheets
                if (page.sheet_state == "visible" if sheet is None else column_key(page.title) == column_key(sheet))
            }
    except Exception as error:  # of any kind, from the zip or the XML reader
        raise ValueError(f"Cannot read {path} as an Excel workbook: {error}") from error
    known = {name: _find_header(rows, expected).known_names for name, rows in sheets.items() if rows}
    best = [name for name in known if known[name] == max(known.values())]
    if len(best) != 1:
        found = f"the sheets {best} could each hold the rows" if best else f"no sheet {sheet or 'at all'!r} has rows"
        raise ValueError(f"In {path}, {found}. Choose among {names} with --sheet.")
    source = str(path) if len(names) == 1 else f"{path} (sheet {best[0]!r})"
    return _under_header(sheets[best[0]], source, expected, unit="Row")


def _sheet_rows(sheet: Any) -> Iterable[NumberedRow]:
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # some programs record them wrongly, which would drop rows
    for number, cells in enumerate(sheet.iter_rows(values_only=True), start=1):
        if not all(map(is_empty, cells)):
            yield number, [unescape(cell) if isinstance(cell, str) else cell for cell in cells]
