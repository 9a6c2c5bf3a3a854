"""OpenAI's routes for a language model."""

from collections.abc import Callable
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ..data.chats import as_messages, encode_prompt, template_keywords
from ..data.tokens import opening_tokens, token_limit
from ..pretrained.stopping import stop_limits
from .answers import Answer, EventStream
from .engine import Engine, Job
from .metrics import Metrics
from .orders import MOST_CHOICES, ChatOrder, CompletionOrder, Order
from .protocol import Limits, Refusal, as_json, blaming, read_body, unless_client_leaves
from .sampling import Sampler

BODY_MEGABYTES = 1
# OpenAI's, for a completion. A reply may be as long as the limits allow.
DEFAULT_TOKENS = 16


class Completions:
    def __init__(self, model: Any, names: list[str], limits: Limits, metrics: Metrics) -> None:
        self.model, self.tokenizer, self.names = model, model.processing_class, names
        self.limits, self.metrics, self.engine = limits, metrics, Engine(model, limits)
        self.context = min(filter(None, [token_limit(model, self.tokenizer), self.engine.cache_tokens]))
        self.start, self.stop = self.engine.start, self.engine.stop
        self.routes = [
            Route("/v1/completions", self.complete, methods=["POST"]),
            Route("/v1/chat/completions", self.chat, methods=["POST"]),
        ]

    @property
    def load(self) -> int:
        return len(self.engine.jobs)

    @property
    def is_running(self) -> bool:
        return self.engine.manager.is_running()

    async def complete(self, request: Request) -> Response:
        order = await read_body(request, CompletionOrder, BODY_MEGABYTES)
        texts, start = [order.prompt] if isinstance(order.prompt, str) else order.prompt, self.model.generation_config
        return await self._answer(
            request,
            order,
            "prompt",
            lambda: [opening_tokens(self.tokenizer, each, start.bos_token_id) for each in texts],
        )

    async def chat(self, request: Request) -> Response:
        order = await read_body(request, ChatOrder, BODY_MEGABYTES)
        if len({order.max_tokens, order.max_completion_tokens} - {None}) > 1:
            raise Refusal(400, "`max_tokens` and `max_completion_tokens` differ. Give one.", "max_tokens")
        order.max_tokens = order.max_tokens or order.max_completion_tokens
        keywords = template_keywords(self.tokenizer, order.chat_template_kwargs)
        if unread := order.chat_template_kwargs.keys() - keywords.keys():
            raise Refusal(400, f"The chat template does not read {min(unread)!r}.", "chat_template_kwargs")
        # Few templates know OpenAI's newer name for the system.
        messages = [
            {"role": each.role.replace("developer", "system"), "content": each.content} for each in order.messages
        ]
        return await self._answer(
            request, order, "messages", lambda: [encode_prompt(self.tokenizer, as_messages(messages), **keywords)]
        )

    async def _answer(self, request: Request, order: Order, field: str, encode: Callable[[], Any]) -> Response:
        if order.model not in (None, *self.names):
            raise Refusal(400, f"This server has only the model {self.names[0]!r}.", "model", "model_not_found")
        if order.stream_options and not order.stream:
            raise Refusal(400, "`stream_options` applies only with `stream`.", "stream_options")
        with blaming(field):
            prompts = await run_in_threadpool(encode)
        answer = Answer(self, order, self._jobs(order, prompts, field))
        if order.stream:
            return EventStream(answer)
        try:
            return as_json(await unless_client_leaves(request.receive, answer.whole()))
        finally:
            answer.close()

    def _jobs(self, order: Order, prompts: list[list[int]], field: str) -> list[Job]:
        if len(prompts) * order.n > (most := min(MOST_CHOICES, self.limits.max_queue)):
            raise Refusal(400, f"A request may ask for at most {most} texts.", "n")
        if any(int(token) >= self.model.lm_head.out_features for token in order.logit_bias):
            raise Refusal(400, f"The model has {self.model.lm_head.out_features:,} tokens.", "logit_bias")
        with blaming("intervene"):
            rule = self.model.encode_intervention(order.intervene)[0].cpu()
        with blaming("stop_on"):
            limits = stop_limits(self.model, order.stop_on) if order.stop_on or order.concepts else None
        jobs: list[Job] = []
        for prompt in prompts:
            tokens = self._most_tokens(order, len(prompt), field)
            for nth in range(order.n):
                jobs.append(
                    Job(len(jobs), Sampler(order, self.model.generation_config, prompt, nth), tokens, rule, limits)
                )
        return jobs

    def _most_tokens(self, order: Order, prompt: int, field: str) -> int:
        if not prompt:
            raise Refusal(400, "The prompt has no tokens.", field)
        if prompt > (longest := min(self.limits.max_prompt_tokens, self.context - 1)):
            message = f"The prompt has {prompt:,} tokens, and the limit is {longest:,}."
            raise Refusal(413, message, field, "context_length_exceeded")
        room = min(self.limits.max_new_tokens, self.context - prompt)
        if (order.max_tokens or 0) > room:
            raise Refusal(400, f"After this prompt, the limit is {room:,} new tokens.", "max_tokens")
        return order.max_tokens or (room if isinstance(order, ChatOrder) else min(room, DEFAULT_TOKENS))
