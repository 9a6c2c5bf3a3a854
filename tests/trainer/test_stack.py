"""The models with the libraries that are extras."""

import sys

import evaluate
import pytest
import torch
from bitsandbytes.nn import Linear4bit
from datasets import Features, Value
from peft import LoraConfig
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM, BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer

import cb_transformers as cbt

from .. import tiny

FOUR_BITS = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}


@pytest.fixture
def llama(tmp_path):
    return tiny.save_backbone(tmp_path / "llama", "llama", AutoModelForCausalLM, hidden_size=64, intermediate_size=64)


def linear_types(module):
    return {type(layer) for layer in module.modules() if isinstance(layer, nn.Linear)}


def test_loading_in_4_bits_quantizes_the_backbone_alone(llama, tmp_path):
    tiny.scrambled(cbt.CBLLMForCausalLM.from_backbone(llama, tiny.CONCEPTS)).save_pretrained(tmp_path / "saved")
    model = AutoModel.from_pretrained(tmp_path / "saved", **FOUR_BITS)
    assert linear_types(model.model.backbone) == {Linear4bit}
    assert linear_types(model.bottleneck) == {nn.Linear}
    assert not torch.allclose(model(**tiny.batch(model), intervene="sky").logits, model(**tiny.batch(model)).logits)


@pytest.mark.parametrize("already_used", [False, True])
def test_qlora_trains_and_its_save_keeps_what_was_learned(already_used, llama, tmp_path):
    model = cbt.CBLLMForCausalLM.from_backbone(llama, tiny.CONCEPTS, **({} if already_used else FOUR_BITS))
    if already_used:
        model.save_pretrained(tmp_path / "saved")
        model = AutoModel.from_pretrained(tmp_path / "saved", **FOUR_BITS)
        model.generate(**tiny.batch(model), max_new_tokens=1)
    trainer = cbt.CBTrainer(
        model, tiny.arguments(tmp_path / "out", max_steps=4), train_dataset=tiny.topic_data(), peft_config=LoraConfig()
    )
    trainer.train()
    trainer.save_model()
    assert any(type(layer).__module__ == "peft.tuners.lora.bnb" for layer in model.modules())
    loaded, inputs = AutoModel.from_pretrained(tmp_path / "out"), tiny.batch(model)
    torch.testing.assert_close(loaded(**inputs).logits, model.eval()(**inputs).logits, atol=2e-3, rtol=0)


def test_quantizing_without_bitsandbytes_names_the_extra(llama, monkeypatch, tmp_path):
    cbt.CBLLMForCausalLM.from_backbone(llama, tiny.CONCEPTS).save_pretrained(tmp_path / "saved")
    monkeypatch.setattr(
        sys.modules["cb_transformers.modeling.checkpoints"], "is_bitsandbytes_available", lambda: False
    )
    with pytest.raises(ImportError, match=r"cb-transformers\[quantization\]"):
        cbt.CBLLMForCausalLM.from_backbone(llama, tiny.CONCEPTS, **FOUR_BITS)
    with pytest.raises(ImportError, match=r"cb-transformers\[quantization\]"):
        AutoModel.from_pretrained(tmp_path / "saved", **FOUR_BITS)


def test_trl_computes_the_models_own_token_loss_and_trains_the_bottleneck(tmp_path):
    model = tiny.scrambled(tiny.language_model("gemma2"))
    args = SFTConfig(
        str(tmp_path), max_steps=1, per_device_train_batch_size=4, use_cpu=True, bf16=False, save_strategy="no"
    )
    trainer = SFTTrainer(
        model, args, train_dataset=tiny.topic_data(4).remove_columns("label"), processing_class=model.processing_class
    )
    expected, before = (
        model(**next(iter(trainer.get_train_dataloader()))).loss.item(),
        model.bottleneck.up.weight.clone(),
    )
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-4)
    assert not torch.equal(model.bottleneck.up.weight, before)


class Accuracy(evaluate.Metric):
    def _info(self):
        return evaluate.MetricInfo("Accuracy", "", Features(predictions=Value("int64"), references=Value("int64")))

    def _compute(self, predictions, references):
        return {"accuracy": sum(a == b for a, b in zip(predictions, references, strict=True)) / len(references)}


def test_evaluates_evaluator_scores_a_classifier_as_the_trainer_does(tmp_path):
    model, data = tiny.scrambled(tiny.classifier()), tiny.class_data(12)
    predicted = cbt.CBTrainer(model, tiny.arguments(tmp_path)).predict(data)
    result = evaluate.evaluator("text-classification").compute(
        model,
        data.map(lambda row: {"index": model.config.label2id[row["label"]]}),
        metric=Accuracy(cache_dir=str(tmp_path)),
        tokenizer=model.processing_class,
        label_column="index",
        label_mapping=model.config.label2id,
    )
    assert result["accuracy"] == (predicted.predictions.argmax(-1) == predicted.label_ids).mean()
