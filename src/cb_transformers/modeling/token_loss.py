"""The token cross-entropy, without ever holding the logits of all tokens."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# The most logits at once. The head is read again for each chunk, so a GPU needs larger ones to stay busy.
CPU_LOGITS, DEVICE_LOGITS = 2**24, 2**27


def token_loss(
    states: Tensor,
    labels: Tensor,
    head: nn.Module,
    project: Callable[[Tensor], Tensor],
    num_items_in_batch: Tensor | int | None,
) -> Tensor:
    """The mean over the labeled tokens, or their sum over `num_items_in_batch`.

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
