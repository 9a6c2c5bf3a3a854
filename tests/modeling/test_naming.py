"""Who decides in the text classifier, the concepts or the plain head; and what is read where."""

from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close

import cb_transformers as cbt
from cb_transformers.modeling.modeling_cbllm_classifier import Windows, clause_loss

from .. import tiny

TEXTS = list(tiny.topic_data(60)["text"])
problem_types = pytest.mark.parametrize("problem_type", [None, "multi_label_classification"])


@cache
def classifier(**config):
    model = tiny.selective(tiny.classifier(**config))
    model.bottleneck.head.weight.data = torch.tensor([[-1.0, 3, -0.5], [2, -1, 1]])
    model.bottleneck.head.bias.data.fill_(-0.4)
    return model


@torch.no_grad()
def answer(model, texts=TEXTS, **kwargs):
    return model(**tiny.batch(model, texts), **kwargs)


@problem_types
def test_a_named_decision_is_the_sum_of_present_concepts_with_a_sure_reason_first(problem_type):
    model = classifier(problem_type=problem_type)
    out, head = answer(model), model.bottleneck.head
    assert 0 < out.named.sum() < len(TEXTS)
    assert ((out.concepts == 0) | (out.concepts > 0.6)).all()
    assert torch.equal(out.logits.isclose(head(out.concepts)).all(1), out.named)
    for logits, concepts in zip(out.logits[out.named], out.concepts[out.named], strict=True):
        labels = (logits > 0).nonzero()[:, 0] if problem_type else logits.argmax()[None]
        reasons = (head.weight[labels] * concepts).max(1)
        assert (len(labels) > 0, (reasons.values > 0).all(), (concepts[reasons.indices] >= 0.7).all()) == (True,) * 3
        assert (logits.abs().min() if problem_type else logits.diff().abs()) >= 0.3


def test_the_plain_head_has_no_say_in_what_is_named_nor_in_a_named_answer():
    before = answer(model := tiny.selective(tiny.classifier()))
    model.bottleneck.plain.weight.data.neg_()
    after = answer(model)
    assert torch.equal(before.named, after.named)
    assert torch.equal((before.logits == after.logits).all(1), before.named)


@problem_types
@pytest.mark.parametrize("adapter", [False, True])
def test_an_intervention_and_a_removal_always_act(problem_type, adapter):
    model = tiny.selective(tiny.classifier(problem_type=problem_type))
    if adapter:
        model = get_peft_model(model, LoraConfig(target_modules=["query"], modules_to_save=["cb_bottleneck"])).eval()
    before, head = answer(model), model.bottleneck.head
    out = answer(model, intervene=[{"sky": "off"}, None] * 30)
    assert (out.named[::2].all(), torch.equal(out.named[1::2], before.named[1::2])) == (True, True)
    assert_close(out.logits[::2], head(out.concepts[::2]))

    model.remove_concepts("sport")
    out, was_read = answer(model), before.concepts[:, 0] > 0
    assert 0 < (was_read & ~before.named).sum() < (~before.named).sum()
    assert torch.equal(out.named, before.named | was_read)
    assert_close(out.logits[was_read], head(out.concepts[was_read]))


def test_the_class_never_teaches_a_concept():
    model = tiny.scrambled(tiny.classifier()).train()
    out = model(**tiny.batch(model), labels=torch.tensor([0, 1, 1]))
    (out.loss + out.logits.square().sum()).backward()
    assert not model.bottleneck.reader.weight.grad.any()  # a gradient all the same, for DDP


def test_an_unnamed_decision_offers_no_reasons_and_can_be_forbidden():
    model = tiny.selective(tiny.classifier())
    out, found = answer(model), cbt.explain(model, TEXTS)
    assert [each.named for each in found] == out.named.tolist()
    assert [each.logit for each in found] == pytest.approx(out.logits.amax(1).tolist(), abs=1e-4)
    unnamed = next(each for each in found if not each.named)
    assert (unnamed.to_dict()["named"], unnamed.to_dict()["concepts"], unnamed.flip) == (False, [], None)
    assert "no reasons" in str(unnamed)
    assert [each["named"] for each in cbt.pipeline(model)(TEXTS, batch_size=7)] == out.named.tolist()

    expected = [each.label if each.named else None for each in found]
    assert [each.to_dict()["label"] for each in cbt.explain(model, TEXTS, named_only=True)] == expected
    model.config.named_only = True
    assert [each.label for _, each in cbt.predict(model, TEXTS)] == expected
    assert [each["label"] for each in cbt.pipeline(model)(TEXTS)] == expected
    assert str(cbt.explain(model, unnamed.subject)).startswith("No answer")
    assert cbt.explain(model, unnamed.subject, named_only=False).label == unnamed.label


@given(st.lists(st.integers(2, 60), min_size=1, max_size=4), st.integers(3, 12), st.integers(0, 1), st.integers(0, 1))
def test_windows_give_every_token_back_and_each_has_the_special_ones(lengths, size, before, after):
    places = torch.arange(max(*lengths, size + 1)).expand(len(lengths), -1)
    mask, stride = places < torch.tensor(lengths)[:, None], max(1, (size - before - after) * 3 // 4)
    windows = Windows(mask, size, stride, before, after)
    cut = windows.cut(numbered := places + 100 * torch.arange(len(lengths))[:, None])
    assert torch.equal(windows.join(cut)[mask], numbered[mask])
    for row, length in enumerate(lengths):
        own = cut[cut[:, 0] // 100 == row] % 100
        assert len(own) == 1 + max(0, -(-(length - size) // stride))
        assert (own[:, :before] == 0).all()
        assert (own[:, size - after :] == max(length, size) - 1).all()


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", ["bert", "llama"])
def test_a_text_in_windows_reads_the_same_in_any_batch(side, family):
    model = tiny.scrambled(tiny.classifier(family, max_seq_length=5, window_frame=[0, 1]))
    batch = tiny.batch(model, texts := [" ".join(TEXTS[:4]), "soup salt", TEXTS[0]], padding_side=side)
    together = model(**batch)
    for row, text in enumerate(texts):
        alone, start = answer(model, [text]), batch["attention_mask"][row].argmax()
        assert_close((together.logits[row], together.concepts[row]), (alone.logits[0], alone.concepts[0]))
        assert torch.equal(together.evidence_tokens[row] - start, alone.evidence_tokens[0])
        assert alone.evidence_tokens.max() < len(text.split()) - 1  # never the closing token


def test_the_clause_loss_takes_the_highest_logit_in_each_clause_with_a_label():
    logits, ids = torch.tensor([[[9.0], [1], [2], [-1], [5]]]), torch.tensor([[0, 1, 1, 2, 3]])
    loss = clause_loss(logits, ids, torch.tensor([[[1.0], [0], [torch.nan]]]))
    assert_close(loss, -torch.tensor([2.0, 1]).sigmoid().log().mean())


def test_evidence_is_in_characters_of_the_text_as_it_was_given():
    model, text = tiny.scrambled(tiny.classifier()), "  \r\n soup bread\r\nthe ball . rain  "
    [(_, predicted)] = cbt.predict(model, [text])
    assert predicted.concepts == cbt.explain(model, [text])[0].concepts
    for evidence in (each.evidence for each in predicted.concepts):
        assert text[evidence.start : evidence.end] == evidence.text in ("soup bread", "the ball .", "rain")
