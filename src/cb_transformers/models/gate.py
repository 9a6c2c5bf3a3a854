"""The Gumbel-Sinkhorn gate, as functions of `(pictures, concepts)` logits."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

PICTURE_STEPS = 4
SINKHORN_STEPS = 10


def gumbel_noise(like: Tensor) -> Tensor:
    return -torch.empty_like(like).exponential_().clamp(min=1e-9).log()


def soft_gate(logits: Tensor, count: int) -> Tensor:
    """The log of `sigmoid(logits + picture_offset)`, with offsets that make each picture's gates add up to `count`."""
    if count >= logits.shape[1]:
        return torch.zeros_like(logits)
    fixed = logits.detach()
    offset = -fixed.topk(count + 1).values[:, -2:].mean(1, keepdim=True)
    for _ in range(PICTURE_STEPS):
        offset = offset + math.log(count) - F.logsigmoid(fixed + offset).logsumexp(1, keepdim=True)
    return F.logsigmoid(logits + offset)


def hard_gate(logits: Tensor, count: int) -> Tensor:
    """1 for each picture's `count` highest logits and 0 for the rest, with the gradient of the soft gate."""
    hard = torch.zeros_like(logits).scatter(1, logits.topk(min(count, logits.shape[1])).indices, 1.0)
    if not logits.requires_grad:
        return hard
    soft = soft_gate(logits, count).exp()
    return hard + (soft - soft.detach())


def concept_offsets(logits: Tensor, count: int, largest_share: float, start: Tensor) -> Tensor:
    """Offsets of 0 or less, with which no concept is chosen for more than `largest_share` of the pictures.

    These are Sinkhorn's steps: pictures and concepts are normalised in turn. A concept's step is in log odds, since
    one in logs would crawl while its gates are nearly all open.
    """
    offsets, limit = start, start.new_tensor(largest_share).logit()
    for _ in range(SINKHORN_STEPS):
        shares = soft_gate(logits + offsets, count).exp().mean(0)
        offsets = (offsets + limit - shares.logit(eps=1e-4)).clamp(max=0)
    return offsets
