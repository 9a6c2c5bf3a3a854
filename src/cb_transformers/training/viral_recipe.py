"""How the image classifier trains."""

import math
from typing import Any

import numpy as np
import torch.nn.functional as F
from datasets import Dataset
from torch import Tensor
from torch.utils.data import default_collate
from transformers import PreTrainedModel
from transformers.utils import logging

from ..data.columns import require_dataset
from ..models.backbone import evaluating
from .arguments import CBTrainingArguments
from .classifier_rows import class_members, is_encoded, with_classes, with_loss_weights
from .coverage import covering_sample, require_all
from .gate_fits import (
    FEWEST_LABELS,
    fit_concept_offsets,
    fit_directions,
    fit_similarity_scale,
    standardise_similarities,
    start_gate,
)
from .picture_rows import EMBEDS, embeddings
from .recipe import Recipe
from .rows import column_tensor, sample_rows, with_array
from .sparse_head import DEFAULT_PENALTY, PictureHeadFitter, remember_fit
from .statistics import fix_standardisation

logger = logging.get_logger(f"transformers.{__name__}")

BATCH_SIZE = 64
FEWEST_STEPS, FEWEST_EPOCHS = 1000, 20
FIT_ROWS, OFFSET_ROWS = 20_000, 2000
MOST_OFFSET_FITS = 20


class VIRALRecipe(Recipe):
    """Closed-form fits start the bottleneck; then the gate and the head train on embeddings that never change."""

    defaults = {"concept_loss_weight": 1.0, "elastic_net_weight": 0.0}
    learning_rate_factors = {"head": 10.0}

    def __init__(self, model: PreTrainedModel, processing_class: Any, args: CBTrainingArguments) -> None:
        super().__init__(model, processing_class, args)
        if processing_class is not None:
            model.set_processing_class(processing_class)
        model.freeze_encoder()
        self.processing_class, self.collator = model.processing_class, default_collate

    @classmethod
    def schedule(cls, rows: int, args: CBTrainingArguments, uses_peft: bool) -> dict[str, Any]:
        if uses_peft:
            raise ValueError("An image classifier's encoder stays frozen, so an adapter would have nothing to train.")
        epochs = max(FEWEST_EPOCHS, math.ceil(FEWEST_STEPS / math.ceil(max(rows, 1) / BATCH_SIZE)))
        return super().schedule(rows, args, uses_peft) | {
            "per_device_train_batch_size": BATCH_SIZE,
            "num_train_epochs": epochs,
        }

    def prepare(self, data: Dataset, *, need_labels: bool = True) -> Dataset:
        # The labels come first, so that a bad one is found before the slow step.
        require_dataset(data)
        concept_labels = self._concept_labels(data)
        has_classes = self.args.label_column in data.column_names or is_encoded(data, self.args.label_column)
        rows = Dataset.from_dict({"row": range(len(data))})
        if need_labels or has_classes:
            rows = with_classes(rows, data, self.model.config, self.args.label_column)
        if not np.isnan(concept_labels).all():
            rows = with_array(rows, "concept_labels", concept_labels)
        rows = with_array(rows, EMBEDS, embeddings(self.model, data, self.args.image_column).numpy())
        return rows.remove_columns("row").with_format("numpy")

    def prepare_training(self, data: Dataset) -> Dataset:
        return with_loss_weights(self.prepare(data), self.model.config, self.args.class_weights)

    def check_fit_rows(self, rows: Dataset) -> None:
        require_all(class_members(rows, self.model.config), self.model.config.class_names, "class")

    def begin(self) -> None:
        self._label_sources.insert(0, "the dual encoder's similarity between a picture and each concept")
        super().begin()

    def term_counts(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        counts = super().term_counts(batch)
        return counts | {"concept": counts["alignment"]}

    def before_step(self, rows: Dataset, step: int, total_steps: int) -> None:
        epochs = min(MOST_OFFSET_FITS, math.ceil(self.args.num_train_epochs or 1))
        if step % math.ceil(total_steps / epochs):
            return
        with evaluating(self.model.bottleneck):
            if not self.model.bottleneck.fitted:
                rows = covering_sample(rows, class_members(rows, self.model.config), FIT_ROWS)
                embeds = self._column(rows, EMBEDS)
                fix_standardisation(self.model.bottleneck, embeds.mean(0), embeds.var(0, correction=0))
                self._start(rows, embeds)
            self._spread(rows)

    def _start(self, rows: Dataset, embeds: Tensor) -> None:
        bottleneck, config = self.model.bottleneck, self.model.config
        fit_similarity_scale(bottleneck, embeds)
        if self.args.concept_loss_weight and "concept_labels" in rows.column_names:
            concept_labels = self._column(rows, "concept_labels")
            unused = ~fit_directions(bottleneck, embeds, concept_labels) & ~concept_labels.isnan().all(0)
            for index in unused.nonzero()[:1]:
                logger.warning(
                    f"{int(unused.sum())} concepts, such as {config.concept_names[index]!r}, have fewer than "
                    f"{FEWEST_LABELS} labels, or none that differ. They keep the directions of their texts."
                )
        labels = self._column(rows, "labels")
        start_gate(
            bottleneck, embeds, (labels if config.multi_label else F.one_hot(labels, config.num_labels)).float()
        )

    def _spread(self, rows: Dataset) -> None:
        fit_concept_offsets(self.model.bottleneck, self._column(sample_rows(rows, OFFSET_ROWS), EMBEDS))

    def finish(self, rows: Dataset, validation: Dataset | None) -> None:
        args, fitter = self.args, PictureHeadFitter(self.model)
        penalty = args.elastic_net_weight or DEFAULT_PENALTY
        # The head that trained under noise does better than an exact fit, so that runs only to make it sparse.
        if args.head_concepts_per_class:
            fitter.fit_weights(rows, penalty, args.head_concepts_per_class)
        fitter.fit_thresholds(rows)  # not on the validation rows, whose F1 is reported
        remember_fit(self.model, penalty, args.head_concepts_per_class, args.class_weights)

    def _column(self, rows: Dataset, column: str) -> Tensor:
        return column_tensor(rows, column).to(self.model.bottleneck.kept.device)


class PrintedRecipe(VIRALRecipe):
    """Nothing but gradient steps on the paper's loss."""

    defaults = {"concept_loss_weight": 0.0, "elastic_net_weight": 0.0}
    learning_rate_factors = {}

    def __init__(self, model: PreTrainedModel, processing_class: Any, args: CBTrainingArguments) -> None:
        if args.concept_loss_weight:
            raise ValueError("The published recipe has no use for concept labels. Leave out `concept_loss_weight`.")
        super().__init__(model, processing_class, args)

    def _start(self, rows: Dataset, embeds: Tensor) -> None:
        standardise_similarities(self.model.bottleneck, embeds)

    def _spread(self, rows: Dataset) -> None:
        """One softmax has no offsets."""
