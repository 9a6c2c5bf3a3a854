"""From a table's cells to a data set: texts or conversations, labels, and the user's own concept labels."""

import ast
import json
import math
import re
import reprlib
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

from datasets import Dataset
from transformers.utils import logging

from ..modeling.configuration_concepts import closest_names
from ..text import fold
from .chats import TEMPLATE_COLUMNS, as_conversation, chat_columns
from .clause_labels import COLUMN as CLAUSE_LABELS
from .columns import as_text, is_empty, is_multi_hot, label_names
from .concept_labels import COLUMN, TRUTH, read_concept_labels, with_concept_labels
from .table import CHAT_NAMES, LABEL_NAMES, Placeholder, Table, TableFormat, column_key

logger = logging.get_logger(f"transformers.{__name__}")


MAX_CLASSES = 1000
LABEL_SEPARATORS = ";|,"
UNKNOWN = ("na", "<na>", "n/a", "#n/a", "nan", "none", "null", "unknown", "?")
EXCEL_ERROR = r"#(N/A|(DIV/0|NULL|NUM|REF|VALUE|SPILL|CALC)!|NAME\?)"
# How pandas, NumPy, R and JSON write a list, a set or a tuple into a cell.
ITEM = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d++\.?\d*+|[Tt]rue|[Ff]alse"""
LIST = rf"(?:[\[{{]|c\(|set\(|\((?=.*,|\)))(?:\s*+(?:{ITEM})\s*+,?)*+\s*[\]}})]"


def labeled_data(
    table: Table,
    form: TableFormat,
    *,
    classes: Sequence[str] | None = None,
    ordered: bool = False,
    concepts: Sequence[str] = (),
) -> Dataset:
    """`text`, `label` as a list of names in every row, and the columns that are named after `concepts`."""
    columns = table.text_columns(form.text_columns)
    column = label_column(table, form, columns)
    table = without_empty_rows(table, columns)
    texts = table.texts(columns)
    labels = class_cells(table, column, form.label_separator, classes, ordered)
    return text_rows(table, columns, column, texts, labels, concepts)


def taught_data(
    table: Table, form: TableFormat, teacher: Callable[[list[str]], list[Any]], concepts: Sequence[str]
) -> Dataset:
    """The same, with the `teacher`'s answers as `label`, whatever labels the table has."""
    table = without_empty_rows(table, columns := table.text_columns(form.text_columns))
    return text_rows(table, columns, None, texts := table.texts(columns), teacher(texts), concepts)


def text_rows(
    table: Table,
    columns: Sequence[int],
    column: int | None,
    texts: list[str],
    labels: list[Any],
    concepts: Sequence[str],
) -> Dataset:
    """`labels` are from `column`, if that is given."""
    own = own_concept_labels(table, concepts, taken=[*columns, *([] if column is None else [column])])
    log_reading(table, columns, column, labels, own)
    if concepts and (clauses := table.find(CLAUSE_LABELS)) is not None:
        own[CLAUSE_LABELS] = table.cells(clauses)
    return with_stored_labels(Dataset.from_dict({"text": texts, "label": labels, **own}), table, concepts)


def label_column(table: Table, form: TableFormat, text_columns: Sequence[int]) -> int:
    column = table.choose(form.label_column, LABEL_NAMES, "label_column", taken=text_columns)
    if column in text_columns:
        raise ValueError(f"The column {table.header[column]!r} cannot be both the text and the label.")
    return column


def log_reading(
    table: Table,
    columns: Sequence[int],
    column: int | None,
    labels: Sequence[Any],
    concepts: Collection[str] = (),
) -> None:
    parts = [f"texts in {' and '.join(repr(table.header[index]) for index in columns)}"] if columns else []
    if column is not None and isinstance(labels[0], float):
        parts.append(f"numbers from {min(labels):g} to {max(labels):g} in {table.header[column]!r}")
    elif column is not None:
        classes = list({fold(label): label for each in labels for label in each}.values())
        parts.append(f"{len(classes):,} classes in {table.header[column]!r}, {reprlib.repr(sorted(classes))}")
    if concepts:
        parts.append(f"labels for {len(concepts):,} concepts")
    logger.info(f"Read {len(table.rows):,} rows of {table.source}: {'; '.join(parts)}.")


def without_empty_rows(table: Table, columns: Sequence[int]) -> Table:
    """Leave out the rows that have nothing in `columns`, and name them."""
    filled = [not all(map(is_empty, cells)) for cells in zip(*map(table.cells, columns), strict=True)]
    if not any(filled):
        raise ValueError(f"{table.describe(columns[0])} is empty.")
    if empty := [row for row, is_filled in enumerate(filled) if not is_filled]:
        places = "; ".join(map(table.place, empty[:5])) + "; and more" * (len(empty) > 5)
        logger.warning(f"Left out {len(empty):,} of {len(filled):,} rows, which have no text: {places}.")
    return table.select([row for row, is_filled in enumerate(filled) if is_filled])


def own_concept_labels(table: Table, concepts: Sequence[str], taken: Sequence[int]) -> dict[str, list[Any]]:
    """The columns that are named after `concepts`."""
    columns = {name: table.find(name) for name in concepts if name not in ("text", "label", *CHAT_NAMES)}
    return {name: concept_cells(table, column) for name, column in columns.items() if column not in (None, *taken)}


def with_stored_labels(data: Dataset, table: Table, concepts: Sequence[str]) -> Dataset:
    """Give `data` the table's `concept_labels`, as `score_concepts` wrote them."""
    if not concepts or (column := table.find(COLUMN)) is None:
        return data
    labels = read_concept_labels(Dataset.from_dict({COLUMN: table.cells(column)}), concepts)
    return with_concept_labels(data, labels, concepts, table.scorers)


def class_cells(
    table: Table, column: int, separator: str | None, classes: Sequence[str] | None, ordered: bool = False
) -> list[list[str]]:
    """Each row's labels, which must be among `classes`. Without them, there must be from two to 1,000.

    Args:
        ordered: Whether the user gave the order of `classes`, so that a cell may hold a zero or one for each.
    """
    cells, known = table.cells(column), set(map(fold, classes or ()))
    for row, cell in enumerate(cells):
        is_placeholder = isinstance(cell, Placeholder) or (isinstance(cell, str) and re.fullmatch(EXCEL_ERROR, cell))
        if isinstance(cell, dict) or (is_empty(cell) and not separator):
            raise ValueError(f"{table.place(row)} has no label in the column {table.header[column]!r}.")
        if is_placeholder and fold(cell) not in known:
            advice = " If it is a class, put it in quotation marks." if isinstance(cell, Placeholder) else ""
            raise ValueError(f"{table.place(row)} has no label: {cell} stands for a missing value.{advice}")
    labels = [cell_labels(cell, separator) for cell in cells]
    flags = [[TRUTH.get(fold(label), math.nan) for label in each] for each in labels]
    if max(map(len, labels)) > 1 and is_multi_hot(flags, len(classes) if classes and ordered else None):
        if not (classes and ordered):
            raise ValueError(
                f"{table.describe(column)} holds rows of zeros and ones, and nothing says which class a position "
                "stands for. List each row's classes by name, or give `load_table` their order as `labels`."
            )
        return [[name for name, flag in zip(classes, each, strict=True) if flag] for each in flags]
    labels = [list({fold(label): label for label in each}.values()) for each in labels]
    if classes is None:
        classes = label_names(Dataset.from_dict({"label": labels}), "label")
        _check_classes(classes, labels, table.describe(column))
        if separator is None:
            _refuse_joined(classes, table.describe(column))
        _warn_of_lone_classes(table, labels)
        return labels
    for row, each in enumerate(labels):
        if unknown := [label for label in each if fold(label) not in known]:
            raise ValueError(
                f"{table.place(row)} has the unknown label {unknown[0]!r}. {closest_names(unknown[0], classes)}"
            )
    return labels


def cell_labels(cell: Any, separator: str | None) -> list[str]:
    if isinstance(cell, str) and re.fullmatch(LIST, cell.strip()):
        cell = list(map(_unquoted, re.findall(ITEM, cell)))
    elif not isinstance(cell, list):
        cell = cell.split(separator) if separator and isinstance(cell, str) else [cell]
    texts = (as_text(label).encode(errors="replace").decode() for label in cell if not is_empty(label))
    return [re.sub(r"^(-?\d+)\.0+$", r"\1", text) for text in texts]


def _unquoted(item: str) -> str:
    try:
        return json.loads(item) if item[0] == '"' else ast.literal_eval(item) if item[0] == "'" else item.rstrip(".")
    except (SyntaxError, ValueError):  # a backslash that escapes nothing
        return item[1:-1]


def _warn_of_lone_classes(table: Table, labels: Sequence[list[str]]) -> None:
    counts = Counter(fold(label) for each in labels for label in each)
    lone = [(row, label) for row, each in enumerate(labels) for label in each if counts[fold(label)] == 1]
    if lone:
        places = "; ".join(f"{label!r} ({table.place(row)})" for row, label in lone[:5]) + "; and more" * (
            len(lone) > 5
        )
        logger.warning(f"A class of a single row may be a typing error or a total: {places}.")


def _check_classes(classes: Sequence[str], labels: Sequence[list[str]], column: str) -> None:
    if not classes or (len(classes) == 1 and all(labels)):
        raise ValueError(f"{column} holds a single class, {list(classes)}. There must be at least two.")
    if len(classes) > MAX_CLASSES or len(classes) > max(10, sum(map(len, labels)) / 2):
        raise ValueError(
            f"{column} holds {len(classes):,} different labels in {len(labels):,} rows. The limit is {MAX_CLASSES:,}, "
            "with two rows each on average. If it is the wrong column, use `label_column`."
        )


def _refuse_joined(classes: Sequence[str], column: str) -> None:
    known = set(map(fold, classes))
    for separator in LABEL_SEPARATORS:
        for name in classes:
            if separator in name and any(fold(part) in known for part in name.split(separator)):
                raise ValueError(
                    f"{column} holds {name!r}, which may be several labels. If so, pass "
                    f"`label_separator={separator!r}`; if it is one, pass `label_separator=''`."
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
    columns = [table.require(name, "text_column") for name in names] or table.text_columns(form.text_columns)
    table = without_empty_rows(table, columns[-1:] if names else columns)
    extras = [
        name for name in TEMPLATE_COLUMNS if names and name not in (concepts or ()) and table.find(name) is not None
    ]
    data: dict[str, Any] = _conversations(table, names, extras) if names else {"text": table.texts(columns)}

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
        data["label"] = labels
    else:
        own = {name: [float(fold(name) in each) for each in folded] for name in named} | own
    return with_stored_labels(Dataset.from_dict(own | data, on_mixed_types="use_json"), table, concepts or ())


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
    columns = {name: table.cells(table.require(name, "text_column")) for name in (*names, *extras)}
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
