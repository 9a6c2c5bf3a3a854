"""Listening for the browser, behind a login wherever others could reach the app."""

import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Thread
from urllib.parse import urlsplit

import uvicorn
from starlette.types import ASGIApp

from ..network import address_of, is_loopback, listen
from .guard import PASSWORD_VARIABLE, USER, Guard

USUAL_PORTS = range(7860, 7960)


@contextmanager
def launch(app: ASGIApp, host: str, port: int | None, share: bool) -> Iterator[str]:
    """Serve `app` until the block ends, and yield its address on this machine.

    Off loopback, or with `share`, every route asks for a password. It is printed, unless the user set it.
    """
    password = os.environ.get(PASSWORD_VARIABLE)
    if password:
        print(f"Log in as {USER}, with the password in {PASSWORD_VARIABLE}.", file=sys.stderr)
    elif share or not is_loopback(host):
        password = secrets.token_urlsafe(16)
        print(f"Log in as {USER}, with the password {password}", file=sys.stderr)
    config = uvicorn.Config(Guard(app, password), log_level="warning", ws="none", timeout_graceful_shutdown=2)
    with listen(host, USUAL_PORTS if port is None else [port]) as listener:
        server, port = uvicorn.Server(config), listener.getsockname()[1]
        (thread := Thread(target=server.run, args=([listener],), daemon=True)).start()
        try:
            if share:
                print(f"The public link is {_public_link(host.strip('[]'), port)}", file=sys.stderr)
            yield address_of(host, listener)
        finally:
            server.should_exit = True
            thread.join()


def _public_link(host: str, port: int) -> str:
    from gradio import networking

    try:
        link = networking.setup_tunnel(host, port, secrets.token_urlsafe(32), None, None)
    except Exception as error:  # of any kind, from a download or another program
        raise OSError(f"Gradio gave no public link: {error}") from error
    return urlsplit(link)._replace(scheme="https").geturl()
