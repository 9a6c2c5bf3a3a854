"""Who may use the app. Gradio's own `auth` leaves some routes open, so this stands before all of them."""

import base64
import re
import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..network import is_loopback

PASSWORD_VARIABLE = "CB_TRANSFORMERS_APP_PASSWORD"
USER = "concepts"
# Gradio's page would otherwise fetch fonts and a script from other hosts.
POLICY = "default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval'"
# These store inputs on disk, run ffmpeg on an upload, or fetch a URL, and Gradio has no switch for them.
UNUSED_ROUTES = re.compile(r"/gradio_api/(deep_link|process_recording|proxy=|file[=/]https?:)", re.IGNORECASE)


class Guard:
    """Asks for the password, by HTTP's basic login. Without one, it answers only requests made to loopback."""

    def __init__(self, app: ASGIApp, password: str | None) -> None:
        self.app, self.is_starting = app, True
        self.login = password and b"Basic " + base64.b64encode(f"{USER}:{password}".encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).append("content-security-policy", POLICY)
            await send(message)

        refusal = None if scope["type"] == "lifespan" else self._refusal(HTTPConnection(scope))
        await (refusal or self.app)(scope, receive, send_with_policy)

    def _refusal(self, request: HTTPConnection) -> Response | None:
        path, headers = request.scope["path"], request.headers
        if self.is_starting and path == "/gradio_api/startup-events":  # Gradio's one call to itself
            self.is_starting = False
            return None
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
        elif not is_loopback(re.sub(r":\d+$", "", headers.get("host", ""))):
            return PlainTextResponse(f"To reach the app under this name, start it with {PASSWORD_VARIABLE} set.", 403)
        return PlainTextResponse("Not found.", 404) if UNUSED_ROUTES.search(path) else None
