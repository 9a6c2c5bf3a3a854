"""Wrapping a model with PEFT so that the bottleneck trains, and saving the result merged or as an adapter."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from accelerate.hooks import remove_hook_from_module
from peft import PeftConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from ..modeling.modeling_concepts import LOADER_STATE
from ..pretrained.adapters import BASE, saved_base, write_base
from ..pretrained.sharing import ConceptModel
from ..tasks import task_model


def with_adapter(model: ConceptModel | PeftModel, peft_config: PeftConfig | None, new_modules: Sequence[str]) -> Any:
    """Apply `peft_config` if there is one, by default to all the backbone's linear layers, and check the result."""
    has_adapter = hasattr(model, "peft_config")
    if peft_config is None:
        saved = {
            name.rpartition(".")[2] for name, each in model.named_modules() if isinstance(each, ModulesToSaveWrapper)
        }
        if has_adapter and not (isinstance(model, PeftModel) and saved.issuperset(new_modules)):
            raise ValueError(
                "This model has an adapter with which the bottleneck would be lost. Pass a plain model and "
                f"`peft_config=`, or a `PeftModel` made with `modules_to_save={list(new_modules)}`."
            )
        return model
    if has_adapter:
        raise ValueError("The model already has an adapter. Leave out `peft_config`, or merge the adapter first.")
    if peft_config.is_prompt_learning:
        raise ValueError(f"{type(peft_config).__name__} adds tokens that cannot be merged into the model. Use LoRA.")

    peft_config = copy.deepcopy(peft_config)
    peft_config.modules_to_save = list(dict.fromkeys([*(peft_config.modules_to_save or []), *new_modules]))
    if peft_config.target_modules is None and not getattr(peft_config, "target_parameters", None):
        peft_config.target_modules = "all-linear"
        peft_config.fan_in_fan_out = any(isinstance(module, Conv1D) for module in model.modules())
    return get_peft_model(model, peft_config)


def sharing_weights(model: Any, stand_in: Callable[[nn.Parameter], nn.Parameter] = lambda weight: weight) -> Any:
    """A copy of the modules that takes no memory: it has the same config, and the same weights or stand-ins."""
    inner = task_model(model)
    shared = {id(weight): stand_in(weight) for weight in model.parameters()}
    return copy.deepcopy(model, shared | {id(each): each for each in (inner.config, inner.processing_class)})


class CopiesOn(TorchFunctionMode):
    """Makes `copy.deepcopy` put each tensor on `device`, also those that bitsandbytes keeps beside its weights."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.__deepcopy__, Tensor.clone) and not args[0].is_meta:
            return args[0].detach().to(self.device, copy=True)
        return func(*args, **(kwargs or {}))


def merged(model: Any) -> ConceptModel:
    """The model with any adapter merged in. That takes a copy, so that training can go on, and takes it on the CPU,
    since a GPU that holds a model in 4 bits has no room for it in 16."""
    if not isinstance(model, PeftModel):
        return model
    figures = model.current_figures()
    with CopiesOn("cpu"):
        model = copy.deepcopy(model)
    if getattr(model, "hf_quantizer", None) is not None:
        remove_hook_from_module(model, recurse=True)  # a `device_map`'s would move the weights back
        # Merging into quantized weights would round away most of what was learned.
        name = model.active_adapter
        config, adapter = model.peft_config[name], get_peft_model_state_dict(model, adapter_name=name)
        plain = model.unload().dequantize()
        vars(plain.config.text_config).pop("quantization_config", None)
        for flag in LOADER_STATE:
            vars(plain).pop(flag, None)
        model = get_peft_model(plain, config)
        set_peft_model_state_dict(model, adapter)
    model = model.merge_and_unload()
    model.config.measured = figures and figures | model.weights_stamp()
    return model


def write_adapter(
    model: PeftModel, task_type: str | None, stage: Path, folder: str, repo_id: str | None, tags: Sequence[str]
) -> None:
    """The body of a save that is bound for `folder`. A base that is not saved anywhere is written with it."""
    inner = model.get_base_model()
    if (origin := saved_base(inner)) is None:
        sharing_weights(model).unload().write_files(stage / BASE)
    model.save_pretrained(stage, save_embedding_layers=False)
    config = copy.deepcopy(model.active_peft_config)
    config.task_type, config.inference_mode = task_type, True
    config.save_pretrained(stage)
    write_base(inner, origin, stage, folder, repo_id)
    inner.write_companions(stage, repo_id, tags=tags)
