"""The language model's bottleneck, in each of its recipes."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization as init

from .bottleneck import STANDARD_NORM, ConceptBottleneck, apply_rule
from .losses import concept_loss, elastic_net, masked_mean, negative_entropy

DEFAULT_STRENGTH = 3.0
PUBLISHED_STRENGTH = 100.0
# The elastic net on concept-to-token weights is estimated on at most this many evenly spaced vocabulary rows.
PENALIZED_TOKENS = 4096
# A logit that leaves no doubt.
CERTAIN = 20.0
# Two equal pushes each keep a half to this power.
CROWDING = 0.3


class ContextLayer(nn.Module):
    """What changing the concepts adds to a state, as a low-rank product of that change and the state.

    A constant push cannot make the food good and the service bad, since the same adjectives serve both. This one can
    favor "great" after "The food was" and not after "The waiter was". It is linear in the change, so zero for none.
    """

    def __init__(self, width: int, num_concepts: int, size: int, exclusive: bool) -> None:
        super().__init__()
        self.exclusive = exclusive
        self.state_in = nn.Linear(width, size, bias=False)
        self.change_in = nn.Linear(num_concepts, size, bias=False)
        self.out = nn.Linear(size, width, bias=False)

    def reset_parameters(self) -> None:
        init.normal_(self.state_in.weight, std=1 / STANDARD_NORM)
        init.normal_(self.change_in.weight, std=1 / math.sqrt(self.change_in.in_features))
        init.zeros_(self.out.weight)

    def forward(self, standardized: Tensor, change: Tensor) -> Tensor:
        return self.out(self.state_in(standardized) * self.change_in(self._centered(change)))

    def slopes(self, standardized: Tensor, directions: Tensor) -> Tensor:
        """`(tokens, concepts)`: what a unit change of each concept adds at each state, along its direction."""
        return self._centered((directions @ self.out.weight * self.state_in(standardized)) @ self.change_in.weight)

    def _centered(self, by_concept: Tensor) -> Tensor:
        # Exclusive concepts sum to 1 in training, so what raising all of them does is never learned.
        return by_concept - by_concept.mean(-1, keepdim=True) if self.exclusive else by_concept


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
    """Reads concepts from a state, and hands on a state that depends on them.

    Buffers:
        strength: Each concept's strength when "on".
    """

    strength: Tensor
    output_size: int

    def __init__(self, config: Any) -> None:
        super().__init__(config, exclusive=config.exclusive)
        self.register_buffer("strength", torch.empty(config.num_concepts))

    def forward(self, states: Tensor, rule: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the new state, the concepts after and before the intervention, and the concepts' logits."""
        raise NotImplementedError

    def unsupervised(self, states: Tensor, standardized: Tensor | None = None) -> Tensor:
        """A caller that has the `standardized` states may pass them, to save computing them again."""
        raise NotImplementedError

    def untrained(self) -> Tensor:
        """Which concepts would change no logit, whatever their value."""
        return torch.zeros_like(self.kept, dtype=torch.bool)

    def read_text(self, concept_logits: Tensor, token_mask: Tensor) -> Tensor:
        """`(batch, concepts)`, from the mean of the tokens' logits. Each counts by how much text it has seen."""
        seen = (token_mask.cumsum(1) * token_mask).to(concept_logits)[..., None]
        logits = torch.where(seen > 0, concept_logits, 0)
        return self.activate((logits * self._token_shares(seen, logits)).sum(1))

    def _token_shares(self, seen: Tensor, concept_logits: Tensor) -> Tensor:
        return seen / seen.sum(1, keepdim=True).clamp(min=1)

    def loss_terms(
        self, states: Tensor, concept_logits: Tensor, concept_labels: Tensor, token_mask: Tensor, head_weight: Tensor
    ) -> dict[str, Tensor]:
        return {"concept": concept_loss(concept_logits, concept_labels, self.exclusive, token_mask)}


class SplittingBottleneck(LanguageBottleneck):
    """Splits a state into concepts and an unsupervised part, and joins the two again for the head."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.detector = nn.Linear(len(self.state_mean), config.num_concepts)
        sizes = len(self.state_mean), config.num_concepts, config.context_size
        self.context = ContextLayer(*sizes, config.exclusive) if config.context_size else None

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.context is not None:
            self.context.reset_parameters()

    def join(self, concepts: Tensor, unsupervised: Tensor) -> Tensor:
        raise NotImplementedError

    def token_weights(self, head_weight: Tensor) -> Tensor:
        """`(tokens, concepts)`: what a unit of each concept adds to the logits of these rows of the head."""
        raise NotImplementedError

    def detector_input(self, states: Tensor) -> Tensor:
        return self.unsupervised(states)

    def forward(self, states: Tensor, rule: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        with self.full_precision():
            precise = states.to(self.state_mean)
            standardized = self.standardize(precise)
            concept_logits = self.reader(standardized)
            predicted = self.activate(concept_logits)
            concepts = apply_rule(predicted, rule)
            joined = self.join(concepts, self.unsupervised(precise, standardized))
            # Without a rule it adds zero, but distributed training needs a gradient for every parameter.
            if self.context is not None and (rule is not None or self.training):
                joined = torch.addcmul(joined, self.state_std, self.context(standardized, concepts - predicted))
            return joined.to(states.dtype), concepts, predicted, concept_logits

    def token_weights_at(self, states: Tensor, head_weight: Tensor) -> Tensor:
        """`token_weights` for one row of the head at each of `states`, with the part that depends on that state."""
        weights = self.token_weights(head_weight)
        if self.context is None:
            return weights
        return weights + self.context.slopes(self.standardize(states.to(weights)), head_weight * self.state_std)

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
            token_weights = self.token_weights(head_weight[:: math.ceil(len(head_weight) / PENALIZED_TOKENS)])
            return {
                "concept": concept_loss(concept_logits, concept_labels, self.exclusive, token_mask),
                "detection": concept_loss(self.detector(pooled.detach()), concept_labels, self.exclusive),
                "entropy": negative_entropy(fixed_guess, self.exclusive),
                "elastic_net": elastic_net(token_weights) / token_weights.numel(),
            }


class CausalLMBottleneck(SplittingBottleneck):
    """`h -> erase(h + low_rank(h)) + up(concepts)`, which is the identity until it is fitted or trained.

    The first summand is the unsupervised part. `up` and `low_rank` write in standard deviations of the state.

    Buffers:
        off_strength: Each concept's strength when "off".
    """

    off_strength: Tensor

    def __init__(self, config: Any) -> None:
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

    def untrained(self) -> Tensor:
        has_context = self.context is not None and self.context.out.weight.any()
        return ~(self.up.weight.any(0) | has_context)

    def with_low_rank(self, states: Tensor, standardized: Tensor | None = None) -> Tensor:
        """The eraser's input."""
        narrow = self.low_rank_in(self.standardize(states) if standardized is None else standardized)
        return torch.addcmul(states, self.state_std, self.low_rank_out(narrow))

    def unsupervised(self, states: Tensor, standardized: Tensor | None = None) -> Tensor:
        return self.eraser(self.with_low_rank(states, standardized))

    def detector_input(self, states: Tensor) -> Tensor:
        return self.standardize(self.unsupervised(states))

    def join(self, concepts: Tensor, unsupervised: Tensor) -> Tensor:
        return torch.addcmul(unsupervised, self.state_std, self.up(concepts))

    def token_weights(self, head_weight: Tensor) -> Tensor:
        return head_weight.detach().to(self.state_mean) @ (self.state_std[:, None] * self.up.weight)


class PublishedLanguageBottleneck(SplittingBottleneck):
    """`h -> [ReLU(concept layer), linear(h)]`, side by side for a new head, as in the CB-LLM paper."""

    def __init__(self, config: Any) -> None:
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

    def unsupervised(self, states: Tensor, standardized: Tensor | None = None) -> Tensor:
        return self.unsupervised_layer(self.standardize(states) if standardized is None else standardized)

    def join(self, concepts: Tensor, unsupervised: Tensor) -> Tensor:
        return torch.cat([concepts, unsupervised], dim=-1)

    def token_weights(self, head_weight: Tensor) -> Tensor:
        return head_weight[:, : len(self.kept)].to(self.state_mean)


class FrozenBottleneck(LanguageBottleneck):
    """`h -> h + sum(|concept - reading| * push(h))` between two layers, which is `h` itself without an intervention.

    A concept has two pushes, one for raising it and one for lowering it. Each is a small network, which writes in
    standard deviations of the state. No weight is shared among concepts, and each tensor that has them runs over them
    first, so they are fitted and added one by one.

    In a chat, raising waits until `in_reply` finds that the model is speaking. A request that was pushed too would be
    misread, and go unanswered.

    Buffers:
        off_strength: Each concept's strength when "off".
        off_waits: 1 where "off" fades with the reading, as in the default recipe. That lets the first mention through,
            but leaves room for a concept that shares its words.
        held_strength: What is left of "on" once the text shows the concept.
        focus: In the reading of a whole text, each token also counts by its odds to this power.
    """

    off_strength: Tensor
    off_waits: Tensor
    held_strength: Tensor
    focus: Tensor

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.output_size = width = len(self.state_mean)
        self.in_reply = nn.Linear(width, config.num_concepts)
        self.push_bias = nn.Parameter(torch.empty(config.num_concepts, 2, width))
        self.push_in = nn.Parameter(torch.empty(config.num_concepts, 2, config.context_size, width))
        self.push_out = nn.Parameter(torch.empty(config.num_concepts, 2, config.context_size, width))
        for name in ("off_strength", "off_waits", "held_strength", "focus"):
            self.register_buffer(name, torch.empty(config.num_concepts))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for tensor in (*self.parameters(), self.off_waits, self.held_strength, self.focus):
            init.zeros_(tensor)
        init.constant_(self.reader.bias, -CERTAIN)
        init.constant_(self.in_reply.bias, CERTAIN)
        init.constant_(self.strength, DEFAULT_STRENGTH)
        init.constant_(self.off_strength, DEFAULT_STRENGTH)

    def switches(self) -> tuple[Tensor, Tensor]:
        on = torch.stack([self.strength, 1 + self.held_strength - self.strength])
        return on, -self.off_strength * torch.stack([1 - self.off_waits, self.off_waits])

    def untrained(self) -> Tensor:
        return ~self.push_bias.flatten(1).any(1)

    def standardize(self, states: Tensor) -> Tensor:
        # Between layers, the states of a few tokens are a thousand times as long as the others.
        return F.normalize((states - self.state_mean) / self.state_std, dim=-1) * STANDARD_NORM

    def forward(self, states: Tensor, rule: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        with self.full_precision():
            standardized = self.standardize(precise := states.to(self.state_mean))
            concepts = predicted = self.activate(concept_logits := self.reader(standardized))
            if rule is not None:
                concepts = _taking_turns(predicted, rule)
                push = self._push(standardized, concepts - predicted)
                states = torch.addcmul(precise, self.state_std, push).to(states)
            return states, concepts, predicted, concept_logits

    def unsupervised(self, states: Tensor, standardized: Tensor | None = None) -> Tensor:
        return states

    def _token_shares(self, seen: Tensor, concept_logits: Tensor) -> Tensor:
        return (seen.log().clamp(min=torch.finfo(seen.dtype).min) + self.focus * concept_logits).softmax(1)

    def _push(self, standardized: Tensor, change: Tensor) -> Tensor:
        raising = change * self.in_reply(standardized).sigmoid()
        amounts = F.relu(torch.stack([raising, -change], dim=-1)).flatten(-2)
        hidden = F.gelu(F.linear(standardized, self.push_in.flatten(0, 2)))
        hidden = hidden * amounts.repeat_interleave(self.push_in.shape[2], dim=-1)
        return amounts @ self.push_bias.flatten(0, 1) + hidden @ self.push_out.flatten(0, 2)


def _taking_turns(readings: Tensor, rule: Tensor) -> Tensor:
    """`apply_rule`, with less of the concepts that are on together. Only "on" has an offset above 0 that fades."""
    offset, slope = rule[:, :, None].unbind(1)
    is_on = (offset > 0) & (slope != 0) & (slope != 1)
    # The hardest push would drown the rest, so one that does not show yet holds the others to its own strength.
    limit = torch.where(is_on, offset / (1 - readings.square()).clamp(min=1e-6), math.inf).amin(-1, keepdim=True)
    excess = F.relu(offset - limit) * is_on
    concepts = torch.addcmul(offset - excess, slope + excess, readings)
    # In full, their sum would make the text loop.
    added = F.relu(concepts - readings) * is_on
    strongest_share = (added.amax(-1, keepdim=True) + 1e-6) / (added.sum(-1, keepdim=True) + 1e-6)
    return concepts - added * (1 - strongest_share**CROWDING)


BOTTLENECKS = {"default": CausalLMBottleneck, "frozen": FrozenBottleneck, "published": PublishedLanguageBottleneck}
