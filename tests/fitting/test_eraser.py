import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from cb_transformers.fitting.eraser import fit_eraser, solve_eraser
from cb_transformers.fitting.statistics import Moments

from .. import tiny


def covariance(first, second):
    return (first - first.mean(0)).T @ (second - second.mean(0)) / len(first)


def sample(seed, concepts):
    torch.manual_seed(seed)
    labels = F.one_hot(torch.arange(200) % concepts).double()
    mixing = (torch.eye(10) + 0.2 * torch.randn(10, 10)).double()
    return torch.randn(200, 10).double() @ mixing + labels @ torch.randn(concepts, 10).double() + 5, labels


def erased(states, labels, rank):
    probes, directions = solve_eraser(covariance(states, states), covariance(states, labels), rank)
    return states - (states - states.mean(0)) @ probes.T @ directions


@given(seed=st.integers(0, 1000), concepts=st.integers(2, 5), spare_rank=st.integers(0, 2))
def test_no_covariance_with_the_concepts_is_left(seed, concepts, spare_rank):
    states, labels = sample(seed, concepts)
    states[:, 0], states[:, 1] = 1.0, states[:, 2]  # a singular covariance, as after a layer norm
    assert covariance(states, labels).abs().max() > 0.01
    assert covariance(erased(states, labels, concepts - 1 + spare_rank), labels).abs().max() < 1e-9


def test_the_edit_is_the_papers_closed_form():
    states, labels = sample(0, 3)
    values, vectors = torch.linalg.eigh(covariance(states, states))
    whiten = vectors @ values.rsqrt().diag() @ vectors.T
    whitened = whiten @ covariance(states, labels)
    removed = whiten.inverse() @ whitened @ torch.linalg.pinv(whitened, atol=1e-9) @ whiten
    assert_close(erased(states, labels, 2), states - (states - states.mean(0)) @ removed.T, atol=0.03, rtol=0)


def test_a_capped_eraser_removes_no_more_directions_than_its_rank():
    states, labels = sample(0, 5)
    assert torch.linalg.matrix_rank(states - erased(states, labels, 2)) == 2
    assert tiny.language_model().config.eraser_rank == 2
    many = type(tiny.language_model().config)(
        text_config={"model_type": "gpt2", "n_embd": 32, "n_head": 2}, concept_names=list("abcdefgh")
    )
    assert many.eraser_rank == 4


def test_streamed_moments_equal_those_of_all_rows():
    rows, moments = 1e4 + torch.randn(50, 4), Moments(4, torch.device("cpu"))
    for part in rows.split(7):
        moments.add(part)
    assert_close(moments.covariance, rows.double().T.cov(correction=0), atol=1e-6, rtol=0)


@pytest.mark.parametrize("exclusive", [True, False])
def test_the_first_fit_equalises_the_concepts_means_and_up_puts_them_back(exclusive):
    model, data = tiny.language_model(exclusive=exclusive), tiny.topic_data(40)
    inputs = dict(tiny.batch(model, list(data["text"]), padding_side="right"))
    labels = F.one_hot(torch.tensor([tiny.CONCEPTS.index(topic) for topic in data["label"]])).float()
    fit_eraser(model, [inputs | {"concept_labels": labels}], prior=labels.mean(0))

    mask = inputs["attention_mask"].bool()
    mask[:, 0] = False
    out = model.model(**inputs, intervene=labels)
    for concept in range(3):
        tokens = mask & labels[:, concept, None].bool()
        own, overall = out.backbone_state[tokens].mean(0), out.backbone_state[mask].mean(0)
        assert (own - overall).norm() > 0.5
        assert_close(model.bottleneck.unsupervised(out.backbone_state[tokens]).mean(0), overall, atol=1e-4, rtol=0)
        assert_close(out.last_hidden_state[tokens].mean(0), own, atol=1e-4, rtol=0)
