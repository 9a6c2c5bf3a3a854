"""Generating a piece of text at a time, with the concepts that the model read there."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase, StoppingCriteria, StoppingCriteriaList, set_seed

from ..data.chats import as_messages, encode_prompt, template_keywords
from ..data.tokens import opening_tokens, plain_tokens, token_limit
from ..modeling.bottleneck import Intervention
from ..pretrained import CBLLMForCausalLM
from ..text import printable

Prompt = str | Sequence[Mapping[str, Any]]

DEFAULT_NEW_TOKENS = 64
SAMPLED_CONCEPTS, SAMPLED_TOKENS = 20, 24
# Each of these settles several tokens at once, or takes some back.
NOT_ONE_AT_A_TIME = ("num_beams", "num_return_sequences", "assistant_model", "prompt_lookup_num_tokens")

# What a part of a character decodes to.
BROKEN = "\ufffd"


@dataclass
class Step:
    """
    Args:
        text: The new text, of one token or of the few that make up a character.
        concepts: What the model itself reads of the text up to and including this piece, by name.
    """

    text: str
    concepts: dict[str, float]
    token_ids: list[int]


def stream_steps(
    model: CBLLMForCausalLM,
    tokenizer: PreTrainedTokenizerBase,
    prompt: Prompt,
    intervene: Intervention | None,
    generate_kwargs: dict[str, Any],
) -> Iterator[Step]:
    config = generate_kwargs.get("generation_config") or model.generation_config
    for name in NOT_ONE_AT_A_TIME:
        value = generate_kwargs.get(name, getattr(config, name, None))
        if value is not None and not (name.startswith("num_") and value == 1):
            raise ValueError(f"`stream` writes one text, a token at a time, so it cannot use `{name}`.")
    keywords = {name: generate_kwargs.pop(name) for name in template_keywords(tokenizer, generate_kwargs)}
    ids = prompt_tokens(model, tokenizer, prompt, **keywords)
    if (room := token_limit(model, tokenizer) - len(ids)) < 1:
        raise ValueError(f"The prompt has {len(ids):,} tokens, and the model reads at most {len(ids) + room:,}.")
    if "max_length" not in generate_kwargs:
        if (wanted := generate_kwargs.get("max_new_tokens")) is None:
            wanted = config.max_new_tokens or DEFAULT_NEW_TOKENS
        generate_kwargs["max_new_tokens"] = min(wanted, room)
    if intervene is not None:
        model.encode_intervention(intervene)  # refuses a bad one now, and not in the loop
    readings = _read_tokens(model, ids, generate_kwargs | {"intervene": intervene})
    return _steps(readings, tokenizer, ids, model.config.concept_names)


def steered_samples(model: CBLLMForCausalLM, seed: int) -> Iterator[str]:
    """Lines with a sample for each of the first concepts."""
    set_seed(seed)
    prompt, bottleneck = "Tell me something." if model.config.trained_on_chats else "", model.bottleneck
    for index in ((bottleneck.kept > 0) & ~bottleneck.untrained()).nonzero()[:SAMPLED_CONCEPTS, 0].tolist():
        name, settings = model.config.concept_names[index], {"do_sample": True, "max_new_tokens": SAMPLED_TOKENS}
        text = "".join(step.text for step in stream_steps(model, model.processing_class, prompt, name, settings))
        yield f"\n{printable(name)} (strength {bottleneck.strength[index]:g})\n  {printable(text.strip())}"


def prompt_tokens(
    model: CBLLMForCausalLM, tokenizer: PreTrainedTokenizerBase, prompt: Prompt, **keywords: Any
) -> list[int]:
    """With `keywords` for the chat template, a text is the user's message to any model."""
    if isinstance(prompt, str) and not (model.config.trained_on_chats or keywords):
        return opening_tokens(tokenizer, prompt, model.generation_config.bos_token_id)
    try:
        return encode_prompt(tokenizer, as_messages(prompt, "user"), **keywords)
    except ValueError as error:
        raise ValueError(f"Cannot encode the prompt: {error}") from error


def _steps(
    readings: Iterator[tuple[int, Tensor]], tokenizer: PreTrainedTokenizerBase, prompt: list[int], names: list[str]
) -> Iterator[Step]:
    decoder = PieceDecoder(tokenizer, prompt, skip_special_tokens=True)
    for token, reading in readings:
        tokens, concepts = [*decoder.pending, token], dict(zip(names, reading.tolist(), strict=True))
        if text := decoder.step(token):
            yield Step(text, concepts, tokens)
    if decoder.pending and (text := decoder.pending_text()):  # it ended within a character or a word
        yield Step(text, concepts, tokens)


def _read_tokens(model: CBLLMForCausalLM, prompt: list[int], settings: dict[str, Any]) -> Iterator[tuple[int, Tensor]]:
    """Each new token with the reading at it. `generate` does not yield, so it runs in a thread."""
    listener = _Listener(len(prompt))
    criteria = StoppingCriteriaList([*(settings.pop("stopping_criteria", None) or ()), listener])

    @torch.no_grad()
    def write() -> None:
        listener.thread, ids = threading.current_thread(), torch.tensor([prompt], device=model.device)
        try:
            with model.model.register_forward_hook(listener.hear):
                out = model.generate(ids, attention_mask=torch.ones_like(ids), stopping_criteria=criteria, **settings)
                if not listener.stopped:  # `generate` never reads its last token
                    ids = getattr(out, "sequences", out)
                    model(ids, attention_mask=torch.ones_like(ids), use_cache=False, logits_to_keep=1)
                    listener.queue.put((int(ids[0, -1]), listener.reading))
        finally:
            listener.queue.put(None)

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        try:
            yield from iter(listener.queue.get, None)
        finally:
            listener.stopped = True
        writing.result()


class _Listener(StoppingCriteria):
    """Hears the forward passes of its own thread. After each new token, it passes on the token before."""

    reading: Tensor

    def __init__(self, prompt_length: int) -> None:
        self.prompt_length, self.stopped = prompt_length, False
        self.thread: threading.Thread | None = None
        self.queue: SimpleQueue[Any] = SimpleQueue()

    def hear(self, module: Any, inputs: Any, output: Any) -> None:
        if threading.current_thread() is self.thread:
            self.reading = output.predicted_concepts[0, -1].clone()

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        if input_ids.shape[1] > self.prompt_length + 1:
            self.queue.put((int(input_ids[0, -2]), self.reading))
        return torch.full((1,), self.stopped, device=input_ids.device)


class PieceDecoder:
    """As `DecodeStream` in tokenizers, which takes no tokenizer that is written in Python.

    Attributes:
        pending: The tokens whose text has not been given out.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, prompt: Sequence[int], skip_special_tokens: bool) -> None:
        self.decode = partial(
            tokenizer.decode, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
        )
        self.before, self.pending, self.word = list(prompt), list[int](), plain_tokens(tokenizer, "a")

    def step(self, token: int) -> str:
        """The text that `token` completes, or "" if it completes none."""
        self.pending.append(token)
        text = self.pending_text()
        # A mark that a word goes on, such as "@@", vanishes once it does.
        if not text or text.endswith(BROKEN) or not self.pending_text(self.word).startswith(text):
            return ""
        self.before, self.pending = self.pending, []
        return text

    def pending_text(self, more: Sequence[int] = ()) -> str:
        old, new = self.decode(self.before), self.decode([*self.before, *self.pending, *more])
        return new.removeprefix(old) if new.startswith(old) else self.decode([*self.pending, *more])


def visible(piece: str) -> str:
    """For a list of pieces, in which a space or a line break would be a blank."""
    return piece.strip() or repr(piece)
