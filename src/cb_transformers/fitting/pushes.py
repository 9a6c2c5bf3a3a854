"""Training a frozen model's pushes through its later layers, where a difference of mean states will not do."""

from collections.abc import Iterator
from itertools import chain, count, islice
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm.auto import tqdm

from ..data.batches import Collator
from ..modeling.bottleneck import STANDARD_NORM
from ..modeling.modeling_cbllm_causal_lm import rescale_like_backbone, supervised_positions
from ..pretrained import CBLLMForCausalLM
from ..pretrained.backbones import evaluating
from .frozen import Row

RAISING, LOWERING = 0, 1


class Schedule(NamedTuple):
    """`size` is the first step's, in standard deviations of the state, and `tokens` are those of a batch."""

    steps: int
    tokens: int
    size: float


ALONE = Schedule(20, 512, 0.05), Schedule(12, 320, 0.05)
TOGETHER = Schedule(200, 900, 0.02)
SHARED_ROWS, SHARED_COSINE = 0.1, 0.5
# Of its difference of means, which holds what the other concepts do too.
STARTING_SHARE = 0.3
# At 1 a push writes like the labeled texts. Trials of one concept at a time would choose strengths whose sum garbles.
SHARED_STRENGTHS = {"strength": 3.0, "off_strength": 1.0, "held_strength": 1.0, "off_waits": 1.0}
# Lowering learns only to do without the concept. This much of raising's opposite makes it shun the concept.
OPPOSING_SHARE = 0.5
# A trained push knows when its concept is not due, so "on" can keep some of it, which a style needs.
HELD_STRENGTH = 0.7


class Lesson(NamedTuple):
    """A row for a push to write. With `last_states`, it is to predict what the head does from those."""

    row: Row
    last_states: Tensor | None = None


@torch.no_grad()
def train_pushes(
    model: CBLLMForCausalLM, concept: int, raising: list[Lesson], lowering: list[Lesson], seed: int
) -> None:
    """For a concept with a few examples. They start from those that `ConceptFitter` made."""
    generator, moved = _start(model, [concept], seed), torch.eye(model.config.num_concepts)[concept]
    _descend(model, raising, moved.expand(len(raising), -1), ALONE[RAISING], generator)
    _descend(model, lowering, -moved.expand(len(lowering), -1), ALONE[LOWERING], generator)
    bias = model.bottleneck.push_bias[concept]
    bias[LOWERING] -= OPPOSING_SHARE * bias[RAISING]
    model.bottleneck.held_strength[concept] = HELD_STRENGTH


@torch.no_grad()
def entangled(model: CBLLMForCausalLM, concepts: list[int], labels: Tensor) -> list[int]:
    """Those that often share a text with another whose difference of means is much the same, or much the opposite."""
    present, directions = (labels[:, concepts] > 0.5).float(), model.bottleneck.push_bias[concepts, RAISING].cpu()
    shared = (present.T @ present / present.sum(0)).fill_diagonal_(0)
    cosines = (unit := F.normalize(directions, dim=1)) @ unit.T
    pairs = (torch.minimum(shared, shared.T) >= SHARED_ROWS) & (cosines.abs() >= SHARED_COSINE)
    return [concept for concept, partners in zip(concepts, pairs, strict=True) if partners.any()]


@torch.no_grad()
def train_together(model: CBLLMForCausalLM, concepts: list[int], rows: list[Row], labels: Tensor, seed: int) -> None:
    """For `entangled` concepts, which could not be set against each other. Each row is written under its `labels`.

    Others are better left alone: a trained push learns that a prompt mostly settles its concept, and gives way to it.
    """
    generator, moves = _start(model, concepts, seed), torch.zeros(len(rows), model.config.num_concepts)
    present, absent = labels[:, concepts] > 0.5, labels[:, concepts] <= 0.5
    # A rare concept's absence says little, and many of them would add up to noise.
    moves[:, concepts] = present.float() - absent * (present.sum(0) / absent.sum(0)).clamp(max=1)
    model.bottleneck.push_bias[concepts] *= STARTING_SHARE
    for name, value in SHARED_STRENGTHS.items():
        model.bottleneck.get_buffer(name)[concepts] = value
    _descend(model, list(map(Lesson, rows)), moves, TOGETHER, generator)


def _start(model: CBLLMForCausalLM, concepts: list[int], seed: int) -> torch.Generator:
    bottleneck, generator = model.bottleneck, torch.Generator().manual_seed(seed)
    for concept in concepts:
        bottleneck.push_in[concept] = torch.randn(bottleneck.push_in.shape[1:], generator=generator) / STANDARD_NORM
    return generator


def _descend(
    model: CBLLMForCausalLM, lessons: list[Lesson], moves: Tensor, schedule: Schedule, generator: torch.Generator
) -> None:
    """Each lesson's `moves` are added to its concepts at every token. Adam leaves a push that none uses as it is."""
    bottleneck, rules = model.bottleneck, torch.stack([moves, torch.ones_like(moves)], dim=1)
    rates = {
        bottleneck.push_bias: schedule.size,
        bottleneck.push_in: 2 * schedule.size / STANDARD_NORM,
        bottleneck.push_out: schedule.size / max(1, model.config.context_size) ** 0.5,
    }
    optimizer = torch.optim.Adam([{"params": [each], "lr": rate} for each, rate in rates.items()], betas=(0.8, 0.99))
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, schedule.steps)
    batches = islice(_shuffled_batches(lessons, schedule.tokens, generator), schedule.steps)
    with evaluating(model), torch.enable_grad():
        for batch in tqdm(batches, "Training pushes", schedule.steps, leave=False):
            _loss(model, [lessons[index] for index in batch], rules[batch]).backward(inputs=list(rates))
            optimizer.step()
            decay.step()
            optimizer.zero_grad()


def _shuffled_batches(lessons: list[Lesson], tokens: int, generator: torch.Generator) -> Iterator[list[int]]:
    batch, longest = [], 0
    for index in chain.from_iterable(torch.randperm(len(lessons), generator=generator).tolist() for _ in count()):
        batch.append(index)
        longest = max(longest, len(lessons[index].row["input_ids"]))
        if len(batch) * longest >= tokens:
            yield batch
            batch, longest = [], 0


def _loss(model: CBLLMForCausalLM, lessons: list[Lesson], rule: Tensor) -> Tensor:
    """It is a sum, whose gradients do not vanish in half precision."""

    def logits(states: Tensor) -> Tensor:
        return rescale_like_backbone(model.lm_head(states).float(), model.config.text_config)

    batch = Collator(0, token_labels=True)([lesson.row for lesson in lessons])
    ids, mask, labels = (batch[name].to(model.device) for name in ("input_ids", "attention_mask", "labels"))
    states = model.model(ids, mask, use_cache=False, intervene=rule).last_hidden_state
    counted = supervised_positions(states, mask, labels)
    if guides := [lesson.last_states for lesson in lessons if lesson.last_states is not None]:
        targets = logits(torch.cat(guides)).softmax(-1)
    else:
        targets = ids.roll(-1, 1).to(counted.device)[counted]
    return F.cross_entropy(ours := logits(states[counted]), targets.to(ours.device), reduction="sum")
