"""Finding the header among the first rows of delimited text or of a sheet."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .columns import as_text, is_empty
from .table import CHAT_NAMES, CLASS_NAMES, PATH_NAMES, TEXT_NAMES, Needs, Table, column_key

SEARCHED_ROWS = 30
COLUMN_NAMES = {*TEXT_NAMES, *CHAT_NAMES, *PATH_NAMES, *CLASS_NAMES}
COLUMN_NAMES |= {"author", "date", "id", "index", "key", "name", "rating", "score", "stars", "title", "type", "user"}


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
            f"The first row is {list((searched or rows)[0].cells)!r:.200}. Name the columns with --text-column and "
            "--label-column. If there is no header, also pass --header-row 0, and they are called 1, 2 and so on. "
            "For another separator or quotation mark, pass --separator or --quote."
        )
    first = named[0]
    rivals = [row for row in named if row.number > first.number and needs and _may_be_under_a_title(row, first, needs)]
    rivals = [row for row in rivals if _fits_the_rows_below(row, rows)]
    best = max([first, *rivals], key=_known_names)
    if best is first and len({row.number for row in rivals}) == 1:  # a word that recurs in a column is a value
        raise ValueError(
            f"In {source}, the header could be row {first.number}, {list(first.cells)!r:.100}, or row "
            f"{rivals[0].number}, {list(rivals[0].cells)!r:.100}. Choose with --header-row."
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
