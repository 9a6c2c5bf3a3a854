"""The route that writes a steered text, as lines of JSON, for one visitor at a time."""

import asyncio
import json
from collections.abc import AsyncIterator, Generator
from contextlib import closing
from heapq import nlargest
from typing import Any, Literal

from fastapi import APIRouter, Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field
from starlette.concurrency import iterate_in_threadpool

from ..api import explain, stream
from ..data.columns import checked_text
from ..reports.pages import as_html
from ..reports.streaming import prompt_tokens
from ..text import printable

SHOWN_CONCEPTS = 3
# After a finished sentence, a model that learned short texts mostly ends at once. A reply may be short.
FEWEST_TOKENS, FEWEST_REPLY_TOKENS, MOST_TOKENS = 8, 1, 256


class Order(BaseModel):
    """`settings` are by the concept's place among those that are not removed."""

    prompt: str
    settings: dict[int, Literal["on", "off"]]
    tokens: int = Field(ge=FEWEST_TOKENS, le=MOST_TOKENS)


def writing_routes(model: Any) -> APIRouter:
    routes, turn = APIRouter(), asyncio.Lock()

    @routes.post("/write")
    def write(order: Order, request: Request) -> StreamingResponse:
        async def lines() -> AsyncIterator[str]:
            if turn.locked():
                yield json.dumps({"waiting": True}) + "\n"
            async with turn:
                with closing(_events(model, order)) as events:
                    async for event in iterate_in_threadpool(events):
                        if await request.is_disconnected():
                            return
                        yield json.dumps(event) + "\n"

        return StreamingResponse(lines(), media_type="application/x-ndjson")

    return routes


def _events(model: Any, order: Order) -> Generator[dict[str, str], None, None]:
    names = [name for name in model.config.concept_names if name not in model.removed_concepts]
    intervene = {name: order.settings[place] for place, name in enumerate(names) if place in order.settings}
    fewest, ids = FEWEST_REPLY_TOKENS if model.config.trained_on_chats else FEWEST_TOKENS, list[int]()
    settings: dict[str, Any] = {"do_sample": True, "min_new_tokens": fewest, "max_new_tokens": order.tokens}
    try:
        for step in stream(model, checked_text(order.prompt, "The prompt"), intervene=intervene, **settings):
            ids += step.token_ids
            read = nlargest(SHOWN_CONCEPTS, names, key=step.concepts.__getitem__)
            reading = ", ".join(f"{name} {step.concepts[name]:.2f}" for name in read)
            yield {"text": printable(step.text, "\n\t"), "reading": printable(reading)}
        if not ids:
            raise ValueError("The model wrote nothing. Try again, or change the prompt.")
        whole = prompt_tokens(model, model.processing_class, order.prompt) + ids
        explanation = explain(model, whole, prompt=order.prompt, intervene=intervene, top=SHOWN_CONCEPTS)
        yield {"answer": as_html(explanation.blocks())}
    except ValueError as error:
        yield {"error": printable(str(error))}
