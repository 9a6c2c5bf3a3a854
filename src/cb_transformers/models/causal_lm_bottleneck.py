"""The language model's bottleneck."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization as init

from .bottleneck import STANDARD_NORM, ConceptBottleneck
from .configuration_cbllm import CBLLMCausalLMConfig
from .intervention import apply_rule
from .losses import concept_loss, elastic_net, masked_mean, negative_entropy

DEFAULT_STRENGTH = 3.0
# The elastic net on concept-to-token weights is estimated on at most this many evenly spaced vocabulary rows.
PENALISED_TOKENS = 4096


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


class CausalLMBottleneck(ConceptBottleneck):
    """`h -> erase(h + low_rank(h)) + up(concepts)`, which is the identity until it is fitted or trained.

    The first summand is the unsupervised part. `up` and `low_rank` write in standard deviations of the state.

    Buffers:
        strength: Each concept's strength when "on".
    """

    strength: Tensor

    def __init__(self, config: CBLLMCausalLMConfig) -> None:
        super().__init__(config, exclusive=config.exclusive)
        assert config.state_size is not None
        assert config.eraser_rank is not None
        self.up = nn.Linear(config.num_concepts, config.state_size)
        self.low_rank_in = nn.Linear(config.state_size, config.low_rank_size, bias=False)
        self.low_rank_out = nn.Linear(config.low_rank_size, config.state_size, bias=False)
        self.eraser = Eraser(config.state_size, config.eraser_rank)
        self.detector = nn.Linear(config.state_size, config.num_concepts)
        self.register_buffer("strength", torch.empty(config.num_concepts))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        init.normal_(self.low_rank_in.weight, std=1 / STANDARD_NORM)
        init.normal_(self.detector.weight, std=0.02)
        init.constant_(self.strength, DEFAULT_STRENGTH)
        for tensor in (*self.up.parameters(), self.low_rank_out.weight, *self.eraser.buffers(), self.detector.bias):
            init.zeros_(tensor)

    def on_strength(self) -> Tensor:
        return self.strength

    def with_low_rank(self, states: Tensor) -> Tensor:
        """The eraser's input."""
        return states + self.state_std * self.low_rank_out(self.low_rank_in(self.standardise(states)))

    def unsupervised(self, states: Tensor) -> Tensor:
        return self.eraser(self.with_low_rank(states))

    def forward(self, states: Tensor, rule: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the head's input, the concepts after and before the intervention, and the concepts' logits."""
        with self.full_precision():
            precise = states.to(self.state_mean)
            concept_logits = self.reader(self.standardise(precise))
            predicted = self.activate(concept_logits)
            concepts = apply_rule(predicted, rule)
            mixed = self.unsupervised(precise) + self.state_std * self.up(concepts)
            return mixed.to(states.dtype), concepts, predicted, concept_logits

    def loss_terms(
        self, states: Tensor, concept_logits: Tensor, concept_labels: Tensor, token_mask: Tensor, head_weight: Tensor
    ) -> dict[str, Tensor]:
        """The four terms. `detach` keeps them apart, so that one backward pass serves them all.

        | term | trains |
        | --- | --- |
        | concept | the backbone and `reader` |
        | detection | `detector` |
        | entropy | `low_rank` |
        | elastic_net | `up` |
        """
        with self.full_precision():
            # The unsupervised part is affine, so pooling its input is the same as pooling its output.
            pooled = self.standardise(self.unsupervised(masked_mean(states.detach().to(self.state_mean), token_mask)))
            fixed_guess = F.linear(pooled, self.detector.weight.detach(), self.detector.bias.detach())
            tokens = head_weight.detach()[:: math.ceil(len(head_weight) / PENALISED_TOKENS)].to(self.state_mean)
            token_weights = tokens @ (self.state_std[:, None] * self.up.weight)
            return {
                "concept": concept_loss(concept_logits, concept_labels, self.exclusive, token_mask),
                "detection": concept_loss(self.detector(pooled.detach()), concept_labels, self.exclusive),
                "entropy": negative_entropy(fixed_guess, self.exclusive),
                "elastic_net": elastic_net(token_weights) / token_weights.numel(),
            }
