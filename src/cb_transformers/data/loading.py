"""The command line's table reader, for scripts."""

import os
from collections.abc import Sequence

from datasets import Dataset

from .columns import fold, label_names, read_column
from .labelled import labelled_data
from .readers import read_table
from .table import TableFormat


def load_table(
    source: str | os.PathLike,
    *,
    text_column: str | Sequence[str] = (),
    label_column: str | None = None,
    label_separator: str | None = None,
    labels: Sequence[str] | None = None,
    concepts: Sequence[str] = (),
    encoding: str = "utf-8",
    sheet: str | None = None,
    subset: str | None = None,
    split: str = "train",
    header_row: int | None = None,
    separator: str | None = None,
    quote: str | None = None,
) -> Dataset:
    """Read a labelled table as `cb-transformers train` does, into the columns `text` and `label`.

    A label is a name, in its most common spelling. If any row has several or none, every row holds a list.

    Args:
        source: A CSV, TSV, JSON, JSON Lines, Parquet or Excel file, or a Hub data set.
        text_column, label_column: By default, those with the usual names. Several text columns are joined.
        label_separator: What stands between a cell's labels.
        labels: The labels that may occur, such as the training rows' when these are for validation. A cell
            may then also hold a zero or one for each, in this order.
        concepts: The names of concepts. A column named after one is kept, as your own labels for it.
        subset, split: Of a Hub data set.
        header_row: The header's line or row. With 0 there is none, and the columns are called "1", "2" and so on.
        separator, quote: What stands between cells, and around them. A `quote` of "none" means that nothing does.
    """
    text_columns = [text_column] if isinstance(text_column, str) else text_column
    form = TableFormat(
        text_columns, label_column, label_separator, encoding, sheet, subset, header_row, separator, quote
    )
    table = read_table(source, form, form.needs(labelled=True), [split])
    data = labelled_data(table, form, classes=labels, ordered=True, concepts=concepts)
    return with_usual_spelling(data, labels)


def with_usual_spelling(data: Dataset, labels: Sequence[str] | None) -> Dataset:
    """Spell each label one way, and unpack the lists in `label` if every row has just one."""
    spelling = {fold(name): name for name in labels or label_names(data, "label")}
    rows = [[spelling[fold(name)] for name in names] for names in read_column(data, "label")]
    is_single = all(len(names) == 1 for names in rows)
    return data.remove_columns("label").add_column("label", [names[0] for names in rows] if is_single else rows)
