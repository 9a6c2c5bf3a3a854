"""The rows of a language model: texts or conversations as tokens, in windows that it can read."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from datasets import Dataset
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase
from transformers.utils import logging

from ..modeling.modeling_cbllm_causal_lm import CBLLMCausalLMConfig
from .chats import Conversation, chat_columns, conversations_in, encode_conversation, read_conversations, select_chats
from .columns import read_labels, read_texts, require_dataset
from .rows import TOKEN_COLUMNS, column_tensor
from .tokens import opening_tokens, plain_tokens, with_start

logger = logging.get_logger(f"transformers.{__name__}")


IGNORED = -100

ROUNDING = 0.02


def language_rows(
    data: Dataset, tokenizer: PreTrainedTokenizerBase, text_column: str, max_length: int, *, split: bool
) -> tuple[Dataset, NDArray[np.int64]]:
    """Rows of `input_ids`, with `labels` where only replies count; and the row of `data` that each comes from.

    A text that is too long becomes several rows if `split`, and is cut otherwise. `input_ids` are taken as they are.
    """
    require_dataset(data)
    data = data.with_format(None)
    if "input_ids" in data.column_names:
        names = [name for name in (*TOKEN_COLUMNS, "labels") if name in data.column_names]
        return data.select_columns(names), np.arange(len(data))
    columns = chat_columns(data.column_names)
    if columns:
        read_conversations(data)
    else:
        read_texts(data, text_column)
    source = select_chats(data) if columns else data.select_columns(text_column)
    features = source.features
    are_texts = all("string" in getattr(features[name], "dtype", "") for name in columns)
    joined = are_texts and tokenizer.chat_template is None

    def encode(batch: dict[str, list[Any]], numbers: list[int]) -> dict[str, list[Any]]:
        rows: dict[str, list[Any]] = defaultdict(list)
        if columns:
            encoded = _encode_chats(conversations_in(batch, features), numbers, tokenizer, joined)
        else:
            encoded = _encode_texts(batch[text_column], tokenizer)
        for number, (ids, learned) in zip(numbers, encoded, strict=True):
            windows = token_windows(learned, max_length, ends_text=ids[-1:] == [tokenizer.eos_token_id])
            if not windows:
                raise ValueError(f"Row {number} has no tokens to learn from.")
            for window in windows if split else windows[:1]:
                rows["input_ids"].append([ids[0], *(ids[place] for place, _ in window)])
                if columns:
                    rows["labels"].append([IGNORED, *(ids[place] if new else IGNORED for place, new in window)])
                rows["row"].append(number)
                rows["cut"].append(len(windows) > 1 and not split)
        return rows

    rows = source.map(encode, with_indices=True, batched=True, remove_columns=source.column_names, desc="Tokenizing")
    if cut := int(column_tensor(rows, "cut").sum()):
        logger.warning(f"{cut} of {len(data)} texts were cut after {max_length} tokens. The rest of them is not read.")
    return rows.remove_columns(["row", "cut"]), column_tensor(rows, "row").numpy()


def _encode_texts(texts: list[str], tokenizer: PreTrainedTokenizerBase) -> Iterator[tuple[list[int], list[bool]]]:
    end = tokenizer.eos_token_id
    for ids in tokenizer(texts, return_attention_mask=False, verbose=False)["input_ids"]:
        ids = with_start(ids, tokenizer.bos_token_id)
        if end is not None and (len(ids) < 2 or ids[-1] != end):  # so that the model learns to stop
            ids = [*ids, end]
        yield ids, [True] * len(ids)


def _encode_chats(
    conversations: Iterable[Conversation], numbers: list[int], tokenizer: PreTrainedTokenizerBase, joined: bool
) -> Iterator[tuple[list[int], list[bool]]]:
    """If `joined`, a completion follows its prompt with no template."""
    for number, conversation in zip(numbers, conversations, strict=True):
        if joined and not conversation.keywords:
            start = opening_tokens(tokenizer, conversation.messages[0]["content"], tokenizer.bos_token_id)
            rest = plain_tokens(tokenizer, conversation.replies)
            rest += [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
            yield start + rest, [False] * len(start) + [True] * len(rest)
            continue
        try:
            yield encode_conversation(tokenizer, conversation)
        except ValueError as error:
            raise ValueError(f"Cannot encode the conversation in row {number}: {error}") from error


def token_windows(learned: Sequence[bool], size: int, ends_text: bool) -> list[list[tuple[int, bool]]]:
    """Cover the `learned` tokens, each of them once. A window lists places, and whether each is learned there.

    Every window is to follow the text's first token, so it has `size - 1` places at most. One that starts in a reply
    gives up to half of them to the prompt before it. A lone end token is worth no window.
    """
    windows: list[list[tuple[int, bool]]] = []
    due, done = np.flatnonzero(learned), 1
    while (index := np.searchsorted(due, done)) < len(due):
        if windows and ends_text and due[index] == len(learned) - 1:
            break
        fits = due[-1] - done < size - 1
        start = done if fits else max(done, min(due[index] - (size - 1) // 2, due[-1] + 2 - size))
        done = min(start + size - 1, due[-1] + 1)
        windows.append([(place, learned[place]) for place in range(start, done)])
    return windows


def with_named_concepts(
    config: CBLLMCausalLMConfig, data: Dataset, column: str, labels: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Let the label column, where it is there and filled, overrule the other concept `labels`."""
    if column in data.column_names:
        named = read_labels(data, column, config.concept_names)
        labels = np.where(np.isnan(named), labels, named)
    totals = np.nansum(labels, 1)
    if config.exclusive and (independent := (totals > 0) & (abs(totals - 1) > ROUNDING)).any():
        row = independent.argmax()
        raise ValueError(
            f"Row {row} has concept labels that add up to {totals[row]:.3g}, but this model's concepts exclude each "
            "other, so they must add up to 1. For concepts that are independent, build it with `exclusive=False`."
        )
    return labels
