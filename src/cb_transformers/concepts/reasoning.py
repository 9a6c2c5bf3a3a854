"""Getting the answer of a chat model that would reason first."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

# How a thought opens, and how it closes.
THOUGHTS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}
SAMPLE_ANSWER = "A sample answer."
PROBE_TOKENS = 8


def reply_start(prompt: str, answered: str, first_words: Callable[[], str]) -> str:
    """What to put after a generation prompt so that the answer comes next. Not every template heeds `enable_thinking`.

    Args:
        prompt: A question in the chat template, with the generation prompt.
        answered: The same question in the template, with `SAMPLE_ANSWER` as the reply.
        first_words: How the model starts its reply to `prompt`, special tokens included.
    """
    if close := next((close for start, close in THOUGHTS.items() if prompt.rstrip().endswith(start)), None):
        return f"{close}\n\n"
    # Such as gpt-oss's final channel.
    lead = answered.rpartition(SAMPLE_ANSWER)[0][len(prompt) :]
    if answered.startswith(prompt) and without_thoughts(lead):
        return lead
    words = first_words()
    return next((f"{start}\n\n{close}\n\n" for start, close in THOUGHTS.items() if start in words), "")


def without_thoughts(reply: str) -> str:
    """Empty if a thought never closes."""
    for start, close in THOUGHTS.items():
        reply = reply.rpartition(close)[2].partition(start)[0]
    return reply.strip()


def decode_answers(tokenizer: Any, tokens: Tensor) -> list[str]:
    """Empty for a reply that starts to reason all the same, since these few tokens leave no room for its answer."""
    marked, plain = (tokenizer.batch_decode(tokens, skip_special_tokens=skip) for skip in (False, True))
    return [
        "" if any(start in whole for start in THOUGHTS) else without_thoughts(text)
        for whole, text in zip(marked, plain, strict=True)
    ]
