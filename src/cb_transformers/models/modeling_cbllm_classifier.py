"""CB-LLM's text classifier."""

import copy
import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from transformers import AutoModel, PreTrainedTokenizerBase
from transformers.utils import ModelOutput, can_return_tuple

from .backbone import BackboneLike, leading_padding, load_backbone, text_model, trial_run, without_pooler
from .classifier_bottleneck import ClassifierBottleneck, classifier_bottleneck
from .concept import ConceptsLike, config_fields, listed_classes, parse_concepts
from .configuration_cbllm import CBLLMSequenceClassificationConfig
from .intervention import Intervention
from .keywords import backbone_keywords, refuse_unknown
from .labels import label_fields
from .losses import classification_loss, masked_mean
from .modeling_cbllm import CBLLMTaskModel
from .supervision import watch_supervision
from .tokenization import find_tokenizer
from .windows import window_positions


@dataclass
class CBLLMSequenceClassifierOutput(ModelOutput):
    """
    Args:
        loss: The cross-entropy against `labels`, if they were given.
        logits: `(batch, labels)`: exactly the head's bias plus its weights times `concepts`.
        concepts: `(batch, concepts)`, after any intervention.
        predicted_concepts: What the model itself read.
        hidden_states, attentions: The backbone's; a row per window, if a text was read in several.
        loss_terms: The other terms, unweighted and by name, if `labels` or `concept_labels` were given.
    """

    loss: Tensor | None = None
    logits: Tensor | None = None
    concepts: Tensor | None = None
    predicted_concepts: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None
    loss_terms: dict[str, Tensor] | None = None


class CBLLMForSequenceClassification(CBLLMTaskModel):
    """A text classifier that decides through named concepts and nothing else.

    `backbone -> mean over tokens -> concepts -> sparse linear head`, after Sun, Oikarinen, Ustun and Weng, *Concept
    Bottleneck Large Language Models*, ICLR 2025.
    """

    config: CBLLMSequenceClassificationConfig
    task_auto_class = "AutoModelForSequenceClassification"

    def __init__(self, config: CBLLMSequenceClassificationConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.backbone = without_pooler(AutoModel.from_config(config.text_config))
        self.cb_bottleneck = classifier_bottleneck(config)
        takes_cache = "use_cache" in inspect.signature(self.backbone.forward).parameters
        self._backbone_defaults = {"use_cache": False} if takes_cache else {}
        self._passed_on = backbone_keywords(self.backbone)
        self.post_init()

    @classmethod
    def from_backbone(
        cls,
        backbone: BackboneLike,
        concepts: ConceptsLike,
        labels: Iterable[str] | None = None,
        *,
        processing_class: PreTrainedTokenizerBase | None = None,
        **kwargs: Any,
    ) -> Self:
        """Put a new, untrained bottleneck on a pretrained encoder or decoder.

        Args:
            backbone: A Hub name, a folder, or a loaded model, whose weights are then shared, and nothing else.
            concepts: A `ConceptSet`, or the list or mapping that would build one.
            labels: The classes' names, in order; by default those under which `concepts` are listed.
            processing_class: The tokenizer to save with the model; by default the backbone's.
            **kwargs: Fields of the config, such as `problem_type`, `recipe` and `max_windows`. The rest go to the
                backbone's `from_pretrained`.
        """
        parsed = parse_concepts(concepts)
        config_kwargs, loader_kwargs = cls._split_keywords(parsed, kwargs)
        config_kwargs = label_fields(labels, listed_classes(concepts, parsed)) | config_kwargs
        stock = load_backbone(backbone, AutoModel, loader_kwargs)
        encoder = text_model(stock)
        with trial_run(stock) as input_ids:
            config_kwargs["state_size"] = encoder(input_ids=input_ids, return_dict=True).last_hidden_state.shape[-1]
        model = cls._around(stock, encoder, config_kwargs)
        if processing_class is None:
            processing_class = find_tokenizer(stock.name_or_path, stock.config, loader_kwargs)
        model.set_processing_class(processing_class)
        return model

    def add_concepts(self, concepts: ConceptsLike) -> None:
        """Append concepts. They read as absent and have no weight, so no logit changes until training goes on.

        Score them with `score_concepts`, and train with a new `CBTrainer`.
        """
        smaller, added = self.cb_bottleneck, parse_concepts(concepts)
        if not isinstance(smaller, ClassifierBottleneck):
            raise ValueError("This model has PEFT layers inside it. Call `merge_and_unload()` before adding concepts.")
        if known := [concept.name for concept in added if concept.name in self.config.concept_names]:
            raise ValueError(f"The model already has the concept {known[0]!r}.")
        self.config.update(config_fields([*self.config.concepts, *added]))
        self.cb_bottleneck = classifier_bottleneck(self.config).to(smaller.kept).train(smaller.training)
        self.cb_bottleneck.take_over(smaller)

    def _processor_to_save(self, tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
        """With the trained length, so that `truncation=True` cuts a text where training did."""
        if self.config.max_seq_length:
            tokenizer = copy.copy(tokenizer)
            tokenizer.model_max_length = self.config.tokens_read(self.config.max_seq_length)
        return tokenizer

    def encode(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None, dict[str, tuple[Tensor, ...]]]:
        """Return each window's mean state, each window's row (None if every text fits in one), and the backbone's
        `hidden_states` and `attentions` if asked for."""
        given = {
            "input_ids": input_ids,
            "attention_mask": attention_mask,
            "token_type_ids": token_type_ids,
            "position_ids": position_ids,
            "inputs_embeds": inputs_embeds,
        }
        inputs = {name: value for name, value in given.items() if value is not None}
        # Families number their positions in different ways, but all of them ignore padding on the right.
        shift = _padding_to_move(attention_mask) if position_ids is None else None
        inputs = {name: _roll(value, shift) for name, value in inputs.items()}
        inputs, window_rows = self._in_windows(inputs)
        outputs = self.backbone(**inputs, **(self._backbone_defaults | kwargs), return_dict=True)

        states = outputs.last_hidden_state.float()
        pooled = states.mean(1) if attention_mask is None else masked_mean(states, inputs["attention_mask"])
        back = None if shift is None or window_rows is not None else -shift
        recorded = {}
        if outputs.get("hidden_states"):
            recorded["hidden_states"] = tuple(_roll(layer, back) for layer in outputs.hidden_states)
        if outputs.get("attentions"):
            recorded["attentions"] = tuple(
                _roll(_roll(layer, back, dim=2), back, dim=3) for layer in outputs.attentions
            )
        return pooled, window_rows, recorded

    def _in_windows(self, inputs: dict[str, Tensor]) -> tuple[dict[str, Tensor], Tensor | None]:
        size, frame = self.config.max_seq_length, self.config.window_frame
        tokens = next(iter(inputs.values()))
        if self.config.max_windows == 1 or size is None or frame is None or tokens.shape[1] <= size:
            return inputs, None
        if "position_ids" in inputs:
            raise ValueError("A text that is read in windows cannot have `position_ids`.")
        mask = inputs.get("attention_mask", tokens.new_ones(tokens.shape[:2]))
        rows, positions = window_positions(mask.long().sum(1), size, (frame[0], frame[1]))
        return {name: value[rows[:, None], positions] for name, value in inputs.items()}, rows

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        concept_labels: Tensor | None = None,
        intervene: Intervention | None = None,
        loss_weights: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        **kwargs: Any,
    ) -> CBLLMSequenceClassifierOutput:
        """
        Args:
            labels: `(batch,)` class indices, or `(batch, labels)` zeros and ones for a multi-label model.
            concept_labels: `(batch, concepts)`, in [0, 1], with NaN where not known.
            intervene: The concepts to set for this call: a name, a mapping from names to numbers, "on" or "off", a
                list with a mapping or None per row, or a `(batch, concepts)` tensor with NaN for "leave alone".
            loss_weights: What to multiply the loss of each entry of `labels` by.
        """
        refuse_unknown("forward", kwargs, self._passed_on, ("intervene", "concept_labels", "labels"))
        pooled, window_rows, recorded = self.encode(
            input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds, **kwargs
        )
        rule = self._rule(intervene, (inputs_embeds if input_ids is None else input_ids).shape[0])  # type: ignore[union-attr]
        logits, concepts, predicted, concept_logits = self.cb_bottleneck(pooled, rule, window_rows)

        loss = loss_terms = None
        if labels is not None:
            loss = classification_loss(logits, labels, self.config.multi_label, num_items_in_batch, loss_weights)
        if labels is not None or concept_labels is not None:
            loss_terms = self.cb_bottleneck.loss_terms(concept_logits, concept_labels)
        watch_supervision(self, concept_logits, (loss_terms or {}).get("concept"))

        return CBLLMSequenceClassifierOutput(
            loss=loss,
            logits=logits,
            concepts=concepts,
            predicted_concepts=predicted,
            loss_terms=loss_terms,
            **recorded,
        )


def _padding_to_move(attention_mask: Tensor | None) -> Tensor | None:
    """None if there is none. That is found out only where it neither waits for a device nor branches a graph."""
    if attention_mask is None:
        return None
    can_look = attention_mask.is_cpu and not (torch.compiler.is_compiling() or torch.jit.is_tracing())
    return None if can_look and attention_mask[:, 0].all() else leading_padding(attention_mask)


def _roll(values: Tensor, shift: Tensor | None, dim: int = 1) -> Tensor:
    """Move each row's tokens `shift` places to the left along `dim`, wrapping around."""
    if shift is None:
        return values
    length = values.shape[dim]
    index = torch.arange(length, device=values.device) + shift.to(values.device)
    index = index % index.new_full((), length)  # ONNX has no remainder by a varying number
    shape = [-1, *(length if axis == dim else 1 for axis in range(1, values.ndim))]
    return values.gather(dim, index.view(shape).expand_as(values))


__all__ = ["CBLLMForSequenceClassification"]
