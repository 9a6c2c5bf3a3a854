"""A chat model behind an OpenAI-compatible endpoint."""

import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.pool import ThreadPool
from time import sleep
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from transformers.utils import logging

from ..data.chats import Messages
from ..network import is_loopback
from .chat import Chat, without_system_role, without_thoughts

logger = logging.get_logger(f"transformers.{__name__}")


KEY_VARIABLE = "CB_TRANSFORMERS_API_KEY"
PLAIN_HEADERS = {"accept", "accept-encoding", "connection", "content-length", "content-type", "host", "user-agent"}

TRANSIENT_STATUSES = {408, 409, 429}
LONGEST_WAIT, WAIT_WORTH_SAYING = 60, 4
REPLY_TOKENS, REASONING_TOKENS = 1024, 16384


class Connection:
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        import openai  # which takes a second, and most commands never need it

        key = (os.environ.get(KEY_VARIABLE, "") if api_key is None else api_key).strip()
        parts = urlsplit(url)
        self.query = dict(parse_qsl(parts.query))
        # No message repeats the URL before it is known to hold no key.
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("An endpoint's URL starts with http:// or https:// and names a host.")
        if "@" in parts.netloc or re.search("key|token|secret|password", " ".join(self.query), re.IGNORECASE):
            raise ValueError(f"An endpoint's URL must hold no password or key. Put it in {KEY_VARIABLE}.")
        self.url = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/chat/completions')}"
        if not (key.isascii() and key.isprintable()):
            raise ValueError("The endpoint's key holds a line break or a character that is not ASCII.")
        is_plain, is_local = parts.scheme == "http", is_loopback(parts.hostname)
        if key and is_plain and not is_local:
            raise ValueError(
                f"The key would travel unencrypted to {self.url}. Use https:// or a tunnel to localhost. If the "
                f"endpoint needs no key, pass none and unset {KEY_VARIABLE}."
            )

        def set_headers(request: Any) -> None:
            """The client adds those of OPENAI_ORG_ID, OPENAI_PROJECT_ID and OPENAI_CUSTOM_HEADERS for any host."""
            for name in set(request.headers) - PLAIN_HEADERS:
                del request.headers[name]
            if key:
                request.headers["Authorization"] = f"Bearer {key}"

        # The key lives in closures alone, where no repr finds it.
        self.without_key = lambda text: text.replace(key, "***") if key else text
        self.client: Any = openai.OpenAI(
            base_url=self.url,
            api_key="none",
            default_query=self.query,
            max_retries=0,
            timeout=openai.Timeout(timeout, connect=min(timeout, 10)),
            # A redirect or a proxy would take the texts and the key somewhere else.
            http_client=openai.DefaultHttpxClient(
                follow_redirects=False, trust_env=not (is_plain and is_local), event_hooks={"request": [set_headers]}
            ),
        )


@dataclass(frozen=True)
class _Dialect:
    """How to ask. It starts with what older servers know, since they ignore a new parameter without a word."""

    url: str
    room: int
    room_parameter: str = "max_tokens"
    greedy: bool = True

    def after_refusal(self, status: int, message: str) -> "_Dialect":
        if status in (404, 405) and not self.url.endswith("/v1"):
            return replace(self, url=f"{self.url}/v1")
        if status in (400, 422) and self.room_parameter == "max_tokens" and "max_tokens" in message:
            return replace(self, room_parameter="max_completion_tokens")
        if status in (400, 422) and "temperature" in message.lower():
            return replace(self, greedy=False)
        return self


class ChatEndpoint(Chat):
    """A chat model behind an OpenAI-compatible endpoint. The texts are sent to `url`, and nowhere else.

    Args:
        url: The base URL, such as "http://localhost:8000/v1".
        model: The model's name there.
        api_key: By default `CB_TRANSFORMERS_API_KEY`, and never another service's key; "" for none. It is sent only
            over HTTPS or to this machine.
        concurrency: How many requests run at once.
        retries: How often to try again after a rate limit, a server error, a timeout or a malformed reply. The default
            waits three minutes in all.
        timeout: The seconds to wait for one reply.
        max_tokens: The longest reply, reasoning included. By default 1,024, and 16,384 once that has not sufficed.

    Example:
        ```python
        writer = cbt.ChatEndpoint("http://localhost:8000/v1", "my-model")
        concepts = cbt.propose_concepts(rows, writer=writer)
        ```
    """

    def __init__(
        self,
        url: str,
        model: str,
        *,
        api_key: str | None = None,
        concurrency: int = 4,
        retries: int = 8,
        timeout: float = 600,
        max_tokens: int | None = None,
    ) -> None:
        if concurrency < 1 or retries < 0:
            raise ValueError(f"`concurrency` must be at least 1 and `retries` 0, got {concurrency} and {retries}.")
        if max_tokens is not None and max_tokens < 1:
            raise ValueError(f"`max_tokens` must be at least 1, got {max_tokens}.")
        self._connection = Connection(url, api_key, timeout)
        self.url, self.model_name = self._connection.url, model
        self.batch_size, self.retries, self.max_tokens = concurrency, retries, max_tokens or REASONING_TOKENS
        self._dialect = _Dialect(self.url, max_tokens or REPLY_TOKENS)

    @property
    def identity(self) -> str:
        """Only whole replies are cached, so they hold for any `max_tokens`."""
        return repr((self.url, self._connection.query, self.model_name))

    @property
    def public_name(self) -> str:
        return self.model_name

    def reply(self, conversations: Sequence[Messages], max_new_tokens: int) -> list[str]:
        # Unlike an executor's threads, these do not hold up Ctrl-C until their waits are over.
        with ThreadPool(self.batch_size) as pool:
            return pool.map(self._ask, map(without_system_role, conversations), chunksize=1)

    def agreement(self, conversations: Sequence[Messages]) -> list[float]:
        return list(map(self._agrees, self.reply(conversations, 1)))

    def _agrees(self, reply: str) -> float:
        if answer := re.match(r"[\W_]*(?:answer\W+)?(yes|no)(?![^\W_])", reply.lower()):
            return float(answer[1] == "yes")
        if reply:
            self.failure = f"The reply {reply[:100]!r} is neither yes nor no."
        return math.nan

    def _ask(self, conversation: Messages) -> str:
        """The client's own retries pause for 8 seconds at most, and pass a malformed reply."""
        import openai

        dialect, attempt, refusals = self._dialect, 0, list[str]()
        while True:
            wait = min(2**attempt, LONGEST_WAIT)
            try:
                return self._request(conversation, dialect)
            except openai.APIStatusError as error:
                status, message = error.status_code, self._connection.without_key(str(error.body))
                problem = f"status {status}, {message[:300]!r}"
                if error.code == "content_filter":
                    return self._no_answer("The endpoint's content filter refused the text.")
                if (other := dialect.after_refusal(status, message)) != dialect:
                    dialect, refusals = other, [*refusals, problem]
                    continue
                if (status < 500 and status not in TRANSIENT_STATUSES) or error.code == "insufficient_quota":
                    break
                if (asked := error.response.headers.get("Retry-After", "")).isdecimal():
                    wait = max(wait, min(int(asked), 5 * LONGEST_WAIT))
            except openai.APIConnectionError as error:
                problem = f"no answer ({self._connection.without_key(str(error.__cause__ or error))})"
            except (AttributeError, LookupError, TypeError, ValueError):
                problem = "a reply that is not a chat completion"
            if attempt == self.retries:
                break
            if wait >= WAIT_WORTH_SAYING:
                logger.warning(f"The endpoint {self.url} gave {problem}. Trying again in {wait} seconds.")
            sleep(wait)
            attempt += 1
        raise ConnectionError(
            f"The endpoint {self.url} gave {', then '.join([*refusals, problem])} for the model {self.model_name!r}, "
            f"on try {attempt + 1}. Running again goes on from the cached answers."
        )

    def _request(self, conversation: Messages, dialect: _Dialect) -> str:
        import openai

        settings = {dialect.room_parameter: dialect.room} | ({"temperature": 0} if dialect.greedy else {})
        client = self._connection.client.with_options(base_url=dialect.url)
        choice = client.chat.completions.create(messages=conversation, model=self.model_name, **settings).choices[0]
        if choice.finish_reason == "length" and dialect.room < self.max_tokens:
            with suppress(openai.BadRequestError):  # the server's context may not hold so much
                return self._request(conversation, replace(dialect, room=self.max_tokens))
        self._dialect = replace(dialect, room=max(dialect.room, self._dialect.room))
        if choice.finish_reason in ("length", "content_filter"):
            return self._no_answer(
                f"The reply was cut off for {choice.finish_reason!r}, with `max_tokens` at {dialect.room:,}. "
                "A model that reasons first may need more, or a server with a longer context."
            )
        content = choice.message.content or ""
        if isinstance(content, list):
            content = "".join(part["text"] for part in content if part["type"] in ("text", "output_text"))
        return without_thoughts(content) or self._no_answer("The reply was empty.")

    def _no_answer(self, cause: str) -> str:
        self.failure = cause
        return ""
