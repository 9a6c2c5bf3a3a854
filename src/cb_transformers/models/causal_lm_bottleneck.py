"""The language model's bottleneck, in its two recipes."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization as init

from .bottleneck import STANDARD_NORM, ConceptBottleneck
from .configuration_cbllm import CBLLMCausalLMConfig
from .context import ContextLayer
from .intervention import apply_rule
from .losses import concept_loss, elastic_net, masked_mean, negative_entropy

DEFAULT_STRENGTH = 3.0
PUBLISHED_STRENGTH = 100.0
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

    def unsupervised(self, states: Tensor, standardised: Tensor | None = None) -> Tensor:
        """A caller that has the `standardised` states may pass them, to save computing them again."""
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
            standardised = self.standardise(precise)
            concept_logits = self.reader(standardised)
            predicted = self.activate(concept_logits)
            concepts = apply_rule(predicted, rule)
            joined = self.join(concepts, self.unsupervised(precise, standardised))
            # Without a rule it adds zero, but distributed training needs a gradient for every parameter.
            if self.context is not None and (rule is not None or self.training):
                joined = torch.addcmul(joined, self.state_std, self.context(standardised, concepts - predicted))
            return joined.to(states.dtype), concepts, predicted, concept_logits

    def token_weights_at(self, states: Tensor, head_weight: Tensor) -> Tensor:
        """`token_weights` for one row of the head at each of `states`, with the part that depends on that state."""
        weights = self.token_weights(head_weight)
        if self.context is None:
            return weights
        return weights + self.context.slopes(self.standardise(states.to(weights)), head_weight * self.state_std)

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
            token_weights = self.token_weights(head_weight[:: math.ceil(len(head_weight) / PENALISED_TOKENS)])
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

    def with_low_rank(self, states: Tensor, standardised: Tensor | None = None) -> Tensor:
        """The eraser's input."""
        narrow = self.low_rank_in(self.standardise(states) if standardised is None else standardised)
        return torch.addcmul(states, self.state_std, self.low_rank_out(narrow))

    def unsupervised(self, states: Tensor, standardised: Tensor | None = None) -> Tensor:
        return self.eraser(self.with_low_rank(states, standardised))

    def detector_input(self, states: Tensor) -> Tensor:
        return self.standardise(self.unsupervised(states))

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

    def unsupervised(self, states: Tensor, standardised: Tensor | None = None) -> Tensor:
        return self.unsupervised_layer(self.standardise(states) if standardised is None else standardised)

    def join(self, concepts: Tensor, unsupervised: Tensor) -> Tensor:
        return torch.cat([concepts, unsupervised], dim=-1)

    def token_weights(self, head_weight: Tensor) -> Tensor:
        return head_weight[:, : len(self.kept)].to(self.state_mean)


def language_bottleneck(config: CBLLMCausalLMConfig) -> LanguageBottleneck:
    return (PublishedLanguageBottleneck if config.recipe == "published" else CausalLMBottleneck)(config)
