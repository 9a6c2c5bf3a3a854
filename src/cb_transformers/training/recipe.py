"""What `CBTrainer` leaves to each kind of model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import logging

from ..data.concept_labels import read_concept_labels
from ..models.losses import known_targets
from .arguments import CBTrainingArguments
from .rows import Collator, choose_max_length, column_tensor, sample_rows, sorted_batches

logger = logging.get_logger(f"transformers.{__name__}")


class Recipe(ABC):
    """Prepares one kind of model's rows, and runs its fits before, during and after training."""

    # Values for the arguments that were left at None.
    defaults: dict[str, float]
    # Layers of the bottleneck that learn at another rate than `bottleneck_learning_rate`, by the start of their name.
    learning_rate_factors: dict[str, float] = {}
    token_labels = False
    how_to_label: str

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, args: CBTrainingArguments) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.args = args
        self.max_length = choose_max_length(model, tokenizer, args.max_length)
        self.collator = Collator(tokenizer.pad_token_id, self.token_labels)

    @abstractmethod
    def prepare(self, data: Dataset, *, need_labels: bool = True) -> Dataset:
        """Tokenise `data`, and put its labels in the form and order that the model takes."""

    def prepare_training(self, data: Dataset) -> Dataset:
        """`prepare`, and whatever must touch the training rows alone."""
        return self.prepare(data)

    @abstractmethod
    def before_step(self, rows: Dataset, step: int, total_steps: int) -> None:
        """Run the fits that are due. They depend on the step alone, so a resumed run repeats none and misses none."""

    @abstractmethod
    def finish(self, rows: Dataset, validation: Dataset | None) -> None:
        """Run the final fits."""

    def training_inputs(self, batch: dict[str, Any], step: int) -> dict[str, Any]:
        return batch

    def term_counts(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        """What each loss term of `batch` is a mean over, so that the means of several batches can be combined."""
        rows = torch.tensor(len(batch["input_ids"]))
        known = torch.tensor(0)
        if "concept_labels" in batch:
            known = known_targets(batch["concept_labels"], self.model.bottleneck.exclusive)[1].sum()
        return {"concept": known, "detection": known, "entropy": rows, "elastic_net": rows}

    def check_concept_labels(self, rows: Dataset) -> None:
        """Refuse to train concepts whose names would mean nothing."""
        if not self.args.concept_loss_weight:
            return
        labelled = self._known_targets(rows)[1].any(0).tolist()
        missing = [
            name for name, is_known in zip(self.model.config.concept_names, labelled, strict=True) if not is_known
        ]
        if missing:
            which = (
                f"for {len(missing)} of the concepts, such as {missing[0]!r}"
                if any(labelled)
                else "for any of the model's concepts"
            )
            raise ValueError(
                f"The training rows have no concept labels {which}, so the names would mean nothing. "
                f"{self.how_to_label} To train without them, set `concept_loss_weight=0`."
            )

    def _concept_labels(self, data: Dataset) -> NDArray[np.float32]:
        reserved = [self.args.text_column, self.args.label_column]
        return read_concept_labels(data, self.model.config.concept_names, reserved)

    def _known_targets(self, rows: Dataset) -> tuple[Tensor, Tensor]:
        return known_targets(column_tensor(rows, "concept_labels"), self.model.bottleneck.exclusive)

    def _prior(self, rows: Dataset) -> Tensor:
        """Each concept's mean over its known labels."""
        targets, known = self._known_targets(rows)
        return targets.sum(0) / known.sum(0).clamp(min=1)

    def _batches(self, rows: Dataset, limit: int, progress: str) -> Iterator[dict[str, Tensor]]:
        label = None if self.args.disable_tqdm else progress
        return sorted_batches(
            sample_rows(rows, limit), self.collator, self.args.per_device_train_batch_size, self.model.device, label
        )
