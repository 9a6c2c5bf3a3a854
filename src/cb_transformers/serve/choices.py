"""From one choice's tokens to its pieces of text, up to any stop string."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..reports.streaming import PieceDecoder
from .engine import Event
from .protocol import Refusal


class Piece(NamedTuple):
    choice: int
    text: str
    reading: list[float] | None
    finish: str | None
    stopped_on: int | None


class Choice:
    """`before` are the tokens that the text goes on from."""

    def __init__(self, tokenizer: Any, before: Sequence[int], stops: Sequence[str]) -> None:
        self._decoder, self._stops = PieceDecoder(tokenizer, before, skip_special_tokens=True), stops
        self._held, self.tokens, self.is_finished = "", 0, False
        self._reading: list[float] | None = None

    def take(self, event: Event) -> Piece | None:
        """The text that can be sent. What may yet become a stop string is held back."""
        if event.finish == "error":
            raise Refusal(503, "The model failed on this request.")
        finish, self._reading = event.finish, event.reading or self._reading
        if event.token is None:
            self._held += self._decoder.pending_text() if self._decoder.pending else ""
        else:
            self._held += self._decoder.step(event.token)
        self.tokens += event.token is not None or finish == "stop"
        end = len(self._held)
        if found := [at for stop in self._stops if (at := self._held.find(stop)) >= 0]:
            end, finish = min(found), "stop"
        elif not finish:
            end = next(at for at in range(end + 1) if at == end or self._may_stop(self._held[at:]))
        text, self._held, self.is_finished = self._held[:end], self._held[end:], finish is not None
        stopped_on = event.stopped_on if finish == event.finish else None
        return Piece(event.choice, text, self._reading, finish, stopped_on) if text or finish else None

    def _may_stop(self, rest: str) -> bool:
        return any(stop.startswith(rest) for stop in self._stops)
