"""Tables that are grids of cells under a header: delimited text, which is read one way or not at all, and sheets."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from .columns import MAX_TEXT_CHARACTERS, as_text, is_empty
from .table import CHAT_NAMES, CLASS_NAMES, PATH_NAMES, TEXT_NAMES, Needs, Placeholder, Table, TableFormat, column_key

SEARCHED_ROWS = 30
COLUMN_NAMES = {*TEXT_NAMES, *CHAT_NAMES, *PATH_NAMES, *CLASS_NAMES}


COLUMN_NAMES |= {"author", "date", "id", "index", "key", "name", "rating", "score", "stars", "title", "type", "user"}

SEPARATORS = ",;\t|"
# Stands in for the separator of a single column, whose texts may hold any of the others.
NO_SEPARATOR = "\uffff"
UNQUOTED = "none"
# What R, pandas and databases write, without quotation marks, for a missing value.
PLACEHOLDERS = frozenset({"NA", "<NA>", "NaN", "nan", "NULL", r"\N"})

# Each call starts the file afresh.
Lines = Callable[[], Iterator[str]]


class Row(NamedTuple):
    number: int
    cells: Sequence[Any]
    separator: str = ""

    @property
    def keys(self) -> list[str]:
        return [column_key(cell) for cell in self.cells]

    @property
    def width(self) -> int:
        """Up to the last filled cell. An empty one before it, as over pandas' index, counts."""
        return max((index + 1 for index, cell in enumerate(self.cells) if not is_empty(cell)), default=0)


class NoHeaderError(ValueError):
    pass


def find_header(rows: Sequence[Row], needs: Needs, source: str, number: int | None) -> Row:
    """The first of `rows` that names the needed columns, or the one with that `number`.

    `rows` may hold a line once for each separator. Without `needs`, any row of several cells will do.
    """
    rows = sorted(rows, key=lambda row: (row.number, -len(row.cells)))
    needs = [list(map(column_key, names)) for names in needs]
    searched = [row for row in rows if number in (None, row.number)]
    named = [row for row in searched if not _missing(row, needs) and (needs or row.width > 1)]
    if not named:
        missing = min((_missing(row, needs) for row in searched), key=len, default=[names[0] for names in needs])
        raise NoHeaderError(
            f"Found no header in {source}: there is no column {' and no column '.join(map(repr, missing))}. "
            f"The first row is {list((searched or rows)[0].cells)!r:.200}. Name the columns with `text_column` and "
            "`label_column`. If there is no header, also pass `header_row=0`, and they are called 1, 2 and so on. "
            "For another separator or quotation mark, pass `separator` or `quote`."
        )
    first = named[0]
    rivals = [row for row in named if row.number > first.number and needs and _may_be_under_a_title(row, first, needs)]
    rivals = [row for row in rivals if _fits_the_rows_below(row, rows)]
    best = max([first, *rivals], key=_known_names)
    if best is first and len({row.number for row in rivals}) == 1:  # a word that recurs in a column is a value
        raise ValueError(
            f"In {source}, the header could be row {first.number}, {list(first.cells)!r:.100}, or row "
            f"{rivals[0].number}, {list(rivals[0].cells)!r:.100}. Choose with `header_row`."
        )
    return best


def _missing(row: Row, needs: Needs) -> list[str]:
    keys = set(row.keys)
    return [names[0] for names in needs if keys.isdisjoint(names)]


def _known_names(row: Row) -> int:
    return len(COLUMN_NAMES.intersection(row.keys))


def _may_be_under_a_title(row: Row, first: Row, needs: Needs) -> bool:
    """A title can hold a column's name too. It is then narrower than the header, or has only a less usual name."""
    if _known_names(row) < _known_names(first) or any(re.fullmatch(r"[-\d.,]+", key) for key in row.keys):
        return False
    if row.width > first.width:
        return True
    has_usual_names = not _missing(first, [names[:1] for names in needs])
    in_place = any(ours in needs[0] and theirs in needs[0] for ours, theirs in zip(first.keys, row.keys, strict=False))
    return not has_usual_names and (_known_names(row) > _known_names(first) or not in_place)


def _fits_the_rows_below(header: Row, rows: Sequence[Row]) -> bool:
    below = [row for row in rows if row.number > header.number and row.separator == header.separator]
    return 2 * sum(len(row.cells) >= header.width for row in below) > len(below)


def numbered_header(width: int, separator: str = "") -> Row:
    return Row(0, [str(column + 1) for column in range(width)], separator)


def under_header(header: Row, rows: Iterable[Row], source: str, unit: str) -> Table:
    # Files that were joined repeat their header.
    repeated = header.cells if header.number and header.width > 1 else None
    body = [row for row in rows if row.number > header.number and row.cells != repeated]
    names = ["" if is_empty(cell) else as_text(cell) for cell in header.cells]
    return Table(source, names, [row.cells for row in body], [row.number for row in body], unit, header.number > 0)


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
        raise ValueError(f"Any of {alike} could separate the cells of {source}. Choose with `separator`.")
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
            "they are all part of the texts, pass `quote='none'`."
        ) from error


def _checked(rows: Iterable[Row], header: Row, source: str) -> Iterator[Row]:
    for row in rows:
        if len(row.cells) > len(header.cells) and row.width > len(header.cells):
            raise ValueError(
                f"Line {row.number} of {source} has {len(row.cells)} cells, and the header has "
                f"{len(header.cells)}: {list(header.cells)!r:.200}. Put quotation marks around a text that holds "
                f"""{header.separator!r}. If they are single ones, pass `quote="'"`."""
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
        """part of it. If it encloses the text, pass `quote='"'`; if not, pass `quote='none'`."""
    )


def _doubles_its_marks(unquoted: Iterable[Row]) -> bool:
    """Only a program that quotes writes a cell such as `"a ""b"" c"`, or `""`."""
    return any(re.fullmatch(r'"([^"]*+"")++[^"]*+"|""', cell) for row in unquoted for cell in row.cells)


def read_workbook(path: Path, form: TableFormat, needs: Needs) -> Table:
    """Read `form.sheet`, or else the one visible sheet that has the needed columns."""
    names, sheets = _read_sheets(path, form.sheet)
    tables, errors = {}, []
    for name, rows in sheets.items():
        source = f"{path} (sheet {name!r})"
        try:
            if form.header_row == 0:
                header = numbered_header(max(row.width for row in rows))
            else:
                header = find_header(rows[: SEARCHED_ROWS + (form.header_row or 0)], needs, source, form.header_row)
            tables[name] = under_header(header, rows, source, "Row")
        except NoHeaderError as error:
            errors.append(error)
    if len(tables) == 1:
        return next(iter(tables.values()))
    if errors and not tables:
        raise errors[0]
    found = (
        f"the sheets {list(tables)} each have the columns"
        if tables
        else f"no sheet {form.sheet or 'at all'!r} has rows"
    )
    raise ValueError(f"In {path}, {found}. Choose among {names} with `sheet`.")


def _read_sheets(path: Path, wanted: str | None) -> tuple[list[str], dict[str, list[Row]]]:
    import openpyxl

    try:
        with path.open("rb") as file:
            pages = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
            sheets = {
                page.title: list(_sheet_rows(page))
                for page in pages
                if (page.sheet_state == "visible" if wanted is None else column_key(page.title) == column_key(wanted))
            }
    except Exception as error:  # of any kind, from the zip or the XML reader
        raise ValueError(f"Cannot read {path} as an Excel workbook: {error}") from error
    return [page.title for page in pages], {name: rows for name, rows in sheets.items() if rows}


def _sheet_rows(sheet: Any) -> Iterator[Row]:
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # some programs record them wrongly, which would drop rows
    for number, cells in enumerate(sheet.iter_rows(values_only=True), start=1):
        if not all(map(is_empty, cells)):
            yield Row(number, [unescape(cell) if isinstance(cell, str) else cell for cell in cells])
