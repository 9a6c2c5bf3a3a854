"""A classifier's figures that need neither training rows nor concept labels."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from ... import metrics
from ...concepts.concept_set import ConceptSet
from ...concepts.statements import restates_a_class
from ...training.classifier_rows import with_classes
from ...training.rows import column_tensor
from ..pages import Plot
from ..reading import Reading, read_rows, reads_pictures
from .figures import Audit, exact, resampled, share

ACTIVE = 0.5
DEAD = 0.1
DUPLICATE = 0.95
# Comparing all pairs of more concepts would take gigabytes.
MOST_COMPARED = 5000


@dataclass
class Rows:
    """Labelled rows, as a classifier reads them. `labels` are indices, or zeros and ones for a multi-label model."""

    model: PreTrainedModel
    data: Dataset
    column: str
    labels: Tensor
    reading: Reading

    @classmethod
    def read(cls, model: PreTrainedModel, data: Dataset, column: str, label_column: str, tokenizer: Any) -> "Rows":
        rows = with_classes(Dataset.from_dict({"row": range(len(data))}), data, model.config, label_column)
        return cls(model, data, column, column_tensor(rows, "labels"), read_rows(model, data, column, tokenizer))

    @cached_property
    def concepts(self) -> NDArray[np.float32]:
        return self.reading.concepts.cpu().numpy()

    @cached_property
    def groups(self) -> NDArray[np.int64]:
        """Each row's class, or its set of classes, as a number."""
        return np.unique(self.labels.numpy(), axis=0, return_inverse=True)[1].ravel()

    def logits(self, concepts: Tensor | None = None) -> Tensor:
        head = self.model.bottleneck.head
        return head((self.reading.concepts if concepts is None else concepts).to(head.weight)).detach().cpu()

    def decisions(self, logits: Tensor, own_head: bool = True) -> Tensor:
        if not self.model.config.multi_label:
            return logits.argmax(1)
        return logits.sigmoid() > (self.model.bottleneck.thresholds.cpu() if own_head else 0.5)

    def hits(self, logits: Tensor, own_head: bool = True) -> NDArray[np.bool_]:
        return (self.decisions(logits, own_head) == self.labels).view(len(logits), -1).all(1).numpy()


def measure_decisions(audit: Audit, rows: Rows) -> None:
    config, logits = rows.model.config, rows.logits()
    predicted, truth = rows.decisions(logits).numpy(), rows.labels.numpy()
    accuracy = share(rows.hits(logits))
    audit.add("accuracy", accuracy, f"The model gets {accuracy[0]:.1%} of the rows right.")
    f1 = resampled(metrics.macro_f1, predicted, truth)
    audit.add("macro_f1", f1, f"With every class counting the same, its F1 is {f1[0]:.3f}.")

    probabilities = (logits.sigmoid() if config.multi_label else logits.softmax(-1)).numpy()
    error = resampled(metrics.calibration_error, probabilities, truth)
    audit.add("calibration_error", error, f"Its confidence is off by {100 * error[0]:.1f} points on average.")
    _, confidence, right = metrics.calibration_bins(probabilities, truth)
    lines = {"the model": list(zip(confidence, right, strict=True)), "ideal": [(confidence[0],) * 2, (1.0, 1.0)]}
    audit.plots.append(Plot("Calibration", "confidence", "share right", lines))

    weight = rows.model.bottleneck.head.weight.detach().cpu().numpy()
    counts = metrics.concepts_needed(weight[logits.argmax(1).numpy()] * rows.concepts)
    needed = resampled(np.mean, counts, bounds=(0, math.inf))
    audit.add("concepts_needed", needed, f"On average, {needed[0]:.1f} concepts make up 95% of a decision.")
    audit.tables["confusions"] = _confusions(predicted, truth, config.class_names)


def _confusions(predicted: NDArray[Any], truth: NDArray[Any], names: list[str]) -> list[dict[str, Any]]:
    """The confusion matrix's cells that are not empty, the commonest errors first."""
    if truth.ndim == 2:
        counts = zip(names, (predicted < truth).sum(0).tolist(), (predicted > truth).sum(0).tolist(), strict=True)
        records = [{"label": name, "missed": missed, "wrongly_given": wrong} for name, missed, wrong in counts]
        return sorted(records, key=lambda record: -record["missed"] - record["wrongly_given"])
    pairs, sizes = np.unique(np.column_stack([truth, predicted]), axis=0, return_counts=True)
    cells = sorted(zip(pairs.tolist(), sizes.tolist(), strict=True), key=lambda c: (c[0][0] == c[0][1], -c[1]))
    return [{"true": names[true], "predicted": names[said], "rows": size} for (true, said), size in cells]


def measure_concepts(audit: Audit, rows: Rows) -> None:
    model, concepts = rows.model, ConceptSet(rows.model.config.concepts)
    kept = np.flatnonzero(model.bottleneck.kept.cpu().numpy())
    names, values = [concepts.names[index] for index in kept], rows.concepts[:, kept]
    notes = []

    is_dead = values.max(0) < DEAD
    notes += [(names[index], "dead") for index in np.flatnonzero(is_dead)]
    sentence = f"{is_dead.sum()} of {len(kept)} concepts stay under {DEAD} in all of these rows."
    audit.add("dead_concepts", exact(int(is_dead.sum())), sentence)

    varying = np.flatnonzero(~is_dead & (values.std(0) > 1e-6))[:MOST_COMPARED]
    correlations = torch.from_numpy(values[:, varying].T).corrcoef().view(len(varying), len(varying)).tril(-1)
    twins = [
        (varying[row], varying[int(each.argmax())]) for row, each in enumerate(correlations) if each.max() > DUPLICATE
    ]
    notes += [(names[later], f"moves with “{names[earlier]}”") for later, earlier in twins]
    sentence = (
        f"{len(twins)} concepts correlate above {DUPLICATE} with an earlier one, and so say little of their own."
    )
    audit.add("duplicate_concepts", exact(len(twins)), sentence)

    classes, descriptions = model.config.class_names, concepts.descriptions
    restating = [concepts.names[index] for index in kept if restates_a_class(descriptions[index], classes)]
    notes += [(name, "restates a class") for name in restating]
    sentence = f"{len(restating)} concepts only restate the name of a class, which explains nothing."
    audit.add("class_name_concepts", exact(len(restating)), sentence)
    audit.tables["concepts_to_check"] = [{"concept": name, "why": why} for name, why in notes]

    is_sparse = reads_pictures(model) and model.config.recipe == "default"
    active, states = values > (0 if is_sparse else ACTIVE), rows.reading.states.cpu().numpy()
    consistency = resampled(metrics.concept_consistency, active, states, bounds=(-1, 1))
    sentence = (
        f"Two rows that share a concept have a mean cosine of {consistency[0]:.2f}. Concepts that merely follow the "
        "classes score well here too."
    )
    audit.add("consistency", consistency, sentence, if_nan="No concept is active in two rows.")
