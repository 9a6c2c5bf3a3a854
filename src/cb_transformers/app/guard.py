"""Who may use the app, and how much they may send. This stands before every route."""

import base64
import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..network import is_addressed_to_loopback

PASSWORD_VARIABLE = "CB_TRANSFORMERS_APP_PASSWORD"
USER = "concepts"
MAX_MEGABYTES = 50
HEADERS = {
    "content-security-policy": (
        "default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'; frame-ancestors 'self'"
    ),
    "cache-control": "no-store",
}


class Guard:
    """Asks for the password, by HTTP's basic login. Without one, it answers only requests made to loopback."""

    def __init__(self, app: ASGIApp, password: str | None) -> None:
        self.app = app
        self.login = password and b"Basic " + base64.b64encode(f"{USER}:{password}".encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        refusal = None if scope["type"] == "lifespan" else self._refusal(Headers(scope=scope))
        await (refusal or self.app)(scope, receive, send_with_policy)

    def _refusal(self, headers: Headers) -> Response | None:
        # A browser sends the login along with what another site's page asks for, too.
        origin = headers.get("origin")
        if origin and origin.partition("://")[2] not in (headers.get("host"), headers.get("x-forwarded-host")):
            return PlainTextResponse("Other sites may not use this app.", 403)
        if self.login:
            if not secrets.compare_digest(headers.get("authorization", "").encode(), self.login):
                challenge = {"WWW-Authenticate": 'Basic realm="Concepts", charset="UTF-8"'}
                return PlainTextResponse(
                    "Log in with the user name and password that the app printed.", 401, challenge
                )
        elif not is_addressed_to_loopback(headers.get("host", "")):
            return PlainTextResponse(f"To reach the app under this name, start it with {PASSWORD_VARIABLE} set.", 403)
        if "transfer-encoding" in headers:
            return PlainTextResponse("A request must state its length.", 411)
        if int(headers.get("content-length", 0)) > MAX_MEGABYTES * 2**20:
            return PlainTextResponse(f"That is larger than the limit of {MAX_MEGABYTES} MB.", 413)
        return None
