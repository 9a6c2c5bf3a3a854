"""A client that talks to one endpoint, and sends it one key and nothing else from the environment."""

import os
import re
from ipaddress import ip_address
from typing import Any
from urllib.parse import parse_qsl, urlsplit

KEY_VARIABLE = "CB_TRANSFORMERS_API_KEY"
PLAIN_HEADERS = {"accept", "accept-encoding", "connection", "content-length", "content-type", "host", "user-agent"}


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
        is_plain, is_local = parts.scheme == "http", _is_loopback(parts.hostname)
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


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
