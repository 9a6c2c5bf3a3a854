"""What the caller gave stays as it was, and a save tells nothing of this machine."""

import json

import pytest
import torch
from huggingface_hub import HfApi
from huggingface_hub.errors import LocalEntryNotFoundError
from peft import LoraConfig
from transformers import AutoModel, AutoModelForCausalLM

import cb_transformers as cbt
from cb_transformers.modeling import checkpoints
from cb_transformers.pretrained.backbones import backbone_name
from cb_transformers.pretrained.sharing import upload_model

from .. import tiny
from .. import tiny_vision as vision
from ..mock_hub import mock_hub


def test_the_callers_tokenizer_is_never_changed(tmp_path):
    tokenizer = tiny.tokenizer()
    reader = cbt.CBLLMForSequenceClassification.from_backbone(
        tiny.backbone("bert"), tiny.CONCEPTS, tiny.LABELS, processing_class=tokenizer
    )
    before = reader(**tiny.batch(reader)).logits
    for given in (tokenizer, reader.processing_class):
        stock = tiny.backbone("llama", AutoModelForCausalLM)
        writer = cbt.CBLLMForCausalLM.from_backbone(stock, tiny.CONCEPTS, processing_class=given)
        cbt.CBTrainer(writer, tiny.arguments(tmp_path), None, tiny.topic_data(), processing_class=given)
        assert writer.processing_class("a")["input_ids"] == [tiny.END, 4]
    assert torch.equal(reader(**tiny.batch(reader)).logits, before)
    cbt.fit_head(reader, tiny.class_data(), processing_class=tokenizer)
    assert (tokenizer.pad_token, tokenizer.padding_side, tokenizer("a")["input_ids"]) == (None, "right", [4])


@pytest.mark.parametrize("kind", ["language_model", "images"])
def test_the_callers_backbone_lends_its_weights_and_nothing_else(kind, tmp_path):
    stock = (
        vision.dual_encoder("clip")
        if kind == "images"
        else tiny.backbone("llama", AutoModelForCausalLM, eos_token_id=5)
    )

    def state():
        flags = [weight.requires_grad for weight in stock.parameters()]
        return stock.config.to_dict(), repr(stock), flags, [module.training for module in stock.modules()]

    before = state()
    if kind == "images":
        embeddings = torch.randn(2, stock.config.projection_dim)
        model = cbt.VIRALForImageClassification.from_backbone(
            stock, ["a", "b"], ["x", "y"], concept_embeddings=embeddings
        )
    else:
        model = cbt.CBLLMForCausalLM.from_backbone(stock, tiny.CONCEPTS, processing_class=tiny.tokenizer())
        args = tiny.arguments(tmp_path, max_steps=1)
        cbt.CBTrainer(model, args, None, tiny.topic_data(), peft_config=LoraConfig()).train()
    assert state() == before
    assert model.get_input_embeddings().weight.data_ptr() in {weight.data_ptr() for weight in stock.parameters()}


@pytest.mark.parametrize("save_adapter", [False, True])
def test_no_saved_file_holds_a_local_path_and_the_audit_still_finds_the_backbone(save_adapter, tmp_path):
    source = tiny.save_backbone(tmp_path / "alices-backbone", "llama", AutoModelForCausalLM)
    model = cbt.CBLLMForCausalLM.from_backbone(source, tiny.CONCEPTS)
    model.processing_class.init_kwargs["merges_file"] = f"{source}/tokenizer.json"
    args = tiny.arguments(tmp_path / "out", max_steps=1, save_adapter=save_adapter)
    trainer = cbt.CBTrainer(model, args, None, tiny.topic_data(), peft_config=LoraConfig())
    trainer.train()
    trainer.save_model()
    AutoModel.from_pretrained(tmp_path / "out").save_pretrained(tmp_path / "again")
    for file in (path for name in ("out", "again") for path in (tmp_path / name).rglob("*.*")):
        assert not any(word.encode() in file.read_bytes() for word in (tmp_path.name, "alices")), file
    assert backbone_name(model) == backbone_name(AutoModel.from_pretrained(tmp_path / "again")) == source


def test_a_backbones_hub_name_is_saved(tmp_path):
    tiny.classifier(backbone_name="team/encoder").save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["backbone_name"] == "team/encoder"


def time_out(*args, **kwargs):
    raise LocalEntryNotFoundError("This is how the Hub's client reports a timeout.")


def test_a_hub_that_does_not_answer_is_not_taken_for_an_absent_file(monkeypatch, tmp_path):
    monkeypatch.setattr(checkpoints, "hf_hub_download", time_out)
    monkeypatch.setattr(checkpoints, "is_offline_mode", lambda: False)
    with pytest.raises(OSError, match="did not say whether team/name has"):
        checkpoints.has_file("team/name", "tokenizer.json", {"cache_dir": tmp_path})
    assert not checkpoints.has_file("team/name", "tokenizer.json", {"cache_dir": tmp_path, "local_files_only": True})


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_hub_or_a_mirror_that_lacks_a_file_is_believed(is_mirror, tmp_path):
    with mock_hub(is_mirror) as hub:
        hub.repos["team/name"] = {"here.json": b"{}"}
        where = {"endpoint": hub.url, "cache_dir": tmp_path, "token": False}
        assert [checkpoints.has_file("team/name", name, where) for name in ("here.json", "no.json")] == [True, False]


@pytest.mark.parametrize(("private", "error", "message"), [(None, OSError, "timeout"), (True, ValueError, "public")])
def test_nothing_is_pushed_over_an_unread_card_or_to_a_repository_that_should_be_private(
    private, error, message, monkeypatch, tmp_path
):
    monkeypatch.setattr(HfApi, "hf_hub_download", time_out)
    with mock_hub() as hub:
        hub.repos["team/name"] = {"README.md": b"Ours."}
        with pytest.raises(error, match=message):
            upload_model(HfApi(hub.url, "hf_dummy"), tmp_path, [], "A card.", "team/name", None, private)
        assert hub.repos["team/name"] == {"README.md": b"Ours."}
