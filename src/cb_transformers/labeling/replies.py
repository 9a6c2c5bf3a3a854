"""Judging a chat model's replies: whether each has a concept, is about its request, and does not harp."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..fitting.sampling import harps
from .scorers import Scorer

# Model-written, and about nothing in particular.
REQUESTS = Path(__file__).with_name("requests.txt").read_text(encoding="utf-8").splitlines()
CONFIRMED = 0.5
# A reply is about its request if no more than this share of `REQUESTS` are closer to it.
CLOSER_REQUESTS = 0.02


def as_statement(description: str) -> str:
    """People write "talks about the sea" and "formal" as readily as a whole sentence."""
    words = description.split()
    if words[0].islower() and words[0] not in ("the", "it", "this"):
        is_verb = re.fullmatch(r"[a-z]+[^su]s|is", words[0])
        words = ["The", "reply", *([] if is_verb else ["is"]), *words]
    sentence = " ".join(words)
    return sentence[0].upper() + sentence[1:] + "." * sentence[-1].isalnum()


class ReplyJudge:
    def __init__(self, scorer: Scorer) -> None:
        self.scorer = scorer

    def scores(self, replies: Sequence[str], statement: str) -> NDArray[np.float32]:
        """NaN for an empty reply. An entailment model knows its premise as a text, and not as a reply."""
        claim = re.sub(r"^The (reply|answer|response)\b", "This text", statement)
        return self.scorer.score(replies, [claim], np.array([[bool(reply.strip())] for reply in replies]))[:, 0]

    def are_sound(self, requests: Sequence[str], replies: Sequence[str]) -> NDArray[np.bool_]:
        embedder = self.scorer.shortlister
        own, answers = embedder.embed(requests, as_queries=True), embedder.embed(replies)
        is_closer = answers @ self._requests.T > (answers * own).sum(1, keepdims=True) + 1e-2
        return (is_closer.mean(1) <= CLOSER_REQUESTS) & [bool(each.strip()) and not harps(each) for each in replies]

    @cached_property
    def _requests(self) -> NDArray[np.float32]:
        return self.scorer.shortlister.embed(REQUESTS, as_queries=True)
