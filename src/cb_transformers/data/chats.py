"""Conversations: reading them from a data set, and making a prompt of them."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple

from datasets import Dataset, Features
from jinja2 import Environment, TemplateError, meta
from transformers import PreTrainedTokenizerBase

from .columns import MAX_TEXT_CHARACTERS, fold, is_empty, require_dataset
from .tokens import require_unicode

Messages = list[dict[str, Any]]

ROLES = ("system", "developer", "user", "assistant", "tool")
# Beside a conversation, these columns go to the chat template.
TEMPLATE_COLUMNS = ("tools", "chat_template_kwargs")
REASONING = ("reasoning_content", "thinking", "reasoning")
GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")


class Conversation(NamedTuple):
    """
    Args:
        start: Where the completion starts, after a prompt. The replies are the assistant's messages from there on.
        keywords: For the chat template, `tools` among them.
    """

    messages: Messages
    start: int = 0
    keywords: Mapping[str, Any] = {}

    @property
    def reply_turns(self) -> list[int]:
        turns = enumerate(self.messages[self.start :], self.start)
        return [turn for turn, message in turns if message["role"] == "assistant" and _said(message).strip()]

    @property
    def replies(self) -> str:
        return "\n".join(_said(self.messages[turn]) for turn in self.reply_turns)


def _said(message: dict[str, Any]) -> str:
    """A reply's text and its tool calls; or its reasoning, if that is all."""
    calls = [json.dumps(call.get("function", call), ensure_ascii=False) for call in message.get("tool_calls", ())]
    reasoning = next((str(message[key]) for key in REASONING if key in message), "")
    return "\n".join(filter(None, [message["content"], *calls])) or reasoning


def chat_columns(columns: Sequence[str]) -> list[str]:
    """Those of `columns` that hold a conversation, if any do."""
    return next((names for names in (["messages"], ["prompt", "completion"]) if set(names) <= set(columns)), [])


def select_chats(data: Dataset) -> Dataset:
    """The columns that `conversations_in` reads."""
    names = [*chat_columns(data.column_names), *(name for name in TEMPLATE_COLUMNS if name in data.column_names)]
    return data.with_format(None).select_columns(names)


def read_conversations(data: Dataset) -> list[Conversation]:
    require_dataset(data)
    return list(conversations_in(select_chats(data)[:], data.features))


def conversations_in(batch: Mapping[str, list[Any]], features: Features) -> Iterator[Conversation]:
    columns = chat_columns(list(batch))
    for row, values in enumerate(zip(*batch.values(), strict=True)):
        cells = {name: as_written(value, features[name]) for name, value in zip(batch, values, strict=True)}
        # A column of numbers holds the labels of a concept that is called "tools".
        settings = {name: cells.get(name) for name in TEMPLATE_COLUMNS if not isinstance(cells.get(name), Real)}
        try:
            yield as_conversation(*(cells[name] for name in columns), **settings)
        except ValueError as error:
            raise ValueError(f"Row {row} of {' and '.join(map(repr, columns))}: {error}") from None


def as_written(value: Any, feature: Any) -> Any:
    """Without the None that Arrow fills in for the keys that only other rows have. A None in JSON is meant."""
    if isinstance(feature, dict) and value is not None:
        return {key: as_written(each, feature[key]) for key, each in value.items() if each is not None}
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [as_written(each, feature.feature) for each in value]
    return value


def as_conversation(*cells: Any, tools: Any = None, chat_template_kwargs: Any = None) -> Conversation:
    """From a list of messages, or from a prompt and a completion, each of them a text or a list of messages.

    `tools` and `chat_template_kwargs` may be JSON text.
    """
    keywords = _parsed(chat_template_kwargs, "chat_template_kwargs", dict)
    if listed := _parsed(tools, "tools", list):  # for an empty list, Llama's template would still speak of tools
        keywords = {"tools": listed} | keywords
    prompt = as_messages(cells[0], "user") if len(cells) > 1 else []
    rest = as_messages(cells[-1], "assistant" if len(cells) > 1 else None)
    conversation = Conversation(prompt + rest, len(prompt), keywords)
    if not conversation.reply_turns:
        raise ValueError("there is no reply to learn from: no message of the role 'assistant' has a text or a call.")
    return conversation


def _parsed(cell: Any, name: str, kind: type) -> Any:
    try:
        value = None if is_empty(cell) else json.loads(cell) if isinstance(cell, str) else cell
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"`{name}` is not JSON: {error}") from error
    if value is not None and not isinstance(value, kind):
        raise ValueError(f"`{name}` must be a {kind.__name__}, or the JSON text of one; got {cell!r:.80}.")
    return value or kind()


def as_messages(cell: Any, role_of_a_text: str | None = None) -> Messages:
    if isinstance(cell, str) and role_of_a_text:
        return [{"role": role_of_a_text, "content": cell}]
    if not _holds_mappings(cell):
        raise ValueError(f"expected a list of messages, each with a `role` and a `content`; got {cell!r:.80}.")
    return list(map(_as_message, cell))


def _holds_mappings(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(each, Mapping) for each in value)


def _as_message(given: Mapping[str, Any]) -> dict[str, Any]:
    message = {key.strip().lower(): value for key, value in given.items() if value is not None}
    role, content = message.get("role"), message.get("content", "")
    # Most templates would skip a list of parts, or print its brackets.
    if _holds_mappings(content) and all(part.get("type") == "text" and "text" in part for part in content):
        content = "".join(str(part["text"]) for part in content)
    if not isinstance(role, str) or not (isinstance(content, str) or fold(role) == "tool"):
        raise ValueError(f"a message needs a text under `role`, and nothing but text as `content`; got {given!r:.80}.")
    if len(str(content)) > MAX_TEXT_CHARACTERS:
        raise ValueError(f"a message is longer than the limit of {MAX_TEXT_CHARACTERS:,} characters.")
    # A reply under another name, such as "bot", would silently not be learned.
    if fold(role) not in ROLES:
        raise ValueError(f"the role {role!r:.80} is none of {', '.join(ROLES)}.")
    if not _holds_mappings(calls := _parsed(message.pop("tool_calls", None), "tool_calls", list)):
        raise ValueError(f"each of `tool_calls` must be a mapping; got {calls!r:.80}.")
    # Some templates take any message that has the key for a call.
    return message | {"role": fold(role), "content": content} | ({"tool_calls": calls} if calls else {})


def encode_prompt(tokenizer: PreTrainedTokenizerBase, messages: Messages, **keywords: Any) -> list[int]:
    """The tokens up to where the next reply starts."""
    render(tokenizer, messages, add_generation_prompt=True, **keywords)  # for its errors
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, **keywords)["input_ids"]


def render(tokenizer: PreTrainedTokenizerBase, messages: Messages, **keywords: Any) -> str:
    if tokenizer.chat_template is None:
        raise ValueError(
            "the tokenizer has no chat template. Use a chat model as the backbone, set `tokenizer.chat_template`, or "
            "use plain texts."
        )
    try:
        return require_unicode(tokenizer.apply_chat_template(messages, tokenize=False, **keywords))
    except (TemplateError, TypeError) as error:
        raise ValueError(f"the tokenizer's chat template refused the messages: {error}") from error


def template_keywords(tokenizer: PreTrainedTokenizerBase, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `keywords` that the chat template reads."""
    if tokenizer.chat_template is None or not keywords:
        return {}
    read = _variables(tokenizer.get_chat_template(tools=keywords.get("tools")))
    return {name: value for name, value in keywords.items() if name in read}


@lru_cache
def _variables(template: str) -> set[str]:
    parsed = Environment(extensions=["jinja2.ext.loopcontrols"]).parse(GENERATION_TAG.sub("", template))
    return meta.find_undeclared_variables(parsed)
