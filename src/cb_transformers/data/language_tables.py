"""From a table's cells to the rows of a language model: texts or conversations, and their concepts."""

import json
from collections.abc import Sequence
from typing import Any

from datasets import Dataset

from .chats import TEMPLATE_COLUMNS, as_conversation, chat_columns
from .columns import as_text, fold, is_empty
from .labelled import cell_labels, class_cells, label_column, log_reading, own_concept_labels, without_empty_rows
from .table import LABEL_NAMES, Table, TableFormat, column_key


def language_data(
    table: Table, form: TableFormat, *, concepts: Sequence[str] | None = None, labels_are_complete: bool = False
) -> Dataset:
    """`text`, or `prompt` and `completion`, or `messages`; `label`; and the columns that are named after `concepts`.

    A label column that names none of `concepts` is left out. One that names only some says nothing of the others, so
    it becomes a column for each of its own.

    Args:
        labels_are_complete: Whether a concept that no row names is absent from all, and not unknown.
    """
    names = [] if form.text_columns else chat_columns(list(map(column_key, table.header)))
    columns = [table.require(name, "--text-column") for name in names] or table.text_columns(form.text_columns)
    table = without_empty_rows(table, columns[-1:] if names else columns)
    extras = [
        name for name in TEMPLATE_COLUMNS if names and name not in (concepts or ()) and table.find(name) is not None
    ]
    data = _conversations(table, names, extras) if names else {"text": table.texts(columns)}

    if concepts is None or form.label_column is not None:
        column: int | None = label_column(table, form, columns)
    else:
        column = _column_of_concepts(table, form, concepts, taken=columns)
    labels = [] if column is None else class_cells(table, column, form.label_separator, concepts)
    own = own_concept_labels(table, concepts or (), taken=[*columns, *([] if column is None else [column])])
    log_reading(table, columns, column, labels, own)

    folded = [set(map(fold, each)) for each in labels]
    named = [name for name in concepts or () if any(fold(name) in each for each in folded)]
    if column is not None and (labels_are_complete or len(named) == len(concepts or ())):
        return Dataset.from_dict({**data, "label": labels, **own}, on_mixed_types="use_json")
    own = {name: [float(fold(name) in each) for each in folded] for name in named} | own
    return Dataset.from_dict(own | data, on_mixed_types="use_json")


def _column_of_concepts(table: Table, form: TableFormat, concepts: Sequence[str], taken: Sequence[int]) -> int | None:
    known = set(map(fold, concepts))
    found = [
        column
        for column, name in enumerate(table.header)
        if column_key(name) in LABEL_NAMES and column not in taken
        if any(
            fold(label) in known for cell in table.cells(column) for label in cell_labels(cell, form.label_separator)
        )
    ]
    return found[0] if len(found) == 1 else label_column(table, form, taken) if found else None


def _conversations(table: Table, names: list[str], extras: list[str]) -> dict[str, list[Any]]:
    """`names` are the columns of the messages, and `extras` those for the chat template."""
    columns = {name: table.cells(table.require(name, "--text-column")) for name in (*names, *extras)}
    settings = {
        name: [cell if isinstance(cell, str | None) else json.dumps(cell) for cell in columns[name]] for name in extras
    }
    rows = []
    for row in range(len(table.rows)):
        try:
            cells = tuple(_parse(columns[name][row], names == ["messages"]) for name in names)
            rows.append((cells, as_conversation(*cells, **{name: settings[name][row] for name in extras})))
        except ValueError as error:
            raise ValueError(f"{table.place(row)}: {error}") from None
    if names == ["messages"]:
        return settings | {"messages": [each.messages for _, each in rows]}
    if all(isinstance(cell, str) for cells, _ in rows for cell in cells):
        return settings | {name: [cells[index] for cells, _ in rows] for index, name in enumerate(names)}
    return settings | {
        "prompt": [each.messages[: each.start] for _, each in rows],
        "completion": [each.messages[each.start :] for _, each in rows],
    }


def _parse(cell: Any, holds_messages: bool) -> Any:
    if isinstance(cell, list | dict):
        return cell
    text = "" if is_empty(cell) else as_text(cell).replace("\r\n", "\n")
    try:
        return json.loads(text) if holds_messages else text
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"its messages are not JSON: {error}") from error
