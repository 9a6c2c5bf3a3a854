"""`CBTrainingArguments`."""

import math
import os
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import TrainingArguments
from transformers.utils import is_torch_xla_available

from ..hardware import has_fast_bfloat16

# A recipe refuses those of these that it does not list as its own.
MODEL_ARGUMENTS = (
    *("learning_rate", "text_column", "max_length", "image_column", "class_weights", "head_concepts_per_class"),
    *("alignment_loss_weight", "entropy_loss_weight", "detection_loss_weight"),
    *("eraser_fits", "eraser_rows", "calibration_samples"),
)


def _argument(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass
class CBTrainingArguments(TrainingArguments):
    """`TrainingArguments` with the settings of a concept bottleneck. A setting left at None gets the model's default.

    These defaults differ from `TrainingArguments`': `learning_rate`, `per_device_train_batch_size`,
    `num_train_epochs`, `warmup_steps`, `logging_steps`, `hub_strategy`, `bf16` and `train_sampling_strategy`.

    Example:
        ```python
        args = cbt.CBTrainingArguments("out", num_train_epochs=5, class_weights="balanced")
        ```
    """

    learning_rate: float | None = _argument(None, "The backbone's learning rate: by default, one that suits its size.")
    per_device_train_batch_size: int | None = _argument(None, "The batch size per device: 16 texts or 64 images.")
    num_train_epochs: float | None = _argument(
        None, "The passes over the rows: 3 for texts, 20 for images, 1 to generate; more on few rows."
    )
    warmup_steps: float = _argument(0.06, "The number of warm-up steps, or their share if below 1.")
    logging_steps: float = _argument(0.1, "The number of steps between logs, or their share if below 1.")
    hub_strategy: str = _argument("end", "When to push. Only 'end' is supported: a checkpoint lacks the final fit.")
    bf16: bool | None = _argument(None, "Train in mixed bfloat16: by default, if the device has it natively.")
    train_sampling_strategy: str | None = _argument(None, "'group_by_length' for the text classifier, else 'random'.")
    device_name: str | None = _argument(None, "Train on this one device, such as 'cuda:1', and not on all.")

    # Data
    text_column: str = _argument("text", "The column of texts.")
    image_column: str = _argument("image", "The column of images.")
    label_column: str = _argument("label", "The column of classes or, for a language model, of concepts.")
    max_length: int | None = _argument(None, "Cut texts to this many tokens: the model's saved length, else 256.")
    split_long_texts: bool = _argument(True, "Language model: train on all of a longer text, in several rows.")

    # Losses
    bottleneck_learning_rate: float = _argument(1e-2, "The learning rate of the new layers.")
    concept_loss_weight: float | None = _argument(
        None, "The weight of the concepts' cross-entropy: 4 for texts, 1 for images, 0.3 for a language model."
    )
    entropy_loss_weight: float = _argument(1.0, "Language model: the weight of the detector's negative entropy.")
    detection_loss_weight: float = _argument(1.0, "Language model: the weight of the detector's cross-entropy.")
    alignment_loss_weight: float = _argument(0.75, "Images: lambda, the weight of the similarity that the gate drops.")
    elastic_net_weight: float | None = _argument(
        None, "The weight of the elastic net: 7e-4 on a text classifier's head, 0.01 on concept-to-token weights."
    )
    class_weights: dict[str, float] | str | None = _argument(
        None, "Classifier: 'balanced', or a weight by class name. By default every row counts the same."
    )

    # Fits
    final_head_fit: bool = _argument(True, "Text classifier: end training with the exact sparse fit of the head.")
    head_concepts_per_class: int | None = _argument(None, "Classifier: the most weights that fit leaves a class.")
    eraser_fits: int = _argument(5, "Language model: how often to fit the eraser, from start to end. 0 turns it off.")
    eraser_rows: int = _argument(2000, "Language model: the rows of the eraser's last fit. Others read a quarter.")
    calibration_samples: int = _argument(
        32,
        "Language model: the texts sampled per concept and strength to calibrate steering. 0 turns it off.",
    )

    # Saving
    save_adapter: bool = _argument(False, "With PEFT: save the adapter with its bottleneck, and not a merged model.")

    @property
    def place_model_on_device(self) -> bool | None:
        return False if self.fsdp else super().place_model_on_device

    @property
    def device(self) -> torch.device:
        found = super().device
        return found if self.device_name is None or self.world_size > 1 else torch.device(self.device_name)

    @property
    def n_gpu(self) -> int:
        return super().n_gpu if self.device_name is None else min(super().n_gpu, 1)

    def __post_init__(self) -> None:
        if self.device_name is not None:
            if self.use_cpu and self.device_name != "cpu":
                raise ValueError(f"`use_cpu` contradicts `device_name={self.device_name!r}`.")
            self.use_cpu: bool = self.device_name == "cpu"
        if self.bf16 is None:
            self._choose_precision()
        for name, value in vars(self).items():
            is_ours = name.endswith("_weight") or name in (
                "bottleneck_learning_rate",
                "eraser_fits",
                "calibration_samples",
            )
            if is_ours and value is not None and not 0 <= value < math.inf:
                raise ValueError(f"`{name}` must be a finite number that is not negative, got {value}.")
        for name in ("max_length", "eraser_rows"):
            if (value := getattr(self, name)) is not None and value < 2:
                raise ValueError(f"`{name}` must be at least 2, got {value}.")
        if self.head_concepts_per_class is not None and not (self.head_concepts_per_class > 0 and self.final_head_fit):
            raise ValueError("`head_concepts_per_class` must be at least 1, and needs `final_head_fit`.")
        if self.push_to_hub and self.hub_strategy != "end":
            raise ValueError(
                "`hub_strategy` must be 'end'. The others push checkpoints, which hold pickles and no final fit."
            )
        super().__post_init__()

    def _choose_precision(self) -> None:
        accelerator = None if self.use_cpu else torch.accelerator.current_accelerator(check_available=True)
        is_chosen = self.fp16 or os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no" or is_torch_xla_available()
        self.bf16 = not is_chosen and has_fast_bfloat16(accelerator or torch.device("cpu"))
        self.use_cpu |= self.bf16 and accelerator is None  # or `TrainingArguments` would look for a GPU that has it
