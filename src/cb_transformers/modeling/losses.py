"""The loss terms, as functions of plain tensors."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

L1_SHARE = 0.99
# The most logits at once. The head is read again for each chunk, so a GPU needs larger ones to stay busy.
CPU_LOGITS, DEVICE_LOGITS = 2**24, 2**27


def known_targets(concept_labels: Tensor, exclusive: bool) -> tuple[Tensor, Tensor]:
    """Split `(batch, concepts)` labels into targets without NaN and a mask of those that are known.

    Where concepts exclude each other, a row is known as a whole or not at all: it is when its labels are complete
    and not all zero, or when those given already add up to 1. Its targets are then scaled to add up to 1.
    """
    known, targets = ~concept_labels.isnan(), concept_labels.nan_to_num(0.0)
    if not exclusive:
        return targets, known
    total = targets.sum(-1, keepdim=True)
    row_known = (total >= 1) | (known.all(-1, keepdim=True) & (total > 0))
    return torch.where(row_known, targets / total, 0.0), row_known.expand_as(known)


def concept_loss(logits: Tensor, concept_labels: Tensor, exclusive: bool, token_mask: Tensor | None = None) -> Tensor:
    """The mean cross-entropy of `logits` against the known labels, or 0 if none is known.

    It is categorical and averaged over rows where concepts exclude each other; otherwise it is binary and averaged
    over labels. With a `(batch, tokens)` mask, `logits` has a token dimension and each row's tokens are averaged
    first, so a long text counts as much as a short one.
    """
    targets, known = known_targets(concept_labels.to(logits), exclusive)
    if token_mask is not None:
        targets = targets[:, None].expand_as(logits)
    if exclusive:
        losses = -targets * logits.log_softmax(-1) * logits.shape[-1]  # undoes the mean over concepts below
    else:
        losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    if token_mask is not None:
        losses = masked_mean(losses, token_mask)
    return (losses * known).sum() / known.sum().clamp(min=1)


def negative_entropy(logits: Tensor, exclusive: bool) -> Tensor:
    """The mean of `sum(p * log p)` over rows, and over concepts too unless they exclude each other.

    It is lowest, at `-log(choices)`, when the guess is uniform.
    """
    log_p = logits.log_softmax(-1) if exclusive else F.logsigmoid(torch.stack([logits, -logits], dim=-1))
    return (log_p.exp() * log_p).sum(-1).mean()


def elastic_net(weight: Tensor) -> Tensor:
    """`sum(0.99 * |w| + 0.01 / 2 * w^2)` (Zou and Hastie, 2005), with CB-LLM's share of L1."""
    return (L1_SHARE * weight.abs() + (1 - L1_SHARE) / 2 * weight.square()).sum()


def classification_loss(
    logits: Tensor,
    labels: Tensor,
    multi_label: bool,
    num_items_in_batch: Tensor | int | None = None,
    weights: Tensor | None = None,
) -> Tensor:
    """The cross-entropy, binary if `multi_label`, averaged over `labels` or over `num_items_in_batch` of them.

    `weights` has the shape of `labels`, and multiplies each one's loss.
    """
    labels = labels.to(logits.device)
    if multi_label:
        losses = F.binary_cross_entropy_with_logits(logits, labels.to(logits), reduction="none") * (labels != -100)
    else:
        losses = F.cross_entropy(logits, labels.view(-1), reduction="none")
    total = (losses if weights is None else losses * weights.to(losses).view_as(losses)).sum()
    count = (labels != -100).sum() if num_items_in_batch is None else num_items_in_batch
    return total / torch.as_tensor(count, device=total.device).clamp(min=1)


def squared_loss(values: Tensor, targets: Tensor, count: Tensor | int | None, weights: Tensor | None) -> Tensor:
    """The squared error, averaged over the `targets` that are not NaN, or over `count` of them."""
    known = ~targets.isnan()
    losses = (values - targets.nan_to_num()).square() * known
    total = (losses if weights is None else losses * weights.to(losses)).sum()
    return total / torch.as_tensor(known.sum() if count is None else count, device=total.device).clamp(min=1)


def masked_mean(values: Tensor, token_mask: Tensor) -> Tensor:
    """The mean of `(batch, tokens, width)` values over the tokens in the mask, or 0 for a row with none."""
    mask = token_mask.to(values.device, torch.bool)[..., None]
    return torch.where(mask, values, 0.0).sum(1) / mask.sum(1).clamp(min=1)


def token_loss(
    states: Tensor,
    labels: Tensor,
    head: nn.Module,
    project: Callable[[Tensor], Tensor],
    num_items_in_batch: Tensor | int | None,
) -> Tensor:
    """The mean cross-entropy of the labeled tokens, or their sum over `num_items_in_batch`.

    It never holds the logits of all tokens.

    Args:
        project: From states to logits, through `head`.
    """
    states, targets = states[:, :-1].flatten(0, 1), labels[:, 1:].flatten().to(states.device)
    counted = targets != -100
    if states.is_cpu:  # elsewhere, choosing rows would wait for the device
        states, targets = states[counted], targets[counted]
    rows = max(1, (CPU_LOGITS if states.is_cpu else DEVICE_LOGITS) // len(head.weight))  # type: ignore[arg-type]
    # A replica under `DataParallel` has no parameters: its weights are plain attributes.
    held = (each for part in head.modules() for each in (*part.parameters(recurse=False), *vars(part).values()))
    weights = [each for each in held if isinstance(each, Tensor) and each.requires_grad]
    total = _ChunkedLoss.apply(project, rows, targets, states, *weights)
    return total / torch.as_tensor(counted.sum() if num_items_in_batch is None else num_items_in_batch).to(
        total.device
    )


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradients at once, so that its logits are neither kept nor computed twice."""

    @staticmethod
    def forward(ctx: Any, project: Any, rows: int, targets: Tensor, states: Tensor, *weights: Tensor) -> Tensor:
        total, slopes = states.new_zeros((), dtype=torch.float32), list(map(torch.zeros_like, (states, *weights)))
        for start in range(0, len(states), rows):
            chunk = slice(start, start + rows)
            with torch.enable_grad():
                inputs = states[chunk].detach().requires_grad_()
                logits = project(inputs)
            loss, errors = _cross_entropy(logits.detach(), targets[chunk].to(logits.device))
            slopes[0][chunk], *others = torch.autograd.grad(logits, [inputs, *weights], errors)
            for slope, other in zip(slopes[1:], others, strict=True):
                slope += other
            total += loss.to(total.device)
        ctx.save_for_backward(*slopes)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *(slope * scale.to(slope.device) for slope in ctx.saved_tensors)


def _cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The summed loss, and its gradient in the logits."""
    log_p, counted = logits.log_softmax(-1, dtype=torch.float32), (targets != -100)[:, None]
    loss = F.nll_loss(log_p, targets, reduction="sum")
    errors = log_p.exp_().mul_(counted).scatter_add_(1, targets.clamp(min=0)[:, None], -counted.float())
    return loss, errors.to(logits.dtype)
