"""Everything that is learned or fitted beside the backbone.

Each model keeps it all in one module, `cb_bottleneck`, as parameters and persistent buffers whose shapes the config
fixes, so that PEFT saves it whole. Buffers are written in place for the same reason, and are all floating-point
because the loader casts whatever it keeps in float32.
"""

import math
from contextlib import AbstractContextManager

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization as init

from .configuration_cbllm import CBLLMCausalLMConfig, CBLLMConfig
from .intervention import Intervention, apply_rule, build_rule
from .losses import concept_loss, elastic_net, masked_mean, negative_entropy

# The length of a typical standardised state. Fixing it lets one learning rate suit backbones of any width and scale.
STANDARD_NORM = 8.0
DEFAULT_STRENGTH = 3.0
# The elastic net on concept-to-token weights is estimated on at most this many evenly spaced vocabulary rows.
PENALISED_TOKENS = 4096


class ConceptBottleneck(nn.Module):
    """Reads concepts from the backbone's states.

    Buffers:
        state_mean, state_std: The statistics that standardise a state, fitted before training and then fixed.
        fitted: 1 once they have been fitted.
        kept: 0 for each removed concept, and 1 for the others.
    """

    state_mean: Tensor
    state_std: Tensor
    fitted: Tensor
    kept: Tensor

    def __init__(self, config: CBLLMConfig, exclusive: bool) -> None:
        super().__init__()
        if not config.num_concepts:
            raise ValueError("The config has no `concept_names`. Build a new model with `from_backbone`.")
        self.exclusive = exclusive
        self.reader = nn.Linear(config.state_size, config.num_concepts)
        self.register_buffer("state_mean", torch.empty(config.state_size))
        self.register_buffer("state_std", torch.empty(config.state_size))
        self.register_buffer("fitted", torch.empty(()))
        self.register_buffer("kept", torch.empty(config.num_concepts))

    def reset_parameters(self) -> None:
        init.normal_(self.reader.weight, std=0.02)
        init.zeros_(self.reader.bias)
        init.zeros_(self.state_mean)
        init.ones_(self.state_std)
        init.zeros_(self.fitted)
        init.ones_(self.kept)

    def on_strength(self) -> Tensor:
        """The value to which "on" sets each concept where the model does not read it at all."""
        return torch.ones_like(self.kept)

    def rule(self, intervene: Intervention, batch_size: int, names: list[str]) -> Tensor:
        return build_rule(
            intervene, batch_size, names=names, exclusive=self.exclusive, strength=self.on_strength(), kept=self.kept
        )

    def full_precision(self) -> AbstractContextManager[None]:
        return torch.autocast(self.kept.device.type, enabled=False)

    def standardise(self, states: Tensor) -> Tensor:
        return (states - self.state_mean) / self.state_std * (STANDARD_NORM / math.sqrt(states.shape[-1]))

    def activate(self, logits: Tensor) -> Tensor:
        logits = logits.masked_fill(self.kept == 0, -math.inf)
        return logits.softmax(-1) if self.exclusive else logits.sigmoid()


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
