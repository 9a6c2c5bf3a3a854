"""The frozen recipe's fits: each concept's reader and pushes, from texts that have it and texts that do not."""

from collections.abc import Iterator, Sequence
from itertools import chain, count
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from tqdm.auto import trange

from ..data.batches import Batches, Collator
from ..modeling.bottleneck import STANDARD_NORM
from ..modeling.modeling_cbllm_causal_lm import rescale_like_backbone, supervised_positions
from ..pretrained import CBLLMForCausalLM
from ..pretrained.backbones import evaluating
from .statistics import fix_standardization

Row = dict[str, Any]

RAISING, LOWERING = 0, 1
READING_TOKENS = 1024
STEPS, STEP_TOKENS = (20, 12), (512, 320)
# In standard deviations of the state.
STEP_SIZE = 0.05
# Lowering learns only to do without the concept. This much of raising's opposite makes it shun the concept.
OPPOSING_SHARE = 0.5
PROBE_PENALTY, REPLY_LOG_ODDS = 10.0, 2.0
# A state of this many times the median length is an attention sink's, and would swamp every mean.
OUTLIER_LENGTH = 4


class Text(NamedTuple):
    """
    Args:
        row: Its `input_ids`, and `labels` where only a reply counts.
        states: What the bottleneck reads, before the first token that counts and after each.
        prompt_states: What it reads at the other tokens.
        last_states: The head's input before each token that counts.
    """

    row: Row
    states: Tensor
    prompt_states: Tensor
    last_states: Tensor


class Lesson(NamedTuple):
    """A row for a push to write. With `last_states`, it is to predict what the head does from those."""

    row: Row
    last_states: Tensor | None = None


def read_texts(model: CBLLMForCausalLM, rows: Sequence[Row], progress: str | None = None) -> list[Text]:
    batches, texts = Batches(list(rows), Collator(0, token_labels=True), most_tokens=READING_TOKENS), {}
    with evaluating(model):
        for indices, batch in zip(batches.indices, batches.on(model.device, progress), strict=True):
            out = model.model(batch["input_ids"], batch["attention_mask"], use_cache=False)
            states, last = out.backbone_state.to(model.bottleneck.state_mean), out.last_hidden_state
            if not states.isfinite().all():
                raise ValueError("The backbone's states are not finite, so no concept can be fitted on them.")
            for place, before in enumerate(supervised_positions(states, batch["attention_mask"], batch["labels"])):
                index, around = indices[place], before | before.roll(1)
                prompt = states[place, batch["attention_mask"][place].to(around) & ~around]
                texts[index] = Text(rows[index], states[place, around], prompt, last[place, before.to(last.device)])
    return [texts[index] for index in range(len(rows))]


@torch.no_grad()
def fit_concept(
    model: CBLLMForCausalLM,
    concept: int,
    having: list[Text],
    lacking: list[Text],
    seed: int,
    resisting: list[Lesson] | None = None,
) -> None:
    """Write one concept's weights. The model's first fit also fixes the standardization.

    Lowering it is learned from the `resisting` lessons, or else from the texts that lack it.
    """
    bottleneck, generator = model.bottleneck, torch.Generator().manual_seed(seed)
    with_it, without = _usual_states(having), _usual_states(lacking)
    if not bottleneck.fitted:
        fix_standardization(bottleneck, without.mean(0), without.var(0, correction=0))
    _fit_reader(bottleneck, concept, having, lacking)
    _fit_in_reply(bottleneck, concept, [*having, *lacking])

    difference = (with_it.mean(0) - without.mean(0)) / bottleneck.state_std
    bottleneck.push_bias[concept] = torch.stack([difference, -difference])
    bottleneck.push_in[concept] = torch.randn(bottleneck.push_in.shape[1:], generator=generator) / STANDARD_NORM
    _fit_push(model, concept, RAISING, [Lesson(text.row) for text in having], generator)
    _fit_push(model, concept, LOWERING, resisting or [Lesson(text.row) for text in lacking], generator)
    bottleneck.push_bias[concept, LOWERING] -= OPPOSING_SHARE * bottleneck.push_bias[concept, RAISING]


def _usual_states(texts: list[Text]) -> Tensor:
    states = torch.cat([text.states for text in texts])
    lengths = states.norm(dim=1)
    return states[lengths <= OUTLIER_LENGTH * lengths.median()]


def _fit_reader(bottleneck: Any, concept: int, having: list[Text], lacking: list[Text]) -> None:
    """No text has the concept before its first token. Its next ones may not show it yet, so they count less."""
    states = torch.cat([text.states for text in (*having, *lacking)])
    seen = torch.cat([torch.arange(len(text.states)) for text in having])
    _fit_probe(bottleneck, bottleneck.reader, concept, states, F.pad(seen, (0, len(states) - len(seen))))


def _fit_in_reply(bottleneck: Any, concept: int, texts: list[Text]) -> None:
    """In doubt it is to push, so replies count more."""
    replies, prompts = torch.cat([text.states for text in texts]), torch.cat([text.prompt_states for text in texts])
    if len(prompts):
        is_reply = torch.arange(len(replies) + len(prompts)) < len(replies)
        _fit_probe(bottleneck, bottleneck.in_reply, concept, torch.cat([replies, prompts]), is_reply)
        bottleneck.in_reply.bias[concept] += REPLY_LOG_ODDS


def _fit_probe(bottleneck: Any, probe: nn.Linear, concept: int, states: Tensor, worth: Tensor) -> None:
    """The states that have some `worth` are to be told from those that have none, which count as much in all."""
    weights = torch.where(worth > 0, worth / worth.sum(), 1 / (worth == 0).sum()) * len(states) / 2
    fitted = LogisticRegression(C=1 / PROBE_PENALTY, max_iter=300)
    fitted.fit(bottleneck.standardize(states).cpu().numpy(), (worth > 0).numpy(), weights.numpy())
    probe.weight[concept].copy_(torch.from_numpy(fitted.coef_[0]))
    probe.bias[concept] = float(fitted.intercept_[0])


def _fit_push(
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
        for _ in trange(STEPS[way], desc="Fitting a push", leave=False):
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
