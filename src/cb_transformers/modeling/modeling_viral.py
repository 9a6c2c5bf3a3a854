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

from .bottleneck import UNREAD, Bottleneck, Decision, Intervention, Naming, apply_rule, or_set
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
        confirms_concepts: Whether a concept counts only once it is confirmed, has a map, and leaves decisions to a
            plain head. `from_backbone` sets it in the default recipe. Format 1 had none of that.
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
    confirms_concepts: bool = False

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        if not isinstance(self.concepts_per_image, int) or self.concepts_per_image < 1:
            raise ValueError(f"`concepts_per_image` must be a whole number above 0, got {self.concepts_per_image!r}.")
        if not 0 < self.gate_temperature < math.inf:
            raise ValueError(f"`gate_temperature` must be finite and above 0, got {self.gate_temperature}.")
        if not 0 <= self.concept_spread <= 1:
            raise ValueError(f"`concept_spread` must lie between 0 and 1, got {self.concept_spread}.")
        if self.confirms_concepts and self.recipe != "default":
            raise ValueError("Only the default recipe `confirms_concepts`.")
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
        concept_embeddings: Those of the concepts' texts.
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

    @property
    def usable(self) -> Tensor:
        """1 for each concept that the gate may choose."""
        return self.kept

    def presence(self, embeds: Tensor) -> Tensor:
        """The cosine to each concept, on a scale where 0 is absent and 1 is clearly present."""
        return (F.linear(embeds, self.concept_embeddings) - self.similarity_floor) / self.similarity_scale

    def gate_logits(self, embeds: Tensor, presence: Tensor) -> Tensor:
        """The paper's `(W + G) / tau`. The noise `G` is left out at inference."""
        logits = self.similarity_weight * presence + self.gate(self.standardize(embeds))
        if self.training:
            logits = logits + gumbel_noise(logits)
        return (logits / self.config.gate_temperature).masked_fill(self.usable == 0, REMOVED)

    def read(self, embeds: Tensor) -> GateReading:
        if self.training:
            # With a few images to a class, the gate would otherwise learn each one by heart.
            embeds = embeds + self.config.embedding_noise * self.fitted * self.state_std * torch.randn_like(embeds)
        presence = self.presence(embeds)
        similarity = torch.tanh(2 * presence.relu()) * self.usable
        gate = hard_gate(self.gate_logits(embeds, presence) + self.concept_offset, self.config.concepts_per_image)
        return GateReading(similarity * gate, similarity, gate)

    def unit(self, embeds: Tensor) -> Tensor:
        return F.normalize(embeds.to(self.state_mean), dim=-1)

    def forward(self, embeds: Tensor, rule: Tensor | None = None) -> tuple[Decision, GateReading]:
        with self.full_precision():
            concepts = apply_rule((reading := self.read(self.unit(embeds))).concepts, rule)
            named = torch.ones_like(concepts[:, 0], dtype=torch.bool)
            return Decision(self.head(concepts), named, concepts, reading.concepts), reading

    def logits_to_train(self, decision: Decision, embeds: Tensor) -> list[Tensor]:
        return [decision.logits]

    def loss_terms(self, reading: GateReading, concept_labels: Tensor | None) -> dict[str, Tensor]:
        terms = {"alignment": alignment_loss(reading.similarity, reading.gate, relative=True)}
        if concept_labels is not None:
            terms["concept"] = disagreement_loss(reading.gate, concept_labels, reading.similarity)
        return terms | {"elastic_net": elastic_net(self.head.weight)}


class ConfirmedBottleneck(VIRALBottleneck, Naming):
    """The same over confirmed concepts alone, with a plain head beside it, and a map of where each concept is.

    Buffers:
        directions: Each concept's, fitted to its labels in the place of its text's. It is 0 until then.
        confirmed: 1 for each concept whose direction found it in held-out images, and 0 for the others.
        queries: What a patch that shows the concept looks like. It is 0 if no patch was seen.
        whitening: It takes an embedding like those of training to within 1 of their mean. Others have no concepts.
    """

    directions: Tensor
    confirmed: Tensor
    queries: Tensor
    whitening: Tensor

    def __init__(self, config: VIRALConfig) -> None:
        super().__init__(config)
        concepts, width = self.concept_embeddings.shape
        self.plain = nn.Linear(width, config.num_labels)
        self.register_buffer("directions", torch.empty(concepts, width))
        self.register_buffer("confirmed", torch.empty(concepts))
        self.register_buffer("queries", torch.empty(concepts, config.vision_config.hidden_size))
        self.register_buffer("whitening", torch.empty(width, width))
        for name in ("certainty", "margin"):
            self.register_buffer(name, torch.empty(()))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for tensor in (self.directions, self.confirmed, self.queries, self.whitening, self.margin, self.head.weight):
            init.zeros_(tensor)
        init.normal_(self.plain.weight, std=0.02)
        init.zeros_(self.plain.bias)
        init.constant_(self.certainty, 0.5)

    @property
    def usable(self) -> Tensor:
        return self.kept * self.confirmed

    def presence(self, embeds: Tensor) -> Tensor:
        return (F.linear(embeds, self.directions) - self.similarity_floor) / self.similarity_scale

    def readout(self, embeds: Tensor) -> tuple[Tensor, Tensor, GateReading]:
        """The arguments of `decide`, and the gate's reading, from unit vectors."""
        reading = self.read(embeds)
        found = reading.concepts + (1 - self.kept) * self.confirmed * (self.presence(embeds) > 0)
        if not self.training:
            is_strange = F.linear(embeds - self.state_mean, self.whitening).square().sum(-1, keepdim=True) > 1
            found = found.masked_fill(is_strange, UNREAD)
        return found, self.plain(self.standardize(embeds)), reading

    def activate(self, found: Tensor) -> Tensor:
        return found.clamp(min=0) * self.kept

    def decide(self, found: Tensor, plain_logits: Tensor, rule: Tensor | None) -> Decision:
        """`found` is the activations, but 1 for a removed concept that is present and `UNREAD` in a strange image."""
        concepts = apply_rule(predicted := self.activate(found), rule)
        is_edited = or_set((found > 0) & (self.kept == 0), rule)
        return self.choose(predicted, concepts, self.head(concepts), plain_logits, is_edited)

    def forward(self, embeds: Tensor, rule: Tensor | None = None) -> tuple[Decision, GateReading]:
        with self.full_precision():
            found, plain_logits, reading = self.readout(self.unit(embeds))
            return self.decide(found, plain_logits, rule), reading

    def logits_to_train(self, decision: Decision, embeds: Tensor) -> list[Tensor]:
        with self.full_precision():
            return [self.plain(self.standardize(self.unit(embeds))), self.head(decision.concepts)]

    def locate(self, patches: Tensor) -> Tensor:
        """`(batch, concepts, patches)`: higher where a concept is."""
        with self.full_precision():
            return F.linear(patches.to(self.queries), self.queries).mT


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
    if config.recipe == "published":
        return PublishedVIRALBottleneck(config)
    return (ConfirmedBottleneck if config.confirms_concepts else VIRALBottleneck)(config)


@dataclass
class VIRALImageClassifierOutput(ModelOutput):
    """
    Args:
        loss: If `labels` were given, the cross-entropy of the concepts' head plus that of any plain head.
        logits: `(batch, labels)`. Where `named`, exactly the head's bias plus its weights times `concepts`.
        concepts: `(batch, concepts)`, after any intervention.
        predicted_concepts: What the model itself read: 0 for all but the few that the gate chose.
        named: `(batch,)`: whether the concepts decided. If not, the plain head did, and they are no reasons.
        evidence_patches: `(batch, concepts, patches)`, row by row, and higher where a concept is. It needs pixels.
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
    evidence_patches: Tensor | None = None


class VIRALForImageClassification(ConceptTaskModel):
    """An image classifier that decides through a few named concepts, or says that it did not.

    `frozen vision tower -> similarity to each concept -> gate -> linear head`, after *Making AI Think Lean: Sparse
    Concept Bottleneck Models for Interpretable Decisions*. The concepts' embeddings are stored, so the text tower is
    needed only to build the model.
    """

    config: VIRALConfig
    architecture = "VIRALForImageClassification"
    task_auto_class = "AutoModelForImageClassification"
    main_input_name = "pixel_values"
    input_modalities = ("image",)
    _no_split_modules = ["VIRALBottleneck", "ConfirmedBottleneck", "PublishedVIRALBottleneck"]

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
        recorded, bottleneck = {}, self.cb_bottleneck
        if image_embeds is None:
            image_embeds, outputs = embed_pixels(
                self.backbone, self.visual_projection, pixel_values=pixel_values, **kwargs
            )
            recorded = {name: outputs.get(name) for name in ("hidden_states", "attentions")}
            if isinstance(bottleneck, ConfirmedBottleneck):
                recorded["evidence_patches"] = bottleneck.locate(patch_states(self.backbone, outputs))
        decision, reading = bottleneck(image_embeds, self._rule(intervene, image_embeds.shape[0]))

        loss = loss_terms = None
        if labels is not None:
            settings = (labels, self.config.multi_label, num_items_in_batch, loss_weights)
            heads = bottleneck.logits_to_train(decision, image_embeds)
            loss = torch.stack([classification_loss(logits, *settings) for logits in heads]).sum()
        if labels is not None or concept_labels is not None:
            loss_terms = bottleneck.loss_terms(reading, concept_labels)
        # The alignment term is what ties the gate's choice to the concepts' texts.
        watch_supervision(self, reading.gate, (loss_terms or {}).get("alignment"))

        return VIRALImageClassifierOutput(loss=loss, loss_terms=loss_terms, **(decision._asdict() | recorded))


def embed_pixels(tower: PreTrainedModel, projection: nn.Module | None, **inputs: Any) -> tuple[Tensor, Any]:
    """Unit vectors in float32, and the tower's whole output."""
    inputs["pixel_values"] = inputs["pixel_values"].to(tower.dtype)
    outputs = tower(**inputs, return_dict=True)
    pooled = outputs.pooler_output if projection is None else projection(outputs.pooler_output)
    return F.normalize(pooled.float(), dim=-1), outputs


def patch_states(tower: PreTrainedModel, outputs: Any) -> Tensor:
    """CLIP has a class token before the patches, and normalizes that alone."""
    if hasattr(tower, "head"):
        return outputs.last_hidden_state
    return tower.post_layernorm(outputs.last_hidden_state[:, 1:])


def find_image_processor(source: str | os.PathLike | None, loader_kwargs: dict[str, Any]) -> Any:
    """The image processor in a folder or Hub repository, or None if it holds none."""
    hub_kwargs = hub_keywords(loader_kwargs)
    names = ("preprocessor_config.json", "processor_config.json")
    if source and any(has_file(source, name, hub_kwargs) for name in names):
        return AutoImageProcessor.from_pretrained(source, trust_remote_code=False, **hub_kwargs)
    return None


__all__ = ["VIRALForImageClassification"]
