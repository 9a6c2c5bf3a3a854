"""A classifier's controls, which are fitted on training rows."""

import sys
import tempfile
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from datasets import Dataset
from numpy.typing import NDArray
from torch import Tensor

from ...metrics import known_mean
from ...training.arguments import CBTrainingArguments
from ...training.elastic_net import solve_elastic_net, solve_with_limits
from ...training.picture_rows import EMBEDS
from ...training.schedule import device_settings
from ...training.sparse_head import DEFAULT_PENALTY
from ...training.statistics import floored_std
from ...training.trainer import CBTrainer
from ..pages import Plot
from ..reading import read_embeddings, reads_pictures
from .classifier import MOST_COMPARED, Rows
from .figures import Audit, resampled, share
from .probes import fit_probe, with_own_bottleneck

LIMITS = (5, 10, 30)
CONTROLS = (
    "probe_accuracy",
    *(f"accuracy_at_{limit}_per_class" for limit in LIMITS),
    "random_concept_accuracy",
    "removed_concept_recovery",
)
RIDGE = 1e-3


def measure_controls(audit: Audit, test: Rows, train: Rows, seed: int) -> None:
    config = test.model.config
    targets = train.labels if config.multi_label else F.one_hot(train.labels, config.num_labels)
    probe = fit_probe(train.reading.states, targets, exclusive=not config.multi_label)
    probed = share(test.hits(probe(test.reading.states), own_head=False))
    audit.add(
        "probe_accuracy", probed, f"A linear probe on the same backbone, with no concepts, gets {probed[0]:.1%}."
    )

    _measure_sparsity(audit, test, train)
    logits = (_random_pictures if reads_pictures(test.model) else _random_texts)(test, train, seed)
    control = share(test.hits(logits, own_head=False))
    sentence = (
        f"As many random directions, in place of the concepts, get {control[0]:.1%}. The closer that is to the "
        "model, the less its accuracy says for the names."
    )
    audit.add("random_concept_accuracy", control, sentence)
    _measure_recovery(audit, test, train)


def _measure_sparsity(audit: Audit, test: Rows, train: Rows) -> None:
    head = test.model.bottleneck.head
    start = (head.weight.detach().cpu(), head.bias.detach().cpu())
    most = int(start[0].count_nonzero(1).max())
    due = [limit for limit in LIMITS if limit < most]
    heads = solve_with_limits(train.reading.concepts.cpu(), train.labels, start, DEFAULT_PENALTY, due)
    points = [(float(most), float(test.hits(test.logits()).mean()))]
    for limit in LIMITS:
        if limit in due:
            accuracy = share(test.hits(F.linear(test.reading.concepts.cpu().double(), *heads[limit]), own_head=False))
            sentence = f"A head with at most {limit} concepts per class gets {accuracy[0]:.1%}."
            points.append((limit, accuracy[0]))
        else:
            accuracy, sentence = (
                share(test.hits(test.logits())),
                f"No class depends on more than {limit} concepts now.",
            )
        audit.add(f"accuracy_at_{limit}_per_class", accuracy, sentence)
    if due:
        audit.plots.append(Plot("Sparsity", "concepts per class", "accuracy", {"accuracy": sorted(points)}))


def _random_texts(test: Rows, train: Rows, seed: int) -> Tensor:
    config, states = test.model.config, train.reading.states.cpu()
    directions = torch.randn(config.num_concepts, states.shape[1], generator=torch.Generator().manual_seed(seed))
    directions = directions[test.model.bottleneck.kept.cpu() > 0] / floored_std(states.var(0, correction=0))
    known, new = (F.linear(each - states.mean(0), directions) for each in (states, test.reading.states.cpu()))
    known, new = ((each / floored_std(known.var(0, correction=0))).sigmoid() for each in (known, new))
    start = (torch.zeros(config.num_labels, len(directions)), torch.zeros(config.num_labels))
    return F.linear(new.double(), *solve_elastic_net(known, train.labels, start, DEFAULT_PENALTY))


def _random_pictures(test: Rows, train: Rows, seed: int) -> Tensor:
    """The gate trains again too: it is what can spell out a class in concepts that mean nothing."""
    control = with_own_bottleneck(test.model)
    bottleneck = control.bottleneck
    rows = Dataset.from_dict({EMBEDS: train.reading.states.cpu().numpy(), "labels": train.labels.numpy()})
    with torch.random.fork_rng(), tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        torch.manual_seed(seed)
        control.cb_bottleneck = type(bottleneck)(control.config).to(bottleneck.kept)
        control.bottleneck.reset_parameters()
        control.bottleneck.concept_embeddings.copy_(F.normalize(torch.randn_like(bottleneck.concept_embeddings)))
        settings: dict[str, Any] = device_settings(control.device)
        settings |= {"logging_strategy": "no", "report_to": "none", "seed": seed}
        was_training = test.model.training
        CBTrainer(control, CBTrainingArguments(folder, **settings), train_dataset=rows).train()
        test.model.train(was_training)  # the two share their tower
    return control.bottleneck.head(read_embeddings(control, test.reading.states).concepts).detach().cpu()


def _measure_recovery(audit: Audit, test: Rows, train: Rows) -> None:
    """Regress each removed concept, or without any each concept in turn, on the others."""
    model = test.model
    kept, restored = model.bottleneck.kept.cpu().numpy() > 0, with_own_bottleneck(model)
    if len(kept) > MOST_COMPARED:
        return audit.skip(f"The model has more than {MOST_COMPARED:,} concepts.", "removed_concept_recovery")
    restored.restore_concepts()

    def whole(rows: Rows) -> NDArray[np.float64]:
        if (logits := rows.reading.concept_logits) is not None:
            return restored.bottleneck.activate(logits).cpu().double().numpy()
        return read_embeddings(restored, rows.reading.states).concepts.cpu().double().numpy()

    mean, std = train.concepts.mean(0), train.concepts.std(0).clip(min=1e-6)
    known, new = (((rows.concepts - mean) / std)[:, kept].astype(float) for rows in (train, test))
    precision = np.linalg.inv(known.T @ known / len(known) + RIDGE * np.eye(known.shape[1]))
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
