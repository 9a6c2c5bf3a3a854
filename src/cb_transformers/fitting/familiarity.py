"""What new images of the training classes look like: how far off they lie, and a sample of them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .gate import ridge_regression

# In units of the embeddings' mean variance.
RIDGE = 1.0
# Of held-out images, within the limit. The farthest few are as odd as pictures of something else.
FAMILIAR_SHARE = 0.95


def fit_whitening(embeds: Tensor, mean: Tensor) -> Tensor:
    """The matrix that takes a familiar embedding, less `mean`, to a length of at most 1."""
    centered = embeds.cpu().double() - mean.cpu().double()
    variances, axes = torch.linalg.eigh(centered.T @ centered)
    whitening = (axes / (variances + RIDGE * variances.mean() + 1e-9).sqrt()).T
    leverage = (centered @ whitening.T).square().sum(1)
    held_out = leverage / (1 - leverage).clamp(min=1e-9)
    return (whitening / (held_out.quantile(FAMILIAR_SHARE, interpolation="higher") + 1e-9).sqrt()).float()


def unseen_embeddings(embeds: Tensor, members: Tensor) -> Tensor:
    """Each image's class mean, plus how another image differs from its own. The heads know the real ones by heart."""
    weight, bias = ridge_regression(members, embeds, 1e-3)
    means, class_size = F.linear(members.float(), weight, bias), max(2, len(embeds) / members.shape[1])
    others = torch.randperm(len(embeds), generator=torch.Generator().manual_seed(0))
    # A new image lies farther from its class's mean than those that made that mean.
    return F.normalize(means + (embeds - means)[others] * ((class_size + 1) / (class_size - 1)) ** 0.5)
