"""Choosing a number format for the device at hand."""

import torch

NATIVE_BFLOAT16 = ("avx512_bf16", "amx_bf16")


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether `device` multiplies in bfloat16 natively. Emulated, it can be a hundred times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and any(map(torch.cpu.get_capabilities().get, NATIVE_BFLOAT16))
