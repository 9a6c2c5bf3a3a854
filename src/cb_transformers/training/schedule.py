"""How the command line trains a text model, given only the number of rows."""

import math
from typing import Any

import torch

from ..hardware import has_fast_bfloat16

BATCH_SIZE = 16
FEWEST_STEPS = 300


def default_schedule(rows: int, device: torch.device, epochs: float | None = None) -> dict[str, Any]:
    """Keywords for `CBTrainingArguments`: 3 epochs, or on a small table as many as make 300 steps, up to 30."""
    return {
        "num_train_epochs": epochs or min(30, max(3, math.ceil(FEWEST_STEPS / math.ceil(rows / BATCH_SIZE)))),
        "per_device_train_batch_size": BATCH_SIZE,
        "train_sampling_strategy": "group_by_length",
        "bf16": has_fast_bfloat16(device),
    } | device_settings(device)


def language_schedule(rows: int, device: torch.device, epochs: float | None = None) -> dict[str, Any]:
    """The same with one epoch, or as many as make 100 steps, up to 3. More would learn the texts by heart."""
    epochs = epochs or min(3, math.ceil(100 / math.ceil(rows / BATCH_SIZE)))
    # The Trainer cannot resume batches that are grouped by length in the middle of an epoch.
    return default_schedule(rows, device, epochs) | {"train_sampling_strategy": "random"}


def device_settings(device: torch.device) -> dict[str, Any]:
    """Keywords with which to train on `device` alone."""
    where = {"use_cpu": True} if device.type == "cpu" else {"device_name": str(device)}
    return {**where, "dataloader_pin_memory": device.type == "cuda", "save_strategy": "no"}
