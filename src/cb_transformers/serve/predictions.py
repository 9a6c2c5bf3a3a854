"""`/predict` for a classifier. Whatever arrives while one batch is read forms the next."""

import asyncio
import base64
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, Any

import torch
from datasets import Dataset
from pydantic import Field
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from torch import Tensor
from transformers.utils import logging

from ..data.images import open_upload
from ..reports.decisions import NO_DECISION, Decider
from .protocol import Limits, Refusal, Strict, as_json, blaming, queue_is_full, read_body, unless_client_leaves

logger = logging.get_logger(f"transformers.{__name__}")

BODY_MEGABYTES = {"text": 1, "image": 16}
# Few texts arrive together, so their lengths differ much, and a CPU would spend most of a large batch on padding.
CPU_BATCH_ROWS = 16
# Clients that were just answered tend to ask again at once. A batch waits this long for as many as there were.
LINGER_SECONDS = 0.03


class Question(Strict):
    inputs: str | Annotated[list[str], Field(min_length=1)]
    intervene: str | dict[str, Any] | list[dict[str, Any] | None] | None = None


@dataclass
class Waiting:
    inputs: list[Any]
    rule: Tensor
    answer: asyncio.Future[list[dict[str, Any]] | Refusal]


class Predictions:
    def __init__(self, task: Any, limits: Limits) -> None:
        self.task, self.limits, self.decider = task, limits, Decider(task.model)
        self.takes_images, self._untouched = task.input_name == "image", self.decider.rule(None, 1)
        if task.model.device.type == "cpu":
            task.batch_size = CPU_BATCH_ROWS
        self.waiting: list[Waiting] = []
        self.running: list[Waiting] = []
        self.routes, self._arrived = [Route("/predict", self.predict, methods=["POST"])], asyncio.Event()

    def start(self) -> None:
        self._worker = asyncio.create_task(self._work())

    def stop(self) -> None:
        self._worker.cancel()

    @property
    def load(self) -> int:
        return sum(len(each.inputs) for each in (*self.waiting, *self.running))

    @property
    def is_running(self) -> bool:
        return not self._worker.done()

    async def predict(self, request: Request) -> Response:
        question = await read_body(request, Question, BODY_MEGABYTES[self.task.input_name])
        inputs: list[Any] = [question.inputs] if isinstance(question.inputs, str) else question.inputs
        if len(inputs) > self.limits.max_queue:
            raise Refusal(413, f"A request may have at most {self.limits.max_queue:,} inputs.", "inputs")
        if self.load + len(inputs) > self.limits.max_queue:
            raise queue_is_full(self.limits)
        with blaming("intervene"):
            rule = (
                self._untouched if question.intervene is None else self.decider.rule(question.intervene, len(inputs))
            )
        rule = rule.expand(len(inputs), -1, -1)
        inputs = [_picture(each, place) for place, each in enumerate(inputs)] if self.takes_images else inputs
        self.waiting.append(own := Waiting(inputs, rule, asyncio.get_running_loop().create_future()))
        self._arrived.set()
        try:
            result = await unless_client_leaves(request.receive, own.answer)
            return result.response if isinstance(result, Refusal) else as_json(result)
        finally:
            self.waiting = [each for each in self.waiting if each is not own]

    async def _work(self) -> None:
        expected = 0
        while await self._arrived.wait():
            with suppress(TimeoutError):
                async with asyncio.timeout(LINGER_SECONDS):
                    while len(self.waiting) < expected:
                        self._arrived.clear()
                        await self._arrived.wait()
            self._arrived.clear()
            self.running, self.waiting = self.waiting, []
            results = await run_in_threadpool(self._decide, self.running)
            for each, result in zip(self.running, results, strict=True):
                if not each.answer.done():
                    each.answer.set_result(result)
            expected, self.running = len(self.running) + len(self.waiting), []

    def _decide(self, batch: list[Waiting]) -> list[list[dict[str, Any]] | Refusal]:
        """A bad input fails its own request, and no other."""
        try:
            found = iter(self._explain(batch) if batch else ())
            return [list(islice(found, len(each.inputs))) for each in batch]
        except Exception as error:  # or the worker would end, and all later requests hang
            if len(batch) > 1:
                return [result for each in batch for result in self._decide([each])]
            return [self._refusal(batch[0], error)]

    def _explain(self, batch: list[Waiting]) -> list[dict[str, Any]]:
        inputs, rule = [given for each in batch for given in each.inputs], torch.cat([each.rule for each in batch])
        filled = [row for row, given in enumerate(inputs) if self.takes_images or given.strip()]
        given: Any = [inputs[row] for row in filled]
        if self.takes_images:
            given = Dataset.from_dict({"image": [{"bytes": content} for content in given]})
        found = dict(zip(filled, self.task.explanations(self.decider, given, rule[filled], False), strict=True))
        return [found.get(row, NO_DECISION).to_dict() for row in range(len(inputs))]

    def _refusal(self, own: Waiting, error: Exception) -> Refusal:
        if not isinstance(error, ValueError):
            logger.error(f"The model failed with {type(error).__name__}.")  # whose message may hold an input
            return Refusal(503, "The model failed on this request.")
        try:
            for place, content in enumerate(own.inputs if self.takes_images else ()):
                open_upload(f"inputs.{place}", content)
        except ValueError as named:
            error = named
        return Refusal(400, str(error), "inputs")


def _picture(encoded: str, place: int) -> bytes:
    try:
        if content := base64.b64decode(
            "".join(re.sub(r"^data:[\w/+.-]*;base64,", "", encoded).split()), validate=True
        ):
            return content
    except ValueError:
        pass
    raise Refusal(400, f"inputs.{place} is not a picture's bytes in base64. No URL or path is opened.", "inputs")
