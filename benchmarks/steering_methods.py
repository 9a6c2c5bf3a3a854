"""The ways to steer. Each turns prompts and their wanted concepts into samples."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from cb_transformers.fitting.sampling import SAMPLE_TOKENS, Tokens, sample
from cb_transformers.reports.audit_language import language_batches
from cb_transformers.reports.probes import with_own_bottleneck

BATCH_SIZE = 210

Steer = Callable[[Sequence[Tokens], Sequence[int], int], list[Tokens]]


def draw(model: Any, prompts: Sequence[Tokens], seed: int, intervene: Any = None) -> list[Tokens]:
    return sample(model, prompts, intervene, seed=seed, fewest_tokens=SAMPLE_TOKENS, batch_size=BATCH_SIZE)


def unsteered(model: Any) -> Steer:
    return lambda prompts, concepts, seed: draw(model, prompts, seed)


def switched(model: Any, switch: str = "on", factor: float = 1) -> Steer:
    """A concept bottleneck model, at `factor` times the saved strengths of "on"."""
    model, names = with_own_bottleneck(model), model.config.concept_names
    model.bottleneck.strength.mul_(factor)
    return lambda prompts, concepts, seed: draw(model, prompts, seed, [{names[each]: switch} for each in concepts])


def prompted(model: Any, instruct: Callable[[Tokens, int], Tokens]) -> Steer:
    return lambda prompts, concepts, seed: draw(model, list(map(instruct, prompts, concepts)), seed)


def decoder_layers(backbone: nn.Module) -> nn.ModuleList:
    return next(each for each in backbone.children() if isinstance(each, nn.ModuleList))


def added_at(layer: nn.Module, shift: Tensor) -> RemovableHandle:
    return layer.register_forward_hook(lambda module, inputs, states: states + shift.to(states))


class Vectors:
    """Difference-of-means steering: at each layer, a concept's mean token state less that of all the other rows."""

    @torch.no_grad()
    def __init__(self, model: Any, rows: Dataset) -> None:
        self.model = model
        self.layers = decoder_layers(model.base_model)
        sums, counts = torch.zeros(()), torch.zeros(())
        for batch in language_batches(rows).on(model.device):
            out = model.base_model(
                batch["input_ids"], attention_mask=batch["attention_mask"], output_hidden_states=True
            )
            # Without the first token, whose state is an outlier, and the last layer, whose is normalized.
            weights = batch["attention_mask"][:, 1:, None] * batch["concept_labels"][:, None]
            sums = sums + torch.einsum("lbtd,btc->lcd", torch.stack(out.hidden_states[1:-1])[:, :, 1:], weights)
            counts = counts + weights.sum((0, 1))[:, None]
        self.differences = sums / counts - (sums.sum(1, keepdim=True) - sums) / (counts.sum() - counts)

    def at(self, layer: int, strength: float) -> Steer:
        def steer(prompts: Sequence[Tokens], concepts: Sequence[int], seed: int) -> list[Tokens]:
            samples = []
            for start in range(0, len(prompts), BATCH_SIZE):
                rows = slice(start, start + BATCH_SIZE)
                with added_at(self.layers[layer], strength * self.differences[layer, list(concepts[rows]), None]):
                    samples += draw(self.model, prompts[rows], seed + start)
            return samples

        return steer
