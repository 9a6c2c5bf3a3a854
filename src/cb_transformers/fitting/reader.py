"""Putting each concept's logit on the scale of its labels (Platt, 1999)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..modeling.losses import known_targets

# Of the prior that leaves a concept as it is. It keeps the scale finite where the labels can be told apart exactly.
PRIOR_WEIGHT = 0.05
LEAST_SPREAD = 0.05
NEWTON_STEPS, LONGEST_STEP = 50, 1.0


@torch.no_grad()
def calibrate_reader(reader: nn.Linear, concept_logits: Tensor, concept_labels: Tensor) -> None:
    """Scale and shift each of `reader`'s outputs in place. Short training ranks the rows well long before it is sure.

    A concept whose logits run against its labels is left alone.
    """
    logits = concept_logits.cpu().double().T
    targets, known = (each.T for each in known_targets(concept_labels.double(), exclusive=False))
    counts = known.sum(1).clamp(min=1)
    center = (logits * known).sum(1) / counts
    spread = (((logits - center[:, None]).square() * known).sum(1) / counts).sqrt().clamp(min=LEAST_SPREAD)
    design = F.pad(((logits - center[:, None]) / spread[:, None])[..., None], (0, 1), value=1.0)
    fitted = start = torch.stack([spread, center], dim=1)
    for _ in range(NEWTON_STEPS):
        chances = (design @ fitted[..., None])[..., 0].sigmoid()
        slope = (((chances - targets) * known)[..., None] * design).sum(1) + PRIOR_WEIGHT * (fitted - start)
        curvature = design.mT @ ((chances * (1 - chances) * known)[..., None] * design) + PRIOR_WEIGHT * torch.eye(2)
        step = torch.linalg.solve(curvature, slope)
        fitted = fitted - step / (step.abs().amax(1, keepdim=True) / LONGEST_STEP).clamp(min=1)
    scale, shift = fitted.where(fitted[:, :1] > 0, start).unbind(1)
    scale = scale / spread
    reader.weight.mul_(scale.float().to(reader.weight)[:, None])
    reader.bias.copy_((scale * (reader.bias.cpu() - center) + shift).float())
