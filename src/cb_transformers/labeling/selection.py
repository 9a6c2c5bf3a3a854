"""Which candidates are worth keeping, on plain arrays: those that are read reliably, and name more decisions."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..fitting.margin import LEAST_MARGIN
from ..fitting.sparse_head import DEFAULT_PENALTY, plain_signs, solve_elastic_net
from .rounds import Floats, Mask

# A gain is about a quarter of the rows that a concept settles. This many rows of a candidate count as chance.
PRIOR_ROWS = 5
LEAST_GAIN, LEAST_GAIN_PER_ROW = 0.2, 1 / 4000
# A model cannot learn a concept from fewer texts than this, or on a small table from less than this share.
FEWEST_TEXTS, LEAST_SHARE = 8, 0.03


class Coverage:
    """What a head like the model's own makes of the concepts so far. `members` is `(texts, classes)`."""

    def __init__(self, members: Mask) -> None:
        self.members, self.is_single = members, bool((members.sum(1) == 1).all())
        self.least_gain = max(LEAST_GAIN, LEAST_GAIN_PER_ROW * len(members))
        self.fit(np.zeros((len(members), 0), dtype=bool))

    def fit(self, present: Mask) -> None:
        """`present` is `(texts, concepts)`."""
        members, concepts = torch.from_numpy(self.members), torch.from_numpy(present).float()
        shares = members.double().mean(0).clamp(1e-4, 1 - 1e-4)
        bias = shares.log() if self.is_single else shares.logit()
        weight = torch.zeros(len(bias), concepts.shape[1], dtype=torch.float64)
        if weight.numel():
            labels = members.byte().argmax(1) if self.is_single else members.float()
            settings: dict[str, Any] = {"signs": plain_signs(concepts, members, self.is_single), "tolerance": 1e-4}
            weight, bias = solve_elastic_net(
                concepts, labels, (weight, bias), DEFAULT_PENALTY, fixed_bias=self.is_single, **settings
            )
        logits = concepts.double() @ weight.T + bias
        self.chances = (logits.softmax(1) if self.is_single else logits.sigmoid()).float().numpy()
        self.residuals = self.members - self.chances
        has_reason = (concepts.double() @ weight.clamp(min=0).T > 0) & members
        rival = logits.topk(2).values[:, 1:] if self.is_single else 0
        self.named = (has_reason & (logits - rival >= LEAST_MARGIN)).any(1).numpy()

    def excess(self, present: Mask) -> Floats:
        """`(candidates, classes)`: how many more of a candidate's texts are in a class than the concepts expect.

        It counts no more than their excess over the class's share, since a reason has to make sense alone.
        """
        found = present.T.astype(np.float32)
        return np.minimum(found @ self.residuals, found @ (self.members - self.members.mean(0, dtype=np.float32)))

    def gains(self, present: Mask) -> NDArray[np.float64]:
        """The squared error that each candidate would take away, beyond what chance would."""
        chance = present.T.astype(np.float32) @ (self.chances * (1 - self.chances))
        explained = (self.excess(present).clip(min=0) ** 2 - 2 * chance).clip(min=0).sum(1)
        counts = present.sum(0)
        return explained / (counts + PRIOR_ROWS) * (counts >= min(FEWEST_TEXTS, LEAST_SHARE * len(present)))
