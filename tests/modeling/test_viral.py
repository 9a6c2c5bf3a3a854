"""The image classifier, on tiny CLIP, SigLIP and SigLIP 2."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForImageClassification, pipeline

import cb_transformers as cbt
from cb_transformers.fitting.gate import concept_offsets
from cb_transformers.modeling.modeling_viral import hard_gate, soft_gate

from .. import tiny
from .. import tiny_vision as vision


def scrambled(family="siglip", **kwargs):
    model = tiny.scrambled(vision.classifier(family, **kwargs))
    model.bottleneck.similarity_floor.fill_(-1)
    model.bottleneck.similarity_scale.fill_(2)
    return model.eval()


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_the_similarities_are_the_dual_encoders_own(family):
    model, stock = vision.classifier(family, recipe="published").eval(), vision.dual_encoder(family)
    batch = vision.batch(model)
    texts = vision.tokenizer()(vision.CONCEPTS, padding="max_length", max_length=8, return_tensors="pt")
    expected = stock(input_ids=texts["input_ids"], **batch)
    assert_close(model(**batch).concepts, expected.image_embeds @ expected.text_embeds.T)
    assert_close(model(image_embeds=expected.image_embeds).logits, model(**batch).logits)


@pytest.mark.parametrize("recipe", ["default", "published"])
@pytest.mark.parametrize("family", vision.FAMILIES)
def test_a_saved_model_takes_pixels_and_has_no_text_tower(family, recipe, tmp_path):
    model = scrambled(family, recipe=recipe)
    model.save_pretrained(tmp_path)
    assert not any("text" in name for name in load_file(tmp_path / "model.safetensors"))
    for auto_class in (AutoModel, AutoModelForImageClassification):
        loaded = auto_class.from_pretrained(tmp_path)
        assert type(loaded) is cbt.VIRALForImageClassification
        assert_close(loaded(**vision.batch(loaded)).logits, model(**vision.batch(model)).logits)


def test_the_stock_pipeline_predicts(tmp_path):
    model = scrambled()
    model.save_pretrained(tmp_path)
    best = pipeline("image-classification", str(tmp_path))(vision.typical_image("sea"))[0]
    expected = model(**vision.batch(model, ["sea"])).logits[0].softmax(0)
    assert (best["label"], best["score"]) == (vision.CLASSES[expected.argmax()], pytest.approx(expected.max().item()))


@given(count=st.integers(1, 8), seed=st.integers(0, 99))
def test_few_concepts_explain_the_logits_whatever_else_is_in_the_batch(count, seed):
    model = scrambled(concepts_per_image=count)
    embeds = torch.randn(5, 32, generator=torch.Generator().manual_seed(seed))
    out = model(image_embeds=embeds)
    assert out.concepts.count_nonzero(1).tolist() == [min(count, len(vision.CONCEPTS))] * 5
    assert_close(out.logits, model.bottleneck.head(out.concepts))
    assert_close(torch.cat([model(image_embeds=row[None]).logits for row in embeds]), out.logits)


@given(flags=st.lists(st.booleans(), min_size=6, max_size=6), margin=st.floats(0, 2), seed=st.integers(0, 99))
def test_only_confirmed_concepts_decide_and_else_the_plain_head_does(flags, margin, seed):
    bottleneck = (model := scrambled()).bottleneck
    bottleneck.confirmed.copy_(torch.tensor(flags))
    bottleneck.margin.fill_(margin)
    embeds = F.normalize(torch.randn(8, 32, generator=torch.Generator().manual_seed(seed)))
    out = model(image_embeds=embeds)
    assert not out.concepts[:, ~torch.tensor(flags)].any()
    assert out.concepts.count_nonzero(1).tolist() == [min(2, sum(flags))] * 8
    assert out.concepts[out.named].any(1).all()
    expected = bottleneck.head(out.concepts).where(
        out.named[:, None], bottleneck.plain(bottleneck.standardize(embeds))
    )
    assert_close(out.logits, expected)


def test_the_plain_head_never_overrules_a_concept_that_was_set_or_removed():
    model, embeds = scrambled(), torch.randn(2, 32)
    model.bottleneck.margin.fill_(1e4)
    assert model(image_embeds=embeds, intervene=[None, {"red skin": "off"}]).named.tolist() == [False, True]
    model.bottleneck.similarity_floor[1] = 9
    model.remove_concepts("green peel")
    assert not model(image_embeds=embeds).named.any()
    model.remove_concepts("red skin")
    assert model(image_embeds=embeds).named.all()


def test_only_training_is_noisy():
    model, embeds = scrambled(), torch.randn(16, 32)
    assert torch.equal(model(image_embeds=embeds).concepts, model(image_embeds=embeds).concepts)
    model.train()
    assert not torch.equal(model(image_embeds=embeds).concepts, model(image_embeds=embeds).concepts)


def test_an_intervention_changes_its_concept_and_row_alone():
    model = scrambled()
    batch = vision.batch(model)
    before = model(**batch).concepts
    active, idle = int(before[0].argmax()), int(before[2].argmin())
    out = model(**batch, intervene=[{vision.CONCEPTS[active]: "off"}, None, {vision.CONCEPTS[idle]: 0.7}])
    expected = before.clone()
    expected[0, active], expected[2, idle] = 0, 0.7
    assert_close(out.concepts, expected)
    assert_close(out.predicted_concepts, before)
    assert_close(out.logits, model.bottleneck.head(expected))


def test_the_alignment_loss_is_the_share_of_similarity_that_the_gate_drops():
    model, embeds = scrambled(), torch.randn(4, 32)
    similarity = model.bottleneck(embeds)[1].similarity
    out = model(image_embeds=embeds, labels=torch.tensor([0, 1, 2, 0]))
    expected = (similarity - out.concepts).square().sum(1) / similarity.square().sum(1)
    assert_close(out.loss_terms["alignment"], expected.mean())
    plain = model.bottleneck.readout(F.normalize(embeds))[1]
    assert_close(out.loss, sum(F.cross_entropy(each, torch.tensor([0, 1, 2, 0])) for each in (out.logits, plain)))


def test_as_printed_the_gate_is_one_softmax_and_changes_no_prediction():
    model, embeds = scrambled(recipe="published"), torch.randn(4, 32)
    (logits, *_), reading = model.bottleneck(embeds)
    assert_close(reading.gate.sum(1), torch.ones(4))
    torch.nn.init.normal_(model.bottleneck.gate.weight)
    (after, *_), other = model.bottleneck(embeds)
    assert torch.equal(after, logits)
    assert not torch.allclose(other.gate, reading.gate)


@given(count=st.integers(1, 11), scale=st.floats(0.1, 3), seed=st.integers(0, 99))
def test_the_soft_gate_adds_up_to_the_count_and_lends_the_hard_one_its_gradient(count, scale, seed):
    logits = (scale * torch.randn(6, 40, generator=torch.Generator().manual_seed(seed))).requires_grad_()
    assert_close(soft_gate(logits, count).exp().sum(1), torch.full((6,), float(count)), rtol=0.1, atol=0)
    gate = hard_gate(logits, count)
    assert gate.sum(1).tolist() == [count] * 6
    assert (torch.autograd.grad(gate[:, 0].sum(), logits)[0][:, 0] > 0).all()


def test_the_offsets_cap_a_concepts_share_and_leave_rare_concepts_alone():
    logits = 3 * torch.randn(500, 20)
    logits[:, 0] += 8
    offsets = concept_offsets(logits, 2, 0.3, torch.zeros(20))
    assert hard_gate(logits, 2)[:, 0].mean() > 0.8
    assert hard_gate(logits + offsets, 2)[:, 0].mean() == pytest.approx(0.3, abs=0.05)
    assert not offsets[1:].any()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"concepts_per_image": 0}, "`concepts_per_image` must be a whole number above 0"),
        ({"gate_temperature": 0.0}, "`gate_temperature` must be finite and above 0"),
        ({"concept_spread": 1.5}, "`concept_spread` must lie between 0 and 1"),
        ({"concept_embeddings": torch.ones(2, 32)}, r"\(6, 32\); got \(2, 32\)"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        vision.classifier(**settings)


def test_a_backbone_that_is_no_dual_encoder_is_refused_by_name():
    with pytest.raises(ValueError, match=r"bert.*no dual encoder"):
        cbt.VIRALForImageClassification.from_backbone(tiny.backbone("bert"), vision.CONCEPTS, vision.CLASSES)


def test_consistency_is_the_mean_cosine_of_the_images_that_share_a_concept():
    embeddings = [[2, 0], [0, 1], [1, 0]]
    assert cbt.concept_consistency([[1, 1, 1], [1, 0, 0], [1, 0.5, 0]], embeddings) == pytest.approx((1 / 3 + 1) / 2)
    with pytest.raises(ValueError, match=r"got \(1, 1\) and \(3, 2\)"):
        cbt.concept_consistency([[1]], embeddings)


def test_agreement_is_the_mean_known_label_of_the_active_concepts():
    nan = float("nan")
    labels = [[1, 0.5, 0], [nan, 0.25, 1], [1, nan, 1]]
    assert cbt.concept_agreement([[0.2, 0.9, 0], [1, 1, 0], [0, 1, 0]], labels) == pytest.approx((0.75 + 0.25) / 2)
