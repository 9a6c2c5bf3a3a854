"""A chat model behind an OpenAI-compatible endpoint."""

import math
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from time import sleep
from urllib.parse import urlsplit

from huggingface_hub import InferenceClient
from huggingface_hub.errors import HfHubHTTPError, InferenceTimeoutError
from huggingface_hub.utils import httpx

from .chat import Chat, Conversation

TRANSIENT_STATUSES = {408, 409, 429, 500, 502, 503, 504}
LONGEST_WAIT = 60


class ChatEndpoint(Chat):
    """A chat model behind an OpenAI-compatible endpoint. The texts are sent to `url`, and nowhere else.

    Args:
        url: The base URL, such as "http://localhost:8000/v1".
        model: The model's name there.
        api_key: The key, if the endpoint needs one. Your Hugging Face token is never sent in its place.
        concurrency: How many requests run at once.
        retries: How often to try again after a rate limit, a server error, a timeout or a malformed reply.
        timeout: The seconds to wait for one reply.
        max_tokens: The longest reply. It leaves room for a model that reasons first.
    """

    def __init__(
        self,
        url: str,
        model: str,
        *,
        api_key: str | None = None,
        concurrency: int = 4,
        retries: int = 5,
        timeout: float = 120,
        max_tokens: int = 1024,
    ) -> None:
        if not url.startswith(("http://", "https://")) or not urlsplit(url).hostname:
            raise ValueError(f"An endpoint's URL starts with http:// or https:// and names a host; got {url!r}.")
        if concurrency < 1 or retries < 0:
            raise ValueError(f"`concurrency` must be at least 1 and `retries` 0, got {concurrency} and {retries}.")
        self.url, self.model_name = url, model
        self.batch_size, self.retries, self.max_tokens = concurrency, retries, max_tokens
        # Without a key, the client would send the user's Hugging Face token to whoever runs the endpoint.
        self._client = InferenceClient(base_url=url, api_key=api_key or "none", timeout=timeout)

    @property
    def identity(self) -> str:
        return repr((self.url, self.model_name, self.max_tokens))

    @property
    def public_name(self) -> str:
        return self.model_name

    def reply(self, conversations: Sequence[Conversation], max_new_tokens: int) -> list[str]:
        with ThreadPoolExecutor(self.batch_size) as pool:
            return list(pool.map(self._ask, conversations))

    def agreement(self, conversations: Sequence[Conversation]) -> list[float]:
        answers = (re.match(r"\W*(yes|no)\b", reply.lower()) for reply in self.reply(conversations, 1))
        return [float(answer[1] == "yes") if answer else math.nan for answer in answers]

    def _ask(self, conversation: Conversation) -> str:
        for attempt in range(self.retries + 1):
            wait = 0.5 * 2**attempt
            try:
                return self._request(conversation)
            except HfHubHTTPError as error:
                response = error.response
                problem = f"status {response.status_code}, {response.text[:300]!r}"
                if response.status_code not in TRANSIENT_STATUSES:
                    break
                if (asked := response.headers.get("Retry-After", "")).isdecimal():
                    wait = int(asked)
            except (httpx.HTTPError, InferenceTimeoutError) as error:
                problem = f"no answer ({error})"
            except (AttributeError, LookupError, TypeError, ValueError):
                problem = "a reply that is not a chat completion"
            if attempt < self.retries:
                sleep(min(wait, LONGEST_WAIT))
        raise ConnectionError(
            f"The endpoint {self.url} gave {problem} for the model {self.model_name!r}, on try {attempt + 1}. "
            "Earlier answers are cached, so running again goes on from here."
        )

    def _request(self, conversation: Conversation) -> str:
        completion = self._client.chat_completion(
            list(conversation), model=self.model_name, max_tokens=self.max_tokens, temperature=0
        )
        return (completion.choices[0].message.content or "").rpartition("</think>")[2].strip()
