"""Conversations: reading them from a data set, and finding the tokens that TRL's `SFTTrainer` would learn."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from numbers import Real
from typing import Any, NamedTuple

from datasets import Dataset, Features
from jinja2 import Environment, TemplateError, meta
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import render_jinja_template
from trl.chat_template_utils import get_training_chat_template

from ..text import fold
from .columns import MAX_TEXT_CHARACTERS, is_empty, require_dataset
from .tokens import covering_tokens, plain_tokens, require_unicode, shared_length

Messages = list[dict[str, Any]]

ROLES = ("system", "developer", "user", "assistant", "tool")
# Beside a conversation, these columns go to the chat template.
TEMPLATE_COLUMNS = ("tools", "chat_template_kwargs")
REASONING = ("reasoning_content", "thinking", "reasoning")
GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")

UNMARKED = "its replies cannot be told apart, unless the chat template marks them with `{% generation %}`."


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


def encode_conversation(
    tokenizer: PreTrainedTokenizerBase, conversation: Conversation
) -> tuple[list[int], list[bool]]:
    """The tokens, and which of them are learned: all that follows a prompt, or else each reply with its end."""
    messages, keywords = conversation.messages, dict(conversation.keywords)
    if not conversation.start and tokenizer.chat_template is not None:
        # TRL's copy of a known template marks the replies, and keeps the reasoning of earlier ones.
        with suppress(ValueError):
            keywords["chat_template"] = get_training_chat_template(tokenizer, require_prefix_preservation=False)
    written: Callable[..., str] = partial(render, tokenizer, **keywords)
    text = written(messages)
    if lost := next(_left_out(tokenizer, conversation, written, text), None):
        raise ValueError(
            f"the tokenizer's chat template leaves out {lost}. Set another `tokenizer.chat_template`, or take that "
            "out of the data."
        )

    if conversation.start:
        ids = tokenizer.apply_chat_template(messages, **keywords)["input_ids"]
        first = shared_length(ids, encode_prompt(tokenizer, messages[: conversation.start], **keywords))
        return ids, [place >= first for place in range(len(ids))]
    template = tokenizer.get_chat_template(keywords.get("chat_template"), keywords.get("tools"))
    if GENERATION_TAG.search(template):
        # `apply_chat_template` gives its mask with no tokenizer that is written in Python.
        settings = tokenizer.special_tokens_map | keywords | {"chat_template": template}
        _, [spans] = render_jinja_template([messages], return_assistant_tokens_mask=True, **settings)
    else:
        spans = [_reply_span(tokenizer, written, messages, turn, text) for turn in conversation.reply_turns]
    ids, learned = plain_tokens(tokenizer, text), set[int]().union(*covering_tokens(tokenizer, text, spans))
    return ids, [place in learned for place in range(len(ids))]


def _left_out(
    tokenizer: PreTrainedTokenizerBase, conversation: Conversation, written: Callable[..., str], text: str
) -> Iterator[str]:
    """What the conversation has, and `text` does not depend on."""
    messages, turns = conversation.messages, conversation.reply_turns
    read = template_keywords(tokenizer, conversation.keywords)
    yield from (f"`{name}`" for name, value in conversation.keywords.items() if value and name not in read)
    # Templates mean to drop the reasoning of earlier replies, and some the text beside a call.
    for name, keys, places in (
        ("the tool calls", ["tool_calls"], range(len(messages))),
        ("the last reply's reasoning", REASONING, turns[-1:]),
        ("the replies", ["content"], [turn for turn in turns if "tool_calls" not in messages[turn]]),
    ):
        if any(messages[place].get(key) for place in places for key in keys):
            other = list(messages)
            for place in places:
                other[place] = {"content": "\0"} | {key: each for key, each in other[place].items() if key not in keys}
            with suppress(ValueError):  # a template that misses them reads them
                if written(other) == text:
                    yield name


def _reply_span(
    tokenizer: PreTrainedTokenizerBase, written: Callable[..., str], messages: Messages, turn: int, text: str
) -> tuple[int, int]:
    """Where a reply is in `text`, without marks: from the end of its prompt to the end of the conversation so far.

    If the template writes either of those in another way, it is where `text` changes when the reply does.
    """

    def changed(place: int, message: dict[str, Any]) -> str:
        try:
            return written([*messages[:place], message | {"content": "\0"}, *messages[place + 1 :]])
        except ValueError as error:
            raise ValueError(UNMARKED) from error

    reply = {"role": "assistant"}
    prompt = written(messages[:turn], add_generation_prompt=True) if turn else None
    start = len(prompt) if prompt and text.startswith(prompt) else shared_length(text, changed(turn, reply))
    if text.startswith(so_far := written(messages[: turn + 1])):
        return start, len(so_far)
    end = len(text) - shared_length(text[::-1], changed(turn, reply)[::-1])
    # Gemma 4's writes a tool's result inside the reply.
    if turn + 1 < len(messages) and shared_length(text, changed(turn + 1, messages[turn + 1])) < end:
        raise ValueError(UNMARKED)
    rest = text[end:].lstrip()  # some templates put a space before the token that ends a turn
    closing = [len(token) for token in tokenizer.get_added_vocab() if rest.startswith(token)]
    return start, len(text) - len(rest) + max(closing) if closing else end


def end_of_turn(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """The special token with which the chat template closes a reply."""
    chat = Conversation([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}])
    ids, learned = encode_conversation(tokenizer, chat)
    reply = [token for token, is_learned in zip(ids, learned, strict=True) if is_learned]
    last = next((token for token in reversed(reply) if tokenizer.decode([token]).strip()), None)
    return last if last in tokenizer.added_tokens_decoder and last != tokenizer.unk_token_id else None
