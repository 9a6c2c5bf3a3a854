"""A language model's concepts along a text, and how much each pushed each token."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..data.chats import Conversation, as_conversation, encode_conversation
from ..data.tokens import plain_tokens, token_limit
from ..modeling.bottleneck import Intervention, apply_rule, or_set
from ..modeling.language_bottlenecks import SplittingBottleneck
from ..pretrained import CBLLMForCausalLM
from ..pretrained.backbones import evaluating
from .decisions import UNSUPERVISED
from .pages import Block, Grid, Heading, Marked, Paragraph, Showable, shortened
from .streaming import BROKEN, PieceDecoder, Prompt, prompt_tokens, visible

SHOWN_TOKENS = 10
# On which a frozen backbone is tried, to see what each concept favors.
PLAIN_TEXT = "Here is what I think. It is the one that we saw, and there are some more of them in a very"
LEGEND = (
    "“read” marks where the model finds a concept in the text so far. “pushed” marks the tokens that the concept made "
    "likelier, and on a page in orange those that it made less likely. “most” lists what it added to their logits."
)


@dataclass
class Token:
    """
    Args:
        text: Where several tokens make up a character, the last of them has it, and the others have "".
        concepts: What the model reads of the text up to and including this token.
        pushes: What each concept, as it stood at the token before, added to this token's logit, beyond what it added
            to the mean logit of the vocabulary. In the frozen recipe, what the intervention on it added.
    """

    text: str
    id: int
    concepts: dict[str, float]
    pushes: dict[str, float]


@dataclass(repr=False)
class TokenExplanation(Showable):
    """
    Args:
        concepts: The reading of the whole text, for the concepts that are shown.
        intervened: The concepts that were turned on or off, or set to a number.
        settings: For each of those, "on", "off" or the number.
    """

    concepts: dict[str, float]
    tokens: list[Token]
    truncated: bool
    intervened: list[str] | None = None
    removed: list[str] | None = None
    warning: str | None = None
    settings: dict[str, str | float] | None = None

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}

    def blocks(self) -> list[Block]:
        blocks: list[Block] = [Paragraph(self.warning, warning=True)] if self.warning else []
        pieces = list(self._pieces())
        scale = max((abs(push) for piece in pieces for push in piece.pushes.values()), default=0) or 1
        for name, score in self.concepts.items():
            read = Marked([(piece.text, min(1, piece.concepts[name])) for piece in pieces])
            pushed = Marked([(piece.text, piece.pushes[name] / scale) for piece in pieces])
            most = sorted((p for p in pieces if p.pushes[name] > 0), key=lambda piece: -piece.pushes[name])[:5]
            listed = ", ".join(f"{visible(piece.text)} {piece.pushes[name]:+.2f}" for piece in most)
            rows: list[Any] = [["read", read], ["pushed", pushed], ["most", listed]]
            blocks.append(Heading(f"{name} ({self._setting(name)}read as {score:.2f})"))
            blocks.append(Grid(["", ""], rows if listed else rows[:1]))
        if self.concepts:
            blocks.append(Paragraph(LEGEND))
        if self.removed:
            blocks.append(Paragraph(f"Removed: {', '.join(self.removed)}."))
        return blocks + [Paragraph("The end of the text was not read.")] * self.truncated

    def _setting(self, name: str) -> str:
        if (value := (self.settings or {}).get(name)) is None:
            return ""
        return f"you turned it {value}; " if isinstance(value, str) else f"you set it to {value:.3g}; "

    def blocks_in_a_list(self) -> list[Block]:
        return [Heading(shortened("".join(token.text for token in self.tokens).strip(), 80)), *self.blocks()]

    def _pieces(self) -> Iterator[Token]:
        """The tokens, with those of one character as one that has all their pushes."""
        parts: list[Token] = []
        for token in self.tokens:
            parts.append(token)
            if token.text:
                yield replace(token, pushes={name: sum(part.pushes[name] for part in parts) for name in token.pushes})
                parts = []


def explain_tokens(
    model: CBLLMForCausalLM,
    tokenizer: PreTrainedTokenizerBase,
    ids: list[int],
    start: int,
    rule: Tensor,
    top: int | None,
) -> TokenExplanation:
    """Explain `ids` from `start` on. The concepts shown are all that `rule` sets, and up to `top` those read most."""
    limit, names = token_limit(model, tokenizer), model.config.concept_names
    truncated, ids = len(ids) > limit, ids[:limit]
    if not 0 < start < len(ids):
        raise ValueError(f"There is no token to explain after the prompt, within the {limit:,} that the model reads.")
    with evaluating(model):
        tokens = torch.tensor([ids], device=model.device)
        out = model.model(tokens, attention_mask=torch.ones_like(tokens), use_cache=False)
        whole = model.bottleneck.read_text(out.concept_logits[:, start:], torch.ones_like(tokens[:, start:]))[0]
        before, head = slice(start - 1, -1), centered_head(model, ids[start:])
        if isinstance(model.bottleneck, SplittingBottleneck):
            weights = model.bottleneck.token_weights_at(out.backbone_state[0, before], head)
            pushes = apply_rule(out.predicted_concepts, rule)[0, before] * weights
        else:
            pushes = _measured_pushes(model, tokens, rule, before, head)
    settings = _settings(model, rule[0])
    ranked = whole.argsort(descending=True, stable=True).tolist()
    shown = sorted(ranked, key=lambda index: names[index] not in settings)[
        : top if top is None else max(top, len(settings))
    ]

    def by_name(values: Tensor) -> dict[str, float]:
        return dict(zip((names[index] for index in shown), values[shown].tolist(), strict=True))

    decoder = PieceDecoder(tokenizer, ids[:start], skip_special_tokens=False)
    texts = list(map(decoder.step, ids[start:]))
    texts[-1] = texts[-1] or decoder.pending_text() or BROKEN
    return TokenExplanation(
        concepts=by_name(whole),
        tokens=[
            Token(text, token, by_name(read), by_name(push))
            for text, token, read, push in zip(
                texts, ids[start:], out.predicted_concepts[0, start:], pushes, strict=True
            )
        ],
        truncated=truncated,
        intervened=list(settings) or None,
        settings=settings or None,
        removed=model.removed_concepts or None,
        warning=None if model.config.concepts_supervised else UNSUPERVISED,
    )


def _measured_pushes(model: CBLLMForCausalLM, tokens: Tensor, rule: Tensor, places: slice, head: Tensor) -> Tensor:
    """`(places, concepts)`: the logits with the intervention on a concept, less those without it."""
    pushes = head.new_zeros(len(head), model.config.num_concepts)
    if concepts := or_set(torch.tensor(False), rule)[0].nonzero()[:, 0].tolist():
        steered, untouched = _head_input(model, tokens, rule), model.encode_intervention(None)
        for concept in concepts:
            without = rule.clone()
            without[..., concept] = untouched[..., concept]
            pushes[:, concept] = ((steered - _head_input(model, tokens, without))[places] * head).sum(1)
    return pushes


def _head_input(model: CBLLMForCausalLM, tokens: Tensor, rule: Tensor | None) -> Tensor:
    out = model.model(tokens, torch.ones_like(tokens), use_cache=False, intervene=rule)
    return out.last_hidden_state[0].to(model.bottleneck.kept)


def _settings(model: CBLLMForCausalLM, rule: Tensor) -> dict[str, str | float]:
    """What one row's `(2, concepts)` rule stands for, without the rivals that "on" sets to 0."""
    is_on, is_off = ((rule == switch).all(0) for switch in model.bottleneck.switches())
    is_zero = (rule == 0).all(0)
    is_set = (rule[1] != 1) & ~(is_zero & model.bottleneck.exclusive & is_on.any())
    return {
        model.config.concept_names[index]: "on" if is_on[index] else "off" if is_off[index] else rule[0, index].item()
        for index in is_set.nonzero()[:, 0].tolist()
    }


@torch.no_grad()
def centered_head(model: CBLLMForCausalLM, tokens: list[int] | slice) -> Tensor:
    """These rows of the head, less its mean over the vocabulary, which moves no probability."""
    with align_module_device(model.lm_head):  # `device_map` may have put it on disk
        head = model.lm_head.weight
    return (head[tokens] - head.mean(0, dtype=torch.float32)).to(model.bottleneck.kept)


def explain_generated(
    model: CBLLMForCausalLM,
    tokenizer: Any,
    rows: Sequence[Any],
    prompt: Prompt | None,
    intervene: Intervention | None,
    top: int | None,
    keywords: dict[str, Any],
) -> Iterator[TokenExplanation]:
    rule = model.encode_intervention(intervene, len(rows))
    opening = prompt_tokens(model, tokenizer, prompt or "", **keywords)
    for index, row in enumerate(rows):
        if isinstance(row, str):
            ids, start = opening + plain_tokens(tokenizer, row), len(opening)
        elif isinstance(row, list) and all(isinstance(token, int) for token in row):
            ids = _without_padding(row, tokenizer)
            # `generate` may have been given the prompt as the tokenizer alone encodes it.
            openings = [opening, tokenizer(prompt)["input_ids"]] if prompt and isinstance(prompt, str) else [opening]
            start = next((len(each) for each in openings if ids[: len(each)] == each), 0 if prompt else 1)
            if prompt and not start:
                raise ValueError(f"The tokens in row {index} of `inputs` do not start with those of `prompt`.")
        else:
            ids, start = _conversation_tokens(tokenizer, row, index, keywords)
            if prompt:
                raise ValueError("`prompt` does not apply to a conversation, which holds its own.")
        yield explain_tokens(model, tokenizer, ids, start, rule[index : index + 1], top)


def _conversation_tokens(tokenizer: Any, row: Any, index: int, keywords: dict[str, Any]) -> tuple[list[int], int]:
    """And where the first reply starts."""
    try:
        chat = row if isinstance(row, Conversation) else as_conversation(row)
        ids, learned = encode_conversation(tokenizer, chat._replace(keywords={**chat.keywords, **keywords}))
    except ValueError as error:
        raise ValueError(f"Row {index} of `inputs`, read as a conversation: {error}") from error
    return ids, learned.index(True) if any(learned) else len(ids)


def _without_padding(ids: list[int], tokenizer: Any) -> list[int]:
    """The padding token is often the start token or the end token too, and then one of it stays."""
    padding = tokenizer.pad_token_id
    text = [place for place, token in enumerate(ids) if token != padding] or [0]
    before = padding == tokenizer.bos_token_id and tokenizer("")["input_ids"] == [padding]
    return ids[max(0, text[0] - before) : text[-1] + 1 + (padding == tokenizer.eos_token_id)]


def top_tokens(model: CBLLMForCausalLM, tokenizer: Any) -> dict[str, list[str]]:
    head = centered_head(model, slice(len(tokenizer)))
    if isinstance(model.bottleneck, SplittingBottleneck):
        weights = model.bottleneck.token_weights(head)
    else:
        tokens = torch.tensor([tokenizer(PLAIN_TEXT)["input_ids"]], device=model.device)
        raised = model.encode_intervention(None).repeat(model.config.num_concepts, 1, 1)
        raised[:, 0].fill_diagonal_(1)
        with evaluating(model):
            plain, *pushed = (_head_input(model, tokens, rule).mean(0) for rule in (None, *raised.split(1)))
        weights = head @ (torch.stack(pushed) - plain).T
    weights[[token for token in tokenizer.all_special_ids if token < len(weights)]] = -torch.inf
    best = weights.topk(min(3 * SHOWN_TOKENS, len(weights)), dim=0).indices.T.tolist()
    return {
        name: list(dict.fromkeys(_token_name(tokenizer, token) for token in tokens))[:SHOWN_TOKENS]
        for name, tokens in zip(model.config.concept_names, best, strict=True)
        if name not in model.removed_concepts
    }


def _token_name(tokenizer: Any, token: int) -> str:
    """Its text; or for a part of a character, which has none, its name in the vocabulary."""
    text = tokenizer.decode([token])
    return visible(text if text and BROKEN not in text else tokenizer.convert_ids_to_tokens(token))
