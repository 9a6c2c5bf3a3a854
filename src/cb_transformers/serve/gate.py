"""Who may use the server. This stands before every route, and counts the requests."""

import secrets
import time
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..network import is_addressed_to_loopback
from .metrics import Metrics
from .protocol import Refusal

# Not the variable of `ChatEndpoint`, whose key is sent to others.
KEY_VARIABLE = "CB_TRANSFORMERS_SERVER_KEY"


class Gate:
    """With a key, all routes but `/health` need it. Without one, no web page and no other name reaches any."""

    def __init__(self, app: ASGIApp, key: str | None, metrics: Metrics, paths: Collection[str]) -> None:
        self.app, self.key, self.metrics, self.paths = app, key, metrics, paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        start, route = time.perf_counter(), scope["path"] if scope["path"] in self.paths else "other"

        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                self.metrics.requests.labels(route, message["status"]).inc()
            await send(message)

        refusal = self._refusal(route, Headers(scope=scope))
        await (refusal.response if refusal else self.app)(scope, receive, counting)
        self.metrics.seconds.labels(route).observe(time.perf_counter() - start)

    def _refusal(self, route: str, headers: Headers) -> Refusal | None:
        if self.key is None:
            if "origin" in headers or not is_addressed_to_loopback(headers.get("host", "")):
                return Refusal(403, f"To be reached from a page or under this name, the server needs {KEY_VARIABLE}.")
            return None
        scheme, _, given = headers.get("authorization", "").partition(" ")
        is_known = scheme.lower() == "bearer" and secrets.compare_digest(given.encode("latin-1"), self.key.encode())
        if is_known or route == "/health":
            return None
        return Refusal(401, "Send the server's key as `Authorization: Bearer KEY`.", code="invalid_api_key")
