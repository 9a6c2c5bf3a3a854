"""Scores of a classifier, as functions of plain arrays."""

import numpy as np
from numpy.typing import NDArray


def accuracy(predicted: NDArray[np.bool_], truth: NDArray[np.bool_]) -> float:
    """The share of `(rows, labels)` rows whose labels are all right."""
    return float((predicted == truth).all(1).mean())


def f1_scores(predicted: NDArray[np.bool_], truth: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Each label's F1, or NaN for one that is neither true nor predicted in any row."""
    total = predicted.sum(0) + truth.sum(0)
    return np.where(total > 0, 2 * (predicted & truth).sum(0) / total.clip(min=1), np.nan)
