"""CB-LLM's steerable language model."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    Cache,
    GenerationConfig,
    GenerationMixin,
    PreTrainedTokenizerBase,
)
from transformers.modeling_utils import slice_logits_to_keep
from transformers.utils import ModelOutput, can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg

from .backbone import (
    BackboneLike,
    UnsupportedBackboneError,
    leading_padding,
    load_backbone,
    text_model,
    without_pooler,
)
from .causal_lm_bottleneck import language_bottleneck
from .concept import ConceptsLike, parse_concepts
from .configuration_cbllm import CBLLMCausalLMConfig
from .intervention import Intervention
from .keywords import backbone_keywords, refuse_unknown
from .modeling_cbllm import CBLLMPreTrainedModel, CBLLMTaskModel
from .pretrained_head import check_same_predictions, rescale_like_backbone
from .supervision import watch_supervision
from .token_loss import token_loss
from .tokenization import enable_generation, find_tokenizer

DEFAULT_CONTEXT_SIZE = 64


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
    task_auto_class = "AutoModelForCausalLM"

    def __init__(self, config: CBLLMCausalLMConfig) -> None:
        super().__init__(config)
        self.model = CBLLMModel(config)
        self.lm_head = nn.Linear(self.bottleneck.output_size, config.text_config.vocab_size, config.lm_head_bias)
        # Where the embeddings sit depends on the family.
        embeddings = self.get_input_embeddings()
        path = next(name for name, module in self.named_modules() if module is embeddings)
        self._tied_weights_keys = {"lm_head.weight": f"{path}.weight"}
        self.post_init()

    @classmethod
    def from_backbone(
        cls,
        backbone: BackboneLike,
        concepts: ConceptsLike,
        *,
        processing_class: PreTrainedTokenizerBase | None = None,
        **kwargs: Any,
    ) -> Self:
        """Put a new bottleneck into a pretrained language model. Until it is trained, the logits are the backbone's.

        Args:
            backbone: A Hub name, a folder, or a loaded model, whose weights are then shared, and nothing else.
            concepts: A `ConceptSet`, or the list or mapping that would build one.
            processing_class: The tokenizer to save with the model; by default the backbone's.
            **kwargs: Fields of the config, such as `exclusive` and `recipe`. The rest go to the backbone's
                `from_pretrained`.
        """
        config_kwargs, loader_kwargs = cls._split_keywords(parse_concepts(concepts), kwargs)
        stock = load_backbone(backbone, AutoModelForCausalLM, loader_kwargs)
        decoder, head = text_model(stock), stock.get_output_embeddings()
        if not stock.can_generate() or not isinstance(head, nn.Linear):
            raise UnsupportedBackboneError(
                stock.config,
                f"{type(stock).__name__} has no linear head for the next token; see `AutoModelForCausalLM`",
            )
        if not head.weight.is_floating_point():
            raise UnsupportedBackboneError(stock.config, "its head is quantised; list it in `llm_int8_skip_modules`")
        config_kwargs |= {
            "state_size": head.in_features,
            "lm_head_bias": head.bias is not None,
            "tie_word_embeddings": head.weight is decoder.get_input_embeddings().weight,
        }
        is_published = config_kwargs.get("recipe", "default") != "default"
        config_kwargs.setdefault("context_size", 0 if is_published else DEFAULT_CONTEXT_SIZE)
        model = cls._around(stock, decoder, config_kwargs | {"recipe": "default"})
        model.lm_head = head
        model.generation_config = copy.deepcopy(stock.generation_config)
        check_same_predictions(model, stock)
        if is_published:
            model = cls._around(stock, decoder, config_kwargs | {"lm_head_bias": True, "tie_word_embeddings": False})
            model.lm_head = nn.Linear(model.bottleneck.output_size, head.out_features).to(head.weight)
            model.generation_config = copy.deepcopy(stock.generation_config)
        if processing_class is None:
            processing_class = find_tokenizer(stock.name_or_path, stock.config, loader_kwargs)
        model.set_processing_class(processing_class)
        return model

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
            raise ValueError("Continuous batching cannot honour `intervene`. Use `generate` with another cache.")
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


__all__ = ["CBLLMForCausalLM", "CBLLMModel"]
