"""Telling images like those of training from images of something else, by their Mahalanobis distance."""

import torch
from torch import Tensor

# In units of the embeddings' mean variance.
RIDGE = 1.0
# The limit is this many times the squared distance within which this share of held-out images lie.
SLACK, SHARE = 1.15, 0.99


def fit_whitening(embeds: Tensor, mean: Tensor) -> Tensor:
    """The matrix that takes a familiar embedding, less `mean`, to a length of at most 1."""
    centered = embeds.cpu().double() - mean.cpu().double()
    variances, axes = torch.linalg.eigh(centered.T @ centered)
    whitening = (axes / (variances + RIDGE * variances.mean() + 1e-9).sqrt()).T
    leverage = (centered @ whitening.T).square().sum(1)
    held_out = leverage / (1 - leverage).clamp(min=1e-9)
    return (whitening / (SLACK * held_out.quantile(SHARE, interpolation="higher") + 1e-9).sqrt()).float()
