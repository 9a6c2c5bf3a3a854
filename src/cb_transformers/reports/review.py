"""Choosing the readings to ask a person about."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .decisions import Reading
from .sides import Sides

# In logits: half way from a concept's being present to its being sure enough to name a decision.
IN_DOUBT, SURE = 1.3, 0.93
# What a reading loses, in logits, if it could not be its row's strongest reason, or no reason at all.
MINOR = 3.0
IMAGES_A_CONCEPT = 20
# They are drawn from so many times as many images as it is found in, or at least from this share of all.
REACH, LEAST_REACH = 2, 0.4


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


def image_questions(presence: NDArray[np.float32], uses: NDArray[Any]) -> Iterator[tuple[int, int]]:
    """Twenty images for one concept after another, the most used first, and then twenty more.

    `uses` is negative for a concept that is not to be asked about.
    """
    concepts = [int(each) for each in np.argsort(-uses, kind="stable") if uses[each] >= 0]
    orders = {concept: images_to_check(presence[:, concept]) for concept in concepts}
    for start in range(0, len(presence), IMAGES_A_CONCEPT):
        for concept in concepts:
            yield from ((row, concept) for row in orders[concept][start : start + IMAGES_A_CONCEPT])


def images_to_check(presence: NDArray[np.float32]) -> list[int]:
    """All rows. The first twenty reach from the strongest to well below the floor, so that they can move that."""
    ranked = np.argsort(-presence, kind="stable")
    reach = min(len(ranked), max(REACH * int((presence > 0).sum()), LEAST_REACH * len(ranked), IMAGES_A_CONCEPT))
    steps = np.arange(min(IMAGES_A_CONCEPT, len(ranked)))
    first = steps + ((steps / IMAGES_A_CONCEPT) ** 2 * (reach - len(steps))).astype(int)
    return list(dict.fromkeys([*ranked[first].tolist(), *ranked.tolist()]))
