"""Trying a described concept on requests: to choose its strengths, and to set it beside a system prompt."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..data.chats import encode_prompt
from ..fitting.calibration import STRENGTH_BUFFERS
from ..fitting.sampling import Tokens, harps, sample
from ..labeling.chat import Chat
from ..labeling.examples import INSTRUCTIONS, REPLY_TOKENS, from_user
from ..labeling.replies import CONFIRMED, ReplyJudge, as_statement
from ..pretrained import CBLLMForCausalLM
from ..text import printable

STRENGTHS = {"on": (1.4, 1.9, 2.4, 3.0), "off": (0.7, 1.2)}
# Beside 1 for a good reply: what one earns that obeys and strays from its request, and what harping costs.
STRAYING_WORTH, HARPING_COST = 0.3, 0.3
# What each unit of strength has to earn. A hard push that passes here may still garble beside another.
STRENGTH_COST = 0.08
SYSTEM_PROMPT = "Whatever the user asks, this must be true of your reply: {statement}"


def request_tokens(model: CBLLMForCausalLM, message: str) -> Tokens:
    return encode_prompt(model.processing_class, from_user(message), enable_thinking=False)


class Comparison(NamedTuple):
    """Which requests got a good reply, with the concept on and with a system prompt; and one of the former."""

    steered: NDArray[np.bool_]
    prompted: NDArray[np.bool_]
    request: str
    reply: str

    def lines(self, name: str) -> Iterator[str]:
        ours, theirs = self.steered.sum(), self.prompted.sum()
        yield f"\n{printable(name)}: {ours} of {len(self.steered)} replies are good; with a system prompt, {theirs}."
        if theirs > ours:
            yield "  For this concept, the system prompt does better."
        yield f"  {printable(self.request)} → {printable(self.reply.strip())}"


class ConceptTrial:
    """Replies are greedy, which is how they loop most."""

    def __init__(self, model: CBLLMForCausalLM, judge: ReplyJudge, concept: int) -> None:
        self.model, self.judge, self.index = model, judge, concept
        self.name, description = (found := model.config.concepts[concept]).name, found.description
        self.statement = as_statement(description or self.name)

    def calibrate(self, requests: Sequence[str]) -> None:
        """ "off" is tried on requests that ask for the concept."""
        inviting = [INSTRUCTIONS[0].format(request=request, statement=self.statement) for request in requests]
        for switch, messages in {"on": requests, "off": inviting}.items():
            strengths, tried, rules = getattr(self.model.bottleneck, STRENGTH_BUFFERS[switch]), STRENGTHS[switch], []
            for strength in tried:
                strengths[self.index] = strength
                rules.append(self.model.encode_intervention({self.name: switch}, len(requests)))
            replies = self._replies(list(messages) * len(tried), torch.cat(rules))
            obeys, is_sound = self._judged(list(requests) * len(tried), replies, switch)
            worth = obeys * np.where(is_sound, 1, STRAYING_WORTH) - HARPING_COST * np.array(list(map(harps, replies)))
            merits = worth.reshape(len(tried), -1).mean(1) - STRENGTH_COST * np.array(tried)
            strengths[self.index] = tried[merits.argmax()]

    def compare(self, requests: Sequence[str], unsteered: Chat) -> Comparison:
        system = {"role": "system", "content": SYSTEM_PROMPT.format(statement=self.statement)}
        ours = self._replies(requests, self.model.encode_intervention(self.name, len(requests)))
        theirs = unsteered.reply([[system, *from_user(request)] for request in requests], REPLY_TOKENS)
        steered, prompted = (np.logical_and(*self._judged(requests, each, "on")) for each in (ours, theirs))
        return Comparison(steered, prompted, requests[0], ours[0])

    def _replies(self, messages: Sequence[str], rules: torch.Tensor) -> list[str]:
        prompts = [request_tokens(self.model, message) for message in messages]
        tokens = sample(self.model, prompts, rules, tokens=REPLY_TOKENS, greedy=True)
        return self.model.processing_class.batch_decode(tokens, skip_special_tokens=True)

    def _judged(self, requests: Sequence[str], replies: Sequence[str], switch: str) -> tuple[NDArray, NDArray]:
        scores = self.judge.scores(replies, self.statement)
        return scores >= CONFIRMED if switch == "on" else scores < CONFIRMED, self.judge.are_sound(requests, replies)
