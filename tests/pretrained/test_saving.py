import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    pipeline,
)

import cb_transformers as cbt

from .. import tiny

both = pytest.mark.parametrize("build", [tiny.classifier, tiny.language_model])


@pytest.mark.parametrize(
    ("build", "task"),
    [(tiny.classifier, AutoModelForSequenceClassification), (tiny.language_model, AutoModelForCausalLM)],
)
def test_the_auto_classes_give_the_task_model(build, task, tmp_path):
    model = build()
    model.save_pretrained(tmp_path)
    config = AutoConfig.from_pretrained(tmp_path)
    assert (type(config), config.concept_names) == (type(model.config), tiny.CONCEPTS)
    for auto_class in (AutoModel, task):
        assert type(auto_class.from_pretrained(tmp_path)) is type(auto_class.from_config(config)) is type(model)


@both
def test_a_model_built_from_a_config_starts_like_one_from_a_backbone(build):
    model = build()
    fresh = AutoModel.from_config(model.config).bottleneck.state_dict()
    for name, tensor in model.bottleneck.state_dict().items():
        is_constant = tensor.unique().numel() == 1
        assert torch.equal(fresh[name], tensor) if is_constant else 0.5 < fresh[name].std() / tensor.std() < 3, name


def test_the_backbones_tokenizer_follows_the_model_through_two_saves(tmp_path):
    source = tiny.save_backbone(tmp_path / "backbone", "gpt2", AutoModelForCausalLM)
    cbt.CBLLMForCausalLM.from_backbone(source, tiny.CONCEPTS).save_pretrained(tmp_path / "first")
    AutoModel.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    batch = AutoTokenizer.from_pretrained(tmp_path / "second")(["", "the a"], padding=True)
    assert batch["input_ids"] == [[tiny.PAD, tiny.PAD, tiny.END], [tiny.END, 3, 4]]
    assert batch["attention_mask"] == [[0, 0, 1], [1, 1, 1]]


def test_a_backbone_without_a_padding_token_pads_with_the_end_token():
    stock = tiny.backbone("gpt2", AutoModelForCausalLM, pad_token_id=None)
    model = cbt.CBLLMForCausalLM.from_backbone(stock, tiny.CONCEPTS, processing_class=tiny.tokenizer())
    assert model.processing_class.pad_token_id == model.generation_config.pad_token_id == tiny.END


def test_no_tokenizer_is_made_up_for_a_folder_without_one(tmp_path):
    tiny.backbone("bert").save_pretrained(tmp_path)
    model = cbt.CBLLMForSequenceClassification.from_backbone(tmp_path, tiny.CONCEPTS, tiny.LABELS)
    assert model.processing_class is None
    with pytest.raises(ValueError, match="processing_class"):
        cbt.CBTrainer(model, tiny.arguments(tmp_path), train_dataset=tiny.class_data())


@both
def test_a_newer_format_is_refused(build, tmp_path):
    build().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["format_version"] == 2
    (tmp_path / "config.json").write_text(json.dumps(config | {"format_version": 3}))
    with pytest.raises(ValueError, match=r"format version 3.*Upgrade"):
        AutoModel.from_pretrained(tmp_path)


@both
def test_a_checkpoint_that_lacks_a_tensor_is_refused(build, tmp_path):
    build().save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    save_file(
        {name: tensor.clone() for name, tensor in tensors.items() if "reader.bias" not in name},
        tmp_path / "model.safetensors",
    )
    with pytest.raises(ValueError, match=r"lacks 1 .*reader\.bias"):
        AutoModel.from_pretrained(tmp_path)


def test_a_plain_checkpoint_points_to_from_backbone(tmp_path):
    with pytest.raises(ValueError, match="from_backbone"):
        cbt.CBLLMForCausalLM.from_pretrained(tiny.save_backbone(tmp_path, "gpt2", AutoModelForCausalLM))


def test_saving_onto_a_file_raises_and_keeps_it(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(NotADirectoryError, match="notes"):
        tiny.classifier().save_pretrained(tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "mine"


@both
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_bottleneck_stays_in_float32_beside_a_16_bit_backbone(build, dtype, tmp_path):
    model = tiny.scrambled(build())
    model.save_pretrained(tmp_path)
    loaded = AutoModel.from_pretrained(tmp_path, dtype=dtype)
    assert loaded.get_input_embeddings().weight.dtype == dtype
    assert_close(loaded.bottleneck.state_dict(), model.bottleneck.state_dict(), rtol=0, atol=0)
    assert_close(loaded(**tiny.batch(model)).concepts, model(**tiny.batch(model)).concepts, atol=0.05, rtol=0)


@both
def test_autocast_does_not_reach_the_concepts(build):
    model = build()
    with torch.autocast("cpu", torch.bfloat16):
        assert model(**tiny.batch(model)).concepts.dtype == torch.float32


@both
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_the_attention_implementation_reaches_the_backbone(build, attention, tmp_path):
    build().save_pretrained(tmp_path)
    loaded = AutoModel.from_pretrained(tmp_path, attn_implementation=attention)
    assert loaded.base_model.backbone.config._attn_implementation == attention


def test_the_stock_pipeline_classifies(tmp_path):
    model = tiny.scrambled(tiny.classifier())
    model.save_pretrained(tmp_path)
    scores = model(**tiny.batch(model)).logits.softmax(-1)
    answers = pipeline("text-classification", str(tmp_path))(tiny.TEXTS, batch_size=3)
    assert [answer["label"] for answer in answers] == [tiny.LABELS[index] for index in scores.argmax(-1)]
    assert [answer["score"] for answer in answers] == pytest.approx(scores.amax(-1).tolist(), abs=1e-5)
