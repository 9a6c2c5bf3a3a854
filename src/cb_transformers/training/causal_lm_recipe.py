"""How the language model trains, in its two recipes."""

import math
from contextlib import AbstractContextManager
from typing import Any

import torch
from datasets import Dataset
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..data.chats import chat_columns
from ..data.replies import end_of_turn
from ..models.backbone import evaluating
from ..models.intervention import rule_from_values
from ..models.losses import known_targets
from .arguments import CBTrainingArguments
from .calibration import calibrate
from .concept_targets import with_named_concepts
from .coverage import covering_sample, require_all
from .eraser import fit_eraser, fit_standardisation
from .language_rows import language_rows
from .reader import steady_reader
from .recipe import OWN_LABELS
from .rows import with_array
from .statistics import Moments
from .text_recipe import TextRecipe


class LanguageRecipe(TextRecipe):
    """The token loss and four more train together."""

    token_labels = True
    training_settings = {"skip_logits": True}
    compute_metrics = None
    how_to_label = "Name each text's concepts in the label column, or add them with `score_concepts`."

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, args: CBTrainingArguments
    ) -> None:
        if args.label_smoothing_factor:
            raise ValueError(
                "`label_smoothing_factor` is not supported: the Trainer would not shift this model's labels."
            )
        super().__init__(model, tokenizer, args)
        self._trains_on_chats = model.config.trained_on_chats

    def begin(self) -> None:
        super().begin()
        self.model.config.trained_on_chats = self._trains_on_chats
        if self._trains_on_chats and self.tokenizer.chat_template and (end := end_of_turn(self.tokenizer)) is not None:
            # A base model has not been told that this token ends a reply.
            known = self.model.generation_config.eos_token_id
            known = [known] if isinstance(known, int) else known or []
            self.model.generation_config.eos_token_id = known if end in known else [*known, end]

    def _sources_of_labels(self, data: Dataset) -> list[str]:
        return super()._sources_of_labels(data) + [OWN_LABELS] * (self.args.label_column in data.column_names)

    def record(self, metrics: dict[str, Any], rows: int) -> None:
        super().record({"perplexity": math.exp(min(metrics.get("task_loss", math.nan), 700))} | metrics, rows)

    def prepare(self, data: Dataset, *, need_labels: bool = True, split: bool = False) -> Dataset:
        names_concepts = self.args.label_column == "labels" and "labels" in data.column_names
        tokens = data.remove_columns("labels") if names_concepts else data
        rows, sources = language_rows(tokens, self.tokenizer, self.args.text_column, self.max_length, split=split)
        labels = with_named_concepts(self.model, data, self.args.label_column, self._concept_labels(data))
        return with_array(rows, "concept_labels", labels[sources])

    def prepare_training(self, data: Dataset) -> Dataset:
        rows = self.prepare(data, split=self.args.split_long_texts)
        if "input_ids" not in data.column_names:
            self._trains_on_chats = bool(chat_columns(data.column_names) and self.tokenizer.chat_template)
        return rows

    def before_step(self, rows: Dataset, step: int, total_steps: int) -> None:
        if step == 0 and not self.model.bottleneck.fitted:
            with self._mixed_precision():
                fit_standardisation(self.model, self._batches(rows, self._rows_of_a_refit, "Measuring states"))

    def _mixed_precision(self) -> AbstractContextManager[None]:
        """The Trainer sets it for the task model's `forward` alone, and the fits call the base model."""
        dtype = torch.bfloat16 if self.args.bf16 else torch.float16
        return torch.autocast(self.model.device.type, dtype, enabled=self.args.bf16 or self.args.fp16)

    @property
    def _rows_of_a_refit(self) -> int:
        return max(1, self.args.eraser_rows // 4)


class PublishedLanguageRecipe(LanguageRecipe):
    """A new head learns from scratch, an adversary alone guards the unsupervised part, and "on" is a fixed value."""

    defaults = {"concept_loss_weight": 1.0, "elastic_net_weight": 1.0}
    # It is as wide as the backbone, and steps of the concept layer's size would scramble it.
    learning_rate_factors = {"unsupervised_layer": 0.1}

    def finish(self, rows: Dataset, validation: Dataset | None) -> None:
        """Nothing is fitted."""


class CausalLMRecipe(LanguageRecipe):
    """The eraser follows the backbone as it trains, and at the end steering is calibrated."""

    defaults = {"concept_loss_weight": 0.3, "elastic_net_weight": 0.01}
    # An adversary learns to fool its own detector without hiding anything, so it is kept slow.
    learning_rate_factors = {"low_rank": 0.01, "context": 0.5}

    def training_inputs(self, batch: dict[str, Any], step: int) -> dict[str, Any]:
        """Feed half of the rows their true concepts, so that the model has seen the values that steering sets."""
        if "concept_labels" not in batch or not self.args.concept_loss_weight:
            return batch
        targets, known = known_targets(batch["concept_labels"], self.model.config.exclusive)
        # A coin that depends on the row and the step, and not on how rows are split among batches or processes.
        checksum = (batch["input_ids"] * batch.get("attention_mask", 1)).sum(1, keepdim=True)
        fed = known & ((checksum + step) % 2 == 0) & self.model.bottleneck.kept.to(known)
        return {**batch, "intervene": rule_from_values(torch.where(fed, targets, torch.nan))}

    def before_step(self, rows: Dataset, step: int, total_steps: int) -> None:
        # The last of the fits comes after training, unless it is the only one.
        during = max(1, self.args.eraser_fits - 1)
        if not self._erases:
            super().before_step(rows, step, total_steps)
        elif step in {total_steps * fit // during for fit in range(during)}:
            self._fit_eraser(rows, self._rows_of_a_refit)

    def finish(self, rows: Dataset, validation: Dataset | None) -> None:
        args = self.args
        if self._erases and args.eraser_fits > 1:
            moments = self._fit_eraser(rows, args.eraser_rows)
            # A concept layer that trained on more rows than that knows better than a fit on some of them.
            if self.model.config.exclusive and len(rows) <= args.eraser_rows:
                start = torch.tensor([rows[0]["input_ids"][:1]], device=self.model.device)
                with evaluating(self.model):
                    first_state = self.model.model(start, torch.ones_like(start)).backbone_state[0, 0]
                steady_reader(self.model.bottleneck, moments, first_state)
        if args.calibration_samples and args.concept_loss_weight:
            if validation is None or not self._known_targets(validation)[1].any():
                validation = rows
            calibrate(self.model, validation, args.calibration_samples, args.seed, progress=not args.disable_tqdm)

    def check_fit_rows(self, rows: Dataset) -> None:
        if self.args.concept_loss_weight and (self.args.eraser_fits or self.args.calibration_samples):
            removed = self.model.bottleneck.kept.cpu() == 0
            require_all((self._known_targets(rows)[0] > 0) | removed, self.model.config.concept_names, "concept")

    @property
    def _erases(self) -> bool:
        return bool(self.args.eraser_fits and self.args.concept_loss_weight)

    def _fit_eraser(self, rows: Dataset, limit: int) -> Moments:
        rows = covering_sample(rows, self._known_targets(rows)[0] > 0, limit)
        with self._mixed_precision():
            return fit_eraser(self.model, self._batches(rows, len(rows), "Fitting the eraser"), self._prior(rows))
