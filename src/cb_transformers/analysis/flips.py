"""The fewest concepts to set to 0 or 1 so that a linear head decides otherwise."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Changes = dict[int, float]

# A change has to win by this much, so that float32 agrees.
MARGIN = 1e-4


def overturn(directions: Floats, leads: Floats, concepts: Floats, kept: NDArray[np.bool_]) -> Changes | None:
    """The fewest changes that take any one of the `leads` below 0, or None if none can.

    A lead is linear in the concepts, with a row of `directions` as its weights. So the largest gains, taken in turn,
    are the exact answer.
    """
    targets = (directions < 0) & kept
    gains = (directions * (concepts - targets)).clip(min=0)
    left = leads[:, None] + MARGIN - np.sort(gains, axis=1)[:, ::-1].cumsum(1)
    counts = (left >= 0).sum(1) + 1
    if (fewest := counts.min()) > len(concepts):
        return None
    rival = left[:, fewest - 1].argmin()
    return {int(i): float(targets[rival, i]) for i in np.argsort(-gains[rival], kind="stable")[:fewest]}


def make_win(weight: Floats, bias: Floats, concepts: Floats, kept: NDArray[np.bool_], label: int) -> Changes | None:
    """Few changes after which `label` beats all others, or None if none were found. Each is the best at its turn."""
    changes: Changes = {}
    concepts, rivals = concepts.copy(), np.arange(len(weight)) != label
    directions, offsets = weight[rivals] - weight[label], bias[rivals] - bias[label]
    while (leads := directions @ concepts + offsets).max() > -MARGIN:
        moves = np.stack([-concepts, np.where(kept, 1 - concepts, 0)])
        after = leads[:, None, None] + directions[:, None] * moves
        shortfall = (after + MARGIN).clip(min=0).sum(0)
        shortfall[:, list(changes)] = np.inf
        value, index = np.unravel_index(shortfall.argmin(), shortfall.shape)
        if shortfall[value, index] >= (leads + MARGIN).clip(min=0).sum():
            return None
        changes[int(index)] = concepts[index] = float(value)
    return changes
