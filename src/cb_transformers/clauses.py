"""Cutting a text into clauses: the spans that a scorer labels, and that are shown as evidence."""

import re
from itertools import pairwise

Span = tuple[int, int]

SENTENCE_END = re.compile(r"""[.!?…؟।]["'”’)]*(?=\s)(?! [.!?])|[。！？；;]+|\n""")
TURN = re.compile(r"(?:but|although|though|however|whereas|yet|except|and (?:the|our|my|their|i|we|it|they))\b", re.I)
PAUSE = re.compile(rf"[,:،](?=\s)|[，：]|\s(?:[-–—]\s?)+(?=\s)|—|\s(?={TURN.pattern})", re.I)
UNSPACED = r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]"
# Their vowel signs are no letters to `re`.
INDIC = r"[\u0900-\u0963\u0966-\u0dff]"
# In scripts without spaces, two characters count as a word.
WORD = re.compile(rf"{UNSPACED}{{1,2}}|(?:[^\W_]|{INDIC})+(?:['’][^\W_]+)?")
# A shorter part says nothing alone, as in "The food, however, was bad".
FEWEST_WORDS = 3
MOST_WORDS = 40
MOST_JOINED_CHARACTERS = 160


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


def evidence_spans(text: str) -> list[Span]:
    """The clauses, but joined where only a mark parts them: a list or an aside says little without its neighbor."""
    spans: list[Span] = []
    for start, end in clause_spans(text):
        is_paused = spans and text[spans[-1][1] - 1] in ",:;-–—" and "\n" not in text[spans[-1][1] : start]
        if is_paused and not TURN.match(text, start) and end - spans[-1][0] <= MOST_JOINED_CHARACTERS:
            start = spans.pop()[0]
        spans.append((start, end))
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
