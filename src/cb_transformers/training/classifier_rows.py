"""The rows of a classifier."""

import math
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor
from transformers import PreTrainedConfig

from ..data.columns import declared_names, read_labels
from ..models.concept import closest_names
from .rows import column_tensor, with_array

ClassWeights: TypeAlias = Mapping[str, float] | str | None


def with_classes(rows: Dataset, data: Dataset, config: PreTrainedConfig, label_column: str) -> Dataset:
    """Give `rows` the classes in `data` as `labels`: an index each, or zeros and ones for a multi-label model."""
    if is_encoded(data, label_column):
        label_column = "labels"
        if declared_names(data, "labels") is None:
            return with_array(rows, "labels", data.with_format("numpy", columns=["labels"])[:]["labels"])
    table = read_labels(data, label_column, config.class_names, ordered=config.ordered_labels)
    for row in np.flatnonzero(np.isnan(table[:, 0]))[:1]:
        raise ValueError(f"Row {row} of the column {label_column!r} has no label.")
    if config.multi_label:
        return with_array(rows, "labels", table)
    for row in np.flatnonzero(table.sum(1) != 1)[:1]:
        raise ValueError(
            f"Row {row} of the column {label_column!r} has {int(table[row].sum())} labels. For other than one label "
            "per row, build the model with `problem_type='multi_label_classification'`."
        )
    return with_array(rows, "labels", table.argmax(1))


def class_members(rows: Dataset, config: PreTrainedConfig) -> Tensor:
    """`(rows, classes)`: which of the prepared `rows` are in which class."""
    labels = column_tensor(rows, "labels")
    return labels > 0.5 if labels.ndim == 2 else labels[:, None] == torch.arange(config.num_labels)


def is_encoded(data: Dataset, label_column: str) -> bool:
    """Whether `data` holds its inputs and `labels` as the model takes them."""
    columns = set(data.column_names)
    return label_column not in columns and "labels" in columns and bool({"input_ids", "image_embeds"} & columns)


def with_loss_weights(rows: Dataset, config: PreTrainedConfig, class_weights: ClassWeights) -> Dataset:
    """Give `rows` a weight for each entry of their `labels`. They average 1, so the other losses keep their say.

    In a multi-label model, a class's weight is that of its positives against its negatives.
    """
    if class_weights is None:
        return rows
    names, labels = config.class_names, column_tensor(rows, "labels").numpy()
    if class_weights == "balanced":
        counts = labels.sum(0) if config.multi_label else np.bincount(labels, minlength=len(names))
        against = (len(labels) - counts).clip(min=1) if config.multi_label else 1
        by_class = against / counts.clip(min=1)
    elif isinstance(class_weights, Mapping):
        for name, weight in class_weights.items():
            if name not in names:
                raise ValueError(f"`class_weights` names the unknown class {name!r}. {closest_names(name, names)}")
            if not 0 < weight < math.inf:
                raise ValueError(f"The weight of the class {name!r} must be finite and above 0, got {weight}.")
        by_class = np.array([class_weights.get(name, 1) for name in names], dtype=float)
    else:
        raise ValueError(
            f"`class_weights` must be 'balanced' or a mapping from class to weight, got {class_weights!r}."
        )
    weights = np.where(labels > 0.5, by_class, 1) if config.multi_label else by_class[labels]
    return with_array(rows, "loss_weights", (weights / weights.mean()).astype(np.float32))
