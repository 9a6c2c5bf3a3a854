"""CB-LLM's steerable language model."""

import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    Cache,
    GenerationConfig,
    GenerationMixin,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.modeling_utils import slice_logits_to_keep
from transformers.utils import SAFE_WEIGHTS_NAME, ModelOutput, can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg

from .bottleneck import Intervention
from .checkpoints import find_file, hub_keywords
from .configuration_concepts import CBLLMConfig
from .language_bottlenecks import BOTTLENECKS
from .losses import token_loss
from .modeling_concepts import (
    CBLLMPreTrainedModel,
    CBLLMTaskModel,
    backbone_keywords,
    leading_padding,
    refuse_unknown,
    text_part,
    watch_supervision,
    without_pooler,
)

BOTTLENECK_PREFIX = "model.cb_bottleneck."
# The keywords of `from_pretrained` that are about the saved folder, and not about a backbone that it names.
OWN_KEYWORDS = {"config", "revision", "subfolder", "adapter_kwargs", "code_revision", "name_or_path"}
# Its `edit` is for the pass that this thread is making. Not every backbone would hand a keyword on to its layers.
THIS_PASS = threading.local()


class CBLLMCausalLMConfig(CBLLMConfig):
    """The language model's config.

    Args:
        exclusive: Whether a text has exactly one of the concepts (a softmax) or any number of them (sigmoids).
        eraser_rank: The most directions that the eraser may remove. By default, as many as the concepts span, up
            to an eighth of the width.
        low_rank_size: The rank of the learned correction to the unsupervised part.
        context_size: The rank of the layer through which an intervention depends on the text so far, or 0 for none.
            `from_backbone` makes it 64 in the default recipe, and 8 for each push in the frozen one.
        bottleneck_layer: In the frozen recipe, how many of the backbone's layers come before the bottleneck; by
            default one more than half. In the others it follows them all.
        backbone_saved_at: In a save that does not hold its frozen backbone: the Hub name of that, or the path to it
            from the save's folder.
        trained_on_chats: Whether it last learned from replies, so that a prompt belongs in the chat template.
        lm_head_bias: Whether the pretrained head has a bias.
        tie_word_embeddings: Whether that head shares the input embeddings' weight.
    """

    model_type = "cbllm_causal_lm"
    recipes = tuple(BOTTLENECKS)

    exclusive: bool = True
    eraser_rank: int | None = None
    low_rank_size: int = 16
    context_size: int = 0
    bottleneck_layer: int | None = None
    backbone_saved_at: str | None = None
    trained_on_chats: bool = False
    lm_head_bias: bool = False
    tie_word_embeddings: bool = False
    use_cache: bool = True

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        assert self.state_size is not None
        if self.exclusive and self.num_concepts == 1:
            raise ValueError("A single concept has no rival to exclude: add another, or pass `exclusive=False`.")
        if self.exclusive and self.recipe == "frozen":
            raise ValueError("In the frozen recipe each concept stands alone, so they cannot be `exclusive`.")
        if self.context_size < 0 or (self.context_size and self.recipe == "published"):
            raise ValueError(
                f"`context_size` must be 0 or, outside the published recipe, more; got {self.context_size}."
            )
        if self.recipe == "frozen":
            depth = self.text_config.num_hidden_layers
            if self.bottleneck_layer is None:
                self.bottleneck_layer = min(depth // 2 + 1, depth - 1)
            if not 0 <= self.bottleneck_layer < depth:
                raise ValueError(f"`bottleneck_layer` must be from 0 to {depth - 1}, got {self.bottleneck_layer}.")
        elif self.bottleneck_layer is not None:
            raise ValueError("Only the frozen recipe has a `bottleneck_layer`.")
        if self.eraser_rank is None:
            spanned = self.num_concepts - 1 if self.exclusive else self.num_concepts
            self.eraser_rank = max(1, min(spanned, self.state_size // 8))
        if not 0 < self.eraser_rank < self.state_size:
            raise ValueError(f"`eraser_rank` must lie between 1 and {self.state_size - 1}, got {self.eraser_rank}.")


@dataclass
class CBLLMModelOutput(ModelOutput):
    """
    Args:
        last_hidden_state: The head's input: the unsupervised part plus the concepts' contribution.
        backbone_state: The hidden state that the bottleneck reads: the last, or that before `bottleneck_layer`.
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


def _edit_input(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    edit = getattr(THIS_PASS, "edit", None)
    return (edit(args[0]), *args[1:]) if edit is not None and args else None


class CBLLMModel(CBLLMPreTrainedModel):
    """The backbone and the bottleneck, without the head.

    TRL's trainers multiply this model's `last_hidden_state` by the head themselves, so the bottleneck has to be here.
    """

    config: CBLLMCausalLMConfig
    logits_in_float32 = False
    _no_split_modules = [each.__name__ for each in BOTTLENECKS.values()]

    def __init__(self, config: CBLLMCausalLMConfig) -> None:
        super().__init__(config)
        self.backbone = without_pooler(AutoModel.from_config(config.text_config))
        self.cb_bottleneck = BOTTLENECKS[config.recipe](config)
        self._passed_on = backbone_keywords(self.backbone) | {"shift_labels", "ignore_index"}
        self.open_layer()
        self.post_init()

    def open_layer(self) -> None:
        """Let `edited_backbone` into the backbone."""
        if self.config.bottleneck_layer is not None:
            self._next_layer().register_forward_pre_hook(_edit_input)

    def _next_layer(self) -> nn.Module:
        place = self.config.bottleneck_layer
        assert place is not None
        for module in self.backbone.modules():
            if isinstance(module, nn.ModuleList) and len(module) == self.config.text_config.num_hidden_layers:
                return module[place]
        raise ValueError(f"{type(self.backbone).__name__} has no list of layers for the bottleneck to stand among.")

    def edited_backbone(self, edit: Callable[[Tensor], Tensor], **inputs: Any) -> Any:
        """The backbone's output, with `edit` applied to the states that enter `bottleneck_layer`."""
        if self.training:  # the backward pass would run this layer again, without the edit
            self._next_layer().gradient_checkpointing = False  # type: ignore[assignment]
        THIS_PASS.edit = edit
        try:
            return self.backbone(**inputs)
        finally:
            THIS_PASS.edit = None

    def _run(self, rule: Tensor | None, **inputs: Any) -> tuple[Any, Sequence[Tensor]]:
        """The backbone's output; then the bottleneck's input, the head's input and the concepts' three forms."""
        if self.config.bottleneck_layer is None:
            outputs = self.backbone(**inputs)
            return outputs, (outputs.last_hidden_state, *self.cb_bottleneck(outputs.last_hidden_state, rule))
        passed: list[Tensor] = []

        def steer(states: Tensor) -> Tensor:
            passed.extend((states, *self.cb_bottleneck(states, rule)))
            return passed[1]

        outputs = self.edited_backbone(steer, **inputs)
        if len(passed) != 5 or passed[0].shape != outputs.last_hidden_state.shape:
            raise ValueError(f"The layers of {type(self.backbone).__name__} do not hand on one state for each token.")
        return outputs, (passed[0], outputs.last_hidden_state, *passed[2:])

    def _rule(self, intervene: Intervention | None, batch_size: int) -> Tensor | None:
        rule = super()._rule(intervene, batch_size)
        is_checked = isinstance(intervene, Tensor) and intervene.ndim == 3
        if rule is not None and not (is_checked or self.training or torch.compiler.is_compiling()):
            is_set = ((rule[:, 0] != 0) | (rule[:, 1] != 1)).any(0)
            # A concept that is turned on sets its rivals to 0, and is the one to name.
            by_size = rule[:, 0].abs().amax(0).argsort(descending=True, stable=True)
            if idle := by_size[(is_set & self.bottleneck.untrained())[by_size]].tolist():
                raise ValueError(
                    f"The concept {self.config.concept_names[idle[0]]!r} was never trained, so it cannot steer. "
                    "Train it on labeled texts, or from its description with `train(None, out, task='generate', ...)`."
                )
        return rule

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

        outputs, (states, mixed, concepts, predicted, concept_logits) = self._run(
            rule,
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            use_cache=self.config.use_cache if use_cache is None else use_cache,
            return_dict=True,
            **kwargs,
        )
        if not concept_losses_follow:
            watch_supervision(self, concept_logits, None)

        return CBLLMModelOutput(
            last_hidden_state=mixed,
            cache=outputs.get("cache"),
            hidden_states=outputs.get("hidden_states"),
            attentions=outputs.get("attentions"),
            concepts=concepts,
            predicted_concepts=predicted,
            backbone_state=states,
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
    _no_split_modules = [each.__name__ for each in BOTTLENECKS.values()]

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
    def around(cls, stock: PreTrainedModel, backbone: PreTrainedModel, fields: dict[str, Any]) -> Self:
        model = super().around(stock, backbone, fields)
        model.model.open_layer()
        return model

    @classmethod
    def load_weights(cls, source: Any, *args: Any, backbone: Any = None, **kwargs: Any) -> tuple[Self, dict[str, Any]]:
        """A save without its frozen backbone is put on the stock model, which gets the loader's settings."""
        config, hub_kwargs = kwargs.get("config"), hub_keywords(kwargs)
        if not isinstance(config, PreTrainedConfig):
            config = cls.config_class.from_pretrained(config or source, **hub_kwargs)
        if config.backbone_saved_at is None:
            if backbone is not None:
                raise ValueError(f"{source} holds its own backbone, so `backbone` does not apply.")
            return super().load_weights(source, *args, **kwargs)
        if (kwargs.get("adapter_kwargs") or {}).get("_adapter_model_path"):
            raise ValueError("To put an adapter on a frozen backbone, load it with `PeftModel.from_pretrained`.")
        if (file := find_file(source, SAFE_WEIGHTS_NAME, hub_kwargs)) is None:
            raise FileNotFoundError(f"{source} has no {SAFE_WEIGHTS_NAME}.")
        place = os.fspath(backbone or config.backbone_saved_at)
        if backbone is None and place.startswith("."):
            place = os.path.normpath(os.path.join(os.path.realpath(os.path.dirname(file)), place))
            if not os.path.isdir(place):
                raise FileNotFoundError(
                    f"The backbone of {source} is not at {place}. Move the two together, or load the model with "
                    "`backbone=` and save it again."
                )
        settings = {name: value for name, value in kwargs.items() if name not in OWN_KEYWORDS and name[0] != "_"}
        stock, info = AutoModelForCausalLM.from_pretrained(place, **settings | {"trust_remote_code": False})

        fields = {name: getattr(config, name) for name in (*config.own_fields(), "tie_word_embeddings")}
        name = os.path.abspath(place) if os.path.isdir(place) else place
        model = cls.around(stock, text_part(stock), fields | {"backbone_name": name, "backbone_saved_at": None})
        model.lm_head = stock.get_output_embeddings()
        model.name_or_path = model.config.name_or_path = os.fspath(source)
        model.freeze_backbone()
        model.generation_config = GenerationConfig.from_pretrained(source, **hub_kwargs)
        saved = {key.removeprefix(BOTTLENECK_PREFIX): tensor for key, tensor in load_file(file).items()}
        try:
            model.bottleneck.load_state_dict(saved)
        except RuntimeError as error:
            raise ValueError(f"The checkpoint {str(source)!r} does not fit its config: {error}") from error
        return model, info

    def _rule(self, intervene: Intervention | None, batch_size: int) -> Tensor | None:
        return self.model._rule(intervene, batch_size)

    def freeze_backbone(self) -> None:
        self.requires_grad_(False).bottleneck.requires_grad_()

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
        # For a slice of the states, torch would copy a frozen head once for each row. One row passes as contiguous.
        states = states.clone(memory_format=torch.contiguous_format)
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
