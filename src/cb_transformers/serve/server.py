"""Putting the server together for one model, and running it."""

import asyncio
import os
import signal
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from torch.distributed.tensor import DTensor
from transformers import AutoModel
from transformers.distributed import DistributedConfig

from ..api import load_model
from ..network import address_of, is_loopback, listen
from ..pretrained.sharing import ConceptModel, model_name
from ..tasks import task_of
from .completions import Completions
from .engine import Engine
from .gate import KEY_VARIABLE, Gate
from .metrics import Metrics
from .predictions import BODY_MEGABYTES, Predictions
from .protocol import Limits, Refusal, as_json

DRAIN_SECONDS = 120


def build_server(model: ConceptModel, limits: Limits, key: str | None = None) -> Gate:
    """The ASGI application."""
    task, metrics, started = task_of(model, "serve"), Metrics(), int(time.time())
    names = [model_name(model), model.name_or_path]
    service: Any
    if task.name == "generate":
        service = Completions(task.model, names, limits, metrics)
    elif hasattr(task, "explanations") and task.input_name in BODY_MEGABYTES:
        service = Predictions(task, limits)
    else:
        raise task.inapplicable("`serve` needs a language model, or a classifier of texts or images")
    metrics.queue.set_function(lambda: service.load)
    card = {"id": names[0], "object": "model", "created": started, "owned_by": "cb-transformers"}
    kept = [each for each in model.config.concepts if each.name not in model.removed_concepts]

    def health() -> Response:
        return as_json({"status": "ok"}) if service.is_running else Refusal(503, "The model has stopped.").response

    pages: dict[str, Callable[[], Response]] = {
        "/health": health,
        "/metrics": lambda: Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST),
        "/concepts": lambda: as_json([{"name": each.name, "description": each.description} for each in kept]),
        "/v1/models": lambda: as_json({"object": "list", "data": [card]}),
        f"/v1/models/{names[0].replace('{', '')}": lambda: as_json(card),
    }
    routes = [*service.routes, *(Route(path, _endpoint(page)) for path, page in pages.items())]

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        service.start()
        try:
            yield
        finally:
            service.stop()

    handlers = dict.fromkeys((Refusal, HTTPException, ClientDisconnect), _refuse)
    app = Starlette(routes=routes, exception_handlers=handlers, lifespan=lifespan)
    return Gate(app, key, metrics, [each.path for each in routes])


def _endpoint(page: Callable[[], Response]) -> Callable[[Request], Any]:
    async def endpoint(request: Request) -> Response:
        return page()

    return endpoint


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    return (error if isinstance(error, Refusal) else Refusal(499, "The client left.")).response


def serve(name: str, host: str, port: int, device: str | None, limits: Limits) -> None:
    """Serve until SIGTERM or Ctrl-C, and then finish the requests that have begun.

    Under `torchrun` the processes share a language model by tensor parallelism, and the first one listens.
    """
    key = os.environ.get(KEY_VARIABLE, "").strip() or None
    if key is None and not is_loopback(host):
        raise ValueError(f"Others can reach {host}, so the server needs a key. Set {KEY_VARIABLE}.")
    if int(os.environ.get("RANK", 0)):
        return asyncio.run(_follow(Engine(_sharded(name), limits)))
    with listen(host, [port]) as listener:
        model = _sharded(name) if int(os.environ.get("WORLD_SIZE", 1)) > 1 else load_model(name, device)
        config = uvicorn.Config(
            build_server(model, limits, key),
            log_level="warning",
            lifespan="on",
            ws="none",
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
        _outlast_signals()  # which uvicorn raises again once it has drained
        print(f"Serving {model_name(model)} at {address_of(host, listener)}", flush=True)
        (server := uvicorn.Server(config)).run([listener])
    if not server.started:
        raise OSError("The model did not start.")


def _sharded(name: str) -> ConceptModel:
    model = AutoModel.from_pretrained(
        name, trust_remote_code=False, distributed_config=DistributedConfig(tp_plan="auto")
    )
    if (task := task_of(model, "serve")).name != "generate":
        raise task.inapplicable("Several processes can share only a language model")
    if not any(isinstance(weight, DTensor) for weight in model.parameters()):
        raise ValueError("The backbone has no plan for tensor parallelism, so each process would do all the work.")
    return model


async def _follow(engine: Engine) -> None:
    """The first process says when to stop."""
    _outlast_signals()
    engine.start()
    while engine.manager.is_running():
        await asyncio.sleep(0.2)
    engine.stop()


def _outlast_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
