"""CB-LLM's steerable language model."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from transformers import TextGenerationPipeline

from ..data.batches import Batches
from ..data.chats import chat_columns, end_of_turn, read_conversations, template_keywords
from ..data.columns import read_texts
from ..data.labeled import language_data
from ..data.language_rows import language_rows, with_named_concepts
from ..data.rows import covering_sample, require_all, with_array
from ..data.sources import Source, read_table
from ..data.table import TableFormat
from ..data.tokens import choose_max_length
from ..fitting.calibration import calibrate
from ..fitting.eraser import blend_in_discriminant, fit_eraser, fit_standardization
from ..fitting.sampling import Prompts
from ..fitting.statistics import Moments
from ..labeling.scoring import scored_texts
from ..modeling.bottleneck import Intervention, rule_from_values
from ..modeling.losses import known_targets
from ..modeling.pipelines import InterveningPipeline
from ..pretrained import CBLLMForCausalLM
from ..pretrained.backbones import evaluating
from ..reports.audit import TOP_EXAMPLES, Audit, AuditSettings
from ..reports.audit_language import (
    concept_targets,
    language_batches,
    measure_perplexity,
    measure_reading,
    original_backbone,
    read_language,
)
from ..reports.audit_steering import STEERING_FIGURES, audit_steering
from ..reports.overview import Overview, overview
from ..reports.pages import Explanations
from ..reports.streaming import Step, steered_samples, stream_steps
from ..reports.tokens import explain_generated, top_tokens
from .arguments import CBTrainingArguments
from .base import BOTTLENECK, NONE_HELD_OUT, OWN_LABELS, Setup, Task, epochs_for
from .described import DescribedSetup
from .frozen import FrozenSetup
from .language_setup import LanguageSetup
from .options import TrainOptions
from .text import TEXT_ARGUMENTS, TextRecipe


class LanguageRecipe(TextRecipe):
    """The token loss and four more train together."""

    token_labels = True
    training_settings = {"skip_logits": True}
    own_arguments: tuple[str, ...] = (*TEXT_ARGUMENTS, "entropy_loss_weight", "detection_loss_weight", "eraser_rows")
    # From SmolLM2-135M to the usual 2e-5 at 7B.
    learning_rate_curve = (110e6, 0.4)
    peft_task_type = "CAUSAL_LM"
    how_to_label = "Name each text's concepts in the label column, or add them with `score_concepts`."

    def __init__(self, task: Any, args: CBTrainingArguments) -> None:
        if args.label_smoothing_factor:
            raise ValueError(
                "`label_smoothing_factor` is not supported: the Trainer would not shift this model's labels."
            )
        super().__init__(task, args)
        self._trains_on_chats = self.model.config.trained_on_chats

    @classmethod
    def schedule(cls, model: Any, rows: int, args: CBTrainingArguments, uses_peft: bool) -> dict[str, Any]:
        epochs = min(3, epochs_for(100, rows, 16))  # more would learn the texts by heart
        return super().schedule(model, rows, args, uses_peft) | {
            "per_device_train_batch_size": 16,
            "num_train_epochs": epochs,
        }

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
        labels = with_named_concepts(self.model.config, data, self.args.label_column, self._concept_labels(data))
        return with_array(rows, "concept_labels", labels[sources])

    def prepare_training(self, data: Dataset) -> Dataset:
        rows = self.prepare(data, split=self.args.split_long_texts)
        if "input_ids" not in data.column_names:
            self._trains_on_chats = bool(chat_columns(data.column_names) and self.tokenizer.chat_template)
        return rows

    def before_step(self, rows: Dataset, step: int, total_steps: int) -> None:
        if step == 0 and not self.model.bottleneck.fitted:
            with self._mixed_precision():
                fit_standardization(self.model, self._batches(rows, self._rows_of_a_refit, "Measuring states"))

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
    new_modules = (BOTTLENECK, "lm_head")

    def finish(self, rows: Dataset, validation: Dataset | None) -> None:
        """Nothing is fitted."""


class CausalLMRecipe(LanguageRecipe):
    """The eraser follows the backbone as it trains, and at the end steering is calibrated."""

    defaults = {"concept_loss_weight": 0.3, "elastic_net_weight": 0.01}
    # An adversary learns to fool its own detector without hiding anything, so it is kept slow.
    learning_rate_factors = {"low_rank": 0.01, "context": 0.5}
    own_arguments = (*LanguageRecipe.own_arguments, "eraser_fits", "calibration_samples")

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
                blend_in_discriminant(self.model.bottleneck, moments, first_state)
        if args.calibration_samples and args.concept_loss_weight:
            if validation is None or not self.known_concept_targets(validation)[1].any():
                validation = rows
            calibrate(self.model, validation, args.calibration_samples, args.seed, progress=not args.disable_tqdm)

    def check_fit_rows(self, rows: Dataset) -> None:
        if self.args.concept_loss_weight and (self.args.eraser_fits or self.args.calibration_samples):
            removed = self.model.bottleneck.kept.cpu() == 0
            require_all(
                (self.known_concept_targets(rows)[0] > 0) | removed, self.model.config.concept_names, "concept"
            )

    @property
    def _erases(self) -> bool:
        return bool(self.args.eraser_fits and self.args.concept_loss_weight)

    def _fit_eraser(self, rows: Dataset, limit: int) -> Moments:
        rows = covering_sample(rows, self.known_concept_targets(rows)[0] > 0, limit)
        with self._mixed_precision():
            return fit_eraser(self.model, self._batches(rows, len(rows), "Fitting the eraser"), self._prior(rows))


class ConceptTextGenerationPipeline(InterveningPipeline, TextGenerationPipeline):
    """The stock class passes `intervene` on, but would hand a list of rows to each of its batches."""


class GenerationTask(Task):
    name, description = "generate", "a language model"
    model: CBLLMForCausalLM
    model_class = CBLLMForCausalLM
    setup_class = LanguageSetup
    recipes = {"default": CausalLMRecipe, "published": PublishedLanguageRecipe}
    app_page = "generation"
    pipeline_class = ConceptTextGenerationPipeline

    @classmethod
    def choose_setup(cls, source: Source | None, options: TrainOptions) -> type[Setup]:
        if source is None:
            return DescribedSetup
        return FrozenSetup if options.recipe == "frozen" else super().choose_setup(source, options)

    def load_rows(self, source: Source, form: TableFormat, splits: Sequence[str], attribute_labels: Any) -> Dataset:
        self.refuse({"attribute_labels": attribute_labels})
        table, config = read_table(source, form, form.needs(labeled=False), splits), self.model.config
        return language_data(table, form, concepts=config.concept_names, labels_are_complete=config.exclusive)

    def template_keywords(self, keywords: Mapping[str, Any]) -> Collection[str]:
        return template_keywords(self.tokenizer, keywords)

    def explain(self, inputs: Any, intervene: Intervention | None, top: int | None, **settings: Any) -> Any:
        self.refuse({name: settings.pop(name, None) for name in ("label", "against", "words", "named_only")})
        inputs, prompt = _as_lists(inputs), settings.pop("prompt", None)
        is_single = not isinstance(inputs, Dataset | list) or (
            isinstance(inputs, list) and inputs and isinstance(inputs[0], Mapping | int)
        )
        rows = [inputs] if is_single else inputs
        if not len(rows):
            return Explanations()
        if isinstance(rows, Dataset):
            rows = read_conversations(rows) if chat_columns(rows.column_names) else read_texts(rows, "text")
        found = Explanations(explain_generated(self.model, self.tokenizer, rows, prompt, intervene, top, settings))
        return found[0] if is_single else found

    def stream(self, prompt: Any, intervene: Intervention | None, generate_kwargs: dict[str, Any]) -> Iterator[Step]:
        return stream_steps(self.model, self.tokenizer, prompt, intervene, generate_kwargs)

    def _batches(self, data: Dataset, column: str) -> Batches:
        tokenizer = self.tokenizer
        rows, _ = language_rows(data, tokenizer, column, choose_max_length(self.model, tokenizer), split=False)
        return language_batches(rows, tokenizer.pad_token_id or 0)

    def overview(self, data: Dataset | None, top: int) -> Overview:
        if data is None:
            return self._overview(top, None, ())
        return self._overview(
            top, read_language(self.model, self._batches(data, "text")).concepts, scored_texts(data, "text")
        )

    def _overview(self, top: int, concepts: Tensor | None, texts: Sequence[str]) -> Overview:
        return overview(self.model, top, concepts, texts, tokens=top_tokens(self.model, self.tokenizer))

    def audit(self, report: Audit, data: Dataset, train_data: Dataset | None, settings: AuditSettings) -> None:
        model, column = self.model, settings.column
        labels, batches = concept_targets(model, data, column, settings.label_column), self._batches(data, column)
        backbone = original_backbone(report, model, settings.backbone)
        measure_perplexity(report, model, backbone, batches)
        reading = read_language(model, batches)
        report.overview = self._overview(TOP_EXAMPLES, reading.concepts, scored_texts(data, column))
        if labels.isnan().all():
            missing = ("concept_auc", "linear_leakage", "nonlinear_leakage", *STEERING_FIGURES)
            return report.skip("The data has no concept labels. Add your own, or use `score_concepts`.", *missing)
        measure_reading(report, model, reading, labels)
        source = Prompts(
            model, self.tokenizer, with_array(batches.rows, "concept_labels", labels.numpy()), settings.seed
        )
        taught, fluency_judge = data if train_data is None else train_data, model if backbone is None else backbone
        audit_steering(report, model, source, taught, fluency_judge, settings)

    def summary(self, validation: Dataset | None, seed: int) -> Iterator[str]:
        model, measured = self.model, self.model.current_figures()
        yield (
            f"Perplexity {measured['figures']['perplexity']['value']:.1f} on the validation rows."
            if measured
            else NONE_HELD_OUT
        )
        yield from steered_samples(model, seed)


def _as_lists(value: Any) -> Any:
    """With lists for tensors, arrays and Series at any depth: pandas keeps a row's messages in an array too."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: _as_lists(each) for key, each in value.items()}
    return list(map(_as_lists, value)) if isinstance(value, list | tuple) else value
