"""The closed-form fits of the image classifier's gate, on `(images, width)` unit embeddings."""

import torch
from torch import Tensor

from ..modeling.modeling_viral import VIRALBottleneck, soft_gate

# In units of the features' mean variance.
GATE_RIDGE = 1.0
# How many logits the gate starts by putting between an absent concept and a clearly present one.
STARTING_MARGIN = 16.0

SINKHORN_STEPS = 10


def ridge_regression(features: Tensor, targets: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    """The `(targets, features)` weight and the bias of a least-squares fit."""
    features, targets = features.cpu().double(), targets.cpu().double()
    centered = features - features.mean(0)
    gram = centered.T @ centered
    gram.diagonal().add_(penalty * gram.diagonal().mean() + 1e-9)
    weight = torch.linalg.solve(gram, centered.T @ targets).T
    return weight.float(), (targets.mean(0) - weight @ features.mean(0)).float()


@torch.no_grad()
def fit_similarity_scale(bottleneck: VIRALBottleneck, embeds: Tensor) -> None:
    """Make the mean cosine absent, and that of an image's closest concepts clearly present.

    All concepts share one scale. Standardizing each alone would call a rare concept present in half the images,
    and a common one absent in half.
    """
    cosines = embeds @ bottleneck.concept_embeddings.T
    closest = cosines.flatten().topk(
        max(1, min(bottleneck.config.concepts_per_image * len(embeds), cosines.numel() // 4))
    )
    bottleneck.similarity_floor.fill_(cosines.mean())
    bottleneck.similarity_scale.fill_((closest.values.mean() - cosines.mean()).clamp(min=1e-6))


@torch.no_grad()
def standardize_similarities(bottleneck: VIRALBottleneck, embeds: Tensor) -> None:
    cosines = embeds @ bottleneck.concept_embeddings.T
    bottleneck.similarity_floor.copy_(cosines.mean(0))
    bottleneck.similarity_scale.copy_(cosines.std(0, correction=0).clamp(min=1e-6))


@torch.no_grad()
def start_gate(bottleneck: VIRALBottleneck, embeds: Tensor, members: Tensor) -> None:
    """Start the gate on the concepts that are most present in images like this one, in its `members` classes.

    A class's mean is a truer guide than one image's cosines, and a hard gate explores too little to find it.
    """
    class_means = members.T @ bottleneck.presence(embeds).clamp(-1, 2) / members.sum(0).clamp(min=1)[:, None]
    targets = members @ class_means / members.sum(1, keepdim=True).clamp(min=1)
    weight, bias = ridge_regression(bottleneck.standardize(embeds), STARTING_MARGIN * targets, GATE_RIDGE)
    bottleneck.gate.weight.copy_(weight)
    bottleneck.gate.bias.copy_(bias)


@torch.no_grad()
def fit_concept_offsets(bottleneck: VIRALBottleneck, embeds: Tensor) -> None:
    config = bottleneck.config
    even_share = min(1.0, config.concepts_per_image / max(1, int(bottleneck.usable.sum())))
    largest_share = 1 - config.concept_spread * (1 - even_share)
    logits = bottleneck.gate_logits(embeds, bottleneck.presence(embeds))
    offsets = concept_offsets(logits, config.concepts_per_image, largest_share, bottleneck.concept_offset)
    bottleneck.concept_offset.copy_(offsets)


def concept_offsets(logits: Tensor, count: int, largest_share: float, start: Tensor) -> Tensor:
    """Offsets of 0 or less, with which no concept is chosen for more than `largest_share` of the images.

    These are Sinkhorn's steps: images and concepts are normalized in turn. A concept's step is in log odds, since
    one in logs would crawl while its gates are nearly all open.
    """
    offsets, limit = start, start.new_tensor(largest_share).logit()
    for _ in range(SINKHORN_STEPS):
        shares = soft_gate(logits + offsets, count).exp().mean(0)
        offsets = (offsets + limit - shares.logit(eps=1e-4)).clamp(max=0)
    return offsets
