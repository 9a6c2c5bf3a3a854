"""Which tokens of a conversation are learned: those that TRL's `SFTTrainer` learns."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import render_jinja_template
from trl.chat_template_utils import get_training_chat_template

from .chats import GENERATION_TAG, REASONING, Conversation, Messages, encode_prompt, render, template_keywords
from .tokens import covering_tokens, plain_tokens, shared_length

UNMARKED = "its replies cannot be told apart, unless the chat template marks them with `{% generation %}`."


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
