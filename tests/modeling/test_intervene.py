"""`intervene=` in `forward`, and removed concepts."""

import copy
import functools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers import AutoModel

from .. import tiny

NAN = math.nan
both = pytest.mark.parametrize("build", [tiny.classifier, tiny.language_model])
row_interventions = st.none() | st.dictionaries(
    st.sampled_from(tiny.CONCEPTS), st.sampled_from(["on", "off"]) | st.floats(-4, 4, width=32)
)


@functools.cache
def shared(build):
    return tiny.scrambled(build())


def run(model, intervene=None):
    with torch.no_grad():
        return model(**tiny.batch(model), intervene=intervene)


@both
def test_numbers_set_their_concepts_and_leave_the_rest(build):
    plain, out = run(shared(build)), run(shared(build), {"sport": 2.5, "sky": -1})
    assert (out.concepts[..., 0] == 2.5).all()
    assert (out.concepts[..., 2] == -1).all()
    assert torch.equal(out.concepts[..., 1], plain.concepts[..., 1])
    assert torch.equal(out.predicted_concepts, plain.concepts)
    assert not torch.allclose(out.logits, plain.logits)


@both
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("food", {"food": "on"}),
        ({"food": "off"}, {"food": "OFF"}),
        ({"food": 2}, [{"food": 2}] * 3),
        ({"food": 2}, torch.tensor([[NAN, 2, NAN]])),
        ([{"sky": 1}, None, {"sport": 0}], torch.tensor([[NAN, NAN, 1], [NAN, NAN, NAN], [0, NAN, NAN]])),
        ({"food": 2}, {"food": torch.tensor(2.0)}),
        ({}, None),
    ],
)
def test_forms_that_say_the_same_give_the_same(build, first, second):
    assert torch.equal(run(shared(build), first).logits, run(shared(build), second).logits)


def test_on_is_1_for_a_classifier_and_leaves_the_others():
    assert (run(shared(tiny.classifier), {"food": "off"}).concepts[:, 1] == 0).all()
    out = run(shared(tiny.classifier), "food")
    assert (out.concepts[:, 1] == 1).all()
    assert torch.equal(out.concepts[:, ::2], out.predicted_concepts[:, ::2])


@pytest.mark.parametrize("exclusive", [True, False])
def test_on_pushes_less_where_the_concept_is_read(exclusive):
    model = tiny.scrambled(tiny.language_model(exclusive=exclusive))
    model.bottleneck.strength.copy_(torch.tensor([2.0, 5.0, 3.0]))
    out = run(model, {"food": "on", "sky": 0.25})
    read = out.predicted_concepts

    assert torch.allclose(read.sum(-1), torch.tensor(1.0)) == exclusive
    assert_close(out.concepts[..., 1], 1 + (5 - 1) * (1 - read[..., 1]))
    assert_close(out.concepts[..., 0], read[..., 0] * (not exclusive))
    assert (out.concepts[..., 2] == 0.25).all()


def test_token_logits_move_by_the_concept_to_token_weights():
    model = tiny.scrambled(tiny.language_model(context_size=0))
    weights = model.lm_head.weight @ (model.bottleneck.state_std * model.bottleneck.up.weight[:, 0])
    change = run(model, {"sport": 3}).logits - run(model, {"sport": 1}).logits
    assert_close(change, (2 * weights).expand_as(change), atol=1e-4, rtol=1e-4)


@both
@given(rows=st.lists(row_interventions, min_size=3, max_size=3))
def test_an_intervention_touches_only_its_row(build, rows):
    together = run(shared(build), rows).logits
    for row, intervene in enumerate(rows):
        assert_close(together[row], run(shared(build), intervene).logits[row])


@both
def test_an_intervention_leaves_nothing_behind(build):
    model, values = tiny.scrambled(build()), torch.tensor([[NAN, 2, NAN]])
    state, config, before = copy.deepcopy(model.state_dict()), model.config.to_dict(), run(model)
    run(model, "sky")
    run(model, values)
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.config.to_dict() == config
    assert torch.equal(run(model).logits, before.logits)
    assert values.isnan().sum() == 2


def test_gradients_reach_an_intervention_tensor():
    model, values = tiny.scrambled(tiny.classifier()), torch.tensor([[NAN, 2.0, NAN]], requires_grad=True)
    model(**tiny.batch(model, ["soup"]), intervene=values).logits[0, 1].backward()
    assert_close(values.grad[0], model.bottleneck.head.weight[1] * torch.tensor([0, 1, 0]))
    assert model.bottleneck.reader.weight.grad.isfinite().all()


@both
@pytest.mark.parametrize(
    ("intervene", "error", "message"),
    [
        ("Sprot", ValueError, "Unknown concept 'Sprot'. The closest names are 'sport'"),
        ({0: 1}, ValueError, "Unknown concept 0"),
        (["sport", "food", "sky"], ValueError, "ambiguous"),
        ([{"sport": 1}], ValueError, "1 rows, but the batch has 3"),
        ([1, 2, 3], TypeError, "mapping or None"),
        ({"sport": "loud"}, ValueError, "'sport' must be a number, 'on' or 'off'"),
        ({"sport": None}, ValueError, "'sport' must be a number"),
        ({"sport": NAN}, ValueError, "'sport' must be a number"),
        ({"sky": math.inf}, ValueError, "'sky' must be finite"),
        ({"sky": 3e38}, ValueError, "'sky' must be finite and within"),
        ({"sky": -(10**400)}, ValueError, "'sky' must be finite and within"),
        (torch.tensor([[0, 3e38, 0]]), ValueError, "'food' must be finite and within"),
        (torch.zeros(3), ValueError, r"\(3, 3\), got \(3,\)"),
        (torch.zeros(2, 3), ValueError, r"\(3, 3\), got \(2, 3\)"),
        (2.0, TypeError, "got float"),
    ],
)
def test_a_bad_intervention_is_refused_with_its_cause(build, intervene, error, message):
    with pytest.raises(error, match=message):
        run(shared(build), intervene)


@both
def test_a_removal_is_saved_and_undone_exactly(build, tmp_path):
    model = tiny.scrambled(build())
    before = run(model)
    model.remove_concepts(["food"])
    model.save_pretrained(tmp_path)
    model = AutoModel.from_pretrained(tmp_path)

    assert model.removed_concepts == ["food"]
    assert (run(model).concepts[..., 1] == 0).all()
    assert (run(model, "sky").concepts[..., 1] == 0).all()
    for intervene in ("food", {"food": 0.5}, torch.ones(1, 3)):
        with pytest.raises(ValueError, match="'food' was removed"):
            run(model, intervene)
    model.restore_concepts()
    assert torch.equal(run(model).logits, before.logits)


@both
def test_an_encoded_intervention_cannot_bring_back_a_removed_concept(build):
    model = tiny.scrambled(build())
    encoded = model.encode_intervention({"food": 2, "sky": 3}, 3)
    model.remove_concepts("food")
    assert torch.equal(run(model, encoded).logits, run(model, {"sky": 3}).logits)
    encoded = model.encode_intervention({"sky": 3}, 3)
    model.restore_concepts()
    assert torch.equal(run(model, encoded).logits, run(model, {"sky": 3}).logits)


@pytest.mark.parametrize(("dtype", "largest"), [(torch.float32, 1e19), (torch.float16, 250)])
def test_the_largest_value_that_is_taken_still_generates(dtype, largest):
    model = tiny.scrambled(tiny.language_model())
    for part in (model.model.backbone, model.lm_head):
        part.to(dtype)
    model.generate(**tiny.batch(model), intervene={"sky": largest}, do_sample=True, max_new_tokens=2)
    with pytest.raises(ValueError, match="'sky' must be finite and within"):
        run(model, {"sky": 2 * largest})


def test_exclusive_concepts_share_out_what_a_removed_one_had():
    model = tiny.scrambled(tiny.language_model())
    model.remove_concepts("food")
    total = run(model).concepts.sum(-1)
    assert_close(total, torch.ones_like(total))


@pytest.mark.parametrize(("names", "message"), [(tiny.CONCEPTS, "every concept"), (["sky", "fod"], "closest")])
def test_a_refused_removal_removes_nothing(names, message):
    model = tiny.classifier()
    with pytest.raises(ValueError, match=message):
        model.remove_concepts(names)
    assert model.removed_concepts == []
