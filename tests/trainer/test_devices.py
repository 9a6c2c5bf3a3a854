"""What a CPU can show of other devices."""

import copy
import inspect

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from transformers import TrainingArguments

import cb_transformers as cbt
from cb_transformers.tasks import image_classification
from cb_transformers.trainer import adapters

from .. import tiny
from .. import tiny_vision as vision


def test_a_replica_of_the_head_passes_on_its_gradient():
    model = tiny.language_model()
    batch, weight = tiny.batch(model), model.lm_head.weight
    (expected,) = torch.autograd.grad(model(**batch, labels=batch["input_ids"]).loss, weight)
    # As `DataParallel` builds it, but for the copy between GPUs.
    model.lm_head = model.lm_head._replicate_for_data_parallel()
    model.lm_head.weight, model.lm_head.bias = weight.clone(), None
    model(**batch, labels=batch["input_ids"], skip_logits=True).loss.backward()
    assert_close(weight.grad, expected)


class MixedMoves(TorchFunctionMode):
    """Lists the places that move a tensor into or out of float64 in one step, which Apple's GPUs cannot."""

    def __init__(self):
        super().__init__()
        self.places = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.Tensor.to, torch.Tensor.copy_):
            caller, formats = inspect.currentframe().f_back, {each.dtype for each in args if torch.is_tensor(each)}
            if len(formats) > 1 and torch.float64 in formats:
                self.places.add(f"{caller.f_code.co_name}:{caller.f_lineno}")
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("kind", ["language_model", "classifier", "images"])
def test_no_fit_moves_a_tensor_and_changes_float64_at_once(kind, tmp_path):
    build, data = tiny.KINDS.get(kind, (vision.classifier, vision.image_data))
    trainer = cbt.CBTrainer(build(), tiny.arguments(tmp_path, max_steps=1), None, data())
    with MixedMoves() as moves:
        torch.zeros(1).to(torch.zeros(1).double())
        assert moves.places.pop()
        trainer.train()
    assert moves.places == set()


def test_a_merge_copies_straight_to_another_device():
    model = get_peft_model(tiny.language_model(), LoraConfig(target_modules=["q_proj"]))
    model.scales = torch.ones(2)  # as bitsandbytes keeps them, neither a parameter nor a buffer
    with adapters.CopiesOn("meta"):
        copied = copy.deepcopy(model)
    assert all(each.is_meta for each in (*copied.parameters(), *copied.buffers(), copied.scales))
    assert not any(each.is_meta for each in (*model.parameters(), model.scales))


def test_images_are_embedded_where_the_model_will_train(monkeypatch, tmp_path):
    def embed(model, *args, **kwargs):
        raise InterruptedError(model.backbone.device)

    monkeypatch.setattr(image_classification, "embed_pictures", embed)
    args = tiny.arguments(tmp_path, use_cpu=False, device_name="meta")
    with pytest.raises(InterruptedError, match="meta"):
        cbt.CBTrainer(vision.classifier(recipe="published"), args, None, vision.image_data())


def test_a_named_device_is_the_only_one(monkeypatch, tmp_path):
    monkeypatch.setattr(TrainingArguments, "n_gpu", 4)
    args = cbt.CBTrainingArguments(str(tmp_path), device_name="cuda:1", per_device_train_batch_size=16)
    assert (args.device, args.n_gpu, args.train_batch_size) == (torch.device("cuda:1"), 1, 16)
    trainer = cbt.CBTrainer(tiny.classifier(), tiny.arguments(tmp_path, use_cpu=False, device_name="meta"))
    assert trainer.accelerator.device.type == trainer.model.backbone.device.type == "meta"
    with pytest.raises(ValueError, match="contradicts"):
        tiny.arguments(tmp_path, device_name="cuda:1")
    assert tiny.arguments(tmp_path, use_cpu=False, device_name="cpu").use_cpu
