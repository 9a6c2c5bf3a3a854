"""Training the image classifier, on embeddings that never change."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from datasets import Dataset
from torch import Tensor
from transformers.utils import logging

from ..data.columns import require_dataset
from ..data.images import ImageColumn
from ..data.rows import class_members, column_tensor, covering_sample, require_all, sample_rows
from ..fitting.directions import fit_directions, learn_answers
from ..fitting.familiarity import fit_whitening
from ..fitting.gate import (
    fit_concept_offsets,
    fit_similarity_scale,
    standardize_similarities,
    start_gate,
)
from ..fitting.maps import fit_queries
from ..fitting.sparse_head import DEFAULT_PENALTY
from ..fitting.statistics import fix_standardization
from ..labeling.embeddings import ImageEmbedder
from ..pretrained.backbones import evaluating
from ..reports.probes import fit_probe
from .arguments import CBTrainingArguments
from .base import epochs_for
from .classification import ClassifierRecipe
from .correcting import SOURCE, confirmation

logger = logging.get_logger(f"transformers.{__name__}")


EMBEDS = "image_embeds"

IMAGE_BATCH_SIZE = 64
FEWEST_STEPS, FEWEST_EPOCHS = 1000, 20
START_ROWS, OFFSET_ROWS = 20_000, 2000
MOST_OFFSET_FITS = 20
HOW_TO_LABEL = "Label the images with `score_captions`, or in columns named after the concepts."


class VIRALRecipe(ClassifierRecipe):
    """Closed-form fits start the bottleneck; then the gate and the head train on embeddings that never change."""

    task: Any
    defaults = {"concept_loss_weight": 1.0, "elastic_net_weight": 0.0}
    learning_rate_factors = {"head": 10.0}
    own_arguments = (*ClassifierRecipe.own_arguments, "image_column", "alignment_loss_weight")

    def __init__(self, task: Any, args: CBTrainingArguments) -> None:
        super().__init__(task, args)
        self.model.freeze_encoder()
        self.confirms: bool = self.model.config.confirms_concepts
        # Embeddings, with people's answers for them; and the lines that say what came of those.
        self.answers: tuple[Tensor, Tensor] | None = None
        self.on_answers: list[str] = []
        self._images: ImageColumn | None = None

    @classmethod
    def schedule(cls, model: Any, rows: int, args: CBTrainingArguments, uses_peft: bool) -> dict[str, Any]:
        if uses_peft:
            raise ValueError("An image classifier's encoder stays frozen, so an adapter would have nothing to train.")
        if args.fsdp:
            raise ValueError("An image classifier trains only its small bottleneck, so FSDP has nothing to shard.")
        epochs = max(FEWEST_EPOCHS, epochs_for(FEWEST_STEPS, rows, IMAGE_BATCH_SIZE))
        return super().schedule(model, rows, args, uses_peft) | {
            "per_device_train_batch_size": IMAGE_BATCH_SIZE,
            "num_train_epochs": epochs,
        }

    @property
    def supervises(self) -> bool:
        return True  # the concepts' texts tie them to their names

    def encode(self, data: Dataset) -> Dataset:
        return self.task.encode(data, self.args.image_column)

    def prepare(self, data: Dataset, *, need_labels: bool = True) -> Dataset:
        rows = super().prepare(data, need_labels=need_labels)
        if column_tensor(rows, "concept_labels").isnan().all():
            rows = rows.remove_columns("concept_labels")
        return rows.with_format("numpy")

    def prepare_and_check(self, data: Dataset) -> Dataset:
        require_dataset(data)
        if self.confirms and self.args.image_column in data.column_names:
            self._images = ImageColumn(data, self.args.image_column)
            if EMBEDS not in data.column_names and not self.model.bottleneck.fitted:
                # Bad labels are found first, and then one pass gives these images' patches and embeddings.
                self.task.class_labels(data, self.args.label_column), self._concept_labels(data)
                if not self.model.bottleneck.queries.any():
                    ImageEmbedder.of(self.model).patch_sample(self._images)
        return super().prepare_and_check(data)

    def check_concept_labels(self, rows: Dataset) -> None:
        """It trains without any, but then has no reasons to give."""

    def check_fit_rows(self, rows: Dataset) -> None:
        require_all(class_members(rows, self.model.config), self.model.config.class_names, "class")

    def begin(self) -> None:
        self._label_sources.insert(0, "the dual encoder's similarity between an image and each concept")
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
                rows = covering_sample(rows, class_members(rows, self.model.config), START_ROWS)
                embeds = self._column(rows, EMBEDS)
                fix_standardization(self.model.bottleneck, embeds.mean(0), embeds.var(0, correction=0))
                self._start(rows, embeds)
            self._spread(rows)

    def _start(self, rows: Dataset, embeds: Tensor) -> None:
        bottleneck, config = self.model.bottleneck, self.model.config
        if self.confirms:
            self._confirm(rows, embeds)
        else:
            fit_similarity_scale(bottleneck, embeds)
        labels = self._column(rows, "labels")
        start_gate(
            bottleneck, embeds, (labels if config.multi_label else F.one_hot(labels, config.num_labels)).float()
        )

    def _confirm(self, rows: Dataset, embeds: Tensor) -> None:
        bottleneck, config = self.model.bottleneck, self.model.config
        labels = torch.full((len(rows), config.num_concepts), torch.nan)
        if self.args.concept_loss_weight and "concept_labels" in rows.column_names:
            labels = column_tensor(rows, "concept_labels")
        fit_directions(bottleneck, embeds, labels)
        if self.answers is not None:
            answered, answers = self.answers
            before = self.task.found(answered)
            learn_answers(bottleneck, embeds, answered, answers)
            self.on_answers = [
                *confirmation(config.concept_names, answers, before, self.task.found(answered), "image")
            ]
            config.label_sources = list(dict.fromkeys([*(config.label_sources or ()), SOURCE]))
        if not bottleneck.confirmed.any():
            logger.warning(
                "No concept could be confirmed on held-out images, so no decision will have reasons. "
                + ("Add images, or reword the concepts." if labels.isfinite().any() else HOW_TO_LABEL)
            )

    def finish(self, rows: Dataset, validation: Dataset | None) -> None:
        if self.confirms:
            sample = covering_sample(rows, class_members(rows, self.model.config), START_ROWS)
            with evaluating(bottleneck := self.model.bottleneck):
                bottleneck.whitening.copy_(fit_whitening(self._column(sample, EMBEDS), bottleneck.state_mean))
                if self.args.final_head_fit:
                    self._fit_plain_head(sample)
                self._fit_maps()
        super().finish(rows, validation)

    def _fit_plain_head(self, rows: Dataset) -> None:
        bottleneck, members = self.model.bottleneck, class_members(rows, self.model.config)
        states = bottleneck.standardize(self._column(rows, EMBEDS))
        probe = fit_probe(states, members, exclusive=not self.model.config.multi_label)
        bias = probe(torch.zeros(1, states.shape[1]))[0]
        bottleneck.plain.weight.copy_((probe(torch.eye(states.shape[1])) - bias).T)
        if "loss_weights" in rows.column_names:  # to weigh a class is to shift its log odds
            weights = column_tensor(rows, "loss_weights").view(len(rows), -1)
            inside, outside = ((weights * each).sum(0) / each.sum(0) for each in (members, ~members))
            bias += (inside / outside if self.model.config.multi_label else inside).log().nan_to_num()
        bottleneck.plain.bias.copy_(bias)

    def _fit_maps(self) -> None:
        bottleneck = self.model.bottleneck
        if self._images is None or not (due := (bottleneck.confirmed > 0) & ~bottleneck.queries.any(1)).any():
            return
        sight, grids = (embedder := ImageEmbedder.of(self.model)).patch_sample(self._images)
        texts = bottleneck.concept_embeddings
        texts = (texts - (len(texts) > 1) * texts.mean(0))[due].cpu()

        def guess(patches: Tensor) -> Tensor | None:
            return None if (each := embedder.embed_each(patches)) is None else texts @ each.mT

        presence = bottleneck.presence(sight.embeds.to(bottleneck.kept))[:, due].cpu()
        bottleneck.queries[due] = fit_queries(sight.patches, grids, presence, guess).to(bottleneck.queries)

    def _spread(self, rows: Dataset) -> None:
        fit_concept_offsets(self.model.bottleneck, self._column(sample_rows(rows, OFFSET_ROWS), EMBEDS))

    @property
    def fits_head(self) -> bool:
        # The head that trained under noise does better than an exact fit, so that runs only to make it sparse.
        return bool(self.args.head_concepts_per_class)

    @property
    def head_penalty(self) -> float:
        return self.args.elastic_net_weight or DEFAULT_PENALTY

    def _column(self, rows: Dataset, column: str) -> Tensor:
        return column_tensor(rows, column).to(self.model.bottleneck.kept.device)


class PublishedVIRALRecipe(VIRALRecipe):
    """Nothing but gradient steps on the paper's loss."""

    defaults = {"concept_loss_weight": 0.0, "elastic_net_weight": 0.0}
    learning_rate_factors = {}

    def __init__(self, task: Any, args: CBTrainingArguments) -> None:
        if args.concept_loss_weight:
            raise ValueError("The published recipe has no use for concept labels. Leave out `concept_loss_weight`.")
        super().__init__(task, args)

    def _start(self, rows: Dataset, embeds: Tensor) -> None:
        standardize_similarities(self.model.bottleneck, embeds)

    def _spread(self, rows: Dataset) -> None:
        """One softmax has no offsets."""
