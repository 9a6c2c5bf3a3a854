"""No argument is accepted and ignored."""

import os

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM

import cb_transformers as cbt

from .. import tiny
from .. import tiny_vision as vision

BUILDS = {"classifier": tiny.classifier, "language_model": tiny.language_model, "images": vision.classifier}
kinds = pytest.mark.parametrize("kind", BUILDS)


@kinds
def test_forward_refuses_what_it_would_not_use(kind):
    model = BUILDS[kind]()
    batch = (vision if kind == "images" else tiny).batch(model)
    with pytest.raises(TypeError, match=r"`intervention`\. Did you mean `intervene`"):
        model(**batch, intervention="sky")
    foreign = {"classifier": "skip_logits", "language_model": "loss_weights", "images": "spatial_shapes"}[kind]
    with pytest.raises(TypeError, match=foreign):
        model(**batch, **{foreign: torch.ones(3)})
    assert model(**batch, output_hidden_states=True).hidden_states


def test_generating_refuses_a_misspelling():
    model = tiny.language_model()
    with pytest.raises(ValueError, match="intervention"):
        model.generate(**tiny.batch(model), intervention="sky", max_new_tokens=1)
    with pytest.raises(TypeError, match="intervene"):
        model.generate_batch([[3]], intervention="sky")


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("classifier", {"exclusive": False}),
        ("classifier", {"num_labels": 3}),
        ("classifier", {"state_size": 8}),
        ("classifier", {"concepts_per_image": 3}),
        ("language_model", {"problem_type": "multi_label_classification"}),
        ("language_model", {"max_windows": 2}),
        ("language_model", {"id2label": {0: "a"}}),
        ("language_model", {"eraser_rank": 2, "recipe": "published"}),
    ],
)
def test_from_backbone_refuses_the_settings_of_another_model(kind, settings, pretrained):
    task = cbt.CBLLMForSequenceClassification if kind == "classifier" else cbt.CBLLMForCausalLM
    with pytest.raises(TypeError, match=next(iter(settings))):
        task.from_backbone(pretrained, {"a": ["x"], "b": ["y"]}, **settings)


def test_from_backbone_passes_on_the_loaders_and_the_backbones_settings(pretrained):
    model = cbt.CBLLMForCausalLM.from_backbone(pretrained, tiny.CONCEPTS, attention_dropout=0.25, dtype=torch.bfloat16)
    assert (model.config.text_config.attention_dropout, model.dtype) == (0.25, torch.bfloat16)


def test_saving_pushing_and_loading_refuse_a_wrong_keyword_before_they_write(tmp_path, monkeypatch):
    monkeypatch.setattr("cb_transformers.pretrained.sharing.HfApi", lambda **_: pytest.fail("went on to push"))
    model = tiny.language_model()
    with pytest.raises(TypeError, match="Did you mean `card_examples`"):
        model.save_pretrained(tmp_path, card_example=["soup"])
    with pytest.raises(ValueError, match="safetensors only"):
        model.save_pretrained(tmp_path, safe_serialization=False)
    with pytest.raises(TypeError, match="Did you mean `private`"):
        model.push_to_hub("team/name", privat=True)
    assert os.listdir(tmp_path) == []
    model.save_pretrained(tmp_path, safe_serialization=True)
    for auto_class, settings in ((AutoModel, {"intervene": "sky"}), (AutoModelForCausalLM, {"max_windows": 2})):
        with pytest.raises(TypeError, match=next(iter(settings))):
            auto_class.from_pretrained(tmp_path, **settings)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        ("classifier", "eraser_fits", 2),
        ("classifier", "alignment_loss_weight", 2.0),
        ("language_model", "class_weights", "balanced"),
        ("language_model", "head_concepts_per_class", 2),
        ("images", "learning_rate", 1e-5),
        ("images", "max_length", 8),
    ],
)
def test_the_trainer_refuses_the_arguments_of_another_model(kind, name, value, tmp_path):
    with pytest.raises(ValueError, match=f"no use for .'{name}"):
        cbt.CBTrainer(BUILDS[kind](), tiny.arguments(tmp_path, **{name: value}))


@kinds
def test_a_trainers_own_arguments_serve_again(kind, tmp_path):
    args = cbt.CBTrainer(BUILDS[kind](), tiny.arguments(tmp_path)).args
    assert cbt.CBTrainer(BUILDS[kind](), args).args.learning_rate == args.learning_rate
