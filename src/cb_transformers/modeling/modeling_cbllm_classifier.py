"""CB-LLM's text classifier."""

import copy
import inspect
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedTokenizerBase
from transformers import initialization as init
from transformers.utils import ModelOutput, can_return_tuple

from .bottleneck import UNREAD, ConceptBottleneck, Decision, Intervention, Naming, apply_rule, or_set
from .configuration_concepts import CBLLMConfig, ClassifierConfig
from .losses import classification_loss, concept_loss, elastic_net, known_targets, masked_mean, squared_loss
from .modeling_concepts import (
    CBLLMTaskModel,
    backbone_keywords,
    leading_padding,
    refuse_unknown,
    watch_supervision,
    without_pooler,
)
from .pipelines import register_text_pipeline

# What a concept's logit is until it is trained: a probability of about 0.01.
ABSENT = -4.6
NO_LEAD = 1e4
MOST_WINDOWS = 256


class CBLLMSequenceClassificationConfig(CBLLMConfig, ClassifierConfig):
    """The text classifier's config.

    Args:
        max_windows: A text longer than `max_seq_length` is read in windows of that length, and is cut after this
            many: by default 256, and 4 in training; in the published recipe, 1.
        named_only: Whether explanations and pipelines give no label where the concepts did not decide.
        window_frame: How many special tokens open and close a text, and so each window. Training fills it in.
        text_columns: The columns of a table that `train` read, and that `predict` reads again.
        teacher: The name of the model whose answers it learned, if it is a stand-in for one.
        languages: The ISO codes of the languages of its training texts, commonest first.
    """

    model_type = "cbllm_sequence_classification"
    saves_trained_length = True
    problem_types = (*ClassifierConfig.problem_types, "regression")

    max_windows: int | None = None
    named_only: bool = False
    window_frame: list[int] | None = None
    text_columns: list[str] | None = None
    teacher: str | None = None
    languages: list[str] | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        if self.max_windows is not None and self.max_windows < 1:
            raise ValueError(f"`max_windows` must be at least 1, got {self.max_windows}.")

    @property
    def reads_tokens(self) -> bool:
        """Whether concepts are read at each token, and not from the mean state as in the paper and in format 1."""
        return self.recipe == "default" and self.format_version > 1

    def window_stride(self, window: int) -> int:
        """Evidence needs its context, so windows then overlap by at least a quarter."""
        room = window - sum(self.window_frame or ())
        return room - room // 4 * self.reads_tokens

    def tokens_read(self, window: int, default_windows: int = MOST_WINDOWS) -> int:
        """The length at which a text is cut, if a window holds `window` tokens."""
        count = self.max_windows or (default_windows if self.reads_tokens else 1)
        return window if self.window_frame is None else window + (count - 1) * self.window_stride(window)


class Readout(NamedTuple):
    """What a bottleneck finds in the backbone's states, before any removal or intervention.

    Args:
        place_logits: `(batch, places, concepts)`, where a place is a token or else a window.
        concept_logits: The highest of those for each concept.
        peaks: The token at which it is highest, if the places are tokens.
        pooled: Each text's mean state.
        plain_logits: Those of the plain head, if there is one.
    """

    place_logits: Tensor
    concept_logits: Tensor
    peaks: Tensor | None
    pooled: Tensor
    plain_logits: Tensor | None = None


class ClassifierBottleneck(ConceptBottleneck):
    """`a window's mean state -> sigmoid concepts -> linear head`. Nothing else reaches the logits.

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

    def read(self, states: Tensor, mask: Tensor) -> Readout:
        """A text has a concept if any of its `(batch, places, width)` states in the `mask` has."""
        with self.full_precision():
            states, mask = states.to(self.state_mean), mask.to(self.kept.device)
            logits = self.refine(self.reader(self.standardize(states))).masked_fill(~mask[..., None], UNREAD)
            return Readout(logits, logits.amax(1), None, masked_mean(states, mask))

    def refine(self, logits: Tensor) -> Tensor:
        return logits

    def fit_activations(self, concept_logits: Tensor) -> None:
        """Fit whatever `activate` needs to know of the training rows' logits."""

    def decide(self, concept_logits: Tensor, plain_logits: Tensor | None, rule: Tensor | None) -> Decision:
        concepts = apply_rule(predicted := self.activate(concept_logits), rule)
        return Decision(self.head(concepts), torch.ones_like(concepts[:, 0], dtype=torch.bool), concepts, predicted)

    def forward(self, states: Tensor, mask: Tensor, rule: Tensor | None = None) -> tuple[Decision, Readout]:
        readout = self.read(states, mask)
        with self.full_precision():
            return self.decide(readout.concept_logits, readout.plain_logits, rule), readout

    def logits_to_train(self, decision: Decision, readout: Readout) -> list[Tensor]:
        return [decision.logits]

    def task_loss(self, logits: Tensor, labels: Tensor, count: Tensor | int | None, weights: Tensor | None) -> Tensor:
        return classification_loss(logits, labels, self.thresholds is not None, count, weights)

    def concept_loss(self, concept_logits: Tensor, concept_labels: Tensor) -> Tensor:
        return concept_loss(concept_logits, concept_labels, self.exclusive)

    def loss_terms(self, concept_logits: Tensor, concept_labels: Tensor | None) -> dict[str, Tensor]:
        terms = {"elastic_net": elastic_net(self.head.weight)}
        if concept_labels is not None:
            terms["concept"] = self.concept_loss(concept_logits, concept_labels)
        return terms


class TokenBottleneck(ClassifierBottleneck, Naming):
    """`a logit per token and concept -> the highest -> present or 0 -> linear head`, and beside it a plain head.

    The class trains the two heads, and the backbone through the plain one, but never passes through a concept. Which
    head decides depends on the concepts alone.

    Buffers:
        present_above: The probability up to which a concept reads 0.
        legibility: A probe's weights and bias. Where it is negative the text is in an unknown language, and no concept
            is read.
    """

    present_above: Tensor
    legibility: Tensor

    def __init__(self, config: CBLLMSequenceClassificationConfig) -> None:
        super().__init__(config)
        self.plain = nn.Linear(len(self.state_mean), config.num_labels)
        for name in ("present_above", "certainty", "margin"):
            self.register_buffer(name, torch.empty(()))
        self.register_buffer("legibility", torch.empty(len(self.state_mean) + 1))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        init.constant_(self.reader.bias, ABSENT)
        init.normal_(self.plain.weight, std=0.02)
        init.zeros_(self.plain.bias)
        init.constant_(self.present_above, 0.5)
        init.constant_(self.certainty, 0.93)
        init.zeros_(self.margin)
        init.zeros_(self.legibility)

    def read(self, states: Tensor, mask: Tensor) -> Readout:
        readout = super().read(states, mask)
        with self.full_precision():
            plain_logits = self.plain(pooled := self.standardize(readout.pooled))
            is_illegible = F.linear(pooled, self.legibility[None, :-1], self.legibility[-1:]) < 0
        if self.training:  # DDP wants a gradient for the reader from any loss, and `watch_supervision` looks for one
            plain_logits = plain_logits + 0 * readout.concept_logits.sum(-1, keepdim=True)
        else:
            readout = readout._replace(concept_logits=readout.concept_logits.masked_fill(is_illegible, UNREAD))
        return readout._replace(peaks=readout.place_logits.argmax(1), plain_logits=plain_logits)

    def activate(self, logits: Tensor) -> Tensor:
        chances = super().activate(logits)
        return chances * (chances > self.present_above)

    def decide(self, concept_logits: Tensor, plain_logits: Tensor | None, rule: Tensor | None) -> Decision:
        assert plain_logits is not None
        concepts = apply_rule(predicted := self.activate(concept_logits), rule)
        logits = self.head(concepts.detach() if self.training else concepts)
        is_removed = (concept_logits.sigmoid() > self.present_above) & (self.kept == 0)
        return self.choose(predicted, concepts, logits, plain_logits, or_set(is_removed, rule))

    def logits_to_train(self, decision: Decision, readout: Readout) -> list[Tensor]:
        assert readout.plain_logits is not None
        with self.full_precision():
            return [readout.plain_logits, self.head(decision.concepts.detach())]


class NumberBottleneck(TokenBottleneck):
    """The same for regression. Both heads give the number in its own unit, and the losses have none.

    A lead is the distance from the number that no concept gives, in standard deviations.

    Buffers:
        target_mean, target_std: Those of the training rows' numbers.
        target_min, target_max: Likewise. The plain head's answers stay between them.
    """

    target_mean: Tensor
    target_std: Tensor
    target_min: Tensor
    target_max: Tensor

    def __init__(self, config: CBLLMSequenceClassificationConfig) -> None:
        super().__init__(config)
        for name in ("target_mean", "target_std", "target_min", "target_max"):
            self.register_buffer(name, torch.empty(()))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        init.zeros_(self.target_mean)
        init.ones_(self.target_std)
        init.constant_(self.target_min, -math.inf)
        init.constant_(self.target_max, math.inf)
        init.constant_(self.margin, NO_LEAD)  # gradient steps would not bring the head to a large unit

    @torch.no_grad()
    def fit_scale(self, targets: Tensor) -> None:
        self.target_mean.fill_(targets.mean().item())
        self.target_std.fill_(targets.std(correction=0).item() or 1.0)
        self.target_min.fill_(targets.min().item())
        self.target_max.fill_(targets.max().item())
        self.head.weight.mul_(self.target_std)
        self.head.bias.copy_(self.target_mean)

    def read(self, states: Tensor, mask: Tensor) -> Readout:
        readout = super().read(states, mask)
        assert readout.plain_logits is not None
        values = self.target_mean + self.target_std * readout.plain_logits
        return readout._replace(
            plain_logits=values if self.training else values.clamp(self.target_min, self.target_max)
        )

    def leads(self, concepts: Tensor, logits: Tensor) -> Tensor:
        shift = (logits - self.head.bias) / self.target_std
        return torch.where(self._is_sure(self.head.weight * shift.sign(), concepts), shift[:, 0].abs(), -1)

    def logits_to_train(self, decision: Decision, readout: Readout) -> list[Tensor]:
        """In a small unit, one step of the head would be far too long. Its exact fit comes after training."""
        plain, by_concepts = super().logits_to_train(decision, readout)
        return [plain + 0 * by_concepts]

    def task_loss(self, logits: Tensor, labels: Tensor, count: Tensor | int | None, weights: Tensor | None) -> Tensor:
        values, targets = logits[:, 0], labels.to(logits).view(-1)
        if self.training:  # later training may bring other numbers
            self.target_min.copy_(targets.fmin(self.target_min).min())
            self.target_max.copy_(targets.fmax(self.target_max).max())
        # Going past the end of the scale costs nothing where that end is the answer.
        values = torch.where(values.clamp(self.target_min, self.target_max) == targets, targets, values)
        return squared_loss(values / self.target_std, targets / self.target_std, count, weights)

    def loss_terms(self, concept_logits: Tensor, concept_labels: Tensor | None) -> dict[str, Tensor]:
        terms = super().loss_terms(concept_logits, concept_labels)
        return terms | {"elastic_net": 0 * terms["elastic_net"]}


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
    if config.reads_tokens:
        return (NumberBottleneck if config.is_regression else TokenBottleneck)(config)
    return (PublishedBottleneck if config.recipe == "published" else ClassifierBottleneck)(config)


def clause_loss(token_logits: Tensor, clause_ids: Tensor, clause_scores: Tensor) -> Tensor:
    """The concept loss of each clause's highest logits."""
    batch, clauses, concepts = clause_scores.shape
    places = clause_ids.to(token_logits.device)[..., None].expand_as(token_logits)
    highest = token_logits.new_full((batch, 1 + clauses, concepts), UNREAD).scatter_reduce(
        1, places, token_logits, "amax"
    )
    return concept_loss(highest[:, 1:], clause_scores, exclusive=False)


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
        loss: If `labels` were given, the cross-entropy of the concepts' head plus that of any plain head.
        logits: `(batch, labels)`. Where `named`, exactly the head's bias plus its weights times `concepts`.
        concepts: `(batch, concepts)`, after any intervention. One that is not present is 0.
        predicted_concepts: What the model itself read.
        named: `(batch,)`: whether the concepts decided. If not, the plain head did, and they are no reasons.
        evidence_tokens: `(batch, concepts)`: the position of the token that set each of `predicted_concepts`.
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
    named: Tensor | None = None
    evidence_tokens: Tensor | None = None


class CBLLMForSequenceClassification(CBLLMTaskModel):
    """A text classifier that decides through named concepts, or says that it did not.

    `backbone -> concepts -> sparse linear head`, after Sun, Oikarinen, Ustun and Weng, *Concept
    Bottleneck Large Language Models*, ICLR 2025.
    """

    config: CBLLMSequenceClassificationConfig
    architecture = "CBLLMForSequenceClassification"
    task_auto_class = "AutoModelForSequenceClassification"
    _no_split_modules = ["ClassifierBottleneck", "NumberBottleneck", "PublishedBottleneck", "TokenBottleneck"]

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
        """With its own length, so that `truncation=True` cuts a text where its last window ends."""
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
    ) -> tuple[Tensor, Tensor, dict[str, tuple[Tensor, ...]]]:
        """Return the `(batch, places, width)` states that the bottleneck reads, a mask of those that count, and the
        backbone's `hidden_states` and `attentions` if asked for."""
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
        tokens = next(iter(inputs.values()))
        mask = inputs.get("attention_mask", tokens.new_ones(tokens.shape[:2])).bool()
        windows, seen = self._windows(mask, "position_ids" in inputs), mask
        if windows is not None:
            inputs, seen = {name: windows.cut(value) for name, value in inputs.items()}, windows.cut(mask)
        outputs = self.backbone(**inputs, **(self._backbone_defaults | kwargs), return_dict=True)

        states, back = outputs.last_hidden_state.float(), None if shift is None else -shift
        if self.config.reads_tokens:
            before, after = self.config.window_frame or (0, 0)
            nth = mask.long().cumsum(1)
            mask = _roll(mask & (nth > before) & (nth <= nth[:, -1:] - after), back)
            states = _roll(states if windows is None else windows.join(states), back)
        elif windows is None:
            states, mask = masked_mean(states, seen)[:, None], torch.ones_like(mask[:, :1])
        else:
            states, mask = masked_mean(states, seen)[windows.numbers.to(states.device)], windows.is_new

        recorded, back = {}, back if windows is None else None
        if outputs.get("hidden_states"):
            recorded["hidden_states"] = tuple(_roll(layer, back) for layer in outputs.hidden_states)
        if outputs.get("attentions"):
            recorded["attentions"] = tuple(
                _roll(_roll(layer, back, dim=2), back, dim=3) for layer in outputs.attentions
            )
        return states, mask, recorded

    def _windows(self, mask: Tensor, has_positions: bool) -> "Windows | None":
        config, size = self.config, self.config.max_seq_length
        if size is None or config.window_frame is None or config.tokens_read(size) == size:
            return None
        if not torch.compiler.is_exporting() and mask.shape[1] <= size:
            return None
        if has_positions:
            raise ValueError("A text that is read in windows cannot have `position_ids`.")
        return Windows(mask, size, config.window_stride(size), *config.window_frame)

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
        clause_ids: Tensor | None = None,
        clause_scores: Tensor | None = None,
        **kwargs: Any,
    ) -> CBLLMSequenceClassifierOutput:
        """
        Args:
            labels: `(batch,)` class indices, or `(batch, labels)` zeros and ones for a multi-label model, or
                `(batch,)` numbers for regression.
            concept_labels: `(batch, concepts)`, in [0, 1], with NaN where not known.
            intervene: The concepts to set for this call: a name, a mapping from names to numbers, "on" or "off", a
                list with a mapping or None per row, or a `(batch, concepts)` tensor with NaN for "leave alone".
            loss_weights: What to multiply the loss of each entry of `labels` by.
            clause_ids: `(batch, tokens)`: the number of each token's clause, from 1, or 0 for none.
            clause_scores: `(batch, clauses, concepts)`: the concept labels of those clauses.
        """
        refuse_unknown("forward", kwargs, self._passed_on, ("intervene", "concept_labels", "labels"))
        states, mask, recorded = self.encode(
            input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds, **kwargs
        )
        bottleneck = self.cb_bottleneck
        decision, readout = bottleneck(states, mask, self._rule(intervene, states.shape[0]))

        loss = loss_terms = None
        if labels is not None:
            heads, settings = bottleneck.logits_to_train(decision, readout), (labels, num_items_in_batch, loss_weights)
            loss = torch.stack([bottleneck.task_loss(logits, *settings) for logits in heads]).sum()
        if labels is not None or concept_labels is not None:
            loss_terms = bottleneck.loss_terms(readout.concept_logits, concept_labels)
        if clause_ids is not None or clause_scores is not None:
            if clause_ids is None or clause_scores is None or not self.config.reads_tokens:
                raise ValueError("`clause_ids` and `clause_scores` go together, to a model that reads each token.")
            loss_terms = (loss_terms or {}) | {"clause": clause_loss(readout.place_logits, clause_ids, clause_scores)}
        watch_supervision(self, readout.concept_logits, (loss_terms or {}).get("concept"))

        return CBLLMSequenceClassifierOutput(
            loss=loss, loss_terms=loss_terms, evidence_tokens=readout.peaks, **(decision._asdict() | recorded)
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


class Windows:
    """Covers right-padded rows with the fewest evenly spaced windows of `size` tokens, at most `stride` apart.

    Every window gets the special tokens that stand `before` and `after` its row. Each row has a slot for as many
    windows as the padded length could need, and repeats its last in those that are left over.
    """

    def __init__(self, mask: Tensor, size: int, stride: int, before: int, after: int) -> None:
        self.length, self.middle, device = mask.shape[1], (before + size - after - 1) / 2, mask.device
        overflow = (mask.long().sum(1, keepdim=True) - size).clamp(min=0)
        extra = (overflow + stride - 1) // stride
        slots = torch.arange((max(self.length, size) - size + stride - 1) // stride + 1, device=device)
        self.is_new, self.starts = slots <= extra, slots.minimum(extra) * overflow // extra.clamp(min=1)
        places = torch.arange(min(self.length, size), device=device)
        shifts = torch.where(places >= size - after, overflow[..., None], self.starts[..., None])
        rows = torch.arange(mask.shape[0], device=device)[:, None] * self.length
        positions = (rows[..., None] + places + shifts * (places >= before)).flatten(0, 1)
        # A graph's shapes cannot depend on the lengths, so it reads the repeats too.
        is_read = torch.ones_like(self.is_new) if torch.compiler.is_compiling() else self.is_new
        self.positions = positions if torch.compiler.is_compiling() else positions[is_read.flatten()]
        self.numbers = is_read.flatten().long().cumsum(0).view_as(is_read) - 1

    def cut(self, values: Tensor) -> Tensor:
        """From `(rows, tokens, ...)` to `(windows, size, ...)`."""
        return values.flatten(0, 1)[self.positions]

    def join(self, states: Tensor) -> Tensor:
        """The way back. A token's state is that from the window in which it is nearest to the middle."""
        tokens = torch.arange(self.length, device=self.starts.device)
        slots = (tokens[:, None] - self.starts[:, None] - self.middle).abs().argmin(-1)
        places = (tokens - self.starts.gather(1, slots)).clamp(max=states.shape[1] - 1)
        return states[self.numbers.gather(1, slots).to(states.device), places.to(states.device)]


# `transformers.pipeline` loads the config, also as remote code, before it chooses its class.
register_text_pipeline(CBLLMSequenceClassificationConfig.model_type)


__all__ = ["CBLLMForSequenceClassification"]
