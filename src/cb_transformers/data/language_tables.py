"""From a table's cells to the rows of a language model: texts or conversations, and their concepts."""

import json
from collections.abc import Sequence
from typing import Any

from datasets import Dataset

from .chats import as_conversation, chat_columns
from .columns import as_text, fold, is_empty
from .labelled import class_cells, required_texts, with_own_concept_labels
from .readers import TableFormat
from .table import LABEL_NAMES, Table, column_key


def language_data(
    table: Table,
    form: TableFormat,
    *,
    concepts: Sequence[str] | None = None,
    labelled: bool | None = None,
    all_listed: bool = True,
) -> Dataset:
    """`text`, or `prompt` and `completion`, or `messages`; `label`; and the columns that are named after `concepts`.

    Args:
        labelled: Whether to read the label column. By default it is read unless there are `concepts` and it does not
            hold just those.
        all_listed: Whether it must then hold every one of them.
    """
    names = [] if form.text_columns else chat_columns(list(map(column_key, table.header)))
    if names:
        columns = [table.require(name, "--text-column") for name in names]
        data = _conversations(table, names, columns)
    else:
        columns = table.text_columns(form.text_columns)
        data = Dataset.from_dict({"text": required_texts(table, columns)})
    if labelled is None:
        labelled = (
            concepts is None or form.label_column is not None or _lists_the_concepts(table, form, concepts, all_listed)
        )
    if labelled:
        column = table.choose(form.label_column, LABEL_NAMES, "--label-column", taken=columns)
        if column in columns:
            raise ValueError(f"The column {table.header[column]!r} cannot be both the text and the label.")
        data = data.add_column("label", class_cells(table, column, form.label_separator, concepts))
        columns = [*columns, column]
    return with_own_concept_labels(data, table, concepts or (), taken=columns)


def _lists_the_concepts(table: Table, form: TableFormat, concepts: Sequence[str], all_listed: bool) -> bool:
    try:
        cells = class_cells(table, table.choose(None, LABEL_NAMES, "--label-column"), form.label_separator, concepts)
    except ValueError:
        return False
    return not all_listed or {fold(label) for labels in cells for label in labels} == set(map(fold, concepts))


def _conversations(table: Table, names: list[str], columns: list[int]) -> Dataset:
    rows = []
    for row, cells in enumerate(zip(*map(table.cells, columns), strict=True)):
        try:
            cells = tuple(_parse(cell, names == ["messages"]) for cell in cells)
            rows.append((cells, as_conversation(*cells)))
        except ValueError as error:
            raise ValueError(f"{table.place(row)}: {error}") from None
    if names == ["messages"]:
        return Dataset.from_dict({"messages": [each.messages for _, each in rows]})
    if all(isinstance(cell, str) for cells, _ in rows for cell in cells):
        return Dataset.from_list([dict(zip(names, cells, strict=True)) for cells, _ in rows])
    return Dataset.from_list(
        [{"prompt": each.messages[: each.start], "completion": each.messages[each.start :]} for _, each in rows]
    )


def _parse(cell: Any, holds_messages: bool) -> Any:
    if isinstance(cell, list | dict):
        return cell
    text = "" if is_empty(cell) else as_text(cell).replace("\r\n", "\n")
    try:
        return json.loads(text) if holds_messages else text
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"its messages are not JSON: {error}") from error
