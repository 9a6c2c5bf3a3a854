"""The final fit of a classifier's head."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from datasets import Dataset
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import logging

from ..data.tokens import choose_max_length, choose_tokenizer
from ..models.backbone import evaluating
from ..models.configuration_cbllm import CBLLMSequenceClassificationConfig
from ..models.configuration_viral import VIRALConfig
from ..models.tokenization import enable_padding
from .classifier_rows import ClassWeights, class_members, with_classes, with_loss_weights
from .coverage import covering_sample, require_all
from .elastic_net import solve_elastic_net, solve_with_limits
from .peft_support import task_model
from .picture_rows import EMBEDS, embeddings
from .rows import (
    Collator,
    column_tensor,
    sorted_batches,
    token_inputs,
    tokenize,
)
from .thresholds import best_thresholds

logger = logging.get_logger(f"transformers.{__name__}")

DEFAULT_PENALTY = 7e-4
MAX_ROWS = 100_000


def fit_head(
    model: PreTrainedModel,
    data: Dataset,
    *,
    processing_class: Any = None,
    penalty: float | None = None,
    concepts_per_class: int | None = None,
    class_weights: ClassWeights = None,
    eval_data: Dataset | None = None,
    text_column: str = "text",
    image_column: str = "image",
    label_column: str = "label",
    batch_size: int = 32,
) -> None:
    """Fit a classifier's head again, in place, on the concepts that it reads in `data`. The backbone does not change.

    The fit minimises `cross-entropy + penalty * sum(0.99 * |w| + 0.01 / 2 * w^2)`, which leaves many weights at
    exactly 0. Past 100,000 rows it reads a fixed sample of that many. `data` must have every class. `penalty`,
    `concepts_per_class` and `class_weights` are by default those of the model's last fit.

    Args:
        concepts_per_class: The most concepts, for or against, on which a class's logit may depend.
        class_weights: "balanced", or a weight by class name.
        eval_data: The rows on which to choose a multi-label model's thresholds; by default `data`.
    """
    model = task_model(model)
    if model.config.model_type not in (CBLLMSequenceClassificationConfig.model_type, VIRALConfig.model_type):
        raise TypeError(f"`fit_head` needs a concept bottleneck classifier, got {type(model).__name__}.")
    model.check_bottleneck()
    last = model.config.head_fit or {}
    penalty = last.get("penalty", DEFAULT_PENALTY) if penalty is None else penalty
    concepts_per_class = last.get("concepts_per_class") if concepts_per_class is None else concepts_per_class
    class_weights = last.get("class_weights") if class_weights is None else class_weights
    if not 0 <= penalty < math.inf:
        raise ValueError(f"`penalty` must be a finite number that is not negative, got {penalty}.")
    if concepts_per_class is not None and concepts_per_class < 1:
        raise ValueError(f"`concepts_per_class` must be at least 1, got {concepts_per_class}.")
    if model.config.model_type == VIRALConfig.model_type:
        fitter: HeadFitter = PictureHeadFitter.with_processor(model, processing_class)
        column = image_column
    else:
        fitter, column = TextHeadFitter.with_tokenizer(model, processing_class, batch_size), text_column

    def prepare(data: Dataset) -> Dataset:
        return with_classes(fitter.encode(data, column), data, model.config, label_column)

    rows = with_loss_weights(prepare(data), model.config, class_weights)
    validation = rows if eval_data is None else prepare(eval_data)
    fitter.fit_weights(rows, penalty, concepts_per_class)
    fitter.fit_thresholds(validation)
    remember_fit(model, penalty, concepts_per_class, class_weights)


def remember_fit(
    model: PreTrainedModel, penalty: float, concepts_per_class: int | None, weights: ClassWeights
) -> None:
    weights = {name: float(weight) for name, weight in weights.items()} if isinstance(weights, Mapping) else weights
    model.config.head_fit = {"penalty": penalty, "concepts_per_class": concepts_per_class, "class_weights": weights}


@dataclass
class HeadFitter(ABC):
    """`fit_head`, on rows that are already prepared."""

    model: PreTrainedModel

    @abstractmethod
    def encode(self, data: Dataset, column: str) -> Dataset:
        """The model's inputs for the texts or pictures in `column`."""

    @abstractmethod
    def _read(self, rows: Dataset, task: str, refit: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The concepts, the labels and their weights. With `refit`, the concepts' own statistics are fitted first."""

    def _sample(self, rows: Dataset) -> Dataset:
        return covering_sample(rows, class_members(rows, self.model.config), MAX_ROWS)

    def fit_weights(self, rows: Dataset, penalty: float, concepts_per_class: int | None) -> None:
        bottleneck, config = self.model.bottleneck, self.model.config
        require_all(class_members(rows, config), config.class_names, "class")
        with evaluating(self.model):
            concepts, labels, weights = self._read(self._sample(rows), "Fitting the head", refit=True)
            start = (bottleneck.head.weight.cpu(), bottleneck.head.bias.cpu())
            problem = (concepts.cpu(), labels, start, penalty)
            if concepts_per_class is None:
                weight, bias = solve_elastic_net(*problem, weights=weights)
            else:
                weight, bias = solve_with_limits(*problem, [concepts_per_class], weights)[concepts_per_class]
            bottleneck.head.weight.copy_(weight.float())
            bottleneck.head.bias.copy_(bias.float())
        if not weight.any():
            logger.warning(
                f"With a penalty of {penalty:g} the head has no weight left, and gives every row the same answer. "
                "The concepts do not tell the classes apart, or the penalty is too high."
            )

    def fit_thresholds(self, rows: Dataset) -> None:
        bottleneck = self.model.bottleneck
        if bottleneck.thresholds is None:
            return
        with evaluating(self.model):
            concepts, labels, _ = self._read(self._sample(rows), "Choosing thresholds", refit=False)
            probabilities = bottleneck.head(concepts).sigmoid()
            bottleneck.thresholds.copy_(best_thresholds(probabilities.cpu(), labels).float())


@dataclass
class PictureHeadFitter(HeadFitter):
    @classmethod
    def with_processor(cls, model: PreTrainedModel, processor: Any) -> Self:
        if processor is not None:
            model.set_processing_class(processor)
        return cls(model)

    def encode(self, data: Dataset, column: str) -> Dataset:
        return Dataset.from_dict({EMBEDS: embeddings(self.model, data, column).numpy()})

    def _read(self, rows: Dataset, task: str, refit: bool) -> tuple[Tensor, Tensor, Tensor]:
        bottleneck = self.model.bottleneck
        labels = column_tensor(rows, "labels")
        weights = (
            column_tensor(rows, "loss_weights") if "loss_weights" in rows.column_names else torch.ones_like(labels)
        )
        return bottleneck(column_tensor(rows, EMBEDS).to(bottleneck.kept))[1], labels, weights


@dataclass
class TextHeadFitter(HeadFitter):
    tokenizer: PreTrainedTokenizerBase
    batch_size: int
    progress: bool = True

    @classmethod
    def with_tokenizer(cls, model: PreTrainedModel, given: PreTrainedTokenizerBase | None, batch_size: int) -> Self:
        tokenizer = copy.deepcopy(choose_tokenizer(model, given))
        enable_padding(tokenizer, model.config)
        return cls(model, tokenizer, batch_size)

    def encode(self, data: Dataset, column: str) -> Dataset:
        max_length = self.model.config.tokens_read(choose_max_length(self.model, self.tokenizer))
        return tokenize(data, self.tokenizer, column, max_length)

    def _read(self, rows: Dataset, task: str, refit: bool) -> tuple[Tensor, Tensor, Tensor]:
        collator = Collator(self.tokenizer.pad_token_id)
        parts, progress = [], task if self.progress else None
        for batch in sorted_batches(rows, collator, self.batch_size, self.model.device, progress):
            pooled, window_rows, _ = self.model.encode(**token_inputs(batch))
            labels = batch["labels"].cpu()
            weights = batch.get("loss_weights", torch.ones_like(labels)).cpu()
            parts.append((self.model.bottleneck.read(pooled, window_rows), labels, weights))
        concept_logits, labels, weights = map(torch.cat, zip(*parts, strict=True))
        if refit:
            self.model.bottleneck.fit_activations(concept_logits)
        return self.model.bottleneck.activate(concept_logits), labels, weights
