"""Finding out whether a frozen backbone is saved elsewhere, so that a save can name it in the place of a copy."""

import os
from collections import Counter
from typing import Any

import torch

from .adapters import file_tensors, files_checksum, tensor_sums, weight_files


def backbone_elsewhere(model: Any, destination: str | os.PathLike | None) -> dict[str, str] | None:
    """The config's fields that name it. A save with no `destination` is for the Hub, and can name no folder."""
    if (name := model.config.backbone_name) is None:
        return None
    place = name
    if os.path.isdir(name):
        if destination is None or os.path.realpath(destination) == os.path.realpath(name):
            return None
        place = os.path.join(os.curdir, os.path.relpath(os.path.realpath(name), os.path.realpath(destination)))
    if not (files := weight_files(name, {"local_files_only": True})) or not _holds_weights(files, model):
        return None
    return {"backbone_saved_at": place.replace(os.sep, "/"), "base_checksum": files_checksum(files)}


def _holds_weights(files: dict[str, str], model: Any) -> bool:
    """Those that are quantized or on disk cannot have been trained, and are not compared."""
    weights = [
        weight.data
        for name, weight in model.named_parameters()
        if "cb_bottleneck" not in name and type(weight) is torch.nn.Parameter and not weight.is_meta
    ]
    dtypes = {weight.dtype for weight in weights}
    saved = Counter(tensor_sums(tensor.to(dtype)) for tensor in file_tensors(files) for dtype in dtypes)
    return Counter(map(tensor_sums, weights)) <= saved


def check_backbone(model: Any, source: Any, hub_kwargs: dict[str, Any]) -> None:
    """After loading a save that names its backbone."""
    name, hub_kwargs = model.config.backbone_name, hub_kwargs | {"revision": None, "subfolder": None}
    if files_checksum(weight_files(name, hub_kwargs)) != model.config.base_checksum:
        raise ValueError(
            f"{source} was trained on other weights than its backbone {name!r} now holds. Pass a folder with the "
            "earlier ones as `backbone=`."
        )
    model.config.base_checksum = None
