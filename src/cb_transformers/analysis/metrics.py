"""Scores of a classifier, as functions of plain arrays."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def accuracy(predicted: NDArray[np.bool_], truth: NDArray[np.bool_]) -> float:
    """The share of `(rows, labels)` rows whose labels are all right."""
    return float((predicted == truth).all(1).mean())


def f1_scores(predicted: NDArray[np.bool_], truth: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Each label's F1, or NaN for one that is neither true nor predicted in any row."""
    total = predicted.sum(0) + truth.sum(0)
    return np.where(total > 0, 2 * (predicted & truth).sum(0) / total.clip(min=1), np.nan)


def concept_consistency(concepts: ArrayLike, embeddings: ArrayLike) -> float:
    """VIRAL's consistency: the mean cosine between two pictures in which a concept is active, averaged over concepts.

    A concept that is active in fewer than two pictures is left out, and if all are, the result is NaN. It is high
    whenever concepts follow the classes, true or not, so report `concept_agreement` beside it.

    Args:
        concepts: `(pictures, concepts)` activations, or booleans. One above 0 is active.
        embeddings: `(pictures, width)`.
    """
    active, vectors = np.asarray(concepts) > 0, np.asarray(embeddings).astype(float)
    if active.ndim != 2 or vectors.ndim != 2 or len(active) != len(vectors):
        raise ValueError(
            f"Expected (pictures, concepts) and (pictures, width), got {active.shape} and {vectors.shape}."
        )
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    active = active[:, active.sum(0) > 1]
    counts = active.sum(0)
    # The square of a sum of unit vectors is their number plus the cosines of all their ordered pairs.
    means = (np.square(active.T @ vectors).sum(1) - counts) / (counts * (counts - 1))
    return float(means.mean()) if len(means) else np.nan


def concept_agreement(concepts: ArrayLike, concept_labels: ArrayLike) -> float:
    """The mean label of the concepts that are active in a picture, averaged over pictures.

    Args:
        concepts: `(pictures, concepts)` activations, or booleans. One above 0 is active.
        concept_labels: The same shape, in [0, 1]. NaN is left out, and so is a picture that has nothing else.
    """
    active, labels = np.asarray(concepts) > 0, np.asarray(concept_labels).astype(float)
    if active.ndim != 2 or active.shape != labels.shape:
        raise ValueError(f"Expected (pictures, concepts) twice, got {active.shape} and {labels.shape}.")
    counted = active & ~np.isnan(labels)
    means = np.where(counted, labels, 0).sum(1)[counted.any(1)] / counted.sum(1)[counted.any(1)]
    return float(means.mean()) if len(means) else np.nan
