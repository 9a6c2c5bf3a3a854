"""The server over loopback, beside what it stands on. Its client runs on the same cores."""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig, LlamaConfig

import cb_transformers as cbt
from cb_transformers.labeling.languages import ENGLISH
from cb_transformers.pretrained.batching import CPU_BATCH_TOKENS, CPU_CACHE_TOKENS
from cb_transformers.serve.engine import CPU_PAGE_TOKENS

from .common import data_parser, print_table, read_rows, time_ratio

BACKBONE = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONCEPTS = ["sports", "business", "science", "world"]
RULES = [None, "sports", {"science": "on", "world": "off"}, {"business": 2.0}]
PROMPT_WORDS, NEW_TOKENS, ROUNDS = 12, 32, 3


class Server:
    """A client with no library, whose own work would count against the server."""

    def __init__(self, process: psutil.Process, url: str) -> None:
        self.process, self.address = process, (urlsplit(url).hostname, urlsplit(url).port)

    async def post(self, path: str, body: Any, leaves_after: float | None = None) -> tuple[int | None, Any]:
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        reader, writer = await asyncio.open_connection(*self.address)
        head = (
            f"POST {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(content)}\r\n\r\n"
        )
        writer.write(head.encode() + content)
        try:
            if leaves_after is not None:
                return await asyncio.sleep(leaves_after, (None, None))
            head, _, answer = (await reader.read()).decode().partition("\r\n\r\n")
            return int(head.split()[1]), json.loads(answer)
        finally:
            writer.close()

    async def complete(self, prompt: str, rule: Any, tokens: int = NEW_TOKENS, **more: Any) -> tuple[int | None, Any]:
        body = {"prompt": prompt, "intervene": rule, "max_tokens": tokens, "temperature": 0}
        leaves_after = more.pop("leaves_after", None)
        return await self.post("/v1/completions", body | more, leaves_after)


def at_once(count: int, call: Callable[..., Awaitable[Any]], cases: Sequence[Sequence[Any]]) -> list[Any]:
    async def run() -> list[Any]:
        places = asyncio.Semaphore(count)

        async def one(case: Sequence[Any]) -> Any:
            async with places:
                return await call(*case)

        return await asyncio.gather(*map(one, cases))

    return asyncio.run(run())


@contextmanager
def served(model: Any) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        command = [sys.executable, "-m", "cb_transformers", "serve", folder, "--port", "0"]
        with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                yield Server(process, process.stdout.readline().split()[-1])
            finally:
                process.terminate()


@torch.no_grad()
def with_random_steering(backbone: Any, **kwargs: Any) -> Any:
    """Speed and agreement do not depend on training, only on each intervention's changing the text."""
    torch.manual_seed(0)
    model = cbt.CBLLMForCausalLM.from_backbone(backbone, CONCEPTS, **kwargs).eval()
    for weight in (model.bottleneck.up.weight, model.bottleneck.context.out.weight):
        weight.normal_(std=0.2 * weight.shape[1] ** -0.5)
    return model


def generated(model: Any, prompt: str, rule: Any, tokens: int) -> str:
    batch = model.processing_class(prompt, return_tensors="pt")
    out = model.generate(**batch, intervene=rule, do_sample=False, max_new_tokens=tokens)
    return model.processing_class.decode(out[0, batch["input_ids"].shape[1] :], skip_special_tokens=True)


def mixed_cases(options: argparse.Namespace, prompts: int) -> list[tuple[str, Any]]:
    rows = read_rows(options.data / "ag_news", options.split)[:prompts]
    return [(" ".join(row["text"].split()[:PROMPT_WORDS]), rule) for row in rows for rule in RULES]


def agreement(options: argparse.Namespace) -> None:
    model, cases = (
        with_random_steering(BACKBONE, dtype=torch.float32),
        [(*each, 16) for each in mixed_cases(options, 16)],
    )
    with served(model) as server:
        texts = [answer["choices"][0]["text"] for _, answer in at_once(len(cases), server.complete, cases)]
    equal = sum(text == generated(model, *case) for text, case in zip(texts, cases, strict=True))
    print_table(
        ["requests", "different texts", "equal to `generate`"], [list(map(str, (len(cases), len(set(texts)), equal)))]
    )


def writing(options: argparse.Namespace) -> None:
    """Every request writes all of its tokens, and no prompt is long enough to be shared."""
    model = with_random_steering(BACKBONE, dtype=torch.float32)
    cases = mixed_cases(options, 16)[:: len(RULES)]
    cases = [(prompt, RULES[nth % len(RULES)]) for nth, (prompt, _) in enumerate(cases)]
    model.generation_config.suppress_tokens = [model.generation_config.eos_token_id]
    stock = AutoModelForCausalLM.from_pretrained(BACKBONE, dtype=torch.float32)
    sizes = {"num_blocks": CPU_CACHE_TOKENS // CPU_PAGE_TOKENS, "max_batch_tokens": CPU_BATCH_TOKENS}
    config = ContinuousBatchingConfig(page_size=CPU_PAGE_TOKENS, max_requests_per_batch=64, **sizes)
    prompts = model.processing_class([prompt for prompt, _ in cases])["input_ids"]
    with (
        served(model) as server,
        stock.continuous_batching_context_manager(
            GenerationConfig(do_sample=False), continuous_batching_config=config
        ) as manager,
    ):

        def on_the_engine() -> None:
            for _ in manager.add_requests(prompts, max_new_tokens=NEW_TOKENS):
                assert len(manager.get_result().generated_tokens) == NEW_TOKENS

        def through_the_server(count: int = len(cases)) -> None:
            for _, answer in at_once(count, server.complete, cases):
                assert answer["usage"]["completion_tokens"] == NEW_TOKENS

        table = [["the stock backbone, with no server", *time_ratio(on_the_engine, through_the_server, ROUNDS)]]
        start = time.perf_counter()
        through_the_server(1)
        alone, ours = time.perf_counter() - start, float(table[0][2])
    table.append(["the same requests, one at a time", f"{alone:.3g}", f"{ours:.3g}", f"{alone / ours:.2f}"])
    print_table([f"{len(cases)} requests of {NEW_TOKENS} tokens, beside", "theirs, s", "ours, s", "our speed"], table)


def predicting(options: argparse.Namespace) -> None:
    model = cbt.CBLLMForSequenceClassification.from_backbone(ENGLISH.embedder, CONCEPTS, ["a", "b"]).eval()
    rows = [{"text": row["text"]} for row in read_rows(options.data / "cebab", options.split)[:640]]
    with served(model) as server, tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "rows.jsonl")).write_text("".join(f"{json.dumps(row)}\n" for row in rows))

        def from_the_file() -> None:
            for _, explanation in cbt.predict(model, file, flip=True):
                json.dumps(explanation.to_dict())

        def through_the_server() -> None:
            answers = at_once(32, server.post, [("/predict", {"inputs": row["text"]}) for row in rows])
            assert {status for status, _ in answers} == {200}

        cells = time_ratio(from_the_file, through_the_server, ROUNDS)
    print_table([f"`predict` on {len(rows)} reviews, s", "`/predict`, 32 at once, s", "our speed"], [cells])


def soak(options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(BACKBONE)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    backbone = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    model, cases = with_random_steering(backbone, processing_class=tokenizer), mixed_cases(options, 10)
    expected, generator, seen, memory = (
        [generated(model, *case, 8) for case in cases],
        np.random.default_rng(0),
        Counter(),
        [],
    )
    malformed = [b"{", b"\xff", {}, {"prompt": 1}, {"prompt": "a", "intervene": "x"}, {"prompt": "a", "n": 0}]

    async def send(nth: int) -> None:
        prompt, rule = cases[case := generator.integers(len(cases))]
        if nth % 10 == 0:
            seen[f"malformed, {(await server.post('/v1/completions', malformed[case % len(malformed)]))[0]}"] += 1
        elif nth % 10 == 1:
            await server.complete(prompt, rule, 1000, stream=nth % 20 == 1, leaves_after=generator.random() / 10)
            seen["abandoned"] += 1
        else:
            status, answer = await server.complete(prompt, rule, 8)
            is_own = status == 200 and answer["choices"][0]["text"] == expected[case]
            seen["its own text" if is_own else f"wrong, {status}"] += 1

    with served(model) as server:
        for _ in range(4):
            at_once(32, send, [[nth] for nth in range(500)])
            memory.append(f"{server.process.memory_info().rss / 2**20:.0f}")
    header = [*seen, "different texts", "MiB after each 500"]
    print_table(header, [[*map(str, seen.values()), f"{len(set(expected))} of {len(cases)}", ", ".join(memory)]])


def main() -> None:
    parser, parts = data_parser(__doc__), {part.__name__: part for part in (agreement, writing, predicting, soak)}
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    for part in options.parts:
        parts[part](options)


if __name__ == "__main__":
    main()
