"""The `concept_labels` column, and the user's own columns of labels.

Each row of the column maps concepts' names to values, so the names go wherever the values do. The scorers that wrote
it are noted as JSON in the `id` of its first field.
"""

import json
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import ClassLabel, Dataset, Value
from numpy.typing import NDArray

COLUMN = "concept_labels"
TRUTH = {"true": 1.0, "yes": 1.0, "y": 1.0, "x": 1.0, "1": 1.0, "false": 0.0, "no": 0.0, "n": 0.0, "0": 0.0}


def without_stored_labels(data: Dataset) -> Dataset:
    return data.remove_columns(COLUMN) if COLUMN in data.column_names else data


def with_concept_labels(
    data: Dataset, labels: NDArray[np.float32], names: Sequence[str], sources: Sequence[str] = ()
) -> Dataset:
    feature = {name: Value("float32") for name in names}
    if sources:
        feature[names[0]] = Value("float32", id=json.dumps({"sources": list(sources)}))
    column = pa.StructArray.from_arrays(list(np.ascontiguousarray(labels.T, dtype=np.float32)), names=list(names))
    return without_stored_labels(data).add_column(COLUMN, column, feature=feature)


def stored_names(data: Dataset) -> list[str]:
    """The concepts that `concept_labels` names, if any."""
    feature = data.features.get(COLUMN)
    return list(feature) if isinstance(feature, dict) else _notes(data).get("names", [])


def label_sources(data: Dataset) -> list[str]:
    """The scorers that wrote into `concept_labels`, in words."""
    return _notes(data).get("sources", [])


def _notes(data: Dataset) -> dict[str, list[str]]:
    """Version 0.1 stored a list in each row, and noted the names too."""
    feature = data.features.get(COLUMN)
    elements = feature.values() if isinstance(feature, dict) else [getattr(feature, "feature", None)]
    return json.loads(next(filter(None, (getattr(element, "id", None) for element in elements)), "{}"))


def read_concept_labels(data: Dataset, names: Sequence[str], reserved: Collection[str] = ()) -> NDArray[np.float32]:
    """Return the `(rows, names)` labels that `data` has, matched by name, with NaN for the rest.

    A column named after a concept wins over `concept_labels`, unless it is `label` or `reserved` for something else.
    """
    features = data.features
    own = (set(names) & set(features)) - {COLUMN, "label", *reserved}
    table = data.with_format("arrow", columns=[name for name in features if name in own or name == COLUMN])[:]
    stored = _stored_labels(table[COLUMN], stored_names(data) or names) if COLUMN in features else {}
    labels = np.full((len(data), len(names)), np.nan, dtype=np.float32)
    for index, name in enumerate(names):
        if name in stored:
            labels[:, index] = _checked(stored[name], f"{COLUMN!r} for the concept {name!r}")
        if name in own:
            if isinstance(features[name], ClassLabel):
                values = _answers(table[name], name, features[name])
            else:
                values = _checked(_floats(table[name], name), repr(name))
            labels[:, index] = np.where(np.isnan(values), labels[:, index], values)
    return labels


def _stored_labels(column: pa.ChunkedArray, order: Sequence[str]) -> dict[str, NDArray[np.float32]]:
    """A plain list has no names of its own, and is taken to be in the given `order`."""
    if pa.types.is_struct(column.type):
        return {field.name: _floats(part, COLUMN) for field, part in zip(column.type, column.flatten(), strict=True)}
    if not pa.types.is_nested(column.type):
        raise ValueError(f"The column {COLUMN!r} must hold a mapping or a list per row; it holds {column.type}.")
    lengths = pc.list_value_length(column).fill_null(-1).to_numpy()
    if (wrong := (lengths != len(order)) & (lengths != -1)).any():
        row = wrong.argmax()
        raise ValueError(f"Row {row} of the column {COLUMN!r} has {lengths[row]} values for {len(order)} concepts.")
    values = np.full((len(column), len(order)), np.nan, dtype=np.float32)
    values[lengths != -1] = _floats(pc.list_flatten(column), COLUMN).reshape(-1, len(order))
    return dict(zip(order, values.T, strict=True))


def _answers(indices: pa.ChunkedArray, column: str, feature: ClassLabel) -> NDArray[np.float32]:
    answers = [TRUTH.get(name.strip().lower()) for name in feature.names]
    if None in answers:
        raise ValueError(f"The column {column!r} must hold numbers from 0 to 1, or yes and no, not {feature.names}.")
    return np.array([*answers, np.nan], dtype=np.float32)[indices.fill_null(-1).to_numpy()]


def _floats(values: pa.ChunkedArray, column: str) -> NDArray[np.float32]:
    try:
        return pc.cast(values, pa.float32(), safe=False).to_numpy()
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise ValueError(f"The column {column!r} must hold numbers from 0 to 1, or nothing: {error}") from error


def _checked(values: NDArray[np.float32], column: str) -> NDArray[np.float32]:
    if (wrong := (values < 0) | (values > 1)).any():
        row = wrong.argmax()
        raise ValueError(
            f"Row {row} of the column {column} holds {values[row]:g}, but a concept label lies in [0, 1]."
        )
    return values
