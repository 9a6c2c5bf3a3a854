"""The part of steering that depends on the text so far."""

import math

from torch import Tensor, nn
from transformers import initialization as init

from .bottleneck import STANDARD_NORM


class ContextLayer(nn.Module):
    """What changing the concepts adds to a state, as a low-rank product of that change and the state.

    A constant push cannot make the food good and the service bad, since the same adjectives serve both. This one can
    favour "great" after "The food was" and not after "The waiter was". It is linear in the change, so zero for none.
    """

    def __init__(self, width: int, num_concepts: int, size: int, exclusive: bool) -> None:
        super().__init__()
        self.exclusive = exclusive
        self.state_in = nn.Linear(width, size, bias=False)
        self.change_in = nn.Linear(num_concepts, size, bias=False)
        self.out = nn.Linear(size, width, bias=False)

    def reset_parameters(self) -> None:
        init.normal_(self.state_in.weight, std=1 / STANDARD_NORM)
        init.normal_(self.change_in.weight, std=1 / math.sqrt(self.change_in.in_features))
        init.zeros_(self.out.weight)

    def forward(self, standardised: Tensor, change: Tensor) -> Tensor:
        return self.out(self.state_in(standardised) * self.change_in(self._centred(change)))

    def slopes(self, standardised: Tensor, directions: Tensor) -> Tensor:
        """`(tokens, concepts)`: what a unit change of each concept adds at each state, along its direction."""
        return self._centred((directions @ self.out.weight * self.state_in(standardised)) @ self.change_in.weight)

    def _centred(self, by_concept: Tensor) -> Tensor:
        # Exclusive concepts sum to 1 in training, so what raising all of them does is never learned.
        return by_concept - by_concept.mean(-1, keepdim=True) if self.exclusive else by_concept
