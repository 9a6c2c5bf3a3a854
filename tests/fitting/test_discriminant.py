import copy

import torch
import torch.nn.functional as F
from torch.testing import assert_close

from cb_transformers.fitting.eraser import blend_in_discriminant
from cb_transformers.fitting.statistics import Moments

from .. import tiny


@torch.no_grad()
def steadied(states, classes, first_state):
    """The bottleneck before and after."""
    bottleneck = tiny.scrambled(tiny.language_model()).bottleneck
    bottleneck.low_rank_in.weight[:, 0] = bottleneck.low_rank_out.weight[0] = 0
    before, moments = copy.deepcopy(bottleneck), Moments(32 + 3, torch.device("cpu"))
    moments.add(torch.cat([bottleneck.with_low_rank(states), F.one_hot(classes, 3)], dim=1))
    blend_in_discriminant(bottleneck, moments, first_state)
    return before, bottleneck


@torch.no_grad()
def test_the_reader_moves_halfway_to_the_posterior_of_gaussians_with_a_shared_covariance():
    classes = torch.tensor([0] * 50 + [1] * 100 + [2] * 150)
    states = torch.randn(300, 32) + 0.3 * torch.randn(3, 32)[classes] + 2
    states[:, 0] = 0
    first_state = states.mean(0) + 1e4 * torch.eye(32)[0]  # an outlier along a dimension that no other token uses
    before, after = steadied(states, classes, first_state)
    assert_close(after(first_state)[3], before(first_state)[3], atol=0.01, rtol=0)

    points = before.with_low_rank(states) / before.state_std
    means = torch.stack([points[classes == index].mean(0) for index in range(3)])
    shared = (points - means[classes]).T.cov(correction=0) + torch.eye(32)
    densities = torch.distributions.MultivariateNormal(means, shared).log_prob(points[:, None])
    expected = (before(states)[3] + densities + (classes.bincount() / 300).log()) / 2
    assert_close(after(states)[2], expected.softmax(-1), atol=0.005, rtol=0)


def test_the_reader_is_left_alone_if_a_concept_was_never_seen():
    before, after = steadied(torch.randn(20, 32), torch.arange(20) % 2, torch.randn(32))
    assert_close(after.state_dict(), before.state_dict(), rtol=0, atol=0)
