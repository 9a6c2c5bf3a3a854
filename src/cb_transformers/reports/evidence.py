"""From the token that set a concept to the clause around it."""

from bisect import bisect_right
from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from ..clauses import evidence_spans
from ..data.tokens import placed_tokens
from .decisions import Evidence


def evidence_at(tokenizer: PreTrainedTokenizerBase, text: str, length: int, peaks: Sequence[int]) -> list[Evidence]:
    """For each of `peaks`, which are places among the `length` tokens that the model read of `text`."""
    spans, starts = evidence_spans(text) or [(0, len(text))], [0]
    if len(spans) > 1:
        starts = [tokens.start for tokens in placed_tokens(tokenizer, text, spans, length)]
    found = (spans[max(0, bisect_right(starts, peak) - 1)] for peak in peaks)
    return [Evidence(start, end, text[start:end]) for start, end in found]
