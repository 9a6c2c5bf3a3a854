"""The concept labels of a language model's rows."""

import numpy as np
from datasets import Dataset
from numpy.typing import NDArray
from transformers import PreTrainedModel

from ..data.columns import holds_indices, read_labels


def with_named_concepts(
    model: PreTrainedModel, data: Dataset, column: str, labels: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Let the label column, where it is there and filled, overrule the other concept `labels`."""
    if column not in data.column_names:
        return labels
    config = model.config
    named = read_labels(data, column, config.concept_names)
    if config.exclusive and (several := named.sum(1) > 1).any():
        raise ValueError(
            f"Row {several.argmax()} of the column {column!r} names several concepts, but they exclude each "
            "other. Build the model with `exclusive=False`."
        )
    overruled = (abs(named - labels) > 0.5).any(1)
    if overruled.any() and holds_indices(data, column, config.concept_names):
        raise ValueError(
            f"Row {overruled.argmax()} of the column {column!r}, read as an index of a concept, contradicts the "
            "row's concept labels. If the column holds classes, remove it; if it holds concepts, use their names."
        )
    return np.where(np.isnan(named), labels, named)
