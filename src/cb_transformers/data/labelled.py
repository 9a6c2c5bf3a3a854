"""From a table's cells to a data set of texts, labels and the user's own concept labels."""

import math
import re
from collections.abc import Sequence
from typing import Any

from datasets import Dataset

from ..models.concept import closest_names
from .columns import as_text, fold, is_empty, label_names
from .readers import TableFormat
from .table import LABEL_NAMES, Table

MAX_CLASSES = 1000
LABEL_SEPARATORS = ";|,"
TRUTH = {"true": 1.0, "yes": 1.0, "y": 1.0, "x": 1.0, "false": 0.0, "no": 0.0, "n": 0.0}
UNKNOWN = ("na", "n/a", "nan", "none", "null", "unknown", "?")


def labelled_data(
    table: Table, form: TableFormat, *, classes: Sequence[str] | None = None, concepts: Sequence[str] = ()
) -> Dataset:
    """`text`, `label` as a list of names in every row, and the columns that are named after `concepts`."""
    columns = table.text_columns(form.text_columns)
    column = table.choose(form.label_column, LABEL_NAMES, "--label-column", taken=columns)
    if column in columns:
        raise ValueError(f"The column {table.header[column]!r} cannot be both the text and the label.")
    texts, labels = required_texts(table, columns), class_cells(table, column, form.label_separator, classes)
    data = Dataset.from_dict({"text": texts, "label": labels})
    return with_own_concept_labels(data, table, concepts, taken=[*columns, column])


def required_texts(table: Table, columns: Sequence[int]) -> list[str]:
    texts = table.texts(columns)
    for row in (row for row, text in enumerate(texts) if not text):
        raise ValueError(f"{table.place(row)} has no text in the column {table.header[columns[0]]!r}.")
    return texts


def with_own_concept_labels(data: Dataset, table: Table, concepts: Sequence[str], taken: Sequence[int]) -> Dataset:
    for concept in concepts:
        if concept not in data.column_names and (own := table.find(concept)) not in (None, *taken):
            data = data.add_column(concept, concept_cells(table, own))
    return data


def class_cells(table: Table, column: int, separator: str | None, classes: Sequence[str] | None) -> list[list[str]]:
    """Each row's labels, which must be among `classes`. Without them, there must be from two to 1,000."""
    name, labels = table.header[column], []
    for row, cell in enumerate(table.cells(column)):
        if isinstance(cell, dict) or (is_empty(cell) and not separator):
            raise ValueError(f"{table.place(row)} has no label in the column {name!r}.")
        labels.append(_cell_labels(cell, separator))
    if classes is None:
        classes = label_names(Dataset.from_dict({"label": labels}), "label")
        _check_classes(classes, labels, table.describe(column))
        if separator is None:
            _refuse_joined(classes, table.describe(column))
    known = set(map(fold, classes))
    for row, label in ((row, label) for row, each in enumerate(labels) for label in each if fold(label) not in known):
        raise ValueError(
            f"{table.place(row)} has the label {label!r}, which no training row has. {closest_names(label, classes)}"
        )
    return labels


def _cell_labels(cell: Any, separator: str | None) -> list[str]:
    if isinstance(cell, str) and re.fullmatch(r"""\[(\s*('[^']*'|"[^"]*"|\d+)\s*,?)*+\]""", cell.strip()):
        # How pandas and json write a list into a cell.
        cell = ["".join(parts) for parts in re.findall(r"""'([^']*)'|"([^"]*)"|(\d+)""", cell)]
    elif not isinstance(cell, list):
        cell = cell.split(separator) if separator and isinstance(cell, str) else [cell]
    labels = (re.sub(r"^(-?\d+)\.0+$", r"\1", as_text(label)) for label in cell if not is_empty(label))
    return list({fold(label): label for label in labels}.values())


def _check_classes(classes: Sequence[str], labels: Sequence[list[str]], column: str) -> None:
    if not classes or (len(classes) == 1 and all(labels)):
        raise ValueError(f"{column} holds a single class, {list(classes)}. There must be at least two.")
    if len(classes) > MAX_CLASSES or len(classes) > max(10, sum(map(len, labels)) / 2):
        raise ValueError(
            f"{column} holds {len(classes):,} different labels in {len(labels):,} rows. The limit is {MAX_CLASSES:,}, "
            "with two rows each on average. If it is the wrong column, use --label-column."
        )


def _refuse_joined(classes: Sequence[str], column: str) -> None:
    known = set(map(fold, classes))
    for separator in LABEL_SEPARATORS:
        for name in classes:
            if separator in name and any(fold(part) in known for part in name.split(separator)):
                raise ValueError(
                    f"{column} holds {name!r}, which may be several labels. If so, pass --label-separator "
                    f"{separator!r}; if it is one, pass --label-separator ''."
                )


def concept_cells(table: Table, column: Any) -> list[float]:
    values = []
    for row, cell in enumerate(table.cells(column)):
        if (value := _concept_label(cell)) is None:
            raise ValueError(
                f"{table.place(row)} holds {cell!r:.80} in the column {table.header[column]!r}. A concept's label is "
                "yes or no, a number from 0 to 1, or empty."
            )
        values.append(value)
    return values


def _concept_label(cell: object) -> float | None:
    if is_empty(cell) or (text := fold(as_text(cell))) in UNKNOWN:
        return math.nan
    try:
        value = TRUTH[text] if text in TRUTH else float(text.replace(",", "."))
    except ValueError:
        return None
    return value if 0 <= value <= 1 else None
