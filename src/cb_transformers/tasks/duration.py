"""How long a text classifier's training will take, from a few trial steps."""

import math
import time
from collections.abc import Sequence
from typing import Any

import torch

from ..hardware import has_fast_bfloat16

BATCH = 16
# The joined rows, the final fits and the check of the reasons, beside the training rows alone.
EXTRA_WORK = 1.6


def training_seconds(model: Any, texts: Sequence[str], max_length: int, epochs: int, device: torch.device) -> float:
    """It trains `model` a little, so pass one that is thrown away."""
    typical = sorted(texts, key=len)[len(texts) * 3 // 5 :][:BATCH]
    batch = model.processing_class(typical, padding=True, truncation=True, max_length=max_length, return_tensors="pt")
    optimizer = torch.optim.AdamW(model.to(device).train().parameters(), fused=True)
    for _ in range(2):  # the first step also sets things up
        start = time.perf_counter()
        with torch.autocast(device.type, torch.bfloat16, enabled=has_fast_bfloat16(device)):
            logits = model(batch["input_ids"].to(device), batch["attention_mask"].to(device)).logits
        logits.mean().backward()
        optimizer.step()
        logits.sum().item()  # which waits for the device
    return (time.perf_counter() - start) * math.ceil(len(texts) / BATCH) * epochs * EXTRA_WORK
