"""CB-LLM's steerable language model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel, Cache, GenerationConfig, GenerationMixin, PreTrainedConfig, PreTrainedTokenizerBase
from transformers import initialization as init
from transformers.modeling_utils import slice_logits_to_keep
from transformers.utils import ModelOutput, can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg

from .bottleneck import STANDARD_NORM, ConceptBottleneck, Intervention, apply_rule
from .configuration_concepts import CBLLMConfig
from .losses import concept_loss, elastic_net, masked_mean, negative_entropy
from .modeling_concepts import (
    CBLLMPreTrainedModel,
    CBLLMTaskModel,
    backbone_keywords,
    leading_padding,
    refuse_unknown,
    watch_supervision,
    without_pooler,
)
from .token_loss import token_loss

DEFAULT_STRENGTH = 3.0
PUBLISHED_STRENGTH = 100.0
# The elastic net on concept-to-token weights is estimated on at most this many evenly spaced vocabulary rows.
PENALIZED_TOKENS = 4096


class CBLLMCausalLMConfig(CBLLMConfig):
    """The language model's config.

    Args:
        exclusive: Whether a text has exactly one of the concepts (a softmax) or any number of them (sigmoids).
        eraser_rank: The most directions that the eraser may remove. By default, as many as the concepts span, up
            to an eighth of the width.
        low_rank_size: The rank of the learned correction to the unsupervised part.
        context_size: The rank of the layer through which an intervention depends on the text so far, or 0 for none.
            `from_backbone` makes it 64 in the default recipe.
        trained_on_chats: Whether it last learned from replies, so that a prompt belongs in the chat template.
        lm_head_bias: Whether the pretrained head has a bias.
        tie_word_embeddings: Whether that head shares the input embeddings' weight.
    """

    model_type = "cbllm_causal_lm"

    exclusive: bool = True
    eraser_rank: int | None = None
    low_rank_size: int = 16
    context_size: int = 0
    trained_on_chats: bool = False
    lm_head_bias: bool = False
    tie_word_embeddings: bool = False
    use_cache: bool = True

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        assert self.state_size is not None
        if self.exclusive and self.num_concepts == 1:
            raise ValueError("A single concept has no rival to exclude: add another, or pass `exclusive=False`.")
        if self.context_size < 0 or (self.context_size and self.recipe == "published"):
            raise ValueError(f"`context_size` must be 0 or, in the default recipe, more; got {self.context_size}.")
        if self.eraser_rank is None:
            spanned = self.num_concepts - 1 if self.exclusive else self.num_concepts
            self.eraser_rank = max(1, min(spanned, self.state_size // 8))
        if not 0 < self.eraser_rank < self.state_size:
            raise ValueError(f"`eraser_rank` must lie between 1 and {self.state_size - 1}, got {self.eraser_rank}.")


class ContextLayer(nn.Module):
    """What changing the concepts adds to a state, as a low-rank product of that change and the state.

    A constant push cannot make the food good and the service bad, since the same adjectives serve both. This one can
    favor "great" after "The food was" and not after "The waiter was". It is linear in the change, so zero for none.
    """

    def __init__(self, width: int, num_concepts: int, size: int, exclusive: bool) -> None:
        super().__init__()
        self.exclusive = exclusive
        self.state_in = nn.Linear(width, size, bias=False)
        self.change_in = nn.Linear(num_concepts, size, bias=False)
        self.out = nn.Linear(size, width, bias=False)

    def reset_parameters(self) -> None:
        init.normal_(self.state_in.weight, std=1 / STANDARD_NORM)
        init.normal_(self.change_in.weight, std=1 / math.sqrt(self.change_in.in_features))
        init.zeros_(self.out.weight)

    def forward(self, standardized: Tensor, change: Tensor) -> Tensor:
        return self.out(self.state_in(standardized) * self.change_in(self._centered(change)))

    def slopes(self, standardized: Tensor, directions: Tensor) -> Tensor:
        """`(tokens, concepts)`: what a unit change of each concept adds at each state, along its direction."""
        return self._centered((directions @ self.out.weight * self.state_in(standardized)) @ self.change_in.weight)

    def _centered(self, by_concept: Tensor) -> Tensor:
        # Exclusive concepts sum to 1 in training, so what raising all of them does is never learned.
        return by_concept - by_concept.mean(-1, keepdim=True) if self.exclusive else by_concept


class Eraser(nn.Module):
    """`x - (x - mean) @ probes.T @ directions`: takes out what a linear probe could read of the concepts."""

    mean: Tensor
    probes: Tensor
    directions: Tensor

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.empty(width))
        self.register_buffer("probes", torch.empty(rank, width))
        self.register_buffer("directions", torch.empty(rank, width))

    def forward(self, states: Tensor) -> Tensor:
        return states - F.linear(states - self.mean, self.probes) @ self.directions


class LanguageBottleneck(ConceptBottleneck):
    """Splits a state into concepts and an unsupervised part, and joins the two again for the head.

    Buffers:
        strength: Each concept's strength when "on".
    """

    strength: Tensor
    output_size: int

    def __init__(self, config: CBLLMCausalLMConfig) -> None:
        super().__init__(config, exclusive=config.exclusive)
        self.detector = nn.Linear(len(self.state_mean), config.num_concepts)
        self.register_buffer("strength", torch.empty(config.num_concepts))
        sizes = len(self.state_mean), config.num_concepts, config.context_size
        self.context = ContextLayer(*sizes, config.exclusive) if config.context_size else None

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.context is not None:
            self.context.reset_parameters()

    def unsupervised(self, states: Tensor, standardized: Tensor | None = None) -> Tensor:
        """A caller that has the `standardized` states may pass them, to save computing them again."""
        raise NotImplementedError

    def join(self, concepts: Tensor, unsupervised: Tensor) -> Tensor:
        raise NotImplementedError

    def token_weights(self, head_weight: Tensor) -> Tensor:
        """`(tokens, concepts)`: what a unit of each concept adds to the logits of these rows of the head."""
        raise NotImplementedError

    def detector_input(self, states: Tensor) -> Tensor:
        return self.unsupervised(states)

    def forward(self, states: Tensor, rule: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the head's input, the concepts after and before the intervention, and the concepts' logits."""
        with self.full_precision():
            precise = states.to(self.state_mean)
            standardized = self.standardize(precise)
            concept_logits = self.reader(standardized)
            predicted = self.activate(concept_logits)
            concepts = apply_rule(predicted, rule)
            joined = self.join(concepts, self.unsupervised(precise, standardized))
            # Without a rule it adds zero, but distributed training needs a gradient for every parameter.
            if self.context is not None and (rule is not None or self.training):
                joined = torch.addcmul(joined, self.state_std, self.context(standardized, concepts - predicted))
            return joined.to(states.dtype), concepts, predicted, concept_logits

    def token_weights_at(self, states: Tensor, head_weight: Tensor) -> Tensor:
        """`token_weights` for one row of the head at each of `states`, with the part that depends on that state."""
        weights = self.token_weights(head_weight)
        if self.context is None:
            return weights
        return weights + self.context.slopes(self.standardize(states.to(weights)), head_weight * self.state_std)

    def read_text(self, concept_logits: Tensor, token_mask: Tensor) -> Tensor:
        """`(batch, concepts)`, from the mean of the tokens' logits. Each counts by how much text it has seen."""
        seen = (token_mask.cumsum(1) * token_mask).to(concept_logits)[..., None]
        return self.activate(torch.where(seen > 0, concept_logits * seen, 0).sum(1) / seen.sum(1).clamp(min=1))

    def loss_terms(
        self, states: Tensor, concept_logits: Tensor, concept_labels: Tensor, token_mask: Tensor, head_weight: Tensor
    ) -> dict[str, Tensor]:
        """The four terms. `detach` keeps them apart, so that one backward pass serves them all.

        | term | trains |
        | --- | --- |
        | concept | the backbone and `reader` |
        | detection | `detector` |
        | entropy | the unsupervised part's own layers |
        | elastic_net | the weights from concepts to tokens |
        """
        with self.full_precision():
            # The unsupervised part is affine, so pooling its input is the same as pooling its output.
            pooled = self.detector_input(masked_mean(states.detach().to(self.state_mean), token_mask))
            fixed_guess = F.linear(pooled, self.detector.weight.detach(), self.detector.bias.detach())
            token_weights = self.token_weights(head_weight[:: math.ceil(len(head_weight) / PENALIZED_TOKENS)])
            return {
                "concept": concept_loss(concept_logits, concept_labels, self.exclusive, token_mask),
                "detection": concept_loss(self.detector(pooled.detach()), concept_labels, self.exclusive),
                "entropy": negative_entropy(fixed_guess, self.exclusive),
                "elastic_net": elastic_net(token_weights) / token_weights.numel(),
            }


class CausalLMBottleneck(LanguageBottleneck):
    """`h -> erase(h + low_rank(h)) + up(concepts)`, which is the identity until it is fitted or trained.

    The first summand is the unsupervised part. `up` and `low_rank` write in standard deviations of the state.

    Buffers:
        off_strength: Each concept's strength when "off".
    """

    off_strength: Tensor

    def __init__(self, config: CBLLMCausalLMConfig) -> None:
        super().__init__(config)
        assert config.eraser_rank is not None
        self.output_size = width = len(self.state_mean)
        self.up = nn.Linear(config.num_concepts, width)
        self.low_rank_in = nn.Linear(width, config.low_rank_size, bias=False)
        self.low_rank_out = nn.Linear(config.low_rank_size, width, bias=False)
        self.eraser = Eraser(width, config.eraser_rank)
        self.register_buffer("off_strength", torch.empty(config.num_concepts))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        init.normal_(self.low_rank_in.weight, std=1 / STANDARD_NORM)
        init.normal_(self.detector.weight, std=0.02)
        init.constant_(self.strength, DEFAULT_STRENGTH)
        init.constant_(self.off_strength, DEFAULT_STRENGTH)
        for tensor in (*self.up.parameters(), self.low_rank_out.weight, *self.eraser.buffers(), self.detector.bias):
            init.zeros_(tensor)

    def switches(self) -> tuple[Tensor, Tensor]:
        on = torch.stack([self.strength, 1 - self.strength])
        return on, torch.stack([torch.zeros_like(self.kept), -self.off_strength])

    def with_low_rank(self, states: Tensor, standardized: Tensor | None = None) -> Tensor:
        """The eraser's input."""
        narrow = self.low_rank_in(self.standardize(states) if standardized is None else standardized)
        return torch.addcmul(states, self.state_std, self.low_rank_out(narrow))

    def unsupervised(self, states: Tensor, standardized: Tensor | None = None) -> Tensor:
        return self.eraser(self.with_low_rank(states, standardized))

    def detector_input(self, states: Tensor) -> Tensor:
        return self.standardize(self.unsupervised(states))

    def join(self, concepts: Tensor, unsupervised: Tensor) -> Tensor:
        return torch.addcmul(unsupervised, self.state_std, self.up(concepts))

    def token_weights(self, head_weight: Tensor) -> Tensor:
        return head_weight.detach().to(self.state_mean) @ (self.state_std[:, None] * self.up.weight)


class PublishedLanguageBottleneck(LanguageBottleneck):
    """`h -> [ReLU(concept layer), linear(h)]`, side by side for a new head, as in the CB-LLM paper."""

    def __init__(self, config: CBLLMCausalLMConfig) -> None:
        super().__init__(config)
        width = len(self.state_mean)
        self.output_size = config.num_concepts + width
        self.unsupervised_layer = nn.Linear(width, width, bias=False)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        init.normal_(self.unsupervised_layer.weight, std=1 / STANDARD_NORM)
        init.normal_(self.detector.weight, std=0.02)
        init.zeros_(self.detector.bias)
        init.constant_(self.strength, PUBLISHED_STRENGTH)

    def switches(self) -> tuple[Tensor, Tensor]:
        on, off = super().switches()
        return on * self.strength, off

    def activate(self, logits: Tensor) -> Tensor:
        return F.relu(logits) * self.kept

    def unsupervised(self, states: Tensor, standardized: Tensor | None = None) -> Tensor:
        return self.unsupervised_layer(self.standardize(states) if standardized is None else standardized)

    def join(self, concepts: Tensor, unsupervised: Tensor) -> Tensor:
        return torch.cat([concepts, unsupervised], dim=-1)

    def token_weights(self, head_weight: Tensor) -> Tensor:
        return head_weight[:, : len(self.kept)].to(self.state_mean)


def language_bottleneck(config: CBLLMCausalLMConfig) -> LanguageBottleneck:
    return (PublishedLanguageBottleneck if config.recipe == "published" else CausalLMBottleneck)(config)


@dataclass
class CBLLMModelOutput(ModelOutput):
    """
    Args:
        last_hidden_state: The head's input: the unsupervised part plus the concepts' contribution.
        backbone_state: The backbone's last hidden state, from which both are computed.
        concept_logits: The concept layer's output, before removals and the softmax or sigmoid.
    """

    last_hidden_state: Tensor | None = None
    cache: Cache | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None
    concepts: Tensor | None = None
    predicted_concepts: Tensor | None = None
    backbone_state: Tensor | None = None
    concept_logits: Tensor | None = None


@dataclass
class CBLLMCausalLMOutput(ModelOutput):
    """
    Args:
        loss: The token cross-entropy, if `labels` were given.
        concepts: `(batch, tokens, concepts)`, after any intervention.
        predicted_concepts: What the model itself read, at each token, of the text up to there.
        text_concepts: `(batch, concepts)`: its reading of each whole text, or of the tokens that have `labels`. None
            when the call continues a cache, which holds no earlier readings.
        concept_logits: The concept layer's output, before removals and the softmax or sigmoid.
        loss_terms: The other terms, unweighted and by name, if `concept_labels` were given.
    """

    loss: Tensor | None = None
    logits: Tensor | None = None
    cache: Cache | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None
    concepts: Tensor | None = None
    predicted_concepts: Tensor | None = None
    text_concepts: Tensor | None = None
    concept_logits: Tensor | None = None
    loss_terms: dict[str, Tensor] | None = None


class CBLLMModel(CBLLMPreTrainedModel):
    """The backbone and the bottleneck, without the head.

    TRL's trainers multiply this model's `last_hidden_state` by the head themselves, so the bottleneck has to be here.
    """

    config: CBLLMCausalLMConfig
    logits_in_float32 = False
    _no_split_modules = ["CausalLMBottleneck", "PublishedLanguageBottleneck"]

    def __init__(self, config: CBLLMCausalLMConfig) -> None:
        super().__init__(config)
        self.backbone = without_pooler(AutoModel.from_config(config.text_config))
        self.cb_bottleneck = language_bottleneck(config)
        self._passed_on = backbone_keywords(self.backbone) | {"shift_labels", "ignore_index"}
        self.post_init()

    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        intervene: Intervention | None = None,
        concept_losses_follow: bool = False,
        **kwargs: Any,
    ) -> CBLLMModelOutput:
        refuse_unknown("forward", kwargs, self._passed_on, ("intervene", "concept_labels", "labels"))
        tokens = input_ids if input_ids is not None else inputs_embeds
        if tokens is None:
            raise ValueError("Pass `input_ids` or `inputs_embeds`.")
        rule = self._rule(intervene, len(tokens))
        if position_ids is None and isinstance(attention_mask, Tensor) and attention_mask.ndim == 2:
            # As `generate` does, so that padding on the left does not move a row's text.
            positions = torch.arange(attention_mask.shape[1], device=attention_mask.device)
            position_ids = (positions - leading_padding(attention_mask)).clamp(min=0)[:, -tokens.shape[1] :]

        outputs = self.backbone(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            use_cache=self.config.use_cache if use_cache is None else use_cache,
            return_dict=True,
            **kwargs,
        )
        mixed, concepts, predicted, concept_logits = self.cb_bottleneck(outputs.last_hidden_state, rule)
        if not concept_losses_follow:
            watch_supervision(self, concept_logits, None)

        return CBLLMModelOutput(
            last_hidden_state=mixed,
            cache=outputs.get("cache"),
            hidden_states=outputs.get("hidden_states"),
            attentions=outputs.get("attentions"),
            concepts=concepts,
            predicted_concepts=predicted,
            backbone_state=outputs.last_hidden_state,
            concept_logits=concept_logits,
        )


class CBLLMForCausalLM(CBLLMTaskModel, GenerationMixin):
    """A language model that is steered through named concepts.

    `logits = lm_head(unsupervised(h) + up(concepts))`, where `h` is the backbone's last hidden state and `lm_head` its
    pretrained head. After Sun, Oikarinen, Ustun and Weng, *Concept Bottleneck Large Language Models*, ICLR 2025.
    """

    config: CBLLMCausalLMConfig
    base_model_prefix = "model"
    architecture = "CBLLMForCausalLM"
    task_auto_class = "AutoModelForCausalLM"
    logits_in_float32 = False
    _no_split_modules = ["CausalLMBottleneck", "PublishedLanguageBottleneck"]

    def __init__(self, config: CBLLMCausalLMConfig) -> None:
        super().__init__(config)
        self.model = CBLLMModel(config)
        self.lm_head = nn.Linear(self.bottleneck.output_size, config.text_config.vocab_size, config.lm_head_bias)
        # Where the embeddings sit depends on the family.
        embeddings = self.get_input_embeddings()
        path = next(name for name, module in self.named_modules() if module is embeddings)
        self._tied_weights_keys = {"lm_head.weight": f"{path}.weight"}
        self.post_init()

    def set_processing_class(self, tokenizer: PreTrainedTokenizerBase | None) -> None:
        """Carry a copy of `tokenizer`, which pads on the left and opens each text with a start token."""
        super().set_processing_class(tokenizer)
        if (tokenizer := self.processing_class) is not None:
            enable_generation(tokenizer, self.generation_config.bos_token_id)
            for name in ("bos_token_id", "pad_token_id"):
                if getattr(self.generation_config, name) is None:
                    setattr(self.generation_config, name, getattr(tokenizer, name))

    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        concept_labels: Tensor | None = None,
        intervene: Intervention | None = None,
        skip_logits: bool = False,
        **kwargs: Any,
    ) -> CBLLMCausalLMOutput:
        """
        Args:
            concept_labels: `(batch, concepts)`, in [0, 1], with NaN where not known.
            intervene: The concepts to set for this call: a name, a mapping from names to numbers, "on" or "off", a
                list with a mapping or None per row, or a `(batch, concepts)` tensor with NaN for "leave alone".
            skip_logits: With `labels`, return the loss but no logits, which for a large vocabulary take most of the
                memory of a training step.
        """
        outputs = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            intervene=intervene,
            concept_losses_follow=concept_labels is not None,
            return_dict=True,
            **kwargs,
        )
        logits = loss = loss_terms = text_concepts = None
        if skip_logits and labels is not None and "shift_labels" not in kwargs:
            count = kwargs.get("num_items_in_batch")
            loss = token_loss(outputs.last_hidden_state, labels, self.lm_head, self._logits, count)
        else:
            logits = self._logits(slice_logits_to_keep(outputs.last_hidden_state, logits_to_keep))
            if labels is not None:
                loss = self.loss_function(logits=logits, labels=labels, vocab_size=logits.shape[-1], **kwargs)
        if cache is None:
            in_text = text_positions(outputs.concept_logits, attention_mask, labels)
            text_concepts = self.bottleneck.read_text(outputs.concept_logits, in_text)
        if concept_labels is not None:
            token_mask = supervised_positions(outputs.concept_logits, attention_mask, labels)
            loss_terms = self.bottleneck.loss_terms(
                outputs.backbone_state, outputs.concept_logits, concept_labels, token_mask, self.lm_head.weight
            )
            watch_supervision(self, outputs.concept_logits, loss_terms["concept"])

        return CBLLMCausalLMOutput(
            loss=loss,
            logits=logits,
            cache=outputs.cache,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
            concepts=outputs.concepts,
            predicted_concepts=outputs.predicted_concepts,
            text_concepts=text_concepts,
            concept_logits=outputs.concept_logits,
            loss_terms=loss_terms,
        )

    def _logits(self, states: Tensor) -> Tensor:
        return rescale_like_backbone(self.lm_head(states), self.config.text_config)

    def generate(
        self,
        inputs: Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        *args: Any,
        intervene: Intervention | None = None,
        **kwargs: Any,
    ) -> Any:
        """Generate as any transformers model does, with `intervene` (see `forward`) applied at every step."""
        if any(
            getattr(config, "intervene", None) is not None for config in (generation_config, self.generation_config)
        ):
            raise ValueError("A generation config cannot hold `intervene`. Pass it to `generate` as an argument.")
        if intervene is not None:
            if kwargs.get("cache_implementation") == "paged":
                raise ValueError("To steer with continuous batching, call `generate_batch`.")
            assistant = kwargs.get("assistant_model")
            if assistant is not None and getattr(assistant.config, "concept_names", None) != self.config.concept_names:
                raise ValueError("With `intervene`, the `assistant_model` must have the same concepts as this model.")
            prompts = [inputs, kwargs.get("input_ids"), kwargs.get("inputs_embeds")]
            # With no prompt, each row of the intervention starts a text.
            rows_listed = isinstance(intervene, Tensor | Sequence) and not isinstance(intervene, str)
            default_size = len(intervene) if rows_listed else 1
            batch_size = next((len(prompt) for prompt in prompts if prompt is not None), default_size)
            kwargs["intervene"] = self.encode_intervention(intervene, batch_size)
        return super().generate(inputs, generation_config, *args, **kwargs)

    def generate_batch(self, *args: Any, **kwargs: Any) -> Any:
        if any(name.startswith("interven") and value is not None for name, value in kwargs.items()):
            raise ValueError(
                "Continuous batching needs the package to `intervene`: import it, and load the model again."
            )
        return super().generate_batch(*args, **kwargs)


def text_positions(states: Tensor, attention_mask: Tensor | None, labels: Tensor | None) -> Tensor:
    """The `(batch, tokens)` mask of the tokens that are neither padding nor without a label."""
    mask = torch.ones(states.shape[:2], dtype=torch.bool, device=states.device)
    if isinstance(attention_mask, Tensor) and attention_mask.ndim == 2:
        mask = mask & attention_mask[:, -mask.shape[1] :].to(mask)
    return mask if labels is None else mask & (labels != -100).to(mask)


def supervised_positions(states: Tensor, attention_mask: Tensor | None, labels: Tensor | None) -> Tensor:
    """Where concepts are learned: wherever the next token is, or else at every token."""
    return text_positions(states, attention_mask, None if labels is None else F.pad(labels[:, 1:], (0, 1), value=-100))


def rescale_like_backbone(logits: Tensor, config: PreTrainedConfig) -> Tensor:
    """What some families do after their head. TRL does it too, which is why it is not in the base model."""
    for name in ("logit_scale", "output_multiplier", "lm_head_multiplier"):
        if (factor := getattr(config, name, None)) is not None:
            logits = logits * factor
    if (divisor := getattr(config, "logits_scaling", None)) is not None:
        logits = logits / divisor
    if (cap := getattr(config, "final_logit_softcapping", None)) is not None:
        logits = torch.tanh(logits / cap) * cap
    return logits


def enable_generation(tokenizer: PreTrainedTokenizerBase, start_token_id: int | None) -> None:
    """Pad on the left, and open every text with a start token so that the empty prompt is a prompt too."""
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "left"  # only the second is saved
    if tokenizer.bos_token is None:
        known = start_token_id in tokenizer.added_tokens_decoder
        tokenizer.bos_token = tokenizer.convert_ids_to_tokens(start_token_id) if known else tokenizer.eos_token
    if tokenizer("")["input_ids"][:1] != [tokenizer.bos_token_id] and tokenizer.bos_token is not None:
        tokenizer.add_bos_token = True


__all__ = ["CBLLMForCausalLM", "CBLLMModel"]
