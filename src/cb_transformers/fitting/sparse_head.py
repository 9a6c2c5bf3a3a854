"""Sparse logistic regression and its thresholds, on plain tensors."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.utils import logging

from ..modeling.losses import L1_SHARE

logger = logging.get_logger(f"transformers.{__name__}")


DEFAULT_PENALTY = 7e-4

# Each step assumes this much of the last one's curvature, and is taken again if it meets more.
EASING = 0.9

# With fewer positives or negatives than this, a fitted threshold is mostly noise.
FEWEST_EXAMPLES = 3


@torch.no_grad()
def fit_sparse_head(
    head: nn.Linear,
    concepts: Tensor,
    labels: Tensor,
    weights: Tensor | None,
    penalty: float,
    limit: int | None,
    signs: Tensor | None = None,
) -> None:
    """Fit `head` in place, with at most `limit` weights for each class."""
    bias = head.bias.cpu()
    settings: dict[str, Any] = {"weights": weights, "signs": signs}
    if signs is not None and labels.ndim == 1:
        # A free bias would make one class the default, which then needs no concept, and so never has a reason.
        bias = labels.bincount(weights, len(bias)).log()
        bias, settings = bias - bias.mean(), settings | {"fixed_bias": True}
    problem = (concepts.cpu(), labels, (head.weight.cpu(), bias), penalty)
    if limit is None:
        weight, bias = solve_elastic_net(*problem, **settings)
    else:
        weight, bias = solve_with_limits(*problem, [limit], **settings)[limit]
    head.weight.copy_(weight.float())
    head.bias.copy_(bias.float())
    if not weight.any():
        logger.warning(
            f"With a penalty of {penalty:g} the head has no weight left, and gives every row the same answer. "
            "The concepts do not tell the classes apart, or the penalty is too high."
        )


def plain_signs(concepts: Tensor, members: Tensor, rivals: bool) -> Tensor:
    """`(classes, concepts)`: 1 where a concept is more active in a class than outside it, and -1 where less.

    Among more than two `rivals` that is 0, so that a class wins by what was found, and not by what the others lack.
    """
    concepts = concepts.cpu().double()
    signs = (members.double().T @ (concepts - concepts.mean(0))).round(decimals=9).sign()
    return signs.clamp(min=0) if rivals and members.shape[1] > 2 else signs


def solve_elastic_net(
    features: Tensor,
    labels: Tensor,
    start: tuple[Tensor, Tensor],
    penalty: float,
    *,
    weights: Tensor | None = None,
    support: Tensor | None = None,
    signs: Tensor | None = None,
    fixed_bias: bool = False,
    tolerance: float = 1e-6,
    max_steps: int = 20_000,
) -> tuple[Tensor, Tensor]:
    """Fit a penalized logistic regression by accelerated proximal gradient steps (FISTA, with restarts).

    The step follows the curvature that it meets, which once most rows are right is far below the worst case.

    Args:
        features: `(rows, concepts)`.
        labels: `(rows,)` class indices, or `(rows, classes)` zeros and ones for independent classes.
        start: The `(classes, concepts)` weight and the bias to start from. The bias is not penalized.
        weights: What to multiply the loss of each entry of `labels` by.
        support: `(classes, concepts)`: the weights that may be other than 0.
        signs: `(classes, concepts)`: the sign that each weight has, unless it is 0.
        fixed_bias: Whether the bias stays as it starts.
        tolerance: Stop once no coordinate's proximal gradient is larger.
    """
    # Centering and scaling the features only changes coordinates, and makes one step size suit them all.
    mean = features.mean(0, dtype=torch.float64).float() * (not fixed_bias)
    design = F.pad(features.float() - mean, (0, 1), value=1.0)
    scale = design.square().mean(0).sqrt().clamp(min=1e-6)
    if not scale.isfinite().all():
        raise ValueError("The model's concepts are not finite, so its head cannot be fitted. Did training diverge?")
    design /= scale
    mean, scale = mean.double(), scale[:-1].double()
    l1 = F.pad(penalty * L1_SHARE / scale, (0, 1))
    if support is not None:
        l1 = l1.where(F.pad(support, (0, 1), value=True), math.inf)
    l2 = F.pad(penalty * (1 - L1_SHARE) / scale**2, (0, 1))

    weight, bias = (tensor.detach().double() for tensor in start)
    errors = _errors(labels, weights, len(weight))
    # The two products with the design take the time, and are in float32. What they are added to is in float64.
    current = ahead = torch.cat([weight * scale, (bias + weight @ mean)[:, None]], dim=1)
    logits = logits_ahead = _logits(design, current)
    momentum = curvature = 1.0
    for _ in range(max_steps):
        errors_ahead = errors(logits_ahead)
        gradient = (errors_ahead.float() @ design).double()
        gradient[:, -1] *= not fixed_bias
        curvature *= EASING
        while True:
            moved = ahead * curvature - gradient
            tried = moved.sign() * (moved.abs() - l1).clamp(min=0) / (curvature + l2)
            if signs is not None:
                tried[:, :-1] *= tried[:, :-1] * signs > 0
            step = tried - ahead
            change = _logits(design, step)
            logits_tried = logits_ahead + change
            if not ((errors(logits_tried) - errors_ahead) * change).sum() > curvature * step.square().sum():
                break
            curvature *= 2
        if step.abs().max() * curvature < tolerance:
            break
        if (step * (tried - current)).sum() < 0:
            momentum = 1.0
        previous_momentum, momentum = momentum, (1 + math.sqrt(1 + 4 * momentum**2)) / 2
        reach = 1 + (previous_momentum - 1) / momentum
        ahead, logits_ahead = current.lerp(tried, reach), logits.lerp(logits_tried, reach)
        current, logits = tried, logits_tried
    else:
        logger.warning(f"The head's fit stopped after {max_steps} steps, short of its tolerance.")
    weight = tried[:, :-1] / scale
    return weight, tried[:, -1] - weight @ mean


def solve_with_limits(
    features: Tensor,
    labels: Tensor,
    start: tuple[Tensor, Tensor],
    penalty: float,
    limits: Sequence[int],
    weights: Tensor | None = None,
    signs: Tensor | None = None,
    fixed_bias: bool = False,
) -> dict[int, tuple[Tensor, Tensor]]:
    """For each of `limits`, the same fit with at most that many weights for each class.

    If the penalty alone leaves too many, each class in turn takes the feature that its errors follow most closely,
    and all are fitted again. Raising the penalty instead would also shrink the weights that stay.
    """
    if not limits:
        return {}
    solve = partial(solve_elastic_net, features, labels, penalty=penalty, weights=weights)
    solve = partial(solve, signs=signs, fixed_bias=fixed_bias)
    weight, bias = solve(start)
    heads = {limit: (weight, bias) for limit in limits if (weight.count_nonzero(1) <= limit).all()}
    errors, precise = _errors(labels, weights, len(weight)), features.double()
    centered = precise - precise.mean(0) * (not fixed_bias)
    support, weight = torch.zeros_like(weight, dtype=torch.bool), torch.zeros_like(weight)
    solve = partial(solve, support=support)
    for size in range(1, max(set(limits) - set(heads), default=0) + 1):
        weight, bias = solve((weight, bias), tolerance=1e-4)
        slopes = errors(weight @ precise.T + bias[:, None]) @ centered
        slopes = (slopes.abs() if signs is None else -slopes * signs) - penalty * L1_SHARE
        gains = slopes / centered.std(0, correction=0).clamp(min=1e-6)
        support.scatter_(1, gains.masked_fill(support, -math.inf).argmax(1, keepdim=True), True)
        if size in limits:
            heads[size] = solve((weight, bias))
    return heads


def _logits(design: Tensor, weight: Tensor) -> Tensor:
    return (design @ weight.float().T).T.contiguous().double()


def _errors(labels: Tensor, weights: Tensor | None, classes: int) -> Callable[[Tensor], Tensor]:
    """The gradient of the mean cross-entropy in `(classes, rows)` logits, a layout in which a softmax is quick."""
    shares = (torch.ones_like(labels) if weights is None else weights).double() / labels.numel()
    shares = shares.view(len(labels), -1).T.contiguous()
    targets = (labels if labels.ndim == 2 else F.one_hot(labels, classes)).T.contiguous().double()
    return lambda logits: (logits.sigmoid() if labels.ndim == 2 else logits.softmax(0)).sub_(targets).mul_(shares)


def best_thresholds(probabilities: Tensor, labels: Tensor) -> Tensor:
    """For `(rows, labels)` inputs, each label's threshold of highest F1, half way between two rows; else 0.5."""
    ranked, order = probabilities.double().sort(0, descending=True)
    positives = labels.sum(0)
    f1 = 2 * labels.gather(0, order).cumsum(0) / (torch.arange(1, len(labels) + 1)[:, None] + positives)
    below = torch.cat([ranked[1:], torch.zeros_like(ranked[:1])])
    best = f1.masked_fill(ranked == below, -1).argmax(0, keepdim=True)
    enough = torch.minimum(positives, len(labels) - positives) >= FEWEST_EXAMPLES
    return torch.where(enough, ((ranked + below) / 2).gather(0, best)[0], 0.5)
