"""Reading a sheet of an Excel workbook."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .columns import is_empty
from .headers import SEARCHED_ROWS, NoHeaderError, Row, find_header, numbered_header, under_header
from .table import Needs, Table, TableFormat, column_key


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
    raise ValueError(f"In {path}, {found}. Choose among {names} with --sheet.")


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
