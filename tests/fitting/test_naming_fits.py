"""The fits on which a named decision rests: the concepts' scale, the head's signs, and the margin."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from cb_transformers.fitting.margin import LEAST_MARGIN, lowest_margin
from cb_transformers.fitting.reader import calibrate_reader
from cb_transformers.fitting.sparse_head import fit_sparse_head, plain_signs


@torch.no_grad()
def test_a_timid_concept_gets_the_scale_of_its_labels_and_a_contrary_or_unlabeled_one_is_left():
    reader, states = nn.Linear(1, 3), 2 * torch.randn(500, 1)
    reader.weight.fill_(0.25), reader.bias.fill_(-3)
    labels = torch.cat([(states + 1).sigmoid(), (-states).sigmoid(), states * torch.nan], dim=1)
    calibrate_reader(reader, before := reader(states), labels)
    assert_close(reader(states), torch.cat([states + 1, before[:, 1:]], dim=1), atol=0.1, rtol=0)


@given(st.integers(0, 1000), st.integers(2, 4), st.sampled_from([None, 1]))
def test_a_class_leans_only_on_concepts_that_are_commoner_in_it(seed, classes, limit):
    torch.manual_seed(seed)
    concepts, labels = (torch.rand(60, 5) > 0.6).float(), torch.arange(60) % classes
    members, head = labels[:, None] == torch.arange(classes), nn.Linear(5, classes)
    fit_sparse_head(head, concepts, labels, None, 1e-3, limit, plain_signs(concepts, members, rivals=True))
    lift = torch.stack([concepts[each].mean(0) - concepts[~each].mean(0) for each in members.T])
    assert (head.weight > 0).any()
    assert (head.weight * lift > 0)[head.weight != 0].all()
    assert classes == 2 or (head.weight >= 0).all()


@pytest.mark.parametrize("thresholds", [None, torch.full((2,), 0.5)])
def test_the_margin_is_the_lowest_that_seldom_overrules_a_sure_plain_head(thresholds):
    leads, plain = torch.arange(300.0) / 10, torch.tensor([[9.0, -9]]).repeat(300, 1)
    assert lowest_margin(leads, plain, plain, thresholds) == LEAST_MARGIN
    logits = plain.clone()
    logits[[20, 50, 100, 200]] *= -1  # two in 300 are tolerated
    assert lowest_margin(leads, logits, plain, thresholds) == pytest.approx(5, abs=0.01)
    assert lowest_margin(leads, logits, plain / 100, thresholds) == LEAST_MARGIN
