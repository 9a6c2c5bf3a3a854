"""Scores of a model, as pure functions of plain arrays, and as `evaluate` metrics."""

from typing import Any

import numpy as np
from datasets import Features, List, Value
from numpy.typing import ArrayLike, NDArray

CALIBRATION_BINS = 10

INDEX, VECTOR = Value("int64"), List(Value("float64"))
# For each, the types of `predictions` and `references` that it takes.
METRICS = {
    "accuracy": [(INDEX, INDEX), (VECTOR, VECTOR)],
    "macro_f1": [(INDEX, INDEX), (VECTOR, VECTOR)],
    "calibration_error": [(VECTOR, INDEX), (VECTOR, VECTOR)],
    "concept_auc": [(VECTOR, VECTOR)],
    "concept_agreement": [(VECTOR, VECTOR)],
    "concept_consistency": [(VECTOR, VECTOR)],
}


def accuracy(predictions: ArrayLike, references: ArrayLike) -> float:
    """The share of rows that are right. A row is a class's index, or zeros and ones that must all be right.

    Args:
        predictions: Each row's class, or a zero or one for each class.
        references: The true ones, in the same form.

    Returns:
        A share from 0 to 1.

    Example:
        ```python
        cbt.accuracy([0, 1, 1, 1], [0, 1, 1, 0])  # 0.75
        ```
    """
    predicted, truth = _memberships(predictions, references)
    return float((predicted == truth).all(1).mean())


def f1_scores(predictions: ArrayLike, references: ArrayLike) -> NDArray[np.float64]:
    """Each class's F1, or NaN for one that is neither true nor predicted in any row."""
    predicted, truth = _memberships(predictions, references)
    total = predicted.sum(0) + truth.sum(0)
    return np.where(total > 0, 2 * (predicted & truth).sum(0) / total.clip(min=1), np.nan)


def macro_f1(predictions: ArrayLike, references: ArrayLike) -> float:
    """The mean F1 of the classes that are true or predicted in some row.

    Args:
        predictions: Each row's class, or a zero or one for each class.
        references: The true ones, in the same form.

    Returns:
        A score from 0 to 1.

    Example:
        ```python
        cbt.macro_f1([0, 0, 1, 1], [0, 1, 0, 1])  # 0.5
        ```
    """
    return known_mean(f1_scores(predictions, references))


def _memberships(predictions: ArrayLike, references: ArrayLike) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    predicted, truth = np.asarray(predictions), np.asarray(references)
    if predicted.shape != truth.shape or predicted.ndim not in (1, 2) or not len(truth):
        raise ValueError(f"Expected (rows,) or (rows, classes) twice, got {predicted.shape} and {truth.shape}.")
    if predicted.ndim == 2:
        return predicted > 0.5, truth > 0.5
    classes = np.union1d(predicted, truth)
    return predicted[:, None] == classes, truth[:, None] == classes


def calibration_error(probabilities: ArrayLike, references: ArrayLike) -> float:
    """The mean gap between confidence and accuracy, over ten bins of confidence (Naeini et al., 2015).

    Args:
        probabilities: `(rows, classes)`.
        references: Each row's class, which judges the likeliest one; or zeros and ones, which judge all.

    Returns:
        A gap from 0 to 1.

    Example:
        ```python
        cbt.calibration_error([[0.75, 0.25]], [0])  # 0.25
        ```
    """
    shares, confidence, right = calibration_bins(probabilities, references)
    return float(shares @ abs(confidence - right))


def calibration_bins(probabilities: ArrayLike, references: ArrayLike) -> tuple[NDArray[np.float64], ...]:
    """For each bin that is not empty: its share of the answers, their mean confidence, and the share that is right."""
    confidence, right = np.asarray(probabilities).astype(float), np.asarray(references)
    if confidence.ndim != 2 or right.shape not in (confidence.shape, confidence.shape[:1]):
        raise ValueError(
            f"Expected (rows, classes) and a reference per row, got {confidence.shape} and {right.shape}."
        )
    if right.ndim == 1:
        confidence, right = confidence.max(1), confidence.argmax(1) == right
    bins = (confidence.ravel() * CALIBRATION_BINS).astype(int).clip(max=CALIBRATION_BINS - 1)
    counts = np.bincount(bins)
    means = (np.bincount(bins, values.ravel())[counts > 0] / counts[counts > 0] for values in (confidence, right))
    return counts[counts > 0] / len(bins), *means


def concept_auc(concepts: ArrayLike, concept_labels: ArrayLike, classes: ArrayLike | None = None) -> float:
    """How often a row that has a concept is ranked above one that lacks it, averaged over concepts. Chance is 0.5.

    A concept without such a pair of rows is left out, and if all are, the result is NaN.

    Args:
        concepts: `(rows, concepts)` activations.
        concept_labels: The same shape. Above 0.5 is present, and NaN is not known.
        classes: Each row's class. With them only rows of one class are compared, so knowing the class earns nothing.

    Returns:
        A share from 0 to 1.

    Example:
        ```python
        cbt.concept_auc([[0.9], [0.2]], [[1], [0]])  # 1.0
        ```
    """
    return known_mean(concept_aucs(concepts, concept_labels, classes))


def concept_aucs(concepts: ArrayLike, concept_labels: ArrayLike, classes: ArrayLike | None = None) -> NDArray[Any]:
    scores, labels = np.asarray(concepts).astype(float), np.asarray(concept_labels).astype(float)
    groups = np.zeros(len(scores), int) if classes is None else np.unique(classes, return_inverse=True)[1]
    if scores.ndim != 2 or scores.shape != labels.shape or groups.shape != scores.shape[:1]:
        raise ValueError(
            f"Expected (rows, concepts) twice and a class per row, got {scores.shape} and {labels.shape}."
        )
    aucs, offsets = np.full(scores.shape[1], np.nan), groups * len(scores)
    for index, (score, label) in enumerate(zip(scores.T, labels.T, strict=True)):
        # Each class gets a stretch of ranks of its own, so one sorted list serves them all.
        ranks, present = offsets + np.unique(score, return_inverse=True)[1], label > 0.5
        absent = np.sort(ranks[label <= 0.5])
        first, last = (np.searchsorted(absent, offsets[present] + shift) for shift in (0, len(scores)))
        below = sum(np.searchsorted(absent, ranks[present], side) for side in ("left", "right")) / 2
        if pairs := (last - first).sum():
            aucs[index] = (below - first).sum() / pairs
    return aucs


def concepts_needed(contributions: ArrayLike, share: float = 0.95) -> NDArray[np.int64]:
    """How many of each row's `(rows, concepts)` contributions make up `share` of their total size."""
    sums = np.sort(abs(np.asarray(contributions)), axis=1)[:, ::-1].cumsum(1)
    return (sums < share * sums[:, -1:]).sum(1) + (sums[:, -1] > 0)


def known_mean(values: NDArray[Any]) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else np.nan


def compute_metrics(prediction: Any, thresholds: ArrayLike = 0.5) -> dict[str, float]:
    """A classifier's accuracy, macro F1 and calibration error, as `Trainer(compute_metrics=...)` wants them.

    Args:
        prediction: The Trainer's `EvalPrediction`.
        thresholds: The probabilities above which the labels of a multi-label model apply.

    Returns:
        The three figures, by name.

    Example:
        ```python
        trainer = Trainer(model, args, compute_metrics=cbt.compute_metrics)
        ```
    """
    logits, labels = prediction.predictions, prediction.label_ids
    logits = np.asarray(logits[0] if isinstance(logits, tuple) else logits).astype(float)
    labels = np.asarray(labels[0] if isinstance(labels, tuple) else labels)
    if logits.ndim != 2:
        raise ValueError("`compute_metrics` is for classifiers. A language model's perplexity is exp(eval_task_loss).")
    if labels.ndim == 2:
        probabilities = np.exp(-np.logaddexp(0, -logits))
        predicted = probabilities > np.asarray(thresholds)
    else:
        probabilities = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
        predicted = logits.argmax(1)
    return {
        "accuracy": accuracy(predicted, labels),
        "macro_f1": macro_f1(predicted, labels),
        "calibration_error": calibration_error(probabilities, labels),
    }


def concept_consistency(concepts: ArrayLike, embeddings: ArrayLike) -> float:
    """VIRAL's consistency: the mean cosine between two images in which a concept is active, averaged over concepts.

    A concept that is active in fewer than two images is left out, and if all are, the result is NaN. It is high
    whenever concepts follow the classes, true or not, so report `concept_agreement` beside it.

    Args:
        concepts: `(images, concepts)` activations, or booleans. One above 0 is active.
        embeddings: `(images, width)`.

    Returns:
        A cosine from -1 to 1.

    Example:
        ```python
        cbt.concept_consistency([[1], [1]], [[1, 0], [0, 1]])  # 0.0
        ```
    """
    active, vectors = np.asarray(concepts) > 0, np.asarray(embeddings).astype(float)
    if active.ndim != 2 or vectors.ndim != 2 or len(active) != len(vectors):
        raise ValueError(f"Expected (images, concepts) and (images, width), got {active.shape} and {vectors.shape}.")
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    active = active[:, active.sum(0) > 1]
    counts = active.sum(0)
    # The square of a sum of unit vectors is their number plus the cosines of all their ordered pairs.
    means = (np.square(active.T @ vectors).sum(1) - counts) / (counts * (counts - 1))
    return float(means.mean()) if len(means) else np.nan


def concept_agreement(concepts: ArrayLike, concept_labels: ArrayLike) -> float:
    """The mean label of the concepts that are active in an image, averaged over images.

    Args:
        concepts: `(images, concepts)` activations, or booleans. One above 0 is active.
        concept_labels: The same shape, in [0, 1]. NaN is left out, and so is an image that has nothing else.

    Returns:
        A mean from 0 to 1.

    Example:
        ```python
        cbt.concept_agreement([[1, 1, 0]], [[1, 0, 0]])  # 0.5
        ```
    """
    active, labels = np.asarray(concepts) > 0, np.asarray(concept_labels).astype(float)
    if active.ndim != 2 or active.shape != labels.shape:
        raise ValueError(f"Expected (images, concepts) twice, got {active.shape} and {labels.shape}.")
    counted = active & ~np.isnan(labels)
    means = np.where(counted, labels, 0).sum(1)[counted.any(1)] / counted.sum(1)[counted.any(1)]
    return float(means.mean()) if len(means) else np.nan


def load_metric(name: str, **kwargs: Any) -> Any:
    """The function of that name as an `evaluate.Metric`, whose `predictions` and `references` it takes.

    Args:
        name: That of one of this package's metrics, such as "concept_auc".
        **kwargs: As in `evaluate.load`, such as `keep_in_memory`.

    Returns:
        The metric.

    Example:
        ```python
        cbt.load_metric("accuracy").compute(predictions=[0, 1], references=[0, 0])
        ```
    """
    if name not in METRICS:
        raise ValueError(f"Unknown metric {name!r}. Choose among {list(METRICS)}.")
    try:
        import evaluate
    except ImportError as error:
        raise ImportError("`load_metric` needs evaluate: pip install 'cb-transformers[evaluate]'") from error
    function = globals()[name]

    def info(self: Any) -> Any:
        features = [Features(predictions=first, references=second) for first, second in METRICS[name]]
        return evaluate.MetricInfo(function.__doc__, "", features)

    def compute(self: Any, predictions: Any, references: Any, **settings: Any) -> dict[str, float]:
        return {name: function(list(predictions), list(references), **settings)}

    # `evaluate` names a metric after its class.
    return type(name.title().replace("_", ""), (evaluate.Metric,), {"_info": info, "_compute": compute})(**kwargs)
