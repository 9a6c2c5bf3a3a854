import time
from contextlib import ExitStack, contextmanager
from threading import Thread

import httpx
import openai
import pytest
import uvicorn

from cb_transformers.network import address_of, listen
from cb_transformers.serve import Limits, build_server


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def queued(client):
    return int(float(client.get("/metrics").text.partition("\ncb_queue ")[2].split()[0]))


@contextmanager
def running(model, key=None, **limits):
    """A client of a server on loopback. Its `openai` is the official one."""
    server = uvicorn.Server(uvicorn.Config(build_server(model, Limits(**limits), key), log_level="warning"))
    with listen("127.0.0.1", [0]) as listener:
        (thread := Thread(target=server.run, args=([listener],))).start()
        url = address_of("127.0.0.1", listener)
        try:
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                client.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0, timeout=60)
                yield client
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda *args, **kwargs: stack.enter_context(running(*args, **kwargs))
