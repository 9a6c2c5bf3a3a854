"""Refusing keywords that transformers would accept and ignore."""

import inspect
from collections.abc import Callable, Collection, Iterable
from difflib import get_close_matches
from typing import Any

from transformers import PreTrainedModel
from transformers.utils import TransformersKwargs


def named_parameters(function: Callable[..., Any]) -> frozenset[str]:
    parameters = inspect.signature(function).parameters.values()
    return frozenset(each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))


# What `from_pretrained` names, and what it takes out of its `**kwargs`.
LOADER_KEYWORDS = named_parameters(PreTrainedModel.from_pretrained) | {
    *("dtype", "torch_dtype", "quantization_config", "attn_implementation", "experts_implementation"),
    *("device_map", "max_memory", "offload_folder", "offload_buffers", "low_cpu_mem_usage", "distributed_config"),
    *("proxies", "subfolder", "variant", "gguf_file", "key_mapping", "trust_remote_code", "generation_config"),
    *("use_kernels", "kernel_config", "allow_all_kernels"),
}
SAVE_KEYWORDS = named_parameters(PreTrainedModel.save_pretrained) | {"safe_serialization"}


def backbone_keywords(backbone: PreTrainedModel) -> frozenset[str]:
    """What `forward` may pass on to `backbone`."""
    common = {*TransformersKwargs.__optional_keys__, "use_cache", "token_type_ids"}
    return named_parameters(backbone.forward) | common


def refuse_unknown(caller: str, given: Iterable[str], known: Collection[str], hints: Iterable[str] = ()) -> None:
    """`hints` are the caller's own parameters, which a wrong keyword may have been meant for."""
    if unknown := [name for name in given if name not in known]:
        close = get_close_matches(unknown[0], [*known, *hints], n=1, cutoff=0.75)
        hint = f" Did you mean `{close[0]}`?" if close else ""
        raise TypeError(f"`{caller}` does not take `{unknown[0]}`.{hint}")


def check_save_keywords(caller: str, kwargs: dict[str, Any]) -> None:
    refuse_unknown(caller, kwargs, SAVE_KEYWORDS, ("repo_id", "card_examples", "private"))
    if kwargs.get("safe_serialization") is False:
        raise ValueError("These models are saved as safetensors only, since a pickle can run code.")
