"""VIRAL, the sparse image classifier."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedTokenizerBase
from transformers.utils import ModelOutput, can_return_tuple

from .backbone import BackboneLike, load_backbone
from .concept import ConceptsLike, listed_classes, parse_concepts
from .configuration_viral import VIRALConfig
from .dual_encoder import embed_pixels, embed_texts, find_image_processor, vision_tower
from .intervention import Intervention
from .keywords import backbone_keywords, refuse_unknown
from .labels import label_fields
from .losses import classification_loss
from .modeling_concepts import ConceptTaskModel
from .supervision import watch_supervision
from .tokenization import find_tokenizer
from .viral_bottleneck import viral_bottleneck


@dataclass
class VIRALImageClassifierOutput(ModelOutput):
    """
    Args:
        loss: The cross-entropy against `labels`, if they were given.
        logits: `(batch, labels)`: exactly the head's bias plus its weights times `concepts`.
        concepts: `(batch, concepts)`, after any intervention.
        predicted_concepts: What the model itself read: 0 for all but the few that the gate chose.
        hidden_states, attentions: The vision tower's.
        loss_terms: The other terms, unweighted and by name, if `labels` or `concept_labels` were given.
    """

    loss: Tensor | None = None
    logits: Tensor | None = None
    concepts: Tensor | None = None
    predicted_concepts: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None
    loss_terms: dict[str, Tensor] | None = None


class VIRALForImageClassification(ConceptTaskModel):
    """An image classifier that decides through a few named concepts and nothing else.

    `frozen vision tower -> similarity to each concept -> gate -> linear head`, after *Making AI Think Lean: Sparse
    Concept Bottleneck Models for Interpretable Decisions*. The concepts' embeddings are stored, so the text tower is
    needed only to build the model.
    """

    config: VIRALConfig
    task_auto_class = "AutoModelForImageClassification"
    main_input_name = "pixel_values"
    input_modalities = ("image",)
    _no_split_modules = ["VIRALBottleneck", "PrintedBottleneck"]

    def __init__(self, config: VIRALConfig) -> None:
        super().__init__(config)
        assert config.state_size is not None
        self.num_labels = config.num_labels
        self.backbone = AutoModel.from_config(config.vision_config)
        self.visual_projection: nn.Module | None = None
        if config.has_projection:
            self.visual_projection = nn.Linear(config.vision_config.hidden_size, config.state_size, bias=False)
        self.cb_bottleneck = viral_bottleneck(config)
        self._passed_on = backbone_keywords(self.backbone)
        self.post_init()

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
        """
        parsed = parse_concepts(concepts)
        config_kwargs, loader_kwargs = cls._split_keywords(parsed, kwargs)
        config_kwargs = label_fields(labels, listed_classes(concepts, parsed)) | config_kwargs
        stock = load_backbone(backbone, AutoModel, loader_kwargs)
        tower, projection = vision_tower(stock)
        width = getattr(projection, "out_features", tower.config.hidden_size)
        model = cls._around(stock, tower, config_kwargs | {"state_size": width, "has_projection": bool(projection)})
        model.visual_projection = projection

        if concept_embeddings is None:
            tokenizer = _choose_tokenizer(processing_class, stock, loader_kwargs)
            concept_embeddings = embed_texts(stock, tokenizer, [each.description or each.name for each in parsed])
        if concept_embeddings.shape != (len(parsed), width) or not concept_embeddings.isfinite().all():
            raise ValueError(
                f"`concept_embeddings` must be finite, with the shape (concepts, width) = ({len(parsed)}, {width}); "
                f"got {tuple(concept_embeddings.shape)}."
            )
        model.bottleneck.concept_embeddings.copy_(F.normalize(concept_embeddings.detach().float(), dim=-1))
        model.set_processing_class(processing_class or find_image_processor(stock.name_or_path, loader_kwargs))
        model.freeze_encoder()
        return model

    def freeze_encoder(self) -> None:
        self.backbone.requires_grad_(False)
        if self.visual_projection is not None:
            self.visual_projection.requires_grad_(False)

    def set_processing_class(self, processor: Any) -> None:
        """Save this image processor, or the one inside this processor, with the model from now on."""
        if isinstance(processor, PreTrainedTokenizerBase):
            raise TypeError("An image classifier's `processing_class` is an image processor, got a tokenizer.")
        self.processing_class = getattr(processor, "image_processor", processor)

    def _find_processor(self, source: str | os.PathLike | None, loader_kwargs: dict[str, Any]) -> Any:
        return find_image_processor(source, loader_kwargs)

    def get_input_embeddings(self) -> nn.Module:
        return self.backbone.get_input_embeddings()

    @can_return_tuple
    def forward(
        self,
        pixel_values: Tensor | None = None,
        pixel_attention_mask: Tensor | None = None,
        spatial_shapes: Tensor | None = None,
        image_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        concept_labels: Tensor | None = None,
        intervene: Intervention | None = None,
        loss_weights: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        **kwargs: Any,
    ) -> VIRALImageClassifierOutput:
        """
        Args:
            pixel_attention_mask, spatial_shapes: What SigLIP 2's processor returns beside the pixels.
            image_embeds: `(batch, width)` embeddings by the same dual encoder, in place of `pixel_values`.
            labels: `(batch,)` class indices, or `(batch, labels)` zeros and ones for a multi-label model.
            concept_labels: `(batch, concepts)`, in [0, 1], with NaN where not known.
            intervene: The concepts to set for this call: a name, a mapping from names to numbers, "on" or "off", a
                list with a mapping or None per row, or a `(batch, concepts)` tensor with NaN for "leave alone". It
                follows the gate, so no other concept takes the place of one that is turned off.
            loss_weights: What to multiply the loss of each entry of `labels` by.
        """
        if (pixel_values is None) == (image_embeds is None):
            raise ValueError("Pass either `pixel_values` or `image_embeds`.")
        patches = {"pixel_attention_mask": pixel_attention_mask, "spatial_shapes": spatial_shapes}
        kwargs |= {name: value for name, value in patches.items() if value is not None}
        refuse_unknown("forward", kwargs, self._passed_on, ("intervene", "concept_labels", "labels"))
        recorded = {}
        if image_embeds is None:
            image_embeds, outputs = embed_pixels(
                self.backbone, self.visual_projection, pixel_values=pixel_values, **kwargs
            )
            recorded = {name: outputs.get(name) for name in ("hidden_states", "attentions")}
        logits, concepts, reading = self.cb_bottleneck(image_embeds, self._rule(intervene, image_embeds.shape[0]))

        loss = loss_terms = None
        if labels is not None:
            loss = classification_loss(logits, labels, self.config.multi_label, num_items_in_batch, loss_weights)
        if labels is not None or concept_labels is not None:
            loss_terms = self.cb_bottleneck.loss_terms(reading, concept_labels)
        # The alignment term is what ties the gate's choice to the concepts' texts.
        watch_supervision(self, reading.gate, (loss_terms or {}).get("alignment"))

        return VIRALImageClassifierOutput(
            loss=loss,
            logits=logits,
            concepts=concepts,
            predicted_concepts=reading.concepts,
            loss_terms=loss_terms,
            **recorded,
        )


def _choose_tokenizer(processor: Any, stock: Any, loader_kwargs: dict[str, Any]) -> PreTrainedTokenizerBase:
    tokenizer = getattr(processor, "tokenizer", None)
    if tokenizer is None and (tokenizer := find_tokenizer(stock.name_or_path, stock.config, loader_kwargs)) is None:
        raise ValueError(
            "The backbone came without a tokenizer, so the concepts cannot be embedded. Pass its processor as "
            "`processing_class`, or pass `concept_embeddings`."
        )
    return tokenizer


__all__ = ["VIRALForImageClassification"]
