"""Cutting a text into clauses: the spans that a scorer labels, and that are shown as evidence."""

import re
from itertools import pairwise

Span = tuple[int, int]

SENTENCE_END = re.compile(r"""(?:[.!?…؟।]\s?)*[.!?…؟।]+["'”’)]*(?=\s)|[。！？；;]+|\n""")
PAUSE = re.compile(
    r"[,:،](?=\s)|[，：]|\s(?:[-–—]\s?)+(?=\s)|—|\s(?=(?:but|although|though|however|whereas|yet|except)\b)"
    r"|\s(?=and (?:the|our|my|their|i|we|it|they)\b)",
    re.IGNORECASE,
)
# In scripts without spaces, two characters count as a word.
WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]{1,2}|[^\W_]+(?:['’][^\W_]+)?")
# A shorter part says nothing alone, as in "The food, however, was bad".
FEWEST_WORDS = 3
MOST_WORDS = 40


def clause_spans(text: str) -> list[Span]:
    """The clauses of `text` in order, without the space around them. Together they hold all else."""
    cuts = [0]
    for start, end in _split(text, (0, len(text)), SENTENCE_END, 1):
        for clause in _split(text, (start, end), PAUSE, FEWEST_WORDS):
            words = [word.start() for word in WORD.finditer(text, *clause)]
            parts = -(-len(words) // MOST_WORDS)
            cuts += [*(words[nth * len(words) // parts] for nth in range(1, parts)), clause[1]]
    spans = []
    for start, end in pairwise(cuts):
        if stripped := text[start:end].strip():
            spans.append((start := text.index(stripped, start), start + len(stripped)))
    return spans


def _split(text: str, span: Span, boundary: re.Pattern[str], fewest_words: int) -> list[Span]:
    """Cut after each `boundary` that leaves enough words on both sides."""
    start, end = span
    words = [word.start() for word in WORD.finditer(text, start, end)]
    cuts, used, before = [start], 0, 0
    for match in boundary.finditer(text, start, end):
        while before < len(words) and words[before] < match.end():
            before += 1
        if min(before - used, len(words) - before) >= fewest_words:
            cuts.append(match.end())
            used = before
    return list(pairwise([*cuts, end]))
