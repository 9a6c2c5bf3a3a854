"""Reading CSV and its kin one way, or not at all."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, zip_longest

from .columns import MAX_TEXT_CHARACTERS
from .headers import SEARCHED_ROWS, Row, find_header, numbered_header, under_header
from .table import Needs, Placeholder, Table, TableFormat

SEPARATORS = ",;\t|"
# Stands in for the separator of a single column, whose texts may hold any of the others.
NO_SEPARATOR = "\uffff"
UNQUOTED = "none"
# What R, pandas and databases write, without quotation marks, for a missing value.
PLACEHOLDERS = frozenset({"NA", "<NA>", "NaN", "nan", "NULL", r"\N"})

# Each call starts the file afresh.
Lines = Callable[[], Iterator[str]]


def read_delimited(lines: Lines, source: str, form: TableFormat, needs: Needs, size: int | None) -> Iterator[Table]:
    """The rows, `size` at a time. The whole file is checked before the first of them come."""
    declared = re.match(r'"?sep=(.)', next(lines(), ""), re.IGNORECASE)

    def body() -> Iterator[str]:
        return chain(["\n"], islice(lines(), 1, None)) if declared else lines()

    separators = form.separator or (declared[1] if declared else SEPARATORS)
    start, opening = list(_first_lines(body())), list[Row]()
    for separator in separators:
        rows = _rows(start, source, separator, form.quote or '"', strict=False)
        opening += islice(rows, SEARCHED_ROWS + (form.header_row or 0))
    if not opening:
        return
    header = (
        _no_header(opening, source) if form.header_row == 0 else find_header(opening, needs, source, form.header_row)
    )
    if len(header.cells) == 1:
        header = header._replace(separator=NO_SEPARATOR)

    def read(quote: str) -> Iterator[Row]:
        return _checked(_rows(body(), source, header.separator, quote, skip=header.number), header, source)

    has_tabs = header.separator == "\t" or (len(header.cells) == 1 and source.lower().endswith((".tsv", ".tab")))
    may_be_unquoted = has_tabs and not (header.number and '"' in start[header.number - 1])
    quote = form.quote or (_quoting_of_tabs(read, header, source) if may_be_unquoted else '"')
    if size is not None:
        for _ in read(quote):
            pass
    rows = read(quote)
    while chunk := list(islice(rows, size)):
        yield under_header(header, chunk, source, "Line")


def _first_lines(lines: Iterator[str]) -> Iterator[str]:
    room = MAX_TEXT_CHARACTERS
    while room > 0 and (line := next(lines, None)) is not None:
        yield line[:room]
        room -= len(line)


def _no_header(opening: list[Row], source: str) -> Row:
    """The separator is the one that splits all the first rows alike."""
    widths: dict[str, set[int]] = {}
    for row in opening:
        widths.setdefault(row.separator, set()).add(len(row.cells))
    splitting = [separator for separator, found in widths.items() if min(found) > 1]
    alike = [separator for separator in splitting if len(widths[separator]) == 1] or splitting
    if len(alike) > 1:
        raise ValueError(f"Any of {alike} could separate the cells of {source}. Choose with --separator.")
    return numbered_header(max(widths[alike[0]]), alike[0]) if alike else numbered_header(1)


def _rows(
    lines: Iterable[str], source: str, separator: str, quote: str, *, strict: bool = True, skip: int = 0
) -> Iterator[Row]:
    """Those after the first `skip` lines, without the empty ones. A lone `""` is a row with an empty text."""
    written: list[str] = []

    def remembered() -> Iterator[str]:
        for line in islice(lines, skip, None):
            written.append(line)
            yield line

    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_CHARACTERS))
    quoting = csv.QUOTE_NONE if quote == UNQUOTED else csv.QUOTE_MINIMAL
    dialect = {"delimiter": separator, "quotechar": None if quote == UNQUOTED else quote, "quoting": quoting}
    number = skip + 1
    try:
        for cells in csv.reader(remembered(), **dialect, skipinitialspace=separator != " ", strict=strict):  # type: ignore[arg-type]
            record = "".join(written)
            if not PLACEHOLDERS.isdisjoint(cells):
                bare = {name for name in PLACEHOLDERS if f"{quote}{name}{quote}" not in record}
                cells = [Placeholder(cell) if cell in bare else cell for cell in cells]
            if any(cell.strip() for cell in cells) or (len(cells) == 1 and record.strip()):
                yield Row(number, cells, separator)
            number += len(written)
            written.clear()
    except csv.Error as error:
        raise ValueError(
            f"Line {number} of {source} cannot be read: {error}. Is a quotation mark unclosed, or not doubled? If "
            "they are all part of the texts, pass --quote none."
        ) from error


def _checked(rows: Iterable[Row], header: Row, source: str) -> Iterator[Row]:
    for row in rows:
        if len(row.cells) > len(header.cells) and row.width > len(header.cells):
            raise ValueError(
                f"Line {row.number} of {source} has {len(row.cells)} cells, and the header has "
                f"{len(header.cells)}: {list(header.cells)!r:.200}. Put quotation marks around a text that holds "
                f"""{header.separator!r}. If they are single ones, pass --quote "'"."""
            )
        yield row


def _quoting_of_tabs(read: Callable[[str], Iterator[Row]], header: Row, source: str) -> str:
    """Many programs write tabs without quoting, and a text may then start with a quotation mark."""
    short, errors = {}, []
    for quote in ('"', UNQUOTED):
        try:
            short[quote] = sum(len(row.cells) < header.width for row in read(quote))
        except ValueError as error:
            errors.append(error)
    if not short:
        raise errors[0]
    valid = [quote for quote, count in short.items() if not count] or list(short)
    if len(valid) == 1:
        return valid[0]
    differing = next((pair for pair in zip_longest(read('"'), read(UNQUOTED)) if pair[0] != pair[1]), None)
    if differing is None or _doubles_its_marks(read(UNQUOTED)):
        return '"'
    raise ValueError(
        f"Line {(differing[0] or differing[1]).number} of {source} has a quotation mark that may enclose a text or be "
        """part of it. If it encloses the text, pass --quote '"'; if not, pass --quote none."""
    )


def _doubles_its_marks(unquoted: Iterable[Row]) -> bool:
    """Only a program that quotes writes a cell such as `"a ""b"" c"`, or `""`."""
    return any(re.fullmatch(r'"([^"]*+"")++[^"]*+"|""', cell) for row in unquoted for cell in row.cells)
