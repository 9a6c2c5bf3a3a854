"""Steadying a language model's concept layer with a closed-form fit."""

import math

import torch
from torch import Tensor

from ..models.bottleneck import STANDARD_NORM
from ..models.causal_lm_bottleneck import CausalLMBottleneck
from .statistics import Moments

# Added to the standardised covariance. Less makes the discriminant overconfident, since a text's tokens are alike.
RIDGE = 1.0


@torch.no_grad()
def steady_reader(bottleneck: CausalLMBottleneck, moments: Moments, first_state: Tensor) -> None:
    """Average a softmax concept layer with the linear discriminant of the same states.

    A short run leaves the layer noisy. The discriminant has seen every row at once, and costs no pass of its own.

    Args:
        moments: The joint moments of the eraser's input and the concept labels, as `fit_eraser` returns them.
        first_state: The backbone's state at the start token, where the reading is kept as it is.
    """
    width, joint = bottleneck.reader.in_features, moments.covariance
    prior, beside = moments.mean[width:], moments.beside
    if not (prior > 0).all():
        return
    std = beside(bottleneck.state_std)
    centre = (moments.mean[:width] - beside(bottleneck.state_mean)) / std
    covariance, cross_covariance = joint[:width, :width] / std.outer(std), joint[:width, width:] / std[:, None]

    means = cross_covariance @ torch.linalg.pinv(joint[width:, width:], atol=1e-6, hermitian=True)
    within = covariance - means @ cross_covariance.T
    means = means - (means @ prior)[:, None]
    shrunk = within + RIDGE * beside(torch.eye(width))
    weight = torch.linalg.solve(shrunk, means).T
    bias = prior.log() - (weight * means.T).sum(1) / 2

    # The moments leave out the start token, and a false reading there would tilt every unsteered text. So the old
    # reading is put back, along the direction that disturbs the other tokens least.
    first_state = first_state.to(bottleneck.state_mean)
    first = (beside(bottleneck.with_low_rank(first_state)) - moments.mean[:width]) / std
    error = beside(bottleneck.reader(bottleneck.standardise(first_state))) - (weight @ first + bias)
    direction = torch.linalg.solve(shrunk, first)
    weight = weight + error.outer(direction) / (direction @ first)
    bias = bias - weight @ centre

    # The concept layer reads the state scaled to `STANDARD_NORM`, and before the low-rank correction.
    correction = weight @ beside(bottleneck.low_rank_out.weight) @ beside(bottleneck.low_rank_in.weight)
    weight = weight * math.sqrt(width) / STANDARD_NORM + correction
    bottleneck.reader.weight.lerp_(weight.float().to(bottleneck.reader.weight), 0.5)
    bottleneck.reader.bias.lerp_(bias.float().to(bottleneck.reader.bias), 0.5)
