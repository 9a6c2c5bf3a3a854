"""The frozen recipe's fits: each concept's reader and push, from the states of texts that have it and that do not."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from ..data.batches import Batches, Collator
from ..modeling.bottleneck import STANDARD_NORM
from ..modeling.modeling_cbllm_causal_lm import rescale_like_backbone, supervised_positions
from ..pretrained import CBLLMForCausalLM
from ..pretrained.backbones import evaluating
from .statistics import fix_standardization

BATCH_TOKENS = 1024
# The push is fitted on the texts' own tokens and this many likely ones, as found at this many places.
LIKELY_TOKENS, SURVEYED_PLACES = 3000, 500
STEPS, STEP_TOKENS = 150, 384
# About what one step may add to a logit, and what the mean square of the push on the logits costs.
STEP_SIZE, PUSH_COST = 0.3, 0.01
# The share of the target that is a text's own next token. The rest is the backbone's distribution.
OWN_TOKEN_SHARE = 0.5
READER_PENALTY = 10.0


class Text(NamedTuple):
    """A row for each token that is learned.

    Args:
        states: The backbone's, before the token.
        guides: The states whose predictions to imitate: the same, or those after a prompt that asks for the concept.
    """

    tokens: Tensor
    states: Tensor
    guides: Tensor


def read_texts(model: CBLLMForCausalLM, rows: Sequence[dict[str, Any]], progress: str | None = None) -> list[Text]:
    """`rows` have `input_ids`, and `labels` where only a reply counts."""
    batches, texts = Batches(list(rows), Collator(0, token_labels=True), most_tokens=BATCH_TOKENS), {}
    with evaluating(model):
        for indices, batch in zip(batches.indices, batches.on(model.device, progress), strict=True):
            ids, mask = batch["input_ids"], batch["attention_mask"]
            states = model.model(ids, mask, use_cache=False).backbone_state.to(model.bottleneck.state_mean)
            if not states.isfinite().all():
                raise ValueError("The backbone's states are not finite, so no concept can be fitted on them.")
            learned = supervised_positions(states, mask, batch["labels"])
            following = ids.roll(-1, 1).to(states.device)
            for index, own, tokens, kept in zip(indices, states, following, learned, strict=True):
                texts[index] = Text(tokens[kept], counted := own[kept], counted)
    return [texts[index] for index in range(len(rows))]


@torch.no_grad()
def fit_concept(model: CBLLMForCausalLM, concept: int, having: list[Text], lacking: list[Text], seed: int) -> None:
    """Write one concept's weights. The model's first fit also fixes the standardization."""
    bottleneck, texts = model.bottleneck, [*having, *lacking]
    if not bottleneck.fitted:
        states = torch.cat([text.states for text in lacking])
        fix_standardization(bottleneck, states.mean(0), states.var(0, correction=0))
    joined = Text(*map(torch.cat, zip(*texts, strict=True)))
    has = torch.cat([torch.full_like(text.tokens, row < len(having)) for row, text in enumerate(texts)]).float()
    seen = torch.cat([torch.arange(len(text.tokens)) + 0.1 for text in texts])
    _fit_reader(bottleneck, concept, joined.states, has.cpu(), seen)
    _fit_push(model, concept, joined, has, torch.Generator().manual_seed(seed))


def _fit_reader(bottleneck: Any, concept: int, states: Tensor, has: Tensor, seen: Tensor) -> None:
    """A text's first tokens may not show its concept yet, so they count less."""
    weights = torch.where(has > 0, seen, seen.mean())
    weights = weights / torch.where(has > 0, weights @ has, weights @ (1 - has)) * len(has) / 2
    fitted = LogisticRegression(C=1 / READER_PENALTY, max_iter=300)
    fitted.fit(bottleneck.standardize(states).cpu().numpy(), has.numpy(), weights.numpy())
    bottleneck.reader.weight[concept].copy_(torch.from_numpy(fitted.coef_[0]))
    bottleneck.reader.bias[concept] = float(fitted.intercept_[0])


def _fit_push(model: CBLLMForCausalLM, concept: int, text: Text, has: Tensor, generator: torch.Generator) -> None:
    """Beside the push, a second one acts on all texts and is then dropped. It takes up what they have in common, such
    as their writer's habits, so that the first is left with the concept."""
    bottleneck, config = model.bottleneck, model.config.text_config
    vocabulary = _likely_tokens(model, text)
    head = model.lm_head.weight[vocabulary].to(text.states)
    bias = None if model.lm_head.bias is None else model.lm_head.bias[vocabulary].to(head)
    plain, own_tokens = F.linear(text.states, head, bias), torch.searchsorted(vocabulary, text.tokens)
    targets = rescale_like_backbone(F.linear(text.guides, head, bias), config).softmax(-1) * (1 - OWN_TOKEN_SHARE)
    targets[torch.arange(len(targets)), own_tokens] += OWN_TOKEN_SHARE
    head, standardized = (head - head.mean(0)) * bottleneck.state_std, bottleneck.standardize(text.states)

    size, width = bottleneck.push_in.shape[1:]
    push_in = (torch.randn(size, width, generator=generator) / STANDARD_NORM).to(head).requires_grad_()
    push_bias, push_out = (head.new_zeros(2, *shape, requires_grad=True) for shape in ((width,), (size, width)))
    # Adam moves every weight about as far, so this rate suits heads of any width and scale.
    rate = STEP_SIZE / float(rescale_like_backbone(head, config).abs().sum(1).mean())
    rates = ((push_in, 0.2 / STANDARD_NORM / width**0.5), (push_bias, rate), (push_out, rate / size**0.5))
    optimizer = torch.optim.Adam([{"params": [weight], "lr": each} for weight, each in rates])
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    with torch.enable_grad():
        for rows in torch.randint(len(has), (STEPS, STEP_TOKENS), generator=generator).to(head.device):
            own, shared = push_bias[:, None] + F.gelu(standardized[rows] @ push_in.T) @ push_out
            added = (shared + has[rows, None] * own) @ head.T
            logits = rescale_like_backbone(plain[rows] + added, config)
            (F.cross_entropy(logits, targets[rows]) + PUSH_COST * added.square().mean()).backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    bottleneck.push_in[concept], bottleneck.push_bias[concept] = push_in, push_bias[0]
    bottleneck.push_out[concept] = push_out[0]


def _likely_tokens(model: CBLLMForCausalLM, text: Text) -> Tensor:
    surveyed = text.guides[:: len(text.guides) // SURVEYED_PLACES + 1].to(model.lm_head.weight)
    chances = rescale_like_backbone(model.lm_head(surveyed).float(), model.config.text_config).softmax(-1).sum(0)
    return torch.cat([chances.topk(min(LIKELY_TOKENS, len(chances))).indices.to(text.tokens), text.tokens]).unique()
