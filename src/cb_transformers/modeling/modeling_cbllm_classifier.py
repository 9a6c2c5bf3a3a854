"""CB-LLM's text classifier."""

import copy
import inspect
import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedTokenizerBase
from transformers import initialization as init
from transformers.utils import ModelOutput, can_return_tuple

from .bottleneck import ConceptBottleneck, Intervention, apply_rule
from .configuration_concepts import CBLLMConfig, ClassifierConfig
from .losses import classification_loss, concept_loss, elastic_net, known_targets, masked_mean
from .modeling_concepts import (
    CBLLMTaskModel,
    backbone_keywords,
    leading_padding,
    refuse_unknown,
    watch_supervision,
    without_pooler,
)
from .pipelines import register_text_pipeline

# What a concept's logit is from when it is added until it is trained: a probability of about 0.01.
ABSENT = -4.6


class CBLLMSequenceClassificationConfig(CBLLMConfig, ClassifierConfig):
    """The text classifier's config.

    Args:
        max_windows: Above 1, a text longer than `max_seq_length` is read in windows of that length, and is cut only
            after this many.
        window_frame: How many special tokens open and close a text, and so each window. Training fills it in.
        text_columns: The columns of a table that `train` read, and that `predict` reads again.
    """

    model_type = "cbllm_sequence_classification"
    saves_trained_length = True

    max_windows: int = 1
    window_frame: list[int] | None = None
    text_columns: list[str] | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        if self.max_windows < 1:
            raise ValueError(f"`max_windows` must be at least 1, got {self.max_windows}.")

    def tokens_read(self, window: int) -> int:
        """The length at which a text is cut, if a window holds `window` tokens."""
        return window + (self.max_windows - 1) * (window - sum(self.window_frame or ()))


class ClassifierBottleneck(ConceptBottleneck):
    """`pooled state -> sigmoid concepts -> linear head`. Nothing else reaches the logits.

    Buffers:
        thresholds: In a multi-label model, the probability above which each label applies.
    """

    thresholds: Tensor | None

    def __init__(self, config: CBLLMSequenceClassificationConfig) -> None:
        super().__init__(config, exclusive=False)
        self.head = nn.Linear(config.num_concepts, config.num_labels)
        self.register_buffer("thresholds", torch.empty(config.num_labels) if config.multi_label else None)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        init.normal_(self.head.weight, std=0.02)
        init.zeros_(self.head.bias)
        if self.thresholds is not None:
            init.constant_(self.thresholds, 0.5)

    @torch.no_grad()
    def copy_from(self, smaller: "ClassifierBottleneck") -> None:
        """Compute what `smaller` does with our first concepts. The others are absent, and have no weight."""
        self.reset_parameters()
        for name, parameter in self.named_parameters():
            parameter.zero_().requires_grad_(smaller.get_parameter(name).requires_grad)
        self.reader.bias.fill_(ABSENT)
        ours = self.state_dict()
        for name, tensor in smaller.state_dict().items():
            ours[name][tuple(map(slice, tensor.shape))] = tensor

    def read(self, pooled: Tensor, window_rows: Tensor | None = None) -> Tensor:
        """The concepts' logits. If `pooled` has a state per window, `window_rows` gives each one's text."""
        with self.full_precision():
            logits = self.refine(self.reader(self.standardize(pooled.to(self.state_mean))))
            return logits if window_rows is None else highest_per_row(logits, window_rows)

    def refine(self, logits: Tensor) -> Tensor:
        return logits

    def fit_activations(self, concept_logits: Tensor) -> None:
        """Fit whatever `activate` needs to know of the training rows' logits."""

    def forward(
        self, pooled: Tensor, rule: Tensor | None = None, window_rows: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the class logits, the concepts after and before the intervention, and the concepts' logits."""
        concept_logits = self.read(pooled, window_rows)
        with self.full_precision():
            predicted = self.activate(concept_logits)
            concepts = apply_rule(predicted, rule)
            return self.head(concepts), concepts, predicted, concept_logits

    def concept_loss(self, concept_logits: Tensor, concept_labels: Tensor) -> Tensor:
        return concept_loss(concept_logits, concept_labels, self.exclusive)

    def loss_terms(self, concept_logits: Tensor, concept_labels: Tensor | None) -> dict[str, Tensor]:
        terms = {"elastic_net": elastic_net(self.head.weight)}
        if concept_labels is not None:
            terms["concept"] = self.concept_loss(concept_logits, concept_labels)
        return terms


class PublishedBottleneck(ClassifierBottleneck):
    """`pooled state -> linear map and residual MLP -> standardize -> ReLU -> linear head`, as in the CB-LLM paper.

    Buffers:
        concept_mean, concept_std: The statistics of the concepts' logits, fitted with the head.
    """

    concept_mean: Tensor
    concept_std: Tensor

    def __init__(self, config: CBLLMSequenceClassificationConfig) -> None:
        super().__init__(config)
        self.refiner = nn.Linear(config.num_concepts, config.num_concepts)
        self.register_buffer("concept_mean", torch.empty(config.num_concepts))
        self.register_buffer("concept_std", torch.empty(config.num_concepts))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        init.normal_(self.refiner.weight, std=0.1 / math.sqrt(self.refiner.in_features))
        init.zeros_(self.refiner.bias)
        init.zeros_(self.concept_mean)
        init.ones_(self.concept_std)

    def refine(self, logits: Tensor) -> Tensor:
        return logits + self.refiner(F.gelu(logits))

    def fit_activations(self, concept_logits: Tensor) -> None:
        self.concept_mean.copy_(concept_logits.mean(0))
        self.concept_std.copy_(concept_logits.std(0, correction=0).clamp(min=1e-3))

    def activate(self, logits: Tensor) -> Tensor:
        # The paper trains in two stages, and the class loss never reaches the concepts.
        logits = logits.detach() if self.training else logits
        return F.relu((logits - self.concept_mean) / self.concept_std) * self.kept

    def concept_loss(self, concept_logits: Tensor, concept_labels: Tensor) -> Tensor:
        return cubed_cosine_loss(concept_logits, concept_labels)


def classifier_bottleneck(config: CBLLMSequenceClassificationConfig) -> ClassifierBottleneck:
    return (PublishedBottleneck if config.recipe == "published" else ClassifierBottleneck)(config)


def cubed_cosine_loss(activations: Tensor, concept_labels: Tensor) -> Tensor:
    """One less the cosine between a row's centered, cubed activations and labels (Oikarinen et al., 2023).

    Unknown labels are left out. The mean is over the rows that have a label above 0, since the others point nowhere.
    """
    targets, known = known_targets(concept_labels.to(activations), exclusive=False)

    def direction(values: Tensor) -> Tensor:
        mean = (values * known).sum(-1, keepdim=True) / known.sum(-1, keepdim=True).clamp(min=1)
        return F.normalize(((values - mean) * known) ** 3, dim=-1)

    counted = (targets > 0).any(-1)
    return ((1 - (direction(activations) * direction(targets)).sum(-1)) * counted).sum() / counted.sum().clamp(min=1)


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
    architecture = "CBLLMForSequenceClassification"
    task_auto_class = "AutoModelForSequenceClassification"
    _no_split_modules = ["ClassifierBottleneck", "PublishedBottleneck"]

    def __init__(self, config: CBLLMSequenceClassificationConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.backbone = without_pooler(AutoModel.from_config(config.text_config))
        self.cb_bottleneck = classifier_bottleneck(config)
        takes_cache = "use_cache" in inspect.signature(self.backbone.forward).parameters
        self._backbone_defaults = {"use_cache": False} if takes_cache else {}
        self._passed_on = backbone_keywords(self.backbone)
        self.post_init()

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


def window_positions(lengths: Tensor, size: int, frame: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Cover right-padded rows with the fewest windows of `size` tokens, evenly spaced.

    Args:
        lengths: Each row's number of tokens.
        frame: How many special tokens open and close a row. Every window gets them.

    Returns:
        Each window's row, and the `(windows, size)` positions of its tokens in that row.
    """
    before, after = frame
    overflow = (lengths - size).clamp(min=0)
    extra = -(-overflow // (size - before - after))
    rows = torch.repeat_interleave(extra + 1)
    nth = torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows, rows)
    start = nth * overflow[rows] // extra[rows].clamp(min=1)
    places = torch.arange(size, device=rows.device)
    shift = torch.where(places >= size - after, overflow[rows, None], start[:, None])
    return rows, places + shift * (places >= before)


def highest_per_row(values: Tensor, rows: Tensor) -> Tensor:
    """Reduce `(windows, concepts)` values to `(rows, concepts)`: a text has a concept if any of its windows has."""
    empty = values.new_zeros(int(rows[-1]) + 1, values.shape[1])
    return empty.scatter_reduce(
        0, rows.to(values.device)[:, None].expand_as(values), values, "amax", include_self=False
    )


# `transformers.pipeline` loads the config, also as remote code, before it chooses its class.
register_text_pipeline(CBLLMSequenceClassificationConfig.model_type)


__all__ = ["CBLLMForSequenceClassification"]
