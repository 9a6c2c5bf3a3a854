"""Streamed means and covariances of the backbone's states."""

import torch
from torch import Tensor

from ..modeling.bottleneck import Bottleneck


class Moments:
    """The mean and covariance of the rows added so far, in float64."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.device = torch.device("cpu") if device.type == "mps" else device  # which has no float64
        self.count = 0
        self._sum = torch.zeros(width, dtype=torch.float64, device=self.device)
        self._products = torch.zeros(width, width, dtype=torch.float64, device=self.device)

    def beside(self, tensor: Tensor) -> Tensor:
        """`tensor` as the moments are kept. It moves first and widens then, since its own device may lack float64."""
        return tensor.to(self.device).double()

    def add(self, rows: Tensor) -> None:
        rows = self.beside(rows)
        self.count += len(rows)
        self._sum += rows.sum(0)
        self._products.addmm_(rows.T, rows)

    @property
    def mean(self) -> Tensor:
        return self._sum / self.count

    @property
    def covariance(self) -> Tensor:
        return self._products / self.count - self.mean.outer(self.mean)


def floored_std(variance: Tensor) -> Tensor:
    """Standard deviations that are safe to divide by: a nearly constant dimension is not blown up."""
    std = variance.clamp(min=0).sqrt()
    typical = std.median()
    return std.clamp(min=0.1 * typical) if typical > 1e-6 else torch.ones_like(std)


def fix_standardization(bottleneck: Bottleneck, mean: Tensor, variance: Tensor) -> None:
    bottleneck.state_mean.copy_(mean.float())
    bottleneck.state_std.copy_(floored_std(variance).float())
    bottleneck.fitted.fill_(1)
