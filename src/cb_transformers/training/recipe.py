"""What `CBTrainer` leaves to each kind of model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from ..data.concept_labels import COLUMN, label_sources, read_concept_labels
from ..metrics import compute_metrics
from ..models.losses import known_targets
from .arguments import CBTrainingArguments
from .rows import column_tensor

OWN_LABELS = "labels that came with the training data"


class Recipe(ABC):
    """Prepares one kind of model's rows, and runs its fits before, during and after training."""

    # Values for the arguments that were left at None.
    defaults: dict[str, float]
    # Layers of the bottleneck that learn at another rate than `bottleneck_learning_rate`, by the start of their name.
    learning_rate_factors: dict[str, float] = {}
    collator: Callable[..., dict[str, Tensor]]
    processing_class: Any
    # What a training step passes to the model besides its batch.
    training_settings: dict[str, Any] = {}

    def __init__(self, model: PreTrainedModel, processing_class: Any, args: CBTrainingArguments) -> None:
        self.model = model
        self.args = args
        self._label_sources: list[str] = []

    @classmethod
    def schedule(cls, rows: int, args: CBTrainingArguments, uses_peft: bool) -> dict[str, Any]:
        """Values for the arguments of `TrainingArguments` that were left at None."""
        return {"per_device_train_batch_size": 16, "num_train_epochs": 3.0}

    def adopt(self, data: Dataset) -> Dataset:
        """Prepare and check the rows that the model is to train on."""
        rows = self.prepare_training(data)
        self.check_concept_labels(rows)
        self.check_fit_rows(rows)
        self._label_sources = self._sources_of_labels(data) if self.args.concept_loss_weight else []
        return rows

    def _sources_of_labels(self, data: Dataset) -> list[str]:
        scorers = label_sources(data)
        own = set(self.model.config.concept_names) & set(data.column_names)
        return scorers + [OWN_LABELS] * bool(own or (COLUMN in data.column_names and not scorers))

    @property
    def supervises(self) -> bool:
        """Whether this training ties the concepts to their names."""
        return True

    def begin(self) -> None:
        """Record in the config how the model is about to be trained."""
        config = self.model.config
        config.label_sources = list(dict.fromkeys([*(config.label_sources or ()), *self._label_sources])) or None

    @property
    def compute_metrics(self) -> Callable[[Any], dict[str, float]] | None:
        def compute(prediction: Any) -> dict[str, float]:
            thresholds = self.model.bottleneck.thresholds
            return compute_metrics(prediction, 0.5 if thresholds is None else thresholds.cpu().numpy())

        return None if self.args.batch_eval_metrics else compute

    def record(self, metrics: dict[str, Any], rows: int) -> None:
        """Note an evaluation for the model card."""
        figures = {
            name: {"value": value}
            for name, value in metrics.items()
            if isinstance(value, float) and math.isfinite(value) and not name.endswith(("loss", "time"))
        }
        if figures:
            self.model.record_figures(figures, f"{rows:,} validation rows")

    @abstractmethod
    def prepare(self, data: Dataset, *, need_labels: bool = True) -> Dataset:
        """Encode `data`, and put its labels in the form and order that the model takes."""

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
        rows = torch.tensor(len(next(iter(batch.values()))))
        known = torch.tensor(0)
        if "concept_labels" in batch:
            known = known_targets(batch["concept_labels"], self.model.bottleneck.exclusive)[1].sum()
        return {"concept": known, "detection": known, "entropy": rows, "elastic_net": rows, "alignment": rows}

    def check_fit_rows(self, rows: Dataset) -> None:  # noqa: B027
        """Refuse training rows that lack something which the fits would then forget."""

    def check_concept_labels(self, rows: Dataset) -> None:  # noqa: B027
        """Refuse training rows whose concept labels are not enough."""

    def _concept_labels(self, data: Dataset) -> NDArray[np.float32]:
        reserved = [self.args.text_column, self.args.image_column, self.args.label_column]
        return read_concept_labels(data, self.model.config.concept_names, reserved)

    def _known_targets(self, rows: Dataset) -> tuple[Tensor, Tensor]:
        return known_targets(column_tensor(rows, "concept_labels"), self.model.bottleneck.exclusive)

    def _prior(self, rows: Dataset) -> Tensor:
        """Each concept's mean over its known labels."""
        targets, known = self._known_targets(rows)
        return targets.sum(0) / known.sum(0).clamp(min=1)
