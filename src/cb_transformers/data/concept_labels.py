"""The `concept_labels` column, and the user's own columns of labels.

The column is a fixed-size list of floats, which is some fifty times faster to read than a struct with a field per
concept. The names and the scorers are kept as JSON in the `id` of its element type, which
survives `map`, `select`, `save_to_disk` and Parquet.
"""

import json
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import ClassLabel, Dataset, List, Value
from numpy.typing import NDArray

COLUMN = "concept_labels"


def without_stored_labels(data: Dataset) -> Dataset:
    return data.remove_columns(COLUMN) if COLUMN in data.column_names else data


def with_concept_labels(
    data: Dataset, labels: NDArray[np.float32], names: Sequence[str], sources: Sequence[str] = ()
) -> Dataset:
    data = without_stored_labels(data)
    notes = json.dumps({"names": list(names), "sources": list(sources)})
    feature = List(Value("float32", id=notes), length=len(names))
    return data.add_column(COLUMN, pa.FixedSizeListArray.from_arrays(labels.ravel(), len(names)), feature=feature)


def stored_names(data: Dataset) -> list[str]:
    """The concepts that `concept_labels` names, if any."""
    return _notes(data).get("names", [])


def label_sources(data: Dataset) -> list[str]:
    """The scorers that wrote into `concept_labels`, in words."""
    return _notes(data).get("sources", [])


def _notes(data: Dataset) -> dict[str, list[str]]:
    element = getattr(data.features.get(COLUMN), "feature", None)
    return json.loads(getattr(element, "id", None) or "{}")


def read_concept_labels(data: Dataset, names: Sequence[str], reserved: Collection[str] = ()) -> NDArray[np.float32]:
    """Return the `(rows, names)` labels that `data` has, matched by name, with NaN for the rest.

    A column named after a concept wins over `concept_labels`, unless it is `label` or `reserved` for something else.
    """
    table = data.with_format("arrow")
    stored = _stored_labels(data, names) if COLUMN in data.column_names else {}
    labels = np.full((len(data), len(names)), np.nan, dtype=np.float32)
    for index, name in enumerate(names):
        if name in stored:
            labels[:, index] = _checked(stored[name], f"{COLUMN!r} for the concept {name!r}")
        if name in data.column_names and name not in {COLUMN, "label", *reserved}:
            if isinstance(data.features[name], ClassLabel) and data.features[name].num_classes != 2:
                raise ValueError(f"The column {name!r} must hold numbers from 0 to 1, not classes.")
            own = _checked(_floats(table[name], name), repr(name))
            labels[:, index] = np.where(np.isnan(own), labels[:, index], own)
    return labels


def _stored_labels(data: Dataset, names: Sequence[str]) -> dict[str, NDArray[np.float32]]:
    column, feature = data.with_format("arrow")[COLUMN], data.features[COLUMN]
    if isinstance(feature, dict):
        return {name: _floats(pc.struct_field(column, [name]), COLUMN) for name in names if name in feature}
    if not hasattr(feature, "feature"):
        raise ValueError(f"The column {COLUMN!r} must hold a list or a mapping per row; it holds {feature}.")
    # A plain list has no names of its own, and is taken to be in the order of `names`.
    order = stored_names(data) or names
    lengths = pc.list_value_length(column).fill_null(-1).to_numpy()
    for row in np.flatnonzero((lengths != len(order)) & (lengths != -1))[:1]:
        raise ValueError(f"Row {row} of the column {COLUMN!r} has {lengths[row]} values for {len(order)} concepts.")
    values = np.full((len(data), len(order)), np.nan, dtype=np.float32)
    values[lengths != -1] = _floats(pc.list_flatten(column), COLUMN).reshape(-1, len(order))
    return dict(zip(order, values.T, strict=True))


def _floats(values: pa.ChunkedArray, column: str) -> NDArray[np.float32]:
    try:
        return pc.cast(values, pa.float32(), safe=False).to_numpy()
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise ValueError(f"The column {column!r} must hold numbers from 0 to 1, or nothing: {error}") from error


def _checked(values: NDArray[np.float32], column: str) -> NDArray[np.float32]:
    for row in np.flatnonzero((values < 0) | (values > 1))[:1]:
        raise ValueError(
            f"Row {row} of the column {column} holds {values[row]:g}, but a concept label lies in [0, 1]."
        )
    return values
