"""A model's tokenizer, how many tokens it can read, and turning texts into them."""

import threading
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any

from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..pretrained.sharing import ConceptModel

LONGEST = 2**31 - 1
# The length at which the default backbone embeds sentences.
DEFAULT_MAX_LENGTH = 256
# A fast tokenizer stores a call's `max_length` on itself, where another thread's call would read it.
TRUNCATING = threading.Lock()


def token_limit(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> int:
    """The longest input that both the tokenizer and the model's positions allow."""
    # The tokenizer saved with a trained classifier holds the length it was trained at, which is no limit.
    is_trained = getattr(model.config, "saves_trained_length", False) and model.config.max_seq_length
    allowed = LONGEST if is_trained else min(tokenizer.model_max_length, LONGEST)
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if not positions or positions < 0:
        return allowed
    words = model.get_input_embeddings()
    for module in model.modules():
        is_position_table = (
            isinstance(module, nn.Embedding) and module is not words and module.num_embeddings == positions
        )
        if is_position_table and module.padding_idx is not None:
            # Such a table, as in RoBERTa, numbers the first token one past its padding row.
            return min(allowed, positions - module.padding_idx - 1)
    return min(allowed, positions)


def choose_tokenizer(model: ConceptModel, processing_class: PreTrainedTokenizerBase | None) -> PreTrainedTokenizerBase:
    tokenizer = model.processing_class if processing_class is None else processing_class
    if tokenizer is None:
        raise ValueError("The model came without a tokenizer. Pass one as `processing_class`.")
    return tokenizer


def choose_max_length(model: ConceptModel, tokenizer: PreTrainedTokenizerBase, requested: int | None = None) -> int:
    limit = token_limit(model, tokenizer)
    if requested is not None and requested > limit:
        raise ValueError(f"`max_length` is {requested}, but the backbone reads at most {limit} tokens.")
    if requested is not None and requested <= tokenizer.num_special_tokens_to_add():
        raise ValueError(f"`max_length` is {requested}, which leaves no room beside the special tokens.")
    return requested or model.config.max_seq_length or min(limit, DEFAULT_MAX_LENGTH)


def encode_texts(
    tokenizer: PreTrainedTokenizerBase, texts: Sequence[str], max_length: int
) -> tuple[list[list[int]], list[bool]]:
    """Each text's tokens, and whether it had to be cut."""

    def encode(texts: Sequence[str], length: int) -> list[list[int]]:
        settings = {"truncation": True, "max_length": length, "return_attention_mask": False, "verbose": False}
        with TRUNCATING:
            return tokenizer(list(texts), **settings)["input_ids"]

    rows = encode(list(map(require_unicode, texts)), max_length + 1)
    cut = [len(ids) > max_length for ids in rows]
    return [
        encode([text], max_length)[0] if too_long else ids
        for text, ids, too_long in zip(texts, rows, cut, strict=True)
    ], cut


def special_frame(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """How many special tokens the tokenizer puts before a text, and how many after."""
    with TRUNCATING:
        special = tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"]
    return [special.index(0), special[::-1].index(0)]


def require_unicode(text: str) -> str:
    """Python keeps bytes that are not UTF-8 as lone surrogates, on which a tokenizer fails without saying why."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = text[max(0, error.start - 20) : error.start + 20]
        raise ValueError(f"A text is not UTF-8: it has {text[error.start]!r} in {near!r}.") from None
    return text


def plain_tokens(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """Without special tokens around them."""
    with TRUNCATING:
        return tokenizer(require_unicode(text), add_special_tokens=False, verbose=False)["input_ids"]


def with_start(ids: list[int], start: int | None) -> list[int]:
    """A tokenizer written in Python, or a fresh copy of the backbone's, may not add the start token."""
    return ids if start is None or ids[:1] == [start] else [start, *ids]


def opening_tokens(tokenizer: PreTrainedTokenizerBase, text: str, start: int | None) -> list[int]:
    """The tokens of a text that goes on, so without those that the tokenizer ends a text with."""
    ids = tokenizer(require_unicode(text), verbose=False)["input_ids"]
    return with_start(ids[: len(ids) - special_frame(tokenizer)[1]], start)


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (one, other) in pairs if one != other), min(len(first), len(second)))


def covering_tokens(
    tokenizer: PreTrainedTokenizerBase, text: str, spans: Iterable[tuple[int, int]]
) -> Iterator[range]:
    """For each span of characters, the places among the `plain_tokens` of those that overlap it."""
    if tokenizer.is_fast:
        with TRUNCATING:
            encoding = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        offsets = encoding["offset_mapping"]
        for start, end in spans:
            yield range(bisect_right(offsets, start, key=itemgetter(1)), bisect_left(offsets, end, key=itemgetter(0)))
        return
    # A tokenizer written in Python gives no offsets. The tokens of the text up to a place tell them.
    ids = plain_tokens(tokenizer, text)
    for start, end in spans:
        through = plain_tokens(tokenizer, text[:end])
        last = min(shared_length(ids, through) + 1, len(through), len(ids))
        yield range(shared_length(ids, plain_tokens(tokenizer, text[:start])), last)


def placed_tokens(
    tokenizer: PreTrainedTokenizerBase, text: str, spans: Sequence[tuple[int, int]], length: int
) -> list[range]:
    """For each span, the places of its tokens among the `length` that `encode_texts` gave. Those cut off are none."""
    if not spans:
        return []
    before, after = special_frame(tokenizer)
    shift = before
    if tokenizer.truncation_side == "left":
        shift = length - after - len(plain_tokens(tokenizer, text))
    return [
        range(max(before, tokens.start + shift), min(length - after, tokens.stop + shift))
        for tokens in covering_tokens(tokenizer, text, spans)
    ]
