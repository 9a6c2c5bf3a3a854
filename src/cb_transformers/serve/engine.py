"""Texts being written on transformers' continuous batching, which schedules them and keeps their cache."""

import asyncio
import math
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from threading import Thread
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching.cb_logits_processors import ContinuousBatchingLogitsProcessor

from ..pretrained.batching import CPU_CACHE_TOKENS, add_processor
from ..pretrained.stopping import end_tokens
from .protocol import Limits, Refusal, queue_is_full
from .sampling import Sampler

MOST_RUNNING = 64
# Prompts share whole pages, so small ones share more. A GPU's kernels want the engine's own size.
CPU_PAGE_TOKENS = 32


class Event(NamedTuple):
    """A token, with the reading at it if that was asked for; or the end of a text, which is OpenAI's word for it."""

    choice: int
    token: int | None = None
    reading: list[float] | None = None
    finish: str | None = None
    stopped_on: int | None = None


@dataclass
class Job:
    """One text to write. `limits` are those of `stop_on`, and None if no reading is wanted."""

    choice: int
    sampler: Sampler
    most_tokens: int
    rule: Tensor
    limits: Tensor | None
    key: str = field(default_factory=secrets.token_hex)

    def step(self, scores: Tensor, reading: Tensor, ends: Sequence[int]) -> list[Event]:
        """A token's reading is known a step after the token, so one that needs it is told only then."""
        events, written = [], self.sampler.written
        if self.limits is not None and written:
            events.append(Event(self.choice, written[-1], reading.tolist()))
            if len(written) == self.most_tokens:  # as in `generate`, which does not read its last token
                return [*events, Event(self.choice, finish="length")]
            if (excess := reading - self.limits).max() > 0:
                return [*events, Event(self.choice, finish="content_filter", stopped_on=int(excess.argmax()))]
        if (token := self.sampler.choose(scores)) in ends:
            return [*events, Event(self.choice, finish="stop")]
        if self.limits is None:
            is_last = len(written) + 1 == self.most_tokens
            events += [Event(self.choice, token), *[Event(self.choice, finish="length")] * is_last]
        return events


class Engine(ContinuousBatchingLogitsProcessor):
    """It chooses each job's token, and leaves the manager, which is greedy, no other.

    A job ends by being given the end token. Under tensor parallelism only the first process has jobs.
    """

    supported_kwargs, ignored_kwargs = dict[str, type](), ()

    def __init__(self, model: Any, limits: Limits) -> None:
        self.limits, self.ends = limits, end_tokens(model.generation_config)
        if not self.ends:
            raise ValueError("The model's generation config has no `eos_token_id`, so its texts could not end.")
        on_cpu = model.device.type == "cpu"
        self.cache_tokens = limits.cache_tokens or (CPU_CACHE_TOKENS if on_cpu else None)
        page = CPU_PAGE_TOKENS if on_cpu else ContinuousBatchingConfig.page_size
        config = ContinuousBatchingConfig(
            page_size=page,
            num_blocks=self.cache_tokens and math.ceil(self.cache_tokens / page) + 2,
            max_requests_per_batch=MOST_RUNNING,
            # Both would run ahead of the choice of a token.
            use_async_batching=False,
            use_cuda_graph=False,
        )
        self.manager = model.init_continuous_batching(
            GenerationConfig(do_sample=False, eos_token_id=self.ends), config
        )
        add_processor(self.manager, self)
        self.jobs: dict[str, tuple[Job, Callable[[Event], None]]] = {}
        self._batch: list[str] = []
        self._collector = Thread(target=self._collect, daemon=True)

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.manager.warmup()  # which builds the cache, or fails to, before any client comes
        self.manager.start()
        self._collector.start()

    def stop(self) -> None:
        self.manager.stop(hard_stop=True)
        self._collector.join()
        self.manager.destroy()

    def add(self, jobs: Sequence[Job], tell: Callable[[Event], None]) -> None:
        """`tell` is called in the server's loop."""
        if len(self.jobs) + len(jobs) > self.limits.max_queue:
            raise queue_is_full(self.limits)
        for job in jobs:
            self.jobs[job.key] = job, tell
            settings = {"request_id": job.key, "max_new_tokens": job.most_tokens + 1, "rule": job.rule}
            if self.manager.add_request(job.sampler.tokens, **settings) is None:
                del self.jobs[job.key]
                raise Refusal(503, "The model has stopped.")

    def drop(self, job: Job) -> None:
        if self.jobs.pop(job.key, None):
            self.manager.cancel_request(job.key)

    def _collect(self) -> None:
        """The manager's own results matter only if they are failures."""
        while self.manager.is_running():
            if result := self.manager.get_result(timeout=0.2):
                self._fail([result.request_id])
            elif (batches := self.manager.batch_processor) and not batches.scheduler.active_requests:
                # After its cache was full it waits for a request to finish, and one that is canceled never does.
                batches.scheduler.block_new_requests = False
        self._fail(list(self.jobs))

    def _fail(self, keys: list[str]) -> None:
        for job, tell in filter(None, (self.jobs.pop(key, None) for key in keys)):
            self._loop.call_soon_threadsafe(tell, Event(job.choice, finish="error"))

    def fill_defaults(self, int32_tensor: Tensor) -> None:
        int32_tensor.zero_()

    def prepare_tensor_args(self, requests_with_new_token: list[Any]) -> Tensor:
        self._batch = [each.state.request_id for each in requests_with_new_token]
        return torch.zeros(len(self._batch), dtype=torch.int32)

    def __call__(self, scores: Tensor, tensor_arg: Tensor) -> Tensor:
        tokens, news = torch.full((len(scores),), self.ends[0]), []
        rows = zip(self._batch, scores.cpu(), self.manager.model.latest.readings.cpu(), strict=False)
        for row, (key, own_scores, reading) in enumerate(rows):
            if (entry := self.jobs.get(key)) is None:
                continue
            job, tell = entry
            try:
                events = job.step(own_scores, reading, self.ends)
            except RuntimeError:  # scores that are no numbers, which must not end the other jobs
                events = [Event(job.choice, finish="error")]
            if events and events[-1].finish:
                self.jobs.pop(key, None)
            else:
                tokens[row] = job.sampler.tokens[-1]
            news += [(tell, event) for event in events]
        self._loop.call_soon_threadsafe(lambda: [tell(event) for tell, event in news])
        tokens = tokens.to(scores.device)
        if dist.is_initialized():
            dist.broadcast(tokens, 0)
        return scores.zero_().scatter_(1, tokens[:, None], 1)
