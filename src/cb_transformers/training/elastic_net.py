"""Sparse logistic regression, on plain tensors."""

import math
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.utils import logging

from ..models.losses import L1_SHARE

logger = logging.get_logger(f"transformers.{__name__}")


def solve_elastic_net(
    features: Tensor,
    labels: Tensor,
    start: tuple[Tensor, Tensor],
    penalty: float,
    *,
    weights: Tensor | None = None,
    support: Tensor | None = None,
    tolerance: float = 1e-6,
    max_steps: int = 20_000,
) -> tuple[Tensor, Tensor]:
    """Fit a penalised logistic regression by accelerated proximal gradient steps (FISTA, with restarts).

    Args:
        features: `(rows, concepts)`.
        labels: `(rows,)` class indices, or `(rows, classes)` zeros and ones for independent classes.
        start: The `(classes, concepts)` weight and the bias to start from. The bias is not penalised.
        weights: What to multiply the loss of each entry of `labels` by.
        support: `(classes, concepts)`: the weights that may be other than 0.
        tolerance: Stop once no coordinate's proximal gradient is larger.
    """
    if not features.isfinite().all():
        raise ValueError("The model's concepts are not finite, so its head cannot be fitted. Did training diverge?")
    weight, bias = (tensor.detach().double() for tensor in start)
    shares = _shares(labels, weights)

    # Centring and scaling the features only changes coordinates, and makes one step size suit them all.
    mean, scale = features.double().mean(0), features.double().std(0, correction=0).clamp(min=1e-6)
    design = F.pad((features.double() - mean) / scale, (0, 1), value=1.0)
    l1 = F.pad(penalty * L1_SHARE / scale, (0, 1))
    if support is not None:
        l1 = l1.where(F.pad(support, (0, 1), value=True), math.inf)
    l2 = F.pad(penalty * (1 - L1_SHARE) / scale**2, (0, 1))
    gram = design.T @ (design * shares.amax(1, keepdim=True))
    curvature = (0.25 if labels.ndim == 2 else 0.5) * float(torch.linalg.eigvalsh(gram)[-1])

    current = ahead = torch.cat([weight * scale, (bias + weight @ mean)[:, None]], dim=1)
    momentum = 1.0
    for _ in range(max_steps):
        gradient = (_errors(design @ ahead.T, labels) * shares).T @ design
        moved = ahead * curvature - gradient
        previous, current = current, moved.sign() * (moved.abs() - l1).clamp(min=0) / (curvature + l2)
        if (current - ahead).abs().max() * curvature < tolerance:
            break
        if ((ahead - current) * (current - previous)).sum() > 0:
            momentum = 1.0
        previous_momentum, momentum = momentum, (1 + math.sqrt(1 + 4 * momentum**2)) / 2
        ahead = current + (previous_momentum - 1) / momentum * (current - previous)
    else:
        logger.warning(f"The head's fit stopped after {max_steps} steps, short of its tolerance.")
    weight = current[:, :-1] / scale
    return weight, current[:, -1] - weight @ mean


def solve_with_limits(
    features: Tensor,
    labels: Tensor,
    start: tuple[Tensor, Tensor],
    penalty: float,
    limits: Sequence[int],
    weights: Tensor | None = None,
) -> dict[int, tuple[Tensor, Tensor]]:
    """For each of `limits`, the same fit with at most that many weights for each class.

    If the penalty alone leaves too many, each class in turn takes the feature that its errors follow most closely,
    and all are fitted again. Raising the penalty instead would also shrink the weights that stay.
    """
    if not limits:
        return {}
    weight, bias = solve_elastic_net(features, labels, start, penalty, weights=weights)
    heads = {limit: (weight, bias) for limit in limits if (weight.count_nonzero(1) <= limit).all()}
    features, shares = features.double(), _shares(labels, weights)
    centred = features - features.mean(0)
    support, weight = torch.zeros_like(weight, dtype=torch.bool), torch.zeros_like(weight)
    solve = partial(solve_elastic_net, features, labels, penalty=penalty, weights=weights, support=support)
    for size in range(1, max(set(limits) - set(heads), default=0) + 1):
        weight, bias = solve((weight, bias), tolerance=1e-4)
        slopes = ((_errors(features @ weight.T + bias, labels) * shares).T @ centred).abs() - penalty * L1_SHARE
        gains = slopes / centred.std(0, correction=0).clamp(min=1e-6)
        support.scatter_(1, gains.masked_fill(support, -math.inf).argmax(1, keepdim=True), True)
        if size in limits:
            heads[size] = solve((weight, bias))
    return heads


def _shares(labels: Tensor, weights: Tensor | None) -> Tensor:
    """Each label's share of the mean loss, with a row per text."""
    return (torch.ones_like(labels) if weights is None else weights).double().view(len(labels), -1) / labels.numel()


def _errors(logits: Tensor, labels: Tensor) -> Tensor:
    """The cross-entropy's gradient in `logits`."""
    if labels.ndim == 2:
        return logits.sigmoid() - labels
    return logits.softmax(-1) - F.one_hot(labels, logits.shape[1])
