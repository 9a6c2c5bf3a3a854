"""VIRAL, the sparse image classifier."""

import math
import os
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoConfig, AutoImageProcessor, AutoModel, PreTrainedModel, PreTrainedTokenizerBase
from transformers import initialization as init
from transformers.configuration_utils import SubConfigSpec
from transformers.utils import ModelOutput, can_return_tuple

from .bottleneck import Bottleneck, Intervention, apply_rule
from .checkpoints import has_file, hub_keywords
from .configuration_concepts import ClassifierConfig
from .losses import classification_loss, elastic_net
from .modeling_concepts import ConceptTaskModel, backbone_keywords, refuse_unknown, watch_supervision

IMAGE_STEPS = 4

# A removed concept's logit in the gate. An infinite one would make the gradients NaN.
REMOVED = -1e4


class VIRALConfig(ClassifierConfig):
    """The image classifier's config.

    Args:
        vision_config: The config of the dual encoder's vision tower.
        has_projection: Whether a linear map takes the tower's output into the space of the texts, as in CLIP.
        concepts_per_image: The most concepts that are active in an image.
        gate_temperature: The paper's tau. The lower it is, the closer training's soft gate is to the hard choice.
        concept_spread: From 0, where a concept may be chosen for every image, to 1, where all are used equally.
        embedding_noise: The noise that training adds to an image's embedding, in standard deviations.
    """

    model_type = "viral"
    backbone_key = "vision_config"
    sub_configs_defaults = {"vision_config": SubConfigSpec(config_class=AutoConfig, model_type="siglip_vision_model")}

    vision_config: Any = None
    has_projection: bool = False
    concepts_per_image: int = 10
    gate_temperature: float = 0.5
    concept_spread: float = 0.5
    embedding_noise: float = 1.25

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        if not isinstance(self.concepts_per_image, int) or self.concepts_per_image < 1:
            raise ValueError(f"`concepts_per_image` must be a whole number above 0, got {self.concepts_per_image!r}.")
        if not 0 < self.gate_temperature < math.inf:
            raise ValueError(f"`gate_temperature` must be finite and above 0, got {self.gate_temperature}.")
        if not 0 <= self.concept_spread <= 1:
            raise ValueError(f"`concept_spread` must lie between 0 and 1, got {self.concept_spread}.")
        if not 0 <= self.embedding_noise < math.inf:
            raise ValueError(f"`embedding_noise` must be finite and not negative, got {self.embedding_noise}.")


def gumbel_noise(like: Tensor) -> Tensor:
    return -torch.empty_like(like).exponential_().clamp(min=1e-9).log()


def soft_gate(logits: Tensor, count: int) -> Tensor:
    """The log of `sigmoid(logits + image_offset)`, with offsets that make each image's gates add up to `count`."""
    if count >= logits.shape[1]:
        return torch.zeros_like(logits)
    fixed = logits.detach()
    offset = -fixed.topk(count + 1).values[:, -2:].mean(1, keepdim=True)
    for _ in range(IMAGE_STEPS):
        offset = offset + math.log(count) - F.logsigmoid(fixed + offset).logsumexp(1, keepdim=True)
    return F.logsigmoid(logits + offset)


def hard_gate(logits: Tensor, count: int) -> Tensor:
    """1 for each image's `count` highest logits and 0 for the rest, with the gradient of the soft gate."""
    hard = torch.zeros_like(logits).scatter(1, logits.topk(min(count, logits.shape[1])).indices, 1.0)
    if not logits.requires_grad:
        return hard
    soft = soft_gate(logits, count).exp()
    return hard + (soft - soft.detach())


def alignment_loss(similarity: Tensor, gate: Tensor, relative: bool) -> Tensor:
    """VIRAL's `||S - S'||^2` with `S' = gate * S`, as a mean over images; if `relative`, each over its `||S||^2`."""
    dropped = (similarity - gate * similarity).square().sum(-1)
    return (dropped / similarity.square().sum(-1).clamp(min=1e-6) if relative else dropped).mean()


def disagreement_loss(gate: Tensor, concept_labels: Tensor, similarity: Tensor) -> Tensor:
    """One less the mean label of the concepts that `gate` chose. Where a label is unknown, `similarity` stands in."""
    labels = concept_labels.to(gate)
    absence = 1 - torch.where(labels.isnan(), similarity.detach(), labels)
    return ((gate * absence).sum(-1) / gate.detach().sum(-1)).mean()


class GateReading(NamedTuple):
    """`(batch, concepts)` each: what the head reads, the paper's `S`, and what the gate multiplies that by."""

    concepts: Tensor
    similarity: Tensor
    gate: Tensor


class VIRALBottleneck(Bottleneck):
    """`embedding -> similarity to each concept -> the few that the gate chooses -> linear head`.

    Buffers:
        concept_embeddings: Each concept's direction: its text's embedding, or one fitted to attribute labels.
        similarity_floor, similarity_scale: The cosine at which a concept is absent, and how much higher it is where
            the concept is clearly present. Fitted before training.
        concept_offset: What the gate adds to a concept's logit so that its use is spread. Fitted between epochs.
        thresholds: In a multi-label model, the probability above which each label applies.
    """

    concept_embeddings: Tensor
    similarity_floor: Tensor
    similarity_scale: Tensor
    concept_offset: Tensor
    thresholds: Tensor | None

    def __init__(self, config: VIRALConfig) -> None:
        super().__init__(config, exclusive=False)
        self.config, width = config, len(self.state_mean)
        self.similarity_weight = nn.Parameter(torch.empty(()))
        self.gate = nn.Linear(width, config.num_concepts)
        self.head = nn.Linear(config.num_concepts, config.num_labels)
        self.register_buffer("concept_embeddings", torch.empty(config.num_concepts, width))
        for name in ("similarity_floor", "similarity_scale", "concept_offset"):
            self.register_buffer(name, torch.empty(config.num_concepts))
        self.register_buffer("thresholds", torch.empty(config.num_labels) if config.multi_label else None)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        init.normal_(self.head.weight, std=0.02)
        init.ones_(self.similarity_weight)
        init.ones_(self.similarity_scale)
        for tensor in (*self.gate.parameters(), self.head.bias, self.similarity_floor, self.concept_offset):
            init.zeros_(tensor)
        init.zeros_(self.concept_embeddings)
        if self.thresholds is not None:
            init.constant_(self.thresholds, 0.5)

    def presence(self, embeds: Tensor) -> Tensor:
        """The cosine to each concept, on a scale where 0 is absent and 1 is clearly present."""
        return (F.linear(embeds, self.concept_embeddings) - self.similarity_floor) / self.similarity_scale

    def gate_logits(self, embeds: Tensor, presence: Tensor) -> Tensor:
        """The paper's `(W + G) / tau`. The noise `G` is left out at inference."""
        logits = self.similarity_weight * presence + self.gate(self.standardize(embeds))
        if self.training:
            logits = logits + gumbel_noise(logits)
        return (logits / self.config.gate_temperature).masked_fill(self.kept == 0, REMOVED)

    def read(self, embeds: Tensor) -> GateReading:
        if self.training:
            # With a few images to a class, the gate would otherwise learn each one by heart.
            embeds = embeds + self.config.embedding_noise * self.fitted * self.state_std * torch.randn_like(embeds)
        presence = self.presence(embeds)
        similarity = torch.tanh(2 * presence.relu()) * self.kept
        gate = hard_gate(self.gate_logits(embeds, presence) + self.concept_offset, self.config.concepts_per_image)
        return GateReading(similarity * gate, similarity, gate)

    def forward(self, embeds: Tensor, rule: Tensor | None = None) -> tuple[Tensor, Tensor, GateReading]:
        """Return the class logits, the concepts after the intervention, and what was read before it."""
        with self.full_precision():
            reading = self.read(F.normalize(embeds.to(self.state_mean), dim=-1))
            concepts = apply_rule(reading.concepts, rule)
            return self.head(concepts), concepts, reading

    def loss_terms(self, reading: GateReading, concept_labels: Tensor | None) -> dict[str, Tensor]:
        terms = {"alignment": alignment_loss(reading.similarity, reading.gate, relative=True)}
        if concept_labels is not None:
            terms["concept"] = disagreement_loss(reading.gate, concept_labels, reading.similarity)
        return terms | {"elastic_net": elastic_net(self.head.weight)}


class PublishedVIRALBottleneck(VIRALBottleneck):
    """The algorithm as the paper prints it: the gate is one softmax, and the head reads every similarity without it.

    The head's input is shifted and scaled, which changes nothing that a linear head can express.
    """

    def read(self, embeds: Tensor) -> GateReading:
        presence = self.presence(embeds)
        gate = self.gate_logits(embeds, presence).softmax(-1)
        return GateReading(presence * self.kept, F.linear(embeds, self.concept_embeddings) * self.kept, gate)

    def loss_terms(self, reading: GateReading, concept_labels: Tensor | None) -> dict[str, Tensor]:
        return {
            "alignment": alignment_loss(reading.similarity, reading.gate, relative=False),
            "elastic_net": elastic_net(self.head.weight),
        }


def viral_bottleneck(config: VIRALConfig) -> VIRALBottleneck:
    return (PublishedVIRALBottleneck if config.recipe == "published" else VIRALBottleneck)(config)


@dataclass
class VIRALImageClassifierOutput(ModelOutput):
    """
    Args:
        loss: The cross-entropy against `labels`, if they were given.
        logits: `(batch, labels)`: exactly the head's bias plus its weights times `concepts`.
        concepts: `(batch, concepts)`, after any intervention.
        predicted_concepts: What the model itself read: 0 for all but the few that the gate chose.
        named: `(batch,)`: whether the concepts decided, which they always do.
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
    named: Tensor | None = None


class VIRALForImageClassification(ConceptTaskModel):
    """An image classifier that decides through a few named concepts and nothing else.

    `frozen vision tower -> similarity to each concept -> gate -> linear head`, after *Making AI Think Lean: Sparse
    Concept Bottleneck Models for Interpretable Decisions*. The concepts' embeddings are stored, so the text tower is
    needed only to build the model.
    """

    config: VIRALConfig
    architecture = "VIRALForImageClassification"
    task_auto_class = "AutoModelForImageClassification"
    main_input_name = "pixel_values"
    input_modalities = ("image",)
    _no_split_modules = ["VIRALBottleneck", "PublishedVIRALBottleneck"]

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

    def freeze_encoder(self) -> None:
        self.backbone.requires_grad_(False)
        if self.visual_projection is not None:
            self.visual_projection.requires_grad_(False)

    def set_processing_class(self, processor: Any) -> None:
        """Save this image processor, or the one inside this processor, with the model from now on."""
        if isinstance(processor, PreTrainedTokenizerBase):
            raise TypeError("An image classifier's `processing_class` is an image processor, got a tokenizer.")
        self.processing_class = getattr(processor, "image_processor", processor)

    def find_processor(self, source: str | os.PathLike | None, loader_kwargs: dict[str, Any]) -> Any:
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
            named=torch.ones_like(logits[:, 0], dtype=torch.bool),
            **recorded,
        )


def embed_pixels(tower: PreTrainedModel, projection: nn.Module | None, **inputs: Any) -> tuple[Tensor, Any]:
    """Unit vectors in float32, and the tower's whole output."""
    inputs["pixel_values"] = inputs["pixel_values"].to(tower.dtype)
    outputs = tower(**inputs, return_dict=True)
    pooled = outputs.pooler_output if projection is None else projection(outputs.pooler_output)
    return F.normalize(pooled.float(), dim=-1), outputs


def find_image_processor(source: str | os.PathLike | None, loader_kwargs: dict[str, Any]) -> Any:
    """The image processor in a folder or Hub repository, or None if it holds none."""
    hub_kwargs = hub_keywords(loader_kwargs)
    names = ("preprocessor_config.json", "processor_config.json")
    if source and any(has_file(source, name, hub_kwargs) for name in names):
        return AutoImageProcessor.from_pretrained(source, trust_remote_code=False, **hub_kwargs)
    return None


__all__ = ["VIRALForImageClassification"]
