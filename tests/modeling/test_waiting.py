"""No step of ours reads a tensor's values, which on a GPU would wait for the device. `test_cuda` checks it there."""

import inspect
import traceback
from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from torch.overrides import TorchFunctionMode
from transformers import TrainerCallback

import cb_transformers as cbt

from .. import tiny
from .. import tiny_vision as vision

KINDS = tiny.KINDS | {"viral": (vision.classifier, vision.image_data)}
PACKAGE, TORCH = (str(Path(module.__file__).parent) for module in (cbt, torch))
READING = {"item", "tolist", "numpy", "cpu", "nonzero", "unique", "bincount", "masked_select", "equal", "allclose"}
CASTS = {"__bool__", "__int__", "__float__", "__index__"}
# Each asks first whether its tensors are on the CPU, where a read is free.
ON_THE_CPU_ONLY = {"_padding_to_move", "token_loss", "DivergenceWatch.check"}


class Reads(TorchFunctionMode):
    """Lists the package's functions that read values, or make a shape depend on them."""

    def __init__(self):
        super().__init__()
        self.functions = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe().f_back))
        name = getattr(func, "__name__", "")
        index = args[1] if name == "__getitem__" else ()
        masks = [each for each in (index if isinstance(index, tuple) else [index]) if isinstance(each, torch.Tensor)]
        if name in READING | CASTS or any(each.dtype == torch.bool for each in masks):
            caller = next(each for each in frames if not each.f_code.co_filename.startswith(TORCH))
            if caller.f_code.co_filename.startswith(PACKAGE):
                self.functions.append(caller.f_code.co_qualname.partition(".<")[0])
        return func(*args, **(kwargs or {}))


def test_a_decoding_step_reads_no_values():
    model, found = tiny.scrambled(tiny.language_model()), []
    for tokens in (2, 12):
        with Reads() as reads:
            model.generate(**tiny.batch(model), intervene="food", min_new_tokens=tokens, max_new_tokens=tokens)
        found.append(reads.functions)
    assert found[0] == found[1] != []  # the intervention is checked, once for the whole call


@pytest.mark.parametrize("kind", KINDS)
def test_a_training_step_reads_no_values(kind, tmp_path):
    (build, data), reads = KINDS[kind], Reads()

    class Watch(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 1:
                reads.__enter__()
            elif state.global_step == 3:
                reads.__exit__(None, None, None)
                control.should_training_stop = True

    settings = {"max_steps": 1000, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    lora = None if kind == "viral" else LoraConfig(r=2)
    args = tiny.arguments(tmp_path, **settings)
    cbt.CBTrainer(build(), args, train_dataset=data(), peft_config=lora, callbacks=[Watch()]).train()
    assert set(reads.functions) <= ON_THE_CPU_ONLY
