"""What a classifier's concepts can speak for: its classes, or for a number, higher and lower."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

NAMED_SIDES = 3


class Sides:
    """`weights` is `(sides, concepts)`."""

    def __init__(self, model: Any) -> None:
        self.config, bottleneck = model.config, model.bottleneck
        self._bottleneck = bottleneck
        self.names: list[str] = self.config.class_names
        self.weights: NDArray[np.float32] = (bottleneck.head.weight * bottleneck.kept).detach().float().cpu().numpy()
        if self.config.is_regression:
            self.names = [f"{side} {self.names[0]}" for side in ("higher", "lower")]
            self.weights = np.concatenate([self.weights, -self.weights])

    def answers(self, logits: Tensor) -> Tensor:
        """`(rows, sides)`: those that the model's `logits` choose."""
        if self.config.is_regression:
            return torch.cat([is_higher := logits > self._bottleneck.head.bias, ~is_higher], dim=1).cpu()
        if self.config.multi_label:
            return (logits.sigmoid() > self._bottleneck.thresholds).cpu()
        return logits.argmax(1, keepdim=True).cpu() == torch.arange(len(self.names))

    def leaning(self, concept: int) -> str:
        weights = self.weights[:, concept]
        if not (self.config.multi_label or self.config.is_regression):
            weights = weights - np.median(weights)  # what all classes share moves none of them
        if not weights.any():
            return "has no weight"
        verb, weights = ("favors", weights) if weights.max() > 0 else ("counts against", -weights)
        sides = [self.names[side] for side in np.argsort(-weights) if weights[side] >= weights.max() / 2]
        more = f" and {len(sides) - NAMED_SIDES} more" if len(sides) > NAMED_SIDES else ""
        return f"{verb} {', '.join(sides[:NAMED_SIDES])}{more}"
