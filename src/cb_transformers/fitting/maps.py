"""Learning where in an image a concept is, from images that have it and no marked place.

A first guess marks some patches in each. What those have in common, beside the rest of their images, is a better
guess than any one of them, so the two steps are repeated.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .statistics import Moments

ROUNDS, GUESSLESS_ROUNDS = 3, 5
# Of the softmax over an image's patches, in their standard deviations.
SHARPNESS = 3.0
# In units of the patches' mean variance.
RIDGE = 1.0
FEWEST_IMAGES = 5
BATCH_SIZE = 32


def smoothed(scores: Tensor, rows: int, columns: int) -> Tensor:
    """From `(..., patches)` to `(..., rows, columns)`, each the mean of three by three."""
    grids = scores[..., : rows * columns].reshape(-1, 1, rows, columns)
    return F.avg_pool2d(grids, 3, 1, 1, count_include_pad=False).view(*scores.shape[:-1], rows, columns)


@torch.no_grad()
def fit_queries(patches: Tensor, grids: Tensor, presence: Tensor, guess: Callable[[Tensor], Tensor | None]) -> Tensor:
    """`(concepts, width)`: the linear discriminant between the patches that show a concept and all others.

    Args:
        patches: `(images, patches, width)`.
        grids: Each image's rows and columns of patches.
        presence: `(images, concepts)`, above 0 where an image has a concept.
        guess: From patches to `(images, concepts, patches)` scores. If it gives None, the first query is what sets
            the images that have a concept apart.
    """
    has_it = (presence > 0).scatter(0, presence.topk(min(FEWEST_IMAGES, len(presence)), dim=0).indices, True)
    shares = has_it / has_it.sum(0)

    def batches() -> Iterator[tuple[Tensor, Tensor, list[int]]]:
        for grid in grids.unique(dim=0):
            for rows in (grids == grid).all(1).nonzero()[:, 0].split(BATCH_SIZE):
                yield patches[rows, : int(grid.prod())].float(), shares[rows], grid.tolist()

    moments = Moments(patches.shape[-1], torch.device("cpu"))
    for states, _, _ in batches():
        moments.add(states.flatten(0, 1)[::3])
    covariance = moments.covariance
    covariance.diagonal().add_(RIDGE * covariance.diagonal().mean() + 1e-9)
    inverse = torch.linalg.inv(covariance).float()

    def improved(score: Callable[[Tensor], Tensor | None]) -> Tensor:
        marked = torch.zeros(presence.shape[1], patches.shape[-1])
        for states, own_shares, grid in batches():
            if (scores := score(states)) is None:
                marked += own_shares.T @ (states.mean(1) - moments.mean.float())
                continue
            scores = F.layer_norm(smoothed(scores, *grid).flatten(-2), states.shape[1:2], eps=1e-12)
            weights = (SHARPNESS * scores).softmax(-1) * own_shares[..., None]
            marked += torch.einsum("icp,ipw->cw", weights, states - states.mean(1, keepdim=True))
        return F.normalize(marked @ inverse, dim=1)

    queries = improved(guess)
    for _ in range((GUESSLESS_ROUNDS if guess(patches[:1].float()) is None else ROUNDS) - 1):
        queries = improved(partial(_scores, queries))
    return queries


def _scores(queries: Tensor, patches: Tensor) -> Tensor:
    return queries @ patches.mT
