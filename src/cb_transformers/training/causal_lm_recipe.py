"""How the language model trains."""

from typing import Any

import numpy as np
import torch
from datasets import Dataset
from numpy.typing import NDArray
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..data.columns import holds_indices, read_labels
from ..models.backbone import evaluating
from ..models.intervention import rule_from_values
from ..models.losses import known_targets
from .arguments import CBTrainingArguments
from .calibration import calibrate
from .eraser import fit_eraser
from .reader import steady_reader
from .rows import sample_rows, tokenize, with_array
from .statistics import Moments
from .text_recipe import TextRecipe


class CausalLMRecipe(TextRecipe):
    """The token loss and four more train together, while the eraser follows the backbone; then "on" is calibrated."""

    defaults = {"concept_loss_weight": 0.3, "elastic_net_weight": 0.01}
    # An adversary learns to fool its own detector without hiding anything, so it is kept slow.
    learning_rate_factors = {"low_rank": 0.01}
    token_labels = True
    how_to_label = "Name each text's concepts in the label column, or add them with `score_concepts`."

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, args: CBTrainingArguments
    ) -> None:
        if args.label_smoothing_factor:
            raise ValueError(
                "`label_smoothing_factor` is not supported: the Trainer would not shift this model's labels."
            )
        super().__init__(model, tokenizer, args)

    def prepare(self, data: Dataset, *, need_labels: bool = True) -> Dataset:
        rows = tokenize(data, self.tokenizer, self.args.text_column, self.max_length, mark_end=True)
        if {"input_ids", "labels"} <= set(data.column_names) and self.args.label_column != "labels":
            rows = rows.add_column("labels", data.with_format("arrow")["labels"].combine_chunks())
        labels = self._concept_labels(data)
        if self.args.label_column in data.column_names:
            labels = self._with_named_concepts(data, labels)
        return with_array(rows, "concept_labels", labels)

    def _with_named_concepts(self, data: Dataset, labels: NDArray[np.float32]) -> NDArray[np.float32]:
        """Let the label column, where it is filled, overrule the other concept labels."""
        column, config = self.args.label_column, self.model.config
        named = read_labels(data, column, config.concept_names)
        if config.exclusive and (several := named.sum(1) > 1).any():
            raise ValueError(
                f"Row {several.argmax()} of the column {column!r} names several concepts, but they exclude each "
                "other. Build the model with `exclusive=False`."
            )
        overruled = (abs(named - labels) > 0.5).any(1)
        if overruled.any() and holds_indices(data, column, config.concept_names):
            raise ValueError(
                f"Row {overruled.argmax()} of the column {column!r}, read as an index of a concept, contradicts the "
                "row's concept labels. If the column holds classes, remove it; if it holds concepts, use their names."
            )
        return np.where(np.isnan(named), labels, named)

    def training_inputs(self, batch: dict[str, Any], step: int) -> dict[str, Any]:
        """Feed half of the rows their true concepts, so that the model has seen the values that steering sets."""
        if "concept_labels" not in batch or not self.args.concept_loss_weight:
            return batch
        targets, known = known_targets(batch["concept_labels"], self.model.config.exclusive)
        # A coin that depends on the row and the step, and not on how rows are split among batches or processes.
        checksum = (batch["input_ids"] * batch.get("attention_mask", 1)).sum(1, keepdim=True)
        fed = known & ((checksum + step) % 2 == 0) & self.model.bottleneck.kept.to(known)
        return {**batch, "intervention_rule": rule_from_values(torch.where(fed, targets, torch.nan))}

    def before_step(self, rows: Dataset, step: int, total_steps: int) -> None:
        # The last of the fits comes after training, unless it is the only one.
        during = max(1, self.args.eraser_fits - 1)
        is_due = step in {total_steps * fit // during for fit in range(during)}
        if is_due and (self._erases or not self.model.bottleneck.fitted):
            self._fit_eraser(rows, max(1, self.args.eraser_rows // 4))

    def finish(self, rows: Dataset, validation: Dataset | None) -> None:
        if self._erases and self.args.eraser_fits > 1:
            moments = self._fit_eraser(rows, self.args.eraser_rows)
            # A concept layer that trained on more rows than that knows better than a fit on some of them.
            if self.model.config.exclusive and len(rows) <= self.args.eraser_rows:
                start = torch.tensor([rows[0]["input_ids"][:1]], device=self.model.device)
                with evaluating(self.model):
                    first_state = self.model.model(start, torch.ones_like(start)).backbone_state[0, 0]
                steady_reader(self.model.bottleneck, moments, first_state)
        if self.args.calibration_samples and self.args.concept_loss_weight:
            calibrate(
                self.model,
                samples=self.args.calibration_samples,
                seed=self.args.seed,
                progress=not self.args.disable_tqdm,
            )

    @property
    def _erases(self) -> bool:
        return bool(self.args.eraser_fits and self.args.concept_loss_weight)

    def _fit_eraser(self, rows: Dataset, limit: int) -> Moments:
        rows = sample_rows(rows, limit)
        return fit_eraser(
            self.model, self._batches(rows, limit, "Fitting the eraser"), self._prior(rows), self._erases
        )
