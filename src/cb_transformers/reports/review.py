"""Choosing the readings to ask a person about."""

from collections.abc import Iterator
from typing import Any

import torch

from .decisions import Reading
from .sides import Sides

# In logits: half way from a concept's being present to its being sure enough to name a decision.
IN_DOUBT, SURE = 1.3, 0.93
# What a reading loses, in logits, if it could not be its row's strongest reason, or no reason at all.
MINOR = 3.0


@torch.no_grad()
def questions(model: Any, reading: Reading) -> Iterator[tuple[int, int]]:
    """Pairs of a row and a concept, those first that are in doubt and could be the row's strongest reason."""
    assert reading.concept_logits is not None
    sides, concepts = Sides(model), reading.concepts.cpu()
    weights = sides.answers(reading.decided(model.bottleneck)[0]).float() @ torch.from_numpy(sides.weights)
    strongest = (weights * concepts * (concepts >= SURE)).amax(1, keepdim=True)
    distances = (reading.concept_logits.cpu() - IN_DOUBT).abs() + MINOR * ((weights < strongest) | (weights <= 0))
    kept = model.bottleneck.kept.nonzero()[:, 0].tolist()
    for place in distances[:, kept].flatten().argsort(stable=True).numpy():
        yield int(place) // len(kept), kept[place % len(kept)]
