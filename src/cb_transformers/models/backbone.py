"""Loading a backbone and checking it, with no code for any one family."""

import copy
import dataclasses
import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import is_bitsandbytes_available

from .keywords import LOADER_KEYWORDS, refuse_unknown
from .tokenization import HUB_KEYWORDS

BackboneLike: TypeAlias = str | os.PathLike | PreTrainedModel


class UnsupportedBackboneError(ValueError):
    def __init__(self, config: PreTrainedConfig, reason: str) -> None:
        name = f"{config.name_or_path!r} " if config.name_or_path else ""
        super().__init__(f"The backbone {name}of type {config.model_type!r} cannot be used: {reason}.")


def require_quantization_extra(quantization_config: Any) -> None:
    if isinstance(quantization_config, dict):
        method = quantization_config.get("quant_method")
    else:
        method = getattr(quantization_config, "quant_method", None)
    if method == "bitsandbytes" and not is_bitsandbytes_available():
        raise ImportError("4-bit and 8-bit models need bitsandbytes: pip install 'cb-transformers[quantization]'")


def keep_unpacked(model: nn.Module) -> None:
    """On some CPUs, bitsandbytes repacks 4-bit weights at their first use in evaluation, and they then give no
    gradients, and neither merge nor save correctly. Stop that, and undo it."""
    for module in model.modules():
        if getattr(module, "support_avx512bf16_for_cpu", False):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
            module.state_dict()  # which unpacks in place, but leaves plain scales transposed
            state = getattr(module.weight, "quant_state", None)
            if state is not None and state.absmax.ndim == 2:
                state.absmax = state.absmax.T.flatten().float()


def offloaded_weights(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Those that `device_map` took out of memory, read back one at a time."""
    for prefix, part in module.named_modules():
        if any(weight.is_meta for weight in part.parameters(recurse=False)):
            # A plain import would be required of all who load the saved code.
            with import_module("accelerate.utils").align_module_device(part, "cpu"):
                yield from ((name, weight.data) for name, weight in part.named_parameters(prefix, recurse=False))


def keep_in_memory(module: nn.Module) -> None:
    """Undo the offloading of a small module whose weights are read outside its `forward`."""
    device = next(module.buffers()).device
    if weights := {name: weight.to(device, torch.float32) for name, weight in offloaded_weights(module)}:
        import_module("accelerate.hooks").remove_hook_from_module(module, recurse=True)
        module.load_state_dict(module.state_dict() | weights, assign=True)


def own_copy(model: PreTrainedModel) -> PreTrainedModel:
    """A copy on the same memory of weights, with its own config, modules, modes and `requires_grad`."""
    shared: dict[int, Any] = {
        id(weight): nn.Parameter(weight.detach(), weight.requires_grad) if type(weight) is nn.Parameter else weight
        for weight in model.parameters()
    }
    # The hooks of a `device_map` hold the offloaded weights.
    hooks = (getattr(module, "_hf_hook", None) for module in model.modules())
    return copy.deepcopy(model, shared | {id(hook): hook for hook in hooks})


def load_backbone(backbone: BackboneLike, auto_class: type, loader_kwargs: dict[str, Any]) -> PreTrainedModel:
    """Return the stock model that `backbone` names, or a copy of the one that it is."""
    if isinstance(backbone, PreTrainedModel):
        if loader_kwargs:
            raise TypeError(
                f"{sorted(loader_kwargs)} are not fields of the config, and cannot go to the backbone's loader "
                "because the backbone is already loaded."
            )
        _check_config(backbone.config)
        keep_unpacked(backbone)
        return own_copy(backbone)
    if not isinstance(backbone, str | os.PathLike):
        raise TypeError(f"The backbone must be a Hub name, a folder or a `PreTrainedModel`, got {type(backbone)}.")

    hub_kwargs = {key: loader_kwargs[key] for key in (*HUB_KEYWORDS, "trust_remote_code") if key in loader_kwargs}
    config = AutoConfig.from_pretrained(backbone, **hub_kwargs)
    _check_config(config)
    # The backbone's own settings, such as its dropout, and not those of a head that it will not have.
    settings = vars(config).keys() - {field.name for field in dataclasses.fields(PreTrainedConfig)}
    refuse_unknown("from_backbone", loader_kwargs, LOADER_KEYWORDS | settings)
    if type(config) not in auto_class._model_mapping:  # type: ignore[attr-defined]
        raise UnsupportedBackboneError(config, f"`{auto_class.__name__}` does not load it")
    quantization = loader_kwargs.get("quantization_config") or getattr(config, "quantization_config", None)
    require_quantization_extra(quantization)
    if quantization is None and "torch_dtype" not in loader_kwargs:
        # Many checkpoints are stored in 16 bits, in which fine-tuning's small updates are rounded away.
        loader_kwargs = {"dtype": torch.float32, **loader_kwargs}
    keep_unpacked(stock := auto_class.from_pretrained(backbone, **loader_kwargs))  # type: ignore[attr-defined]
    return stock


def _check_config(config: PreTrainedConfig) -> None:
    if hasattr(config, "concept_names"):
        raise UnsupportedBackboneError(config, "it already has a concept bottleneck; open it with `from_pretrained`")
    if config.is_encoder_decoder:
        raise UnsupportedBackboneError(config, "it is an encoder-decoder model")


def text_model(stock: PreTrainedModel) -> PreTrainedModel:
    """The part of `stock` that turns tokens into states: no task head, pooler or other modality."""
    backbone = stock.base_model
    if backbone.config.get_text_config() is not backbone.config:
        backbone = backbone.get_decoder()
    if (
        getattr(backbone, "main_input_name", None) != "input_ids"
        or backbone.config.get_text_config() is not backbone.config
    ):
        raise UnsupportedBackboneError(stock.config, "it is not a model of text alone")
    if backbone.is_remote_code():
        raise UnsupportedBackboneError(stock.config, "its code is not part of transformers, so a save could not load")
    return without_pooler(backbone)


def without_pooler(backbone: PreTrainedModel) -> PreTrainedModel:
    """Drop an optional pooler, whose unused parameters would stall distributed training."""
    if "add_pooling_layer" in inspect.signature(type(backbone)).parameters:
        backbone.pooler = None
    return backbone


@contextmanager
def trial_run(stock: PreTrainedModel) -> Iterator[Tensor]:
    """Yield two rows of tokens that differ only in the last. If the trial crashes, refuse the backbone by name."""
    try:
        with evaluating(stock):
            yield torch.tensor([[5, 6, 7, 8], [5, 6, 7, 9]], device=stock.device)
    except (UnsupportedBackboneError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise UnsupportedBackboneError(stock.config, f"a trial on four tokens failed with {error!r}") from error


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Turn off dropout and gradients, and put each module back in its mode afterwards."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def leading_padding(attention_mask: Tensor) -> Tensor:
    """The number of padding tokens before each row's text, as a `(batch, 1)` tensor."""
    return attention_mask.int().argmax(dim=1, keepdim=True)
