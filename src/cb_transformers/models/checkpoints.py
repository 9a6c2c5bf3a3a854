"""Refusing a checkpoint that would load as another model than was saved."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from safetensors import SafetensorError
from torch import nn


@contextmanager
def naming_damage(source: object) -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:
        raise ValueError(
            f"The weights of {str(source)!r} are damaged, perhaps by an interrupted copy or download: {error}"
        ) from error


def check_tensors(model: nn.Module, info: dict[str, Any], source: object) -> None:
    """`info` is what `from_pretrained` reports with `output_loading_info`."""
    if missing := sorted(info["missing_keys"]):
        raise ValueError(
            f"The checkpoint {str(source)!r} lacks {len(missing)} of the model's tensors, such as {missing[0]!r}. "
            "If it is a plain model, build on it with `from_backbone`."
        )
    if info["mismatched_keys"]:
        name, saved, expected = min(info["mismatched_keys"])
        raise ValueError(
            f"In the checkpoint {str(source)!r}, the tensor {name!r} has the shape {tuple(saved)}, but the config "
            f"needs {tuple(expected)}."
        )
    ours = ((name, buffer) for name, buffer in model.named_buffers() if "cb_bottleneck" in name)
    for name, tensor in (*model.named_parameters(), *ours):
        is_checkable = (
            tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel() and not tensor.is_meta
        )
        if is_checkable and not all(end.isfinite() for end in tensor.detach().aminmax()):
            raise ValueError(f"In the checkpoint {str(source)!r}, the tensor {name!r} holds NaN or infinity.")
