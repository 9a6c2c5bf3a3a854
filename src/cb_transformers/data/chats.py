"""Conversations: reading them from a data set, and finding their replies among the tokens."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from datasets import Dataset
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from .columns import MAX_TEXT_CHARACTERS, fold, read_column, require_dataset

Messages = list[dict[str, Any]]

ROLES = ("system", "developer", "user", "assistant", "tool")


class Conversation(NamedTuple):
    """The replies to learn from are the assistant's messages from `start` on."""

    messages: Messages
    start: int = 0

    @property
    def reply_turns(self) -> list[int]:
        turns = enumerate(self.messages[self.start :], self.start)
        return [turn for turn, message in turns if message["role"] == "assistant" and message["content"].strip()]

    @property
    def replies(self) -> str:
        return "\n".join(self.messages[turn]["content"] for turn in self.reply_turns)


def chat_columns(columns: Sequence[str]) -> list[str]:
    """Those of `columns` that hold a conversation, if any do."""
    return next((names for names in (["messages"], ["prompt", "completion"]) if set(names) <= set(columns)), [])


def read_conversations(data: Dataset) -> list[Conversation]:
    require_dataset(data)
    columns, conversations = chat_columns(data.column_names), []
    for row, cells in enumerate(zip(*(read_column(data, column) for column in columns), strict=True)):
        try:
            conversations.append(as_conversation(*cells))
        except ValueError as error:
            raise ValueError(f"Row {row} of {' and '.join(map(repr, columns))}: {error}") from None
    return conversations


def as_conversation(*cells: Any) -> Conversation:
    """From a list of messages, or from a prompt and a completion, each of them a text or a list of messages."""
    if len(cells) == 1:
        conversation = Conversation(as_messages(cells[0]))
    else:
        prompt = as_messages(cells[0], "user")
        conversation = Conversation(prompt + as_messages(cells[1], "assistant"), len(prompt))
    if not conversation.reply_turns:
        raise ValueError("there is no reply to learn from: no message of the role 'assistant' has any text.")
    return conversation


def as_messages(cell: Any, role_of_a_text: str | None = None) -> Messages:
    if isinstance(cell, str) and role_of_a_text:
        return [{"role": role_of_a_text, "content": cell}]
    if not isinstance(cell, list | tuple) or not all(isinstance(message, Mapping) for message in cell):
        raise ValueError(f"expected a list of messages, each with a `role` and a `content`; got {cell!r:.80}.")
    messages = []
    for given in cell:
        # Arrow fills in None for the keys that only other rows have.
        message = {"content": ""} | {key.strip().lower(): value for key, value in given.items() if value is not None}
        if not (isinstance(message.get("role"), str) and isinstance(message["content"], str)):
            raise ValueError(f"a message needs a text under `role` and under `content`; got {given!r:.80}.")
        if len(message["content"]) > MAX_TEXT_CHARACTERS:
            raise ValueError(f"a message is longer than the limit of {MAX_TEXT_CHARACTERS:,} characters.")
        # A reply under another name, such as "bot", would silently not be learned.
        if (role := fold(message["role"])) not in ROLES:
            raise ValueError(f"the role {message['role']!r:.80} is none of {', '.join(ROLES)}.")
        messages.append(message | {"role": role})
    return messages


def encode_conversation(
    tokenizer: PreTrainedTokenizerBase, conversation: Conversation
) -> tuple[list[int], list[bool]]:
    """The tokens, and which of them belong to a reply or end one."""
    text = _render(tokenizer, conversation.messages)
    encoding = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ids, offsets, markers = encoding["input_ids"], encoding["offset_mapping"], tokenizer.added_tokens_decoder
    learned = [False] * len(ids)
    for turn in conversation.reply_turns:
        start, end = _reply_span(tokenizer, conversation.messages, turn, text)
        inside = [index for index, (left, right) in enumerate(offsets) if left < end and right > start]
        if not inside:
            raise ValueError("the tokenizer's chat template leaves out a reply.")
        # Some templates put a space before the token that ends a turn.
        after = range(inside[-1] + 1, min(inside[-1] + 3, len(ids)))
        last = next((index for index in after if ids[index] in markers), inside[-1])
        learned[inside[0] : last + 1] = [True] * (last + 1 - inside[0])
    return ids, learned


def encode_prompt(tokenizer: PreTrainedTokenizerBase, messages: Messages) -> list[int]:
    """The tokens up to where the next reply starts."""
    return tokenizer(_render(tokenizer, messages, reply_follows=True), add_special_tokens=False)["input_ids"]


def _reply_span(tokenizer: PreTrainedTokenizerBase, messages: Messages, turn: int, text: str) -> tuple[int, int]:
    """Where `text` changes when the reply does. Few templates mark their replies, and some rewrite earlier turns."""
    other = _render(tokenizer, [*messages[:turn], messages[turn] | {"content": "\0"}, *messages[turn + 1 :]])
    return _shared_length(text, other), len(text) - _shared_length(text[::-1], other[::-1])


def _shared_length(first: str, second: str) -> int:
    return next((place for place, pair in enumerate(zip_longest(first, second)) if pair[0] != pair[1]), len(first))


def _render(tokenizer: PreTrainedTokenizerBase, messages: Messages, reply_follows: bool = False) -> str:
    if tokenizer.chat_template is None:
        raise ValueError(
            "the tokenizer has no chat template. Use a chat model as the backbone, set `tokenizer.chat_template`, or "
            "use plain texts."
        )
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=reply_follows)
    except TemplateError as error:
        raise ValueError(f"the tokenizer's chat template refused the messages: {error}") from error
