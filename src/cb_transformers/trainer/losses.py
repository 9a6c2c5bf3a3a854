"""Keeping account of the loss terms, on the device, so that a step never waits for it."""

from collections.abc import Callable

import torch
from torch import Tensor


class RunningMeans:
    """Weighted means of the loss terms."""

    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = {}

    def add(self, name: str, value: Tensor, count: Tensor) -> None:
        pair = torch.stack([value.detach().float(), torch.ones_like(value, dtype=torch.float32)]) * count
        self.sums[name] = self.sums.get(name, 0) + pair

    def take(self, sum_over_processes: Callable[[Tensor], Tensor]) -> dict[str, float]:
        """Return the means of the terms that had anything to average, and start afresh."""
        pairs = {name: sum_over_processes(pair).tolist() for name, pair in self.sums.items()}
        self.sums = {}
        return {f"{name}_loss": total / count for name, (total, count) in pairs.items() if count}


class DivergenceWatch:
    """Remembers the first step at which each term was not finite. One step later, all of them would be."""

    def __init__(self) -> None:
        self.first_steps: dict[str, Tensor] = {}

    def add(self, terms: dict[str, Tensor], step: int) -> None:
        for name, value in terms.items():
            seen = torch.where(value.detach().isfinite().all(), torch.inf, float(step))
            self.first_steps[name] = seen.minimum(self.first_steps.get(name, seen))

    def check(self) -> None:
        steps = {name: float(step) for name, step in self.first_steps.items()}
        if (first := min(steps.values(), default=torch.inf)) < torch.inf:
            names = " and ".join(f"{name}_loss" for name, step in steps.items() if step == first)
            raise ValueError(
                f"Training stopped: {names} became NaN or infinite at step {first:.0f}. Lower the learning rates, or "
                "use bfloat16 or float32 in place of float16."
            )
