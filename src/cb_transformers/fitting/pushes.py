"""Training a frozen model's pushes through its later layers, for concepts that have only a few examples."""

from collections.abc import Iterator
from itertools import chain, count
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm.auto import trange

from ..data.batches import Collator
from ..modeling.bottleneck import STANDARD_NORM
from ..modeling.modeling_cbllm_causal_lm import rescale_like_backbone, supervised_positions
from ..pretrained import CBLLMForCausalLM
from ..pretrained.backbones import evaluating
from .frozen import Row

RAISING, LOWERING = 0, 1
STEPS, STEP_TOKENS = (20, 12), (512, 320)
# In standard deviations of the state.
STEP_SIZE = 0.05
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
    """After `fit_concept`, whose pushes they start from."""
    bottleneck, generator = model.bottleneck, torch.Generator().manual_seed(seed)
    bottleneck.push_in[concept] = torch.randn(bottleneck.push_in.shape[1:], generator=generator) / STANDARD_NORM
    _train_push(model, concept, RAISING, raising, generator)
    _train_push(model, concept, LOWERING, lowering, generator)
    bottleneck.push_bias[concept, LOWERING] -= OPPOSING_SHARE * bottleneck.push_bias[concept, RAISING]
    bottleneck.held_strength[concept] = HELD_STRENGTH


def _train_push(
    model: CBLLMForCausalLM, concept: int, way: int, lessons: list[Lesson], generator: torch.Generator
) -> None:
    """The concept is moved by 1 at every token. No other push gets a gradient, so Adam leaves them as they are."""
    bottleneck, rule = model.bottleneck, model.encode_intervention(None).clone()
    rule[0, 0, concept] = 1 if way == RAISING else -1
    rates = {
        bottleneck.push_bias: STEP_SIZE,
        bottleneck.push_in: 2 * STEP_SIZE / STANDARD_NORM,
        bottleneck.push_out: STEP_SIZE / max(1, model.config.context_size) ** 0.5,
    }
    optimizer = torch.optim.Adam([{"params": [each], "lr": rate} for each, rate in rates.items()], betas=(0.8, 0.99))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS[way])
    batches = _shuffled_batches(lessons, STEP_TOKENS[way], generator)
    with evaluating(model), torch.enable_grad():
        for _ in trange(STEPS[way], desc="Training a push", leave=False):
            _loss(model, next(batches), rule).backward(inputs=list(rates))
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()


def _shuffled_batches(lessons: list[Lesson], tokens: int, generator: torch.Generator) -> Iterator[list[Lesson]]:
    batch, longest = [], 0
    for index in chain.from_iterable(torch.randperm(len(lessons), generator=generator).tolist() for _ in count()):
        batch.append(lessons[index])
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
