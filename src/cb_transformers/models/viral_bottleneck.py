"""The image classifier's bottleneck, in its two recipes."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization as init

from .bottleneck import Bottleneck
from .configuration_viral import VIRALConfig
from .gate import gumbel_noise, hard_gate
from .intervention import apply_rule
from .losses import alignment_loss, disagreement_loss, elastic_net

# A removed concept's logit in the gate. An infinite one would make the gradients NaN.
REMOVED = -1e4


class Reading(NamedTuple):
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
        logits = self.similarity_weight * presence + self.gate(self.standardise(embeds))
        if self.training:
            logits = logits + gumbel_noise(logits)
        return (logits / self.config.gate_temperature).masked_fill(self.kept == 0, REMOVED)

    def read(self, embeds: Tensor) -> Reading:
        if self.training:
            # With a few pictures to a class, the gate would otherwise learn each one by heart.
            embeds = embeds + self.config.embedding_noise * self.fitted * self.state_std * torch.randn_like(embeds)
        presence = self.presence(embeds)
        similarity = torch.tanh(2 * presence.relu()) * self.kept
        gate = hard_gate(self.gate_logits(embeds, presence) + self.concept_offset, self.config.concepts_per_image)
        return Reading(similarity * gate, similarity, gate)

    def forward(self, embeds: Tensor, rule: Tensor | None = None) -> tuple[Tensor, Tensor, Reading]:
        """Return the class logits, the concepts after the intervention, and what was read before it."""
        with self.full_precision():
            reading = self.read(F.normalize(embeds.to(self.state_mean), dim=-1))
            concepts = apply_rule(reading.concepts, rule)
            return self.head(concepts), concepts, reading

    def loss_terms(self, reading: Reading, concept_labels: Tensor | None) -> dict[str, Tensor]:
        terms = {"alignment": alignment_loss(reading.similarity, reading.gate, relative=True)}
        if concept_labels is not None:
            terms["concept"] = disagreement_loss(reading.gate, concept_labels, reading.similarity)
        return terms | {"elastic_net": elastic_net(self.head.weight)}


class PrintedBottleneck(VIRALBottleneck):
    """The algorithm as the paper prints it: the gate is one softmax, and the head reads every similarity without it.

    The head's input is shifted and scaled, which changes nothing that a linear head can express.
    """

    def read(self, embeds: Tensor) -> Reading:
        presence = self.presence(embeds)
        gate = self.gate_logits(embeds, presence).softmax(-1)
        return Reading(presence * self.kept, F.linear(embeds, self.concept_embeddings) * self.kept, gate)

    def loss_terms(self, reading: Reading, concept_labels: Tensor | None) -> dict[str, Tensor]:
        return {
            "alignment": alignment_loss(reading.similarity, reading.gate, relative=False),
            "elastic_net": elastic_net(self.head.weight),
        }


def viral_bottleneck(config: VIRALConfig) -> VIRALBottleneck:
    return (PrintedBottleneck if config.recipe == "published" else VIRALBottleneck)(config)
