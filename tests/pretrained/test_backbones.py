"""One test body per behavior, run on every family."""

import pytest
import torch
from torch.testing import assert_close
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
)

import cb_transformers as cbt

from .. import tiny

# Each has a head that does more than GPT-2's: a scale, a narrower width, a bias; or a recurrent cache.
UNUSUAL_DECODERS = ["granite", "cohere", "opt", "phi", "mamba"]
CASES = [(tiny.classifier, family) for family in tiny.ENCODERS + tiny.DECODERS]
CASES += [(tiny.language_model, family) for family in tiny.DECODERS]


@pytest.mark.parametrize("family", tiny.DECODERS + UNUSUAL_DECODERS)
def test_an_untrained_language_model_has_its_backbones_logits(family, tmp_path):
    stock = tiny.backbone(family, AutoModelForCausalLM)
    input_ids = torch.randint(3, len(tiny.VOCABULARY), (2, 7))
    expected = stock(input_ids).logits

    model = cbt.CBLLMForCausalLM.from_backbone(stock, tiny.CONCEPTS)
    model.save_pretrained(tmp_path)

    for each in (model, AutoModel.from_pretrained(tmp_path), stock):
        assert_close(each(input_ids).logits, expected, rtol=0, atol=0)


@pytest.mark.parametrize("family", tiny.DECODERS)
def test_logits_do_not_depend_on_later_tokens(family):
    model = tiny.scrambled(tiny.language_model(family))
    logits = model(torch.tensor([[3, 4, 5, 6], [3, 4, 9, 10]])).logits
    assert_close(logits[0, :2], logits[1, :2])
    assert not torch.allclose(logits[0, 2:], logits[1, 2:])


@pytest.mark.parametrize(("build", "family"), CASES)
def test_a_reload_gives_the_same_outputs(build, family, tmp_path):
    model = tiny.scrambled(build(family))
    model.save_pretrained(tmp_path)
    loaded, info = AutoModel.from_pretrained(tmp_path, output_loading_info=True)

    assert type(loaded) is type(model)
    assert not any(info.values())
    expected, actual = (each(**tiny.batch(each), intervene="sky") for each in (model, loaded))
    assert_close(actual.logits, expected.logits)
    assert_close(actual.predicted_concepts, expected.predicted_concepts)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(("build", "family"), CASES)
def test_padding_changes_nothing(build, family, side):
    model = tiny.scrambled(build(family))
    inputs = tiny.batch(model, padding_side=side)
    together = model(**inputs).logits
    for row, text in enumerate(tiny.TEXTS):
        logits = together[row] if together.ndim == 2 else together[row][inputs["attention_mask"][row].bool()]
        assert_close(logits, model(**tiny.batch(model, [text])).logits[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", tiny.ENCODERS + tiny.DECODERS)
def test_class_logits_are_the_bias_plus_the_concepts_contributions(family):
    model = tiny.scrambled(tiny.classifier(family))
    out, head = model(**tiny.batch(model)), model.bottleneck.head
    assert (out.concepts >= 0).all()
    assert_close(out.logits, head.bias + (head.weight * out.concepts[:, None]).sum(-1))


@pytest.mark.parametrize(("build", "family"), CASES)
def test_every_parameter_takes_part_in_training(build, family):
    model = tiny.scrambled(build(family)).train()
    inputs = tiny.batch(model, padding_side="right")
    labels = torch.tensor([0, 1, 1]) if build is tiny.classifier else inputs["input_ids"]
    out = model(**inputs, labels=labels, concept_labels=torch.eye(3))
    (out.loss + sum(out.loss_terms.values())).backward()
    assert [name for name, parameter in model.named_parameters() if parameter.grad is None] == []


def test_recorded_states_line_up_with_a_left_padded_input():
    model = tiny.classifier("bert")
    model.set_attn_implementation("eager")
    wanted = {"output_hidden_states": True, "output_attentions": True}
    padded = model(**tiny.batch(model, padding_side="left"), **wanted)
    alone = model(**tiny.batch(model, tiny.TEXTS[2:]), **wanted)
    assert_close(padded.hidden_states[-1][2, -4:], alone.hidden_states[-1][0])
    assert_close(padded.attentions[0][2, :, -4:, -4:], alone.attentions[0][0])


@pytest.mark.parametrize("auto_class", [AutoModelForMaskedLM, AutoModelForSequenceClassification])
def test_a_task_model_serves_as_a_backbone_and_keeps_working(auto_class, tmp_path):
    stock, input_ids = tiny.backbone("bert", auto_class), torch.tensor([[3, 4, 5]])
    before = stock(input_ids).logits
    model = cbt.CBLLMForSequenceClassification.from_backbone(stock, tiny.CONCEPTS, tiny.LABELS)
    model.save_pretrained(tmp_path)
    assert_close(stock(input_ids).logits, before)
    assert_close(AutoModel.from_pretrained(tmp_path)(input_ids).logits, model(input_ids).logits)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_resized_vocabulary_survives_wrapping_and_saving(family, tmp_path):
    stock = tiny.backbone(family, AutoModelForCausalLM)
    stock.resize_token_embeddings(40)
    input_ids = torch.tensor([[3, 39]])
    expected = stock(input_ids).logits
    model = cbt.CBLLMForCausalLM.from_backbone(stock, tiny.CONCEPTS)
    model.resize_token_embeddings(48)
    model.save_pretrained(tmp_path)
    loaded = AutoModel.from_pretrained(tmp_path)

    assert loaded(input_ids).logits.shape[-1] == 48
    assert_close(loaded(input_ids).logits[..., :40], expected)
    assert (loaded.lm_head.weight is loaded.get_input_embeddings().weight) == (family == "gpt2")


def test_keywords_go_to_the_config_or_to_the_loader(tmp_path):
    folder = tiny.save_backbone(tmp_path, "llama", AutoModelForCausalLM)
    model = cbt.CBLLMForCausalLM.from_backbone(folder, ["one"], exclusive=False, dtype=torch.bfloat16)
    assert model.config.exclusive is False
    assert model.lm_head.weight.dtype == torch.bfloat16
    with pytest.raises(TypeError, match="exclusiv"):
        cbt.CBLLMForCausalLM.from_backbone(folder, tiny.CONCEPTS, exclusiv=False)
    with pytest.raises(TypeError, match=r"dtype.*already loaded"):
        tiny.language_model(dtype=torch.bfloat16)


def test_a_16_bit_checkpoint_is_loaded_in_float32_unless_asked(tmp_path):
    tiny.backbone("llama", AutoModelForCausalLM).to(torch.bfloat16).save_pretrained(tmp_path)
    assert cbt.CBLLMForCausalLM.from_backbone(tmp_path, tiny.CONCEPTS).dtype == torch.float32
    assert cbt.CBLLMForCausalLM.from_backbone(tmp_path, tiny.CONCEPTS, dtype="auto").dtype == torch.bfloat16


def test_labels_default_to_the_classes_of_the_concepts():
    concepts = {"bad": ["slow", {"name": "loud", "description": "It is noisy."}], "good": ["tasty", "loud"]}
    config = cbt.CBLLMForSequenceClassification.from_backbone(tiny.backbone("bert"), cbt.ConceptSet(concepts)).config
    assert config.id2label == {0: "bad", 1: "good"}
    assert config.concept_names == ["slow", "loud", "tasty"]
    assert config.concept_descriptions == {"loud": "It is noisy."}
    assert config.concept_classes["loud"] == ["bad", "good"]


@pytest.mark.parametrize(
    ("labels", "kwargs", "message"),
    [
        (None, {}, "list of the classes"),
        (["a"], {}, "at least two"),
        (["a", "a"], {}, "'a' is listed more than once"),
        (["a", "b"], {"problem_type": "regression"}, "regression"),
    ],
)
def test_unusable_labels_are_refused(labels, kwargs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cbt.CBLLMForSequenceClassification.from_backbone(tiny.backbone("bert"), tiny.CONCEPTS, labels, **kwargs)


@pytest.mark.parametrize("wrap", [dict, cbt.ConceptSet])
def test_default_labels_keep_their_written_order_whatever_concepts_they_share(wrap):
    concepts = wrap({"a": ["x"], "b": ["y"], "c": ["x"], "other": []})
    config = cbt.CBLLMForSequenceClassification.from_backbone(tiny.backbone("bert"), concepts).config
    assert list(config.label2id) == ["a", "b", "c", "other"]


def test_one_concept_cannot_be_exclusive():
    with pytest.raises(ValueError, match="exclusive=False"):
        cbt.CBLLMForCausalLM.from_backbone(tiny.backbone("gpt2", AutoModelForCausalLM), ["alone"])


@pytest.mark.parametrize(
    ("family", "auto_class", "overrides", "reason"),
    [
        ("bert", AutoModelForCausalLM, {"is_decoder": True}, "head does more"),
        ("gpt2", AutoModel, {}, "no linear head"),
        ("llama", AutoModelForCausalLM, {"is_causal": False}, "not causal"),
        ("t5", AutoModel, {"d_ff": 48}, "encoder-decoder"),
    ],
)
def test_a_language_model_refuses_a_backbone_by_name(family, auto_class, overrides, reason):
    with pytest.raises(ValueError, match=f"'{family}'.*{reason}"):
        cbt.CBLLMForCausalLM.from_backbone(tiny.backbone(family, auto_class, **overrides), tiny.CONCEPTS)


def test_an_encoders_folder_is_refused_as_a_language_model(tmp_path):
    with pytest.raises(ValueError, match=f"{tmp_path.name}.*'distilbert'.*AutoModelForCausalLM"):
        cbt.CBLLMForCausalLM.from_backbone(tiny.save_backbone(tmp_path, "distilbert"), tiny.CONCEPTS)


def test_a_classifier_refuses_a_model_of_images_and_one_of_our_own():
    vit = AutoModel.from_config(AutoConfig.for_model("vit", **tiny.SIZES))
    for stock, message in [(vit, r"'vit'.*not a model of text"), (tiny.classifier(), "already has a concept")]:
        with pytest.raises(ValueError, match=message):
            cbt.CBLLMForSequenceClassification.from_backbone(stock, tiny.CONCEPTS, tiny.LABELS)
