"""A classifier that the user already has, whose answers a concept model learns."""

import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoConfig, AutoModelForSequenceClassification

from ..data.tokens import token_limit
from .cache import cached_map
from .local_model import LocalModel


class Teacher(LocalModel):
    """It runs in float32, so that its answers are those that its owner gets."""

    auto_class = AutoModelForSequenceClassification

    def __init__(self, model: str | os.PathLike, device: torch.device) -> None:
        super().__init__(model, 32, device, torch.float32)
        # Any other would get a new head, and answer at random.
        if not any(name.endswith("ForSequenceClassification") for name in self.config.architectures or ()):
            raise ValueError(
                f"The teacher {str(model)!r} is no text classifier: it was saved as {self.config.architectures}."
            )
        self.classes = [str(self.config.id2label[index]) for index in range(self.config.num_labels)]
        self.multi_label = self.config.problem_type == "multi_label_classification"
        self.gives_numbers = self.config.problem_type == "regression" or (len(self.classes) == 1 > self.multi_label)

    @cached_property
    def config(self) -> Any:
        return AutoConfig.from_pretrained(self.model_name)

    def logits(self, texts: Sequence[str]) -> NDArray[np.float64]:
        settings: dict[str, Any] = {"task": "Asking the teacher", "warm_up": self.load, "length": len}
        # A decoder finds its last token by the padding token, so without one it reads a text at a time.
        can_pad = self.tokenizer.pad_token is not None and getattr(self.config, "pad_token_id", None) is not None
        size = self.batch_size if can_pad else 1
        return np.array(
            cached_map(self._logits, texts, identity=["logits", self.identity], batch_size=size, **settings)
        )

    @torch.inference_mode()
    def _logits(self, texts: list[str]) -> list[list[float]]:
        limit = token_limit(self.model, self.tokenizer)
        batch = self.tokenizer(texts, padding=len(texts) > 1, truncation=True, max_length=limit, return_tensors="pt")
        return self.model(**batch.to(self.device)).logits.tolist()

    def labels(self, texts: Sequence[str]) -> list[list[str]]:
        logits = self.logits(texts)
        chosen = logits > 0 if self.multi_label else logits.argmax(1)[:, None] == np.arange(len(self.classes))
        return [[self.classes[index] for index in np.flatnonzero(row)] for row in chosen]
