"""What all routes share: their limits, reading a body, errors in OpenAI's form, and noticing that a client left."""

import asyncio
import json
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive

Parsed = TypeVar("Parsed", bound=BaseModel)
Result = TypeVar("Result")

LONGEST_MESSAGE = 1000
ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 503: "server_error"}


@dataclass
class Limits:
    """
    Args:
        max_queue: The most texts or pictures that are being worked on or waiting.
        cache_tokens: The size of a language model's cache; by default the engine's on a GPU, and 16,384 on a CPU.
    """

    max_prompt_tokens: int = 4096
    max_new_tokens: int = 1024
    max_queue: int = 256
    cache_tokens: int | None = None

    def __post_init__(self) -> None:
        for each in fields(self):
            if (value := getattr(self, each.name)) is not None and value < 1:
                raise ValueError(f"`{each.name}` must be at least 1, got {value}.")


class Refusal(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, kind = status, ERROR_TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"message": message[:LONGEST_MESSAGE], "type": kind, "param": param, "code": code}}

    @property
    def response(self) -> Response:
        response = as_json(self.body, self.status)
        if self.status == 429:
            response.headers["Retry-After"] = "1"
        return response


@contextmanager
def blaming(field: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        raise Refusal(400, str(error), field) from None


def queue_is_full(limits: Limits) -> Refusal:
    return Refusal(429, f"The queue is full: it holds {limits.max_queue:,}. Try again soon.", code="queue_full")


def as_json(content: Any, status: int = 200) -> Response:
    """In ASCII, since a message may repeat half of an emoji, which has no UTF-8."""
    return Response(json.dumps(content), status, media_type="application/json")


class Strict(BaseModel):
    """It refuses a field that it does not know. A null stands for the default."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


async def read_body(request: Request, kind: type[Parsed], megabytes: int) -> Parsed:
    too_large = Refusal(413, f"The body is larger than the limit of {megabytes} MiB.", code="body_too_large")
    if int(request.headers.get("content-length", 0)) > megabytes * 2**20:
        raise too_large
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > megabytes * 2**20:
            raise too_large
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        path = ".".join(
            str(part) for part in first["loc"] if not str(part).startswith(("list[", "dict[", "function-"))
        )
        problem = "This server does not support it" if first["type"] == "extra_forbidden" else first["msg"]
        raise Refusal(400, f"{path or 'The body'}: {problem}.", path.partition(".")[0] or None) from None


async def unless_client_leaves(receive: Receive, work: Awaitable[Result]) -> Result:
    """Once the body is read, all that can come is the news that the client has left. Then `work` is canceled."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise Refusal(499, "The client left.")
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()
