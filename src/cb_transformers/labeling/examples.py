"""Examples of a described concept: replies to the same requests, written with and without the description."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..data.chats import Messages
from ..text import fold
from .cache import cached_map
from .chat import Chat
from .replies import CONFIRMED, ReplyJudge

REPLY_TOKENS = 48
FEWEST_EXAMPLES = 8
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
    used_as: str | None


def from_user(message: str) -> Messages:
    return [{"role": "user", "content": message}]


def write_examples(writer: Chat, judge: ReplyJudge, statement: str, requests: Sequence[str]) -> list[Example]:
    """One with the concept is used if its request's plain reply lacks it, so that the two differ in little else."""
    asked = [each.format(request=request, statement=statement) for each in INSTRUCTIONS for request in requests]
    asked, requests = [*requests, *asked], list(requests) * (1 + len(INSTRUCTIONS))
    replies = cached_map(
        lambda batch: writer.reply(list(map(from_user, batch)), REPLY_TOKENS),
        asked,
        identity=[writer.identity, REPLY_TOKENS],
        batch_size=writer.batch_size,
        task="Writing replies",
        warm_up=writer.load,
        failure=lambda: writer.failure,
    )
    scores, is_plain = judge.scores(replies, statement), np.equal(asked, requests)
    lacks = is_plain & (scores < CONFIRMED)
    is_echo = np.array([fold(statement) in fold(reply) for reply in replies])
    has = (scores >= CONFIRMED) & ~is_echo & np.isin(requests, np.array(requests)[lacks])
    # Some concepts, such as a refusal, are never about the request.
    if (sound := has & judge.are_sound(requests, replies)).sum() >= FEWEST_EXAMPLES:
        has = sound
    uses = [HAS_IT if yes else LACKS_IT if no else None for yes, no in zip(has, lacks, strict=True)]
    rows = zip(requests, asked, replies, scores.astype(float).round(3).tolist(), uses, strict=True)
    return [example for example in map(Example._make, rows) if not np.isnan(example.score)]
