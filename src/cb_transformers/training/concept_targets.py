"""The concept labels of a language model's rows."""

import numpy as np
from datasets import Dataset
from numpy.typing import NDArray
from transformers import PreTrainedModel

from ..data.columns import read_labels

ROUNDING = 0.02


def with_named_concepts(
    model: PreTrainedModel, data: Dataset, column: str, labels: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Let the label column, where it is there and filled, overrule the other concept `labels`."""
    config = model.config
    if column in data.column_names:
        named = read_labels(data, column, config.concept_names)
        labels = np.where(np.isnan(named), labels, named)
    totals = np.nansum(labels, 1)
    if config.exclusive and (independent := (totals > 0) & (abs(totals - 1) > ROUNDING)).any():
        row = independent.argmax()
        raise ValueError(
            f"Row {row} has concept labels that add up to {totals[row]:.3g}, but this model's concepts exclude each "
            "other, so they must add up to 1. For concepts that are independent, build it with `exclusive=False`."
        )
    return labels
