"""The bodies of OpenAI's two requests. A field that is not honored is refused, unless its value asks for nothing."""

from typing import Annotated, Any, Literal

from pydantic import Field

from .protocol import Strict

MOST_CHOICES = 16

Penalty = Annotated[float, Field(ge=-2, le=2)]
Count = Annotated[int, Field(ge=1)]
Stop = Annotated[str, Field(min_length=1, max_length=200)]


class StreamOptions(Strict):
    include_usage: bool = False


class Order(Strict):
    """A sampling setting that is None is that of the model's generation config."""

    model: str | None = None
    max_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] = []
    seed: int | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    # It names the caller, and asks for nothing.
    user: str | None = None

    # Beyond OpenAI's.
    top_k: Annotated[int, Field(ge=0)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    intervene: str | dict[str, Any] | None = None
    stop_on: dict[str, float] = {}
    concepts: bool = False


class CompletionOrder(Order):
    prompt: str | Annotated[list[str], Field(min_length=1, max_length=MOST_CHOICES)]
    echo: Literal[False] = False
    best_of: Literal[1] = 1


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[dict[str, str]]


class TextFormat(Strict):
    type: Literal["text"]


class ChatOrder(Order):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    chat_template_kwargs: dict[str, bool | int | str] = {}
    response_format: TextFormat | None = None
    logprobs: Literal[False] = False
    store: Literal[False] = False
