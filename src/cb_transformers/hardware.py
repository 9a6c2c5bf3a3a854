"""Choosing a device, and a number format for it."""

import torch
from accelerate import PartialState

NATIVE_BFLOAT16 = ("avx512_bf16", "amx_bf16")


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether `device` multiplies in bfloat16 natively. Emulated, it can be a hundred times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and any(map(torch.cpu.get_capabilities().get, NATIVE_BFLOAT16))


def choose_device(name: str | torch.device | None) -> torch.device:
    if name is None:
        return PartialState().device
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"Cannot use `device={str(name)!r}`: {str(error).splitlines()[0]}") from error
