"""Reading texts and labels from a data set, with errors that name the column and the row."""

import re
import reprlib
from collections import Counter
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
from datasets import ClassLabel, Dataset, DatasetDict
from numpy.typing import NDArray

from ..modeling.configuration_concepts import closest_names
from ..text import fold

MAX_TEXT_CHARACTERS = 1_000_000


def require_dataset(data: object) -> None:
    if isinstance(data, DatasetDict):
        raise TypeError(f"Expected a `datasets.Dataset`, got a `DatasetDict`. Choose one of its splits: {list(data)}.")
    if not isinstance(data, Dataset):
        raise TypeError(f"Expected a `datasets.Dataset`, got {type(data).__name__}.")
    if not len(data):
        raise ValueError("The data set has no rows.")


def read_column(data: Dataset, column: str) -> list[Any]:
    require_dataset(data)
    if column not in data.column_names:
        raise ValueError(f"The data set has no column {column!r}. Its columns are {data.column_names}.")
    return data.with_format("arrow")[column].to_pylist()


def read_texts(data: Dataset, column: str) -> list[str]:
    return checked_texts(read_column(data, column), f"the column {column!r}")


def checked_texts(texts: Sequence[Any], source: str) -> list[str]:
    return [checked_text(text, f"Row {row} of {source}") for row, text in enumerate(texts)]


def checked_text(text: Any, place: str) -> str:
    if not isinstance(text, str):
        raise ValueError(f"{place} holds {text!r:.80}, which is not a text.")
    if len(text) > MAX_TEXT_CHARACTERS:
        raise ValueError(f"{place} is longer than the limit of {MAX_TEXT_CHARACTERS:,} characters.")
    return text


def read_labels(data: Dataset, column: str, names: Sequence[str], *, ordered: bool = False) -> NDArray[np.float32]:
    """Read a column of names, or of lists of them, as `(rows, names)` zeros and ones. An empty cell gives NaN.

    Args:
        ordered: Whether the user gave the order of `names`. Only then may data without names of its own hold indices,
            or rows of zeros and ones.
    """
    values = _label_cells(data, column)
    if is_multi_hot(values, len(names)):
        if not ordered:
            raise ValueError(f"The column {column!r} holds rows of zeros and ones. {_no_order(names)}")
        return np.array([[np.nan] * len(names) if row is None else row for row in values], dtype=np.float32)
    lookup = _LabelLookup(names, ordered)
    table = np.zeros((len(values), len(names)), dtype=np.float32)
    for row, value in enumerate(values):
        if is_empty(value):
            table[row] = np.nan
            continue
        try:
            table[row, [lookup.index(label) for label in (value if isinstance(value, list) else [value])]] = 1
        except ValueError as error:
            raise ValueError(f"Row {row} of the column {column!r}: {error}") from None
    return table


def _label_cells(data: Dataset, column: str) -> list[Any]:
    """With a `ClassLabel`'s names in place of its indices."""
    values, names = read_column(data, column), declared_names(data, column)
    if names is None or names == list(map(str, range(len(names)))):  # as `ClassLabel(num_classes=2)` has
        return values
    name_of = dict(enumerate(names)).get  # and -1 is the Hub's "no label"
    return [list(map(name_of, value)) if isinstance(value, list) else name_of(value) for value in values]


def declared_names(data: Dataset, column: str) -> list[str] | None:
    feature = data.features[column]
    feature = getattr(feature, "feature", feature)  # the element of a list
    return list(feature.names) if isinstance(feature, ClassLabel) else None


def is_multi_hot(values: Sequence[Any], width: int | None = None) -> bool:
    """Whether every row is a zero or one per class, and not a list of classes. `width` is their number, if known."""
    rows = [row for row in values if row is not None]
    if not rows or not all(isinstance(row, list) and all(cell in (0, 1) for cell in row) for row in rows):
        return False
    widths = set(map(len, rows))
    if widths == {width} or (width is None and len(widths) == 1 and min(widths) > 1):
        return True
    if max(widths) > 2 or any(len(set(row)) < len(row) for row in rows):
        raise ValueError(
            f"The labels are rows of {' or '.join(map(str, sorted(widths)))} zeros and ones, and must have one for "
            f"each of the {f'{width} ' if width else ''}classes."
        )
    return False


def _no_order(names: Sequence[str]) -> str:
    return (
        f"Nothing says which of {reprlib.repr(list(names))} a position stands for. Write the names into the column, "
        "cast it to a `ClassLabel` with them, or give a classifier's `from_backbone` their order as `labels`."
    )


def label_names(data: Dataset, column: str) -> list[str]:
    """The names of a `ClassLabel`, or else the labels that occur, in order, each as it is most often spelled."""
    values = read_column(data, column)
    if (declared := declared_names(data, column)) is not None:
        return declared
    if is_multi_hot(values):
        raise ValueError(f"The column {column!r} holds rows of zeros and ones. List each row's classes by name.")
    labels = (label for value in values for label in (value if isinstance(value, list) else [value]))
    names: dict[str, str] = {}
    for name, _ in Counter(as_text(label) for label in labels if not is_empty(label)).most_common():
        names.setdefault(fold(name), name)
    return [names[key] for key in sorted(names, key=_natural_order)]


def read_classes(data: Dataset, column: str) -> tuple[list[str], NDArray[np.bool_]]:
    """The classes' names, and `(rows, classes)`: which rows are in which. They must tell some rows apart."""
    classes = label_names(data, column)
    members = read_labels(data, column, classes) == 1
    if not (members.any(0) & ~members.all(0)).any():
        raise ValueError(f"The column {column!r} holds a single class, so there is nothing to tell apart.")
    return classes, members


def _natural_order(name: str) -> list[str | int]:
    return [int(part) if nth % 2 else part for nth, part in enumerate(re.split(r"(\d{1,18})", name))]


def as_text(value: object) -> str:
    """A cell as it was typed. Spreadsheets and empty cells turn whole numbers into floats."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def is_empty(value: object) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())


class _LabelLookup:
    """Finds a label among the model's names, whatever its letter case."""

    def __init__(self, names: Sequence[str], ordered: bool) -> None:
        self.names, self.ordered = names, ordered
        spellings = Counter(map(fold, names))
        self.indices = {fold(name): index for index, name in enumerate(names) if spellings[fold(name)] == 1}
        self.indices |= {name: index for index, name in enumerate(names)}
        numbers = {index: float(name) for index, name in enumerate(names) if re.fullmatch(r"-?\d+(\.\d+)?", name)}
        self.indices = {as_text(number): index for index, number in numbers.items()} | self.indices
        self.numbers_are_names = bool(numbers)

    def index(self, label: object) -> int:
        name = as_text(label)
        if (
            index := self.indices.get(label if isinstance(label, str) else name, self.indices.get(fold(name)))
        ) is not None:
            return index
        if isinstance(label, bool) and self.numbers_are_names:
            return self.index(int(label))
        if self.numbers_are_names or not (isinstance(label, Real) and float(label).is_integer()):
            raise ValueError(f"the label {label!r} is unknown. {closest_names(label, self.names)}")
        if not self.ordered:
            raise ValueError(f"the label {label!r} is a number. {_no_order(self.names)}")
        if not 0 <= (index := int(float(label))) < len(self.names):
            raise ValueError(f"the index {index} is out of range for {len(self.names)} names.")
        return index
