"""A column of numbers to predict, as people write them: "4", "4,5", "$1,200.50" or "4 stars"."""

import math
import re
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np
from datasets import Dataset
from numpy.typing import NDArray
from transformers.utils import logging

from ..text import fold
from .columns import as_text, is_empty, read_column
from .labeled import label_column, text_rows, without_empty_rows
from .table import Table, TableFormat

logger = logging.get_logger(f"transformers.{__name__}")


# A sign, a currency, the digits with their marks, an exponent, and a unit.
NUMBER = re.compile(r"([-+]?) ?([$€£¥₹]?) ?([-+]?[.,]?\d(?:[\d.,]|[ '](?=\d{3}))*)(e[-+]?\d+)? ?([^\W\d_]*|[%$€£¥₹])")
# The square of a larger one is past float32.
LARGEST = 1e18


def numbered_data(table: Table, form: TableFormat, concepts: Sequence[str] = ()) -> Dataset:
    """`text`, `label` as a number, and the columns that are named after `concepts`."""
    columns = table.text_columns(form.text_columns)
    column, table = label_column(table, form, columns), without_empty_rows(table, columns)
    values = as_numbers(
        table.cells(column), lambda row: f"{table.place(row)}, in the column {table.header[column]!r},"
    )
    if _is_total(table.texts(columns)[-1], values):
        logger.warning(f"Left out {table.place(len(values) - 1)}, which holds the sum of the rows above it.")
        table, values = table.select(range(len(values) - 1)), values[:-1]
    return text_rows(table, columns, column, table.texts(columns), values, concepts)


def _is_total(last_text: str, values: list[float]) -> bool:
    *others, last = values
    is_sum = len(others) > 2 and math.isclose(last, sum(others), rel_tol=1e-4)
    return is_sum and len(last_text.split()) <= 2 and abs(last) > max(map(abs, others))


def read_numbers(data: Dataset, column: str) -> NDArray[np.float32]:
    values = as_numbers(read_column(data, column), lambda row: f"Row {row} of the column {column!r}")
    return np.array(values, dtype=np.float32)


def as_numbers(cells: Sequence[Any], place: Callable[[int], str]) -> list[float]:
    """All of `cells` must have the same decimal mark, and no two units."""
    values, written, units = {}, {}, dict[str, int]()
    for row, cell in enumerate(cells):
        if isinstance(cell, Real) and not isinstance(cell, bool) and not is_empty(cell):
            values[row] = float(cell)
        elif is_empty(cell) or not (parts := NUMBER.fullmatch(fold(as_text(cell)).replace("\u2212", "-"))):
            raise ValueError(f"{place(row)} holds {'nothing' if is_empty(cell) else repr(cell)[:80]}, and no number.")
        else:
            written[row] = parts[1] + re.sub("[ ']", "", parts[3]) + (parts[4] or "")
            unit = parts[2] + (parts[5].removesuffix("s") if len(parts[5]) > 3 else parts[5])
            units.setdefault(unit, row)
    if len(units) > 1:
        first, second = list(units.values())[:2]
        raise ValueError(f"{place(second)} holds {cells[second]!r}, in another unit than {cells[first]!r} above it.")
    values |= _with_one_mark(written, place)
    for row, value in values.items():
        if not abs(value) < LARGEST:
            raise ValueError(f"{place(row)} holds {value:g}, and the limit is ±{LARGEST:g}.")
    return [values[row] for row in range(len(cells))]


def _with_one_mark(written: dict[int, str], place: Callable[[int], str]) -> dict[int, float]:
    points, commas = ({row: _parse(text, *marks) for row, text in written.items()} for marks in (".,", ",."))
    by_point, by_comma = (not any(map(math.isnan, each.values())) for each in (points, commas))
    with_comma = [row for row, text in written.items() if "," in text]
    if by_point and by_comma and with_comma:
        raise ValueError(
            f"{place(with_comma[0])} holds {written[with_comma[0]]}, whose comma may part thousands or decimals. Save "
            "the column with no thousands mark and a decimal point."
        )
    if not (by_point or by_comma):
        row = next(row for row, value in points.items() if math.isnan(value))
        raise ValueError(f"{place(row)} holds {written[row]}, which is not written as the column's other numbers are.")
    return points if by_point else commas


def _parse(text: str, decimal: str, thousands: str) -> float:
    whole = rf"(?:\d*|[1-9]\d{{0,2}}(?:[{thousands}]\d{{3}})+)"
    is_valid = re.fullmatch(rf"[-+]?{whole}(?:[{decimal}]\d*)?(?:e.*)?", text)
    return float(text.replace(thousands, "").replace(decimal, ".")) if is_valid else math.nan
