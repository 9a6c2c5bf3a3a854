"""How well a model's concepts agree with labels that took no part in its training."""

from typing import Any

import numpy as np
import torch
from datasets import Dataset
from numpy.typing import NDArray

import cb_transformers as cbt

JUDGE = "facebook/bart-large-mnli"
JUDGED_PAIRS = 2000


def human_labels(data: Dataset, names: list[str]) -> NDArray[np.float64]:
    """CEBaB's majority labels for concepts named "aspect polarity". "unknown" counts as absent."""
    labels = np.full((len(data), len(names)), np.nan)
    for column, name in enumerate(names):
        aspect, _, polarity = name.partition(" ")
        if aspect in ("food", "service", "ambiance", "noise"):
            labels[:, column] = [
                np.nan if vote in (None, "no majority") else vote == polarity for vote in data[aspect]
            ]
    return labels


def judged_labels(data: Dataset, descriptions: list[str], max_length: int) -> NDArray[np.float64]:
    """A stronger entailment model's labels for a uniform sample of pairs."""
    wanted = np.random.default_rng(0).permutation(len(data) * len(descriptions)) < JUDGED_PAIRS
    judge = cbt.EntailmentScorer(JUDGE, max_length=max_length, batch_size=16)
    return judge.score(list(data["text"]), descriptions, wanted.reshape(len(data), -1)).round()


@torch.no_grad()
def read_concepts(model: Any, texts: list[str]) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Each text's concepts and class."""
    order, outputs = np.argsort([len(text) for text in texts]), []
    for rows in np.array_split(order, len(texts) // 32 + 1):
        batch = model.processing_class(
            [texts[row] for row in rows], padding=True, truncation=True, return_tensors="pt"
        )
        outputs.append(model(**batch.to(model.device)))
    concepts, logits = (torch.cat([out[name] for out in outputs]).cpu().numpy() for name in ("concepts", "logits"))
    return concepts[np.argsort(order)], logits.argmax(1)[np.argsort(order)]


def auc_cells(activations: NDArray, labels: NDArray, classes: NDArray) -> list[str]:
    """The AUC over all rows and within a class, each with a 95% bootstrap interval over rows."""
    cells, generator = [], np.random.default_rng(0)
    for groups in (np.zeros_like(classes), classes):
        draws = (generator.integers(len(classes), size=len(classes)) for _ in range(200))
        low, high = np.percentile([cbt.concept_auc(activations[i], labels[i], groups[i]) for i in draws], [2.5, 97.5])
        cells.append(f"{cbt.concept_auc(activations, labels, groups):.3f} ({low:.3f} to {high:.3f})")
    return cells
