"""Reading texts and labels from a data set, with errors that name the column and the row."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
from datasets import ClassLabel, Dataset, DatasetDict
from numpy.typing import NDArray

from ..models.concept import closest_names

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
    for row, text in enumerate(texts):
        if not isinstance(text, str):
            raise ValueError(f"Row {row} of {source} holds {text!r:.80}, which is not a text.")
        if len(text) > MAX_TEXT_CHARACTERS:
            raise ValueError(f"Row {row} of {source} is longer than the limit of {MAX_TEXT_CHARACTERS:,} characters.")
    return list(texts)


def read_labels(data: Dataset, column: str, names: Sequence[str]) -> NDArray[np.float32]:
    """Read a column of names, indices or lists of them as `(rows, names)` zeros and ones; an empty cell gives NaN."""
    values = read_column(data, column)
    lookup = _LabelLookup(names, data.features[column])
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


def label_names(data: Dataset, column: str) -> list[str]:
    """The names of a `ClassLabel`, or else the labels that occur, in order, each as it is most often spelt."""
    values = read_column(data, column)
    if isinstance(feature := getattr(data.features[column], "feature", data.features[column]), ClassLabel):
        return list(feature.names)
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


def holds_indices(data: Dataset, column: str, names: Sequence[str]) -> bool:
    """Whether `read_labels` has only the order of `names` to go by."""
    lookup = _LabelLookup(names, data.features[column])
    return not (lookup.holds_texts or lookup.dataset_names or lookup.numbers_are_names)


def is_empty(value: object) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def fold(name: str) -> str:
    """What is left of a name without its letter case, its spacing and a final full stop."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold().removesuffix(".")


class _LabelLookup:
    """Finds a label among the model's names, whatever its letter case, or takes it as an index."""

    def __init__(self, names: Sequence[str], feature: Any) -> None:
        feature = getattr(feature, "feature", feature)  # the element of a list
        dataset_names = feature.names if isinstance(feature, ClassLabel) else None
        self.holds_texts = "string" in getattr(feature, "dtype", "")
        self.names = names
        spellings = Counter(map(fold, names))
        self.indices = {fold(name): index for index, name in enumerate(names) if spellings[fold(name)] == 1}
        self.indices |= {name: index for index, name in enumerate(names)}
        # A data set may order the same names differently. If it shares none with the model, only the order is left.
        shares_names = dataset_names and any(self._find(name) is not None for name in dataset_names)
        self.dataset_names = dataset_names if shares_names else None
        self.numbers_are_names = dataset_names is None and all(name.lstrip("-").isdecimal() for name in names)

    def _find(self, name: str) -> int | None:
        return self.indices.get(name, self.indices.get(fold(name)))

    def index(self, label: object) -> int:
        if isinstance(label, bool) and self._find(str(label)) is not None:
            label = str(label)
        if isinstance(label, Real) and float(label).is_integer():
            number = int(float(label))
            if self.numbers_are_names:
                label = str(number)
            elif not 0 <= number < len(self.dataset_names or self.names):
                raise ValueError(f"the index {number} is out of range for {len(self.names)} names.")
            elif self.dataset_names:
                label = self.dataset_names[number]
            else:
                return number
        if not isinstance(label, str) or (index := self._find(label)) is None:
            raise ValueError(f"the label {label!r} is unknown. {closest_names(label, self.names)}")
        return index
