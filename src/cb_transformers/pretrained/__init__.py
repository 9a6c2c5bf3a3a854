"""The three models as the package offers them, and their registration with the Auto classes.

Each extends its namesake in `modeling` with what a saved model can do without: building on a backbone, and a card.
"""

import copy
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoModelForSequenceClassification,
    ContinuousBatchingConfig,
    GenerationConfig,
    GenerationMixin,
    PreTrainedTokenizerBase,
)

from ..concepts import ConceptSet, ConceptsLike
from ..modeling import modeling_cbllm_causal_lm, modeling_cbllm_classifier, modeling_viral
from ..modeling.bottleneck import Intervention
from ..modeling.checkpoints import find_tokenizer, hub_keywords
from ..modeling.configuration_concepts import ClassifierConfig
from ..modeling.modeling_cbllm_causal_lm import BOTTLENECK_PREFIX, CBLLMCausalLMConfig
from ..modeling.modeling_cbllm_classifier import (
    CBLLMSequenceClassificationConfig,
    ClassifierBottleneck,
    classifier_bottleneck,
)
from ..modeling.modeling_concepts import named_parameters, refuse_unknown
from ..modeling.modeling_viral import VIRALConfig, find_image_processor
from .backbones import (
    BackboneLike,
    UnsupportedBackboneError,
    build_around,
    check_same_predictions,
    config_fields,
    embed_texts,
    label_fields,
    load_backbone,
    split_keywords,
    text_model,
    trial_run,
    vision_tower,
)
from .batching import SteeredPrompt, sized_for_a_cpu, with_steering
from .frozen import backbone_elsewhere, check_backbone
from .sharing import ConceptModel
from .stopping import generate_until

CONTEXT_SIZES = {"default": 64, "frozen": 8}


class ConceptClassifier(ConceptModel):
    """A model whose logits are a linear head on its concepts."""

    config: ClassifierConfig
    card_limits: tuple[str, ...] = (
        "Named logits are exactly a weighted sum of the concepts, but a concept need not mean what its name says. "
        "Accuracy does not show that it does; an audit against labels of your own can.",
        "Other concepts may stand in for one that is removed or turned off.",
    )

    def _answering_snippet(self, concept: str) -> str:
        answer = "model.config.id2label[out.logits.argmax().item()]"
        if self.config.is_regression:
            answer = "out.logits.item()"
        elif self.config.multi_label:
            scores = "zip(model.config.class_names, out.logits[0].sigmoid(), model.bottleneck.thresholds)"
            answer = f"[name for name, p, threshold in {scores} if p > threshold]"
        return (
            f'out = model(**inputs, intervene={{{concept}: "on"}})  # without `intervene`, the model\'s own answer\n'
            f"print({answer}, out.named, out.concepts)"
        )


class CBLLMForSequenceClassification(ConceptClassifier, modeling_cbllm_classifier.CBLLMForSequenceClassification):
    """A text classifier that decides through named concepts, or says that it did not.

    Example:
        ```python
        model = AutoModel.from_pretrained("classifier")
        inputs = model.processing_class("The soup was cold.", return_tensors="pt")
        out = model(**inputs, intervene={"The food was bad.": "off"})
        ```
    """

    config: CBLLMSequenceClassificationConfig
    pipeline_tag = "text-classification"
    card_summary = (
        "It classifies a text through named concepts, after CB-LLM (Sun et al., ICLR 2025). Where they do not settle "
        "it, `out.named` is false: a plain head decided, and there are no reasons."
    )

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
            labels: The classes' names, in order; by default those under which `concepts` are listed. With
                `problem_type="regression"`, the name of the number.
            processing_class: The tokenizer to save with the model; by default the backbone's.
            **kwargs: Fields of the config, such as `problem_type`, `recipe` and `max_windows`. The rest go to the
                backbone's `from_pretrained`.

        Returns:
            The model, with a copy of the tokenizer.

        Example:
            ```python
            model = cbt.CBLLMForSequenceClassification.from_backbone(
                "sentence-transformers/all-MiniLM-L6-v2", {"bad": ["It is late."], "good": ["It is tasty."]}
            )
            ```
        """
        concepts = ConceptSet(concepts)
        config_kwargs, loader_kwargs = split_keywords(cls, concepts, kwargs)
        is_number = config_kwargs.get("problem_type") == "regression"
        listed = () if is_number else concepts.classes
        config_kwargs = label_fields(["value"] if is_number and labels is None else labels, listed) | config_kwargs
        stock = load_backbone(backbone, AutoModel, loader_kwargs)
        encoder = text_model(stock)
        with trial_run(stock) as input_ids:
            config_kwargs["state_size"] = encoder(input_ids=input_ids, return_dict=True).last_hidden_state.shape[-1]
        model = build_around(cls, stock, encoder, config_kwargs)
        if processing_class is None:
            processing_class = find_tokenizer(stock.name_or_path, stock.config, loader_kwargs)
        model.set_processing_class(processing_class)
        return model

    def add_concepts(self, concepts: ConceptsLike) -> None:
        """Append concepts. They read as absent and have no weight, so no logit changes until training goes on.

        Score them with `score_clauses`, and train with a new `CBTrainer`.

        Args:
            concepts: A `ConceptSet`, or the list or mapping that would build one.

        Example:
            ```python
            model.add_concepts(["The parcel was damaged."])
            ```
        """
        smaller, added = self.cb_bottleneck, ConceptSet(concepts)
        if not isinstance(smaller, ClassifierBottleneck):
            raise ValueError("This model has PEFT layers inside it. Call `merge_and_unload()` before adding concepts.")
        if known := [concept.name for concept in added if concept.name in self.config.concept_names]:
            raise ValueError(f"The model already has the concept {known[0]!r}.")
        self.config.update(config_fields(ConceptSet([*self.config.concepts, *added])))
        self.cb_bottleneck = classifier_bottleneck(self.config).to(smaller.kept).train(smaller.training)
        self.cb_bottleneck.copy_from(smaller)

    def card_snippet(self, example: str, concept: str) -> str:
        inputs = f'inputs = model.processing_class([{example}], truncation=True, return_tensors="pt")\n'
        return inputs + self._answering_snippet(concept)


class CBLLMForCausalLM(ConceptModel, modeling_cbllm_causal_lm.CBLLMForCausalLM):
    """A language model that is steered through named concepts.

    Example:
        ```python
        model = AutoModel.from_pretrained("writer")
        tokens = model.generate(**model.processing_class("Yesterday", return_tensors="pt"), intervene="Sports")
        ```
    """

    config: CBLLMCausalLMConfig
    pipeline_tag = "text-generation"
    card_summary = "It writes text that named concepts steer, after CB-LLM (Sun et al., ICLR 2025)."
    card_limits = (
        "Steering makes a concept likely or unlikely. It guarantees neither, so it is no safety filter.",
        "The rest of the model still carries some of each concept, and strong steering costs fluency.",
    )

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

        Returns:
            The model, with a copy of the tokenizer.

        Example:
            ```python
            model = cbt.CBLLMForCausalLM.from_backbone("distilbert/distilgpt2", ["Sports", "Weather"])
            ```
        """
        config_kwargs, loader_kwargs = split_keywords(cls, ConceptSet(concepts), kwargs)
        stock = load_backbone(backbone, AutoModelForCausalLM, loader_kwargs)
        decoder, head = text_model(stock), stock.get_output_embeddings()
        if not stock.can_generate() or not isinstance(head, nn.Linear):
            raise UnsupportedBackboneError(
                stock.config,
                f"{type(stock).__name__} has no linear head for the next token; see `AutoModelForCausalLM`",
            )
        if not head.weight.is_floating_point():
            raise UnsupportedBackboneError(stock.config, "its head is quantized; list it in `llm_int8_skip_modules`")
        config_kwargs |= {
            "state_size": head.in_features,
            "lm_head_bias": head.bias is not None,
            "tie_word_embeddings": head.weight is decoder.get_input_embeddings().weight,
        }
        recipe = config_kwargs.get("recipe", "default")
        config_kwargs = {"context_size": CONTEXT_SIZES.get(recipe, 0), "exclusive": recipe != "frozen"} | config_kwargs
        is_published = recipe == "published"
        model = build_around(cls, stock, decoder, config_kwargs | {"recipe": "default" if is_published else recipe})
        model.lm_head = head
        model.generation_config = copy.deepcopy(stock.generation_config)
        check_same_predictions(model, stock)
        if is_published:
            model = build_around(
                cls, stock, decoder, config_kwargs | {"lm_head_bias": True, "tie_word_embeddings": False}
            )
            model.lm_head = nn.Linear(model.bottleneck.output_size, head.out_features).to(head.weight)
            model.generation_config = copy.deepcopy(stock.generation_config)
        if recipe == "frozen":
            model.freeze_backbone()
        if processing_class is None:
            processing_class = find_tokenizer(stock.name_or_path, stock.config, loader_kwargs)
        model.set_processing_class(processing_class)
        return model

    @classmethod
    def load_weights(cls, source: Any, *args: Any, **kwargs: Any) -> tuple[Self, dict[str, Any]]:
        model, info = super().load_weights(source, *args, **kwargs)
        if model.config.recipe == "frozen" and model.config.base_checksum:
            check_backbone(model, source, hub_keywords(kwargs))
        return model, info

    def write_own_weights(self, folder: Path, destination: str | os.PathLike | None, **kwargs: Any) -> None:
        """Without a frozen backbone that is saved elsewhere."""
        if self.config.recipe != "frozen" or not (fields := backbone_elsewhere(self, destination)):
            return super().write_own_weights(folder, destination, **kwargs)
        alone = copy.copy(self)
        alone.config, alone.hf_quantizer = copy.deepcopy(self.config), None
        alone.config.update(fields)
        alone.write_weights(folder, state_dict=self.bottleneck.state_dict(prefix=BOTTLENECK_PREFIX), **kwargs)

    def generate(
        self,
        inputs: Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        *args: Any,
        intervene: Intervention | None = None,
        stop_on: Mapping[str, float] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Generate as any transformers model does, with `intervene` (see `forward`) applied at every step.

        Args:
            stop_on: End a row at the first new token at which the model reads one of these concepts above its value.
                The result then has `stopped_on`: for each row, that concept's name or None.
        """
        generate = partial(super().generate, inputs, generation_config, *args, intervene=intervene)
        if stop_on is None:
            return generate(**kwargs)
        return generate_until(self, generate, stop_on, generation_config or self.generation_config, **kwargs)

    def generate_batch(
        self, inputs: list[list[int]], *args: Any, intervene: Intervention | None = None, **kwargs: Any
    ) -> Any:
        """Generate by transformers' continuous batching.

        Args:
            inputs: The tokens of each request.
            intervene: As in `forward`: one for all requests, or a list with one for each.

        Example:
            ```python
            results = model.generate_batch([[5, 6], [7]], intervene=[{"Sports": "on"}, None], max_new_tokens=20)
            ```
        """
        # The stock method drops all others.
        known = named_parameters(GenerationMixin.generate_batch) | {"max_new_tokens"}
        refuse_unknown("generate_batch", kwargs, known, ["intervene"])
        if intervene is not None and inputs:
            rules = self.encode_intervention(intervene, len(inputs)).cpu()
            inputs = [SteeredPrompt(tokens, rule.clone()) for tokens, rule in zip(inputs, rules, strict=True)]
        return super().generate_batch(inputs, *args, **kwargs)

    def init_continuous_batching(
        self,
        generation_config: GenerationConfig | None = None,
        continuous_batching_config: ContinuousBatchingConfig | None = None,
        workload_hints: Any = None,
    ) -> Any:
        """The stock manager, whose `add_request` and `add_requests` also take `intervene`."""
        config = continuous_batching_config
        if self.device.type == "cpu":
            config = sized_for_a_cpu(config or ContinuousBatchingConfig(), workload_hints)
        if self.config.bottleneck_layer is not None:
            config = replace(config or ContinuousBatchingConfig(), allow_block_sharing=False)
        return with_steering(super().init_continuous_batching(generation_config, config, workload_hints))

    def card_concept(self) -> str | None:
        steers = self.bottleneck.kept * ~self.bottleneck.untrained()
        return self.config.concept_names[int(steers.argmax())] if steers.any() else None

    def card_snippet(self, example: str, concept: str) -> str:
        prompt = f'tokenizer({example}, return_tensors="pt")'
        if self.config.trained_on_chats:
            messages = f'[{{"role": "user", "content": {example}}}]'
            prompt = f'tokenizer.apply_chat_template({messages}, add_generation_prompt=True, return_tensors="pt")'
        return (
            f"tokenizer = model.processing_class\ninputs = {prompt}\n"
            f"tokens = model.generate(**inputs, intervene={concept}, do_sample=True, max_new_tokens=20)\n"
            "print(tokenizer.decode(tokens[0], skip_special_tokens=True))"
        )


class VIRALForImageClassification(ConceptClassifier, modeling_viral.VIRALForImageClassification):
    """An image classifier that decides through a few named concepts, or says that it did not.

    Example:
        ```python
        model = AutoModel.from_pretrained("viewer")
        out = model(**model.processing_class([image], return_tensors="pt"), intervene={"whiskers": "on"})
        ```
    """

    config: VIRALConfig
    pipeline_tag = "image-classification"
    card_summary = (
        "It classifies an image through a few named concepts, after VIRAL. Where they do not settle it, `out.named` "
        "is false: a plain head decided, and there are no reasons."
    )
    card_limits = (
        *ConceptClassifier.card_limits,
        "The gate can spell out a class in its choice of concepts, whether they are true or not.",
    )

    @classmethod
    def from_backbone(
        cls,
        backbone: BackboneLike,
        concepts: ConceptsLike,
        labels: Iterable[str] | None = None,
        *,
        processing_class: Any = None,
        concept_embeddings: Tensor | None = None,
        **kwargs: Any,
    ) -> Self:
        """Put a new, untrained bottleneck on the vision tower of CLIP, SigLIP or SigLIP 2, and freeze the tower.

        Args:
            backbone: A Hub name, a folder, or a loaded model, whose weights are then shared, and nothing else.
            concepts: A `ConceptSet`, or the list or mapping that would build one.
            labels: The classes' names, in order; by default those under which `concepts` are listed.
            processing_class: A processor with a `tokenizer` and an `image_processor`; by default the backbone's.
            concept_embeddings: A `(concepts, width)` tensor to use in place of the text tower's embeddings.
            **kwargs: Fields of the config, such as `concepts_per_image`, `gate_temperature` and `recipe`. The rest go
                to the backbone's `from_pretrained`.

        Returns:
            The model, with the image processor.

        Example:
            ```python
            model = cbt.VIRALForImageClassification.from_backbone(
                "google/siglip-base-patch16-224", {"cat": ["whiskers"], "bird": ["a beak"]}
            )
            ```
        """
        concepts = ConceptSet(concepts)
        config_kwargs, loader_kwargs = split_keywords(cls, concepts, kwargs)
        config_kwargs = label_fields(labels, concepts.classes) | config_kwargs
        config_kwargs.setdefault("confirms_concepts", config_kwargs.get("recipe", "default") == "default")
        stock = load_backbone(backbone, AutoModel, loader_kwargs)
        tower, projection = vision_tower(stock)
        width = getattr(projection, "out_features", tower.config.hidden_size)
        model = build_around(
            cls, stock, tower, config_kwargs | {"state_size": width, "has_projection": bool(projection)}
        )
        model.visual_projection = projection

        if concept_embeddings is None:
            tokenizer = _choose_tokenizer(processing_class, stock, loader_kwargs)
            concept_embeddings = embed_texts(stock, tokenizer, concepts.descriptions)
        if concept_embeddings.shape != (len(concepts), width) or not concept_embeddings.isfinite().all():
            raise ValueError(
                f"`concept_embeddings` must be finite, with the shape (concepts, width) = ({len(concepts)}, {width}); "
                f"got {tuple(concept_embeddings.shape)}."
            )
        model.bottleneck.concept_embeddings.copy_(F.normalize(concept_embeddings.detach().float(), dim=-1))
        model.set_processing_class(processing_class or find_image_processor(stock.name_or_path, loader_kwargs))
        model.freeze_encoder()
        return model

    @property
    def unconfirmed_concepts(self) -> list[str]:
        """Those that could not be confirmed on held-out images, and so are never a reason."""
        flags = self.bottleneck.confirmed.tolist() if self.config.confirms_concepts else ()
        return [name for name, is_confirmed in zip(self.config.concept_names, flags, strict=False) if not is_confirmed]

    def card_snippet(self, example: str, concept: str) -> str:
        return (
            'from PIL import Image\n\nimage = Image.new("RGB", (224, 224), "white")  # or Image.open(path)\n'
            'inputs = model.processing_class([image], return_tensors="pt")\n' + self._answering_snippet(concept)
        )


def _choose_tokenizer(processor: Any, stock: Any, loader_kwargs: dict[str, Any]) -> PreTrainedTokenizerBase:
    tokenizer = getattr(processor, "tokenizer", None)
    if tokenizer is None and (tokenizer := find_tokenizer(stock.name_or_path, stock.config, loader_kwargs)) is None:
        raise ValueError(
            "The backbone came without a tokenizer, so the concepts cannot be embedded. Pass its processor as "
            "`processing_class`, or pass `concept_embeddings`."
        )
    return tokenizer


for _model, _auto_class in (
    (CBLLMForSequenceClassification, AutoModelForSequenceClassification),
    (CBLLMForCausalLM, AutoModelForCausalLM),
    (VIRALForImageClassification, AutoModelForImageClassification),
):
    AutoConfig.register(_model.config_class.model_type, _model.config_class, exist_ok=True)
    AutoModel.register(_model.config_class, _model, exist_ok=True)
    _auto_class.register(_model.config_class, _model, exist_ok=True)
    _model.config_class.register_for_auto_class()  # so that a save copies the code
