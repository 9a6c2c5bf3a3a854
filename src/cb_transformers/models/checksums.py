"""Telling whether weights are still those that were loaded, measured or saved."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from .tokenization import find_file

CHUNK = 2**20


def weights_checksum(model: nn.Module, leaving_out: Iterable[str]) -> str:
    """Of the weights in memory, but for the bottleneck and the modules with these names."""
    skipped = {"cb_bottleneck", *leaving_out}
    return _checksum(
        weight.data
        for name, weight in model.named_parameters()
        if skipped.isdisjoint(name.split(".")) and not weight.is_meta
    )


def weight_files(source: Any, hub_kwargs: dict[str, Any]) -> dict[str, str]:
    """The path of each file of a saved model's weights, by its name."""
    hub_kwargs = hub_kwargs | {"force_download": False}  # loading does that
    if path := find_file(source, SAFE_WEIGHTS_NAME, hub_kwargs):
        return {SAFE_WEIGHTS_NAME: path}
    if not (index := find_file(source, SAFE_WEIGHTS_INDEX_NAME, hub_kwargs)):
        return {}
    with open(index, encoding="utf-8") as file:
        shards = sorted(set(json.load(file)["weight_map"].values()))
    found = {name: path for name in shards if (path := find_file(source, name, hub_kwargs))}
    return found | {SAFE_WEIGHTS_INDEX_NAME: index}


def files_checksum(files: dict[str, str]) -> str:
    """Of the weights in `weight_files`, but for the bottleneck."""

    def tensors() -> Iterator[Tensor]:
        for name in files.keys() - {SAFE_WEIGHTS_INDEX_NAME}:
            with safe_open(files[name], "pt") as file:
                yield from (file.get_tensor(key) for key in file.keys() if "cb_bottleneck" not in key)  # noqa: SIM118

    return _checksum(tensors())


def _checksum(tensors: Iterable[Tensor]) -> str:
    """From sums of the bits, which are exact on any device and need no copy to the host. Names, order and a wider
    number format do not count, since PEFT changes those."""
    sums = []
    for tensor in tensors:
        whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor  # under FSDP
        chunks = (chunk.float().view(torch.int32).sum() for chunk in whole.flatten().split(CHUNK))
        sums.append((tuple(whole.shape), torch.stack(list(chunks)).tolist()))
    return hashlib.sha256(repr(sorted(sums)).encode()).hexdigest()[:16]
