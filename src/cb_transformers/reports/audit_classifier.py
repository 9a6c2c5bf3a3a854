"""A classifier's figures that need no concept labels, and the controls that are fitted on training rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from datasets import Dataset
from numpy.typing import NDArray
from torch import Tensor

from ..concepts import ConceptSet
from ..fitting.sparse_head import DEFAULT_PENALTY, solve_elastic_net, solve_with_limits
from ..fitting.statistics import floored_std
from ..labeling.statements import restates_a_class
from ..pretrained import ConceptClassifier
from .audit import Audit, exact, resampled, share
from .decisions import Reading
from .metrics import calibration_bins, calibration_error, concept_consistency, concepts_needed, known_mean, macro_f1
from .pages import Plot
from .probes import fit_probe, with_own_bottleneck

DEAD = 0.1
DUPLICATE_AT = 0.95
# Comparing all pairs of more concepts would take gigabytes.
MOST_COMPARED = 5000

LIMITS = (5, 10, 30)
CONTROLS = (
    "probe_accuracy",
    *(f"accuracy_at_{limit}_per_class" for limit in LIMITS),
    "random_concept_accuracy",
    "removed_concept_recovery",
)
RECOVERY_RIDGE = 1e-3
NONE_NAMED = "No decision was named."


@dataclass
class Rows:
    """Labeled rows, as a classifier reads them. `labels` are indices, or zeros and ones for a multi-label model."""

    model: ConceptClassifier
    data: Dataset
    column: str
    labels: Tensor
    reading: Reading

    @cached_property
    def concepts(self) -> NDArray[np.float32]:
        return self.reading.concepts.cpu().numpy()

    @cached_property
    def strengths(self) -> NDArray[np.float32]:
        """What ranks the rows by a concept, also those in which it is absent."""
        logits = self.reading.concept_logits
        return self.concepts if logits is None else logits.cpu().numpy()

    @cached_property
    def groups(self) -> NDArray[np.int64]:
        """Each row's class, or its set of classes, as a number."""
        return np.unique(self.labels.numpy(), axis=0, return_inverse=True)[1].ravel()

    @cached_property
    def named(self) -> NDArray[np.bool_]:
        return self.reading.decided(self.model.bottleneck)[1].cpu().numpy()

    def logits(self) -> Tensor:
        return self.reading.decided(self.model.bottleneck)[0].cpu()

    def head_logits(self, concepts: Tensor) -> Tensor:
        """As if the concepts decided every row."""
        head = self.model.bottleneck.head
        return head(concepts.to(head.weight)).detach().cpu()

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
    if not rows.named.all():
        named = share(rows.hits(logits)[rows.named])
        audit.add("named_accuracy", named, f"Of the named decisions, {named[0]:.1%} are right.", if_nan=NONE_NAMED)
    f1 = resampled(macro_f1, predicted, truth)
    audit.add("macro_f1", f1, f"With every class counting the same, its F1 is {f1[0]:.3f}.")

    probabilities = (logits.sigmoid() if config.multi_label else logits.softmax(-1)).numpy()
    error = resampled(calibration_error, probabilities, truth)
    audit.add("calibration_error", error, f"Its confidence is off by {100 * error[0]:.1f} points on average.")
    _, confidence, right = calibration_bins(probabilities, truth)
    lines = {"the model": list(zip(confidence, right, strict=True)), "ideal": [(confidence[0],) * 2, (1.0, 1.0)]}
    audit.plots.append(Plot("Calibration", "confidence", "share right", lines))

    weight = rows.model.bottleneck.head.weight.detach().cpu().numpy()
    counts = concepts_needed(weight[logits.argmax(1).numpy()] * rows.concepts)[rows.named]
    needed = resampled(np.mean, counts, bounds=(0, math.inf)) if len(counts) else exact(math.nan)
    sentence = f"On average, {needed[0]:.1f} concepts make up 95% of a named decision."
    audit.add("concepts_needed", needed, sentence, if_nan=NONE_NAMED)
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


def measure_concepts(audit: Audit, rows: Rows, active_above: float) -> None:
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
        (varying[row], varying[int(each.argmax())])
        for row, each in enumerate(correlations)
        if each.max() > DUPLICATE_AT
    ]
    notes += [(names[later], f"moves with “{names[earlier]}”") for later, earlier in twins]
    sentence = f"{len(twins)} concepts correlate above {DUPLICATE_AT} with an earlier one, so they add little."
    audit.add("duplicate_concepts", exact(len(twins)), sentence)

    classes, descriptions = model.config.class_names, concepts.descriptions
    restating = [concepts.names[index] for index in kept if restates_a_class(descriptions[index], classes)]
    notes += [(name, "restates a class") for name in restating]
    sentence = f"{len(restating)} concepts only restate the name of a class, which explains nothing."
    audit.add("class_name_concepts", exact(len(restating)), sentence)
    audit.tables["concepts_to_check"] = [{"concept": name, "why": why} for name, why in notes]

    active, states = values > active_above, rows.reading.states.cpu().numpy()
    consistency = resampled(concept_consistency, active, states, bounds=(-1, 1))
    sentence = (
        f"Two rows that share a concept have a mean cosine of {consistency[0]:.2f}. Concepts that merely follow the "
        "classes score well here too."
    )
    audit.add("consistency", consistency, sentence, if_nan="No concept is active in two rows.")


def measure_controls(audit: Audit, test: Rows, train: Rows, random_logits: Tensor) -> None:
    """`random_logits` are those that a model with random concepts gives the `test` rows."""
    config = test.model.config
    targets = train.labels if config.multi_label else F.one_hot(train.labels, config.num_labels)
    probe = fit_probe(train.reading.states, targets, exclusive=not config.multi_label)
    probed = share(test.hits(probe(test.reading.states), own_head=False))
    audit.add(
        "probe_accuracy", probed, f"A linear probe on the same backbone, with no concepts, gets {probed[0]:.1%}."
    )

    _measure_sparsity(audit, test, train)
    control = share(test.hits(random_logits, own_head=False))
    sentence = (
        f"As many random directions, in place of the concepts, get {control[0]:.1%}. The closer that is to the "
        "model, the less its accuracy says for the names."
    )
    audit.add("random_concept_accuracy", control, sentence)


def _measure_sparsity(audit: Audit, test: Rows, train: Rows) -> None:
    head = test.model.bottleneck.head
    start = (head.weight.detach().cpu(), head.bias.detach().cpu())
    most = int(start[0].count_nonzero(1).max())
    due = [limit for limit in LIMITS if limit < most]
    heads = solve_with_limits(train.reading.concepts.cpu(), train.labels, start, DEFAULT_PENALTY, due)
    hits = test.hits(test.head_logits(test.reading.concepts))
    points = [(float(most), float(hits.mean()))]
    for limit in LIMITS:
        if limit in due:
            accuracy = share(test.hits(F.linear(test.reading.concepts.cpu().double(), *heads[limit]), own_head=False))
            sentence = f"Deciding every row, a head with at most {limit} concepts per class gets {accuracy[0]:.1%}."
            points.append((limit, accuracy[0]))
        else:
            accuracy = share(hits)
            sentence = f"No class has more than {limit} concepts. Deciding every row, they get {accuracy[0]:.1%}."
        audit.add(f"accuracy_at_{limit}_per_class", accuracy, sentence)
    if due:
        audit.plots.append(Plot("Sparsity", "concepts per class", "accuracy", {"accuracy": sorted(points)}))


def random_direction_logits(test: Rows, train: Rows, seed: int) -> Tensor:
    config, states = test.model.config, train.reading.states.cpu()
    directions = torch.randn(config.num_concepts, states.shape[1], generator=torch.Generator().manual_seed(seed))
    directions = directions[test.model.bottleneck.kept.cpu() > 0] / floored_std(states.var(0, correction=0))
    known, new = (F.linear(each - states.mean(0), directions) for each in (states, test.reading.states.cpu()))
    known, new = ((each / floored_std(known.var(0, correction=0))).sigmoid() for each in (known, new))
    start = (torch.zeros(config.num_labels, len(directions)), torch.zeros(config.num_labels))
    return F.linear(new.double(), *solve_elastic_net(known, train.labels, start, DEFAULT_PENALTY))


def measure_recovery(audit: Audit, test: Rows, train: Rows, read_again: Callable[[Any, Reading], Tensor]) -> None:
    """Regress each removed concept, or without any each concept in turn, on the others.

    Args:
        read_again: Gives the concepts that another bottleneck finds in a reading.
    """
    model = test.model
    kept, restored = model.bottleneck.kept.cpu().numpy() > 0, with_own_bottleneck(model)
    if len(kept) > MOST_COMPARED:
        return audit.skip(f"The model has more than {MOST_COMPARED:,} concepts.", "removed_concept_recovery")
    restored.restore_concepts()

    def whole(rows: Rows) -> NDArray[np.float64]:
        return read_again(restored.bottleneck, rows.reading).detach().cpu().double().numpy()

    mean, std = train.concepts.mean(0), train.concepts.std(0).clip(min=1e-6)
    known, new = (((rows.concepts - mean) / std)[:, kept].astype(float) for rows in (train, test))
    precision = np.linalg.inv(known.T @ known / len(known) + RECOVERY_RIDGE * np.eye(known.shape[1]))
    if kept.all():
        targets, errors, which = new, new @ precision / precision.diagonal(), "a concept, were it removed,"
        targets, errors = (each[:, known.std(0) > 0.5] for each in (targets, errors))
    else:
        past, targets, which = whole(train)[:, ~kept], whole(test)[:, ~kept], "a removed concept"
        errors = targets - past.mean(0) - new @ precision @ known.T @ (past - past.mean(0)) / len(known)

    def explained(targets: NDArray[np.float64], errors: NDArray[np.float64]) -> float:
        variance = np.where(targets.var(0) > 1e-12, targets.var(0), np.nan)
        return known_mean((1 - np.square(errors).mean(0) / variance).clip(min=0))

    recovery = resampled(explained, targets, errors)
    sentence = (
        f"On average, {recovery[0]:.0%} of the variance of {which} can be read from the others. That far they can "
        "stand in for it."
    )
    audit.add("removed_concept_recovery", recovery, sentence)
