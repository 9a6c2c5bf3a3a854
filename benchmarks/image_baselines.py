"""The methods that VIRAL is compared with, on `(training, held-out)` pairs of features."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cb_transformers.fitting.sparse_head import DEFAULT_PENALTY, solve_elastic_net
from cb_transformers.tasks.image_recipes import FEWEST_EPOCHS, FEWEST_STEPS, IMAGE_BATCH_SIZE

from .plain import logistic_regression

Pair = tuple[Tensor, Tensor]
CDM_PRIOR, CDM_TEMPERATURE, CDM_WEIGHT = 1e-4, 0.1, 1e-4
CDM_SEARCH_STEPS = 7


class Answer(NamedTuple):
    """The held-out images' classes, the concepts shown for each, and how many the head reads if that is more."""

    classes: Tensor
    shown: Tensor | None = None
    read: int | None = None
    named: Tensor | None = None


def standardized(pair: Pair) -> Pair:
    mean, std = pair[0].mean(0), pair[0].std(0).clamp(min=1e-6)
    return (pair[0] - mean) / std, (pair[1] - mean) / std


def top(scores: Tensor, count: int) -> Tensor:
    return torch.zeros_like(scores, dtype=torch.bool).scatter(1, scores.topk(count).indices, True)


def probe(features: Pair, labels: Tensor) -> Answer:
    """Logistic regression, with its penalty chosen by cross-validation."""
    train, held_out = standardized(features)
    regression = logistic_regression(np.logspace(-3, 1, 5))
    return Answer(torch.tensor(regression.fit(train.numpy(), labels.numpy()).predict(held_out.numpy())))


def most_similar(similarities: Pair, labels: Tensor, count: int) -> Answer:
    train, held_out = (each * top(each, count) for each in similarities)
    return Answer(probe((train, held_out), labels).classes, top(similarities[1], count))


def label_free(features: Pair, similarities: Tensor, labels: Tensor, count: int) -> Answer:
    """Oikarinen et al. (2023): a linear map trained on each concept's cubed cosine, then an elastic-net head."""
    features = standardized(features)
    layer = nn.Linear(features[0].shape[1], similarities.shape[1], bias=False)

    def cubed(values: Tensor) -> Tensor:
        return F.normalize((values - values.mean(0)) ** 3, dim=0)

    def loss(rows: Tensor) -> Tensor:
        return -(cubed(layer(features[0][rows])) * cubed(similarities[rows])).sum(0).mean()

    _descend(layer.parameters(), loss, len(labels), 1e-3, batch_size=512, steps=300)
    with torch.no_grad():
        train, held_out = standardized((layer(features[0]), layer(features[1])))
    classes = int(labels.max()) + 1
    start = torch.zeros(classes, train.shape[1]), torch.zeros(classes)
    weight, bias = solve_elastic_net(train, labels, start, DEFAULT_PENALTY)
    return Answer(F.linear(held_out, weight.float(), bias.float()).argmax(1), top(held_out, count), train.shape[1])


def cdm(embeds: Pair, similarities: Pair, labels: Tensor, count: int | None = None) -> Answer:
    """Panousis et al. (2023). With `count`, the KL term's weight is searched for that many concepts per image."""
    embeds, similarities = standardized(embeds), standardized(similarities)
    if count is None:
        return _cdm(embeds, similarities, labels, CDM_WEIGHT)[1]
    low, high, tried = math.log(CDM_WEIGHT), 0.0, []
    for _ in range(CDM_SEARCH_STEPS):
        middle = (low + high) / 2
        tried.append(_cdm(embeds, similarities, labels, math.exp(middle)))
        low, high = (middle, high) if tried[-1][0] > count else (low, middle)
    return min(tried, key=lambda trial: abs(trial[0] - count))[1]


def _cdm(embeds: Pair, similarities: Pair, labels: Tensor, weight: float) -> tuple[float, Answer]:
    """The concepts per held-out image, and the answer. At inference a gate is open if it is more likely so."""
    width, concepts = embeds[0].shape[1], similarities[0].shape[1]
    gate, head = nn.Linear(width, concepts), nn.Linear(concepts, int(labels.max()) + 1)

    def loss(rows: Tensor) -> Tensor:
        logits = gate(embeds[0][rows] / width**0.5)
        gates = ((logits + torch.rand_like(logits).logit(1e-6)) / CDM_TEMPERATURE).sigmoid()
        on, off = F.logsigmoid(logits), F.logsigmoid(-logits)
        divergence = on.exp() * (on - math.log(CDM_PRIOR)) + off.exp() * (off - math.log(1 - CDM_PRIOR))
        return F.cross_entropy(head(gates * similarities[0][rows]), labels[rows]) + weight * divergence.sum(1).mean()

    steps = max(FEWEST_STEPS, FEWEST_EPOCHS * len(labels) // IMAGE_BATCH_SIZE)
    groups = [{"params": gate.parameters(), "lr": 0.1}, {"params": head.parameters()}]
    _descend(groups, loss, len(labels), 1e-2, IMAGE_BATCH_SIZE, steps)
    with torch.no_grad():
        shown = gate(embeds[1] / width**0.5) > 0
        return float(shown.sum(1).float().mean()), Answer(head(shown * similarities[1]).argmax(1), shown)


def _descend(
    parameters: Iterable, loss: Callable[[Tensor], Tensor], rows: int, rate: float, batch_size: int, steps: int
) -> None:
    optimizer = torch.optim.Adam(parameters, lr=rate, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(torch.randperm(rows)[:batch_size]).backward()
        optimizer.step()
        schedule.step()
