"""Examples of a described concept: replies to the same requests, written with and without the description."""

from collections.abc import Sequence
from itertools import cycle, permutations
from typing import NamedTuple

import numpy as np

from ..data.chats import Messages
from ..text import fold, letter_words
from .cache import cached_map
from .chat import Chat
from .replies import CONFIRMED, ReplyJudge

REPLY_TOKENS = 48
FEWEST_EXAMPLES, ENOUGH_EXAMPLES = 8, 32
# In a second round, the writer sees two of this many of the best examples as its own earlier replies.
SHOWN_EXAMPLES = 6
HAS_IT, LACKS_IT = "has it", "lacks it"
# A small model ignores a system prompt more often than these, and heeds each on other requests.
INSTRUCTIONS = (
    "{request}\n\nAnswer in two sentences. {statement}",
    "{request}\n\n({statement} Make that obvious from the first sentence on.)",
)


class Example(NamedTuple):
    """
    Args:
        asked: What the writer was given: the request, with or without the description.
        score: How far the scorer finds the concept in the reply.
        used_as: "has it", "lacks it", or None if it is not learned from.
    """

    request: str
    asked: str
    reply: str
    score: float
    used_as: str | None = None


def from_user(message: str) -> Messages:
    return [{"role": "user", "content": message}]


def write_examples(writer: Chat, judge: ReplyJudge, statement: str, requests: Sequence[str]) -> list[Example]:
    """If few have the concept, the other requests are asked once more, after some of those few."""
    asked = [(request, request) for request in requests]
    asked += [
        (each, wording.format(request=each, statement=statement)) for wording in INSTRUCTIONS for each in requests
    ]
    examples = _sorted_out(judge, statement, _written(writer, judge, statement, asked, [[]]))
    having = [each for each in examples if each.used_as == HAS_IT]
    due = {each.request for each in examples if each.used_as == LACKS_IT} - {each.request for each in having}
    if not (due and 2 <= len(having) < ENOUGH_EXAMPLES):
        return examples
    # The scorer is surest of "Here is a formal reply", which only names its concept and would be copied.
    ending = fold(" ".join(letter_words(statement)[-2:])).removeprefix("is ")
    having.sort(key=lambda each: (ending in fold(each.reply), -each.score))
    turns = [[*from_user(each.asked), {"role": "assistant", "content": each.reply}] for each in having]
    histories = [first + second for first, second in permutations(turns[:SHOWN_EXAMPLES], 2)]
    again = [pair for pair in asked[-len(requests) :] if pair[0] in due]
    return _sorted_out(judge, statement, examples + _written(writer, judge, statement, again, histories))


def _written(
    writer: Chat, judge: ReplyJudge, statement: str, asked: list[tuple[str, str]], histories: list[Messages]
) -> list[Example]:
    """`asked` are requests, each with its wording. They follow the `histories` in turn."""
    replies = cached_map(
        lambda chats: writer.reply(chats, REPLY_TOKENS),
        [history + from_user(message) for (_, message), history in zip(asked, cycle(histories))],
        identity=[writer.identity, REPLY_TOKENS],
        batch_size=writer.batch_size,
        task="Writing replies",
        warm_up=writer.load,
        failure=lambda: writer.failure,
    )
    rows = zip(asked, replies, judge.scores(replies, statement).astype(float).round(3).tolist(), strict=True)
    return [Example(*pair, reply, score) for pair, reply, score in rows if not np.isnan(score)]


def _sorted_out(judge: ReplyJudge, statement: str, examples: list[Example]) -> list[Example]:
    """One with the concept is used if its request's plain reply lacks it, so that the two differ in little else."""
    requests, asked, replies, scores, _ = map(list, zip(*examples, strict=True))
    is_confirmed = np.array(scores) >= CONFIRMED
    lacks = np.equal(asked, requests) & ~is_confirmed
    is_echo = np.array([fold(statement) in fold(reply) for reply in replies])
    has = is_confirmed & ~is_echo & np.isin(requests, np.array(requests)[lacks])
    # Some concepts, such as a refusal, are never about the request.
    if (sound := has & judge.are_sound(requests, replies)).sum() >= FEWEST_EXAMPLES:
        has = sound
    uses = [HAS_IT if yes else LACKS_IT if no else None for yes, no in zip(has, lacks, strict=True)]
    return [each._replace(used_as=use) for each, use in zip(examples, uses, strict=True)]
