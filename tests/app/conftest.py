import os
from contextlib import ExitStack
from unittest.mock import patch

import httpx
import pytest
from gradio import http_server, networking

from cb_transformers.app import launch

from .. import tiny_vision as vision


@pytest.fixture
def serve(monkeypatch):
    """Starts the app and returns it with a client. Whatever it is asked, it listens on loopback and opens no link."""
    start_server, tunnels = http_server.start_server, []
    monkeypatch.setattr(
        http_server, "start_server", lambda **given: start_server(**given | {"server_name": "127.0.0.1"})
    )
    monkeypatch.setattr(networking, "setup_tunnel", lambda **given: tunnels.append(given) or "http://127.0.0.1")

    def serve(host="127.0.0.1", share=False, model=None, **variables):
        os.environ.update(variables)
        app, url, _ = launch(model or vision.classifier(), host, None, share, prevent_thread_lock=True, quiet=True)
        stack.callback(app.get_blocks().close)
        assert len(tunnels) == share
        return app, stack.enter_context(httpx.Client(base_url=url, trust_env=False))

    with patch.dict(os.environ), ExitStack() as stack:
        yield serve
