"""An order's answer in OpenAI's form, whole or as a stream of chunks."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from .choices import Choice, Piece
from .engine import Event, Job
from .orders import ChatOrder, Order
from .protocol import Refusal, unless_client_leaves


class Answer:
    """An order's jobs, which hold their places in the queue from here until `close`."""

    def __init__(self, service: Any, order: Order, jobs: list[Job]) -> None:
        self.service, self.order, self.jobs, self.is_chat = service, order, jobs, isinstance(order, ChatOrder)
        stops, self.events = [order.stop] if isinstance(order.stop, str) else order.stop, asyncio.Queue[Event]()
        self.choices = [Choice(service.tokenizer, [] if self.is_chat else job.sampler.tokens, stops) for job in jobs]
        self.head = {
            "id": f"{'chat' * self.is_chat}cmpl-{secrets.token_hex(12)}",
            "object": "chat.completion" + ".chunk" * order.stream if self.is_chat else "text_completion",
            "created": int(time.time()),
            "model": service.names[0],
        }
        service.engine.add(jobs, self.events.put_nowait)

    def close(self) -> None:
        for job in self.jobs:
            self.service.engine.drop(job)
        for kind in ("prompt", "completion"):
            self.service.metrics.tokens.labels(kind).inc(self.usage[f"{kind}_tokens"])

    @property
    def usage(self) -> dict[str, int]:
        read = sum(job.sampler.start for job in self.jobs[:: self.order.n])
        written = sum(choice.tokens for choice in self.choices)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    async def pieces(self) -> AsyncIterator[Piece]:
        while not all(choice.is_finished for choice in self.choices):
            event = await self.events.get()
            if not (choice := self.choices[event.choice]).is_finished and (piece := choice.take(event)):
                if piece.finish:
                    self.service.engine.drop(self.jobs[piece.choice])
                yield piece

    async def whole(self) -> dict[str, Any]:
        by_choice: list[list[Piece]] = [[] for _ in self.jobs]
        async for piece in self.pieces():
            by_choice[piece.choice].append(piece)
        choices = [self._choice(own[-1], "".join(each.text for each in own), "message") for own in by_choice]
        for choice, own in zip(choices, by_choice, strict=True):
            if self.order.concepts:
                choice["pieces"] = [{"text": each.text, "concepts": self._named(each)} for each in own if each.text]
        return self.head | {"choices": choices, "usage": self.usage}

    async def chunks(self) -> AsyncIterator[dict[str, Any]]:
        begun = set()
        try:
            async for piece in self.pieces():
                choice = self._choice(piece, piece.text, "delta")
                if self.is_chat and piece.choice in begun:  # clients join the roles of all chunks
                    del choice["delta"]["role"]
                begun.add(piece.choice)
                yield self.head | {
                    "choices": [choice | ({"concepts": self._named(piece)} if self.order.concepts else {})]
                }
        except Refusal as refusal:
            yield refusal.body
            return
        if self.order.stream_options and self.order.stream_options.include_usage:
            yield self.head | {"choices": [], "usage": self.usage}

    def _choice(self, last: Piece, text: str, key: str) -> dict[str, Any]:
        said = {key: {"role": "assistant", "content": text}} if self.is_chat else {"text": text}
        choice = {"index": last.choice, **said, "logprobs": None, "finish_reason": last.finish}
        if self.order.stop_on:
            names = self.service.model.config.concept_names
            choice["stopped_on"] = None if last.stopped_on is None else names[last.stopped_on]
        return choice

    def _named(self, piece: Piece) -> dict[str, float] | None:
        names = self.service.model.config.concept_names
        return None if piece.reading is None else dict(zip(names, piece.reading, strict=True))


class EventStream(StreamingResponse):
    """Frees the answer's places however it ends, also if the client leaves before its first chunk."""

    def __init__(self, answer: Answer) -> None:
        super().__init__(self._lines(), media_type="text/event-stream", headers={"Cache-Control": "no-store"})
        self.answer = answer

    async def _lines(self) -> AsyncIterator[str]:
        async for chunk in self.answer.chunks():
            yield f"data: {json.dumps(chunk)}\n\n"
        yield "data: [DONE]\n\n"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with suppress(Refusal, OSError):
                await unless_client_leaves(receive, self.stream_response(send))
        finally:
            self.answer.close()
