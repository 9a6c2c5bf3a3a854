"""The words and pairs of words of some clauses: which of them set classes apart, and which can be topics."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from ..clauses import UNSPACED
from ..text import letter_words
from .languages import foreign_languages
from .rounds import Floats
from .scorers import CosineScorer
from .statements import ABOUT, FRAME, name_parts, topic_of, with_a_subject

# A word of fewer texts than this may be someone's own, so it enters no concept as a phrase or in a quoted clause.
FEWEST_TEXTS = 3
# A phrase that shares this much of its clauses with a better one adds nothing.
OVERLAP = 0.7
# These words frame a noun. Each stands for the article that it takes as a topic.
BEFORE_A_NOUN = {"a": "a ", "an": "an ", "the": "the ", "of": "", "in": "", "for": "", "on": "", "about": ""}
POSSESSIVES = ("my", "our", "your", "his", "her", "its", "their")
LEAST_NOUN_SHARE = 0.15


class Phrases:
    """Of `clauses`, each from the text with its number in `rows`. `embedder` finds words where no spaces do."""

    def __init__(self, clauses: Sequence[str], rows: NDArray[np.intp], embedder: CosineScorer) -> None:
        self.clauses, self.languages = clauses, foreign_languages(clauses)
        self.words = [_split(clause, embedder) for clause in clauses]
        places = defaultdict(list)
        for index, words in enumerate(self.words):
            for phrase in dict.fromkeys([*words, *map(" ".join, pairwise(words))]):
                places[phrase].append(index)
        self._places = dict(places)
        self.frequent = {phrase for phrase, at in places.items() if len({*rows[at]}) >= FEWEST_TEXTS}
        # The words that are no names.
        self.common = {word for clause in clauses for word in letter_words(clause) if word.islower()}
        if self.languages[:1] == ["de"]:  # where every noun has a capital
            self.common |= self.frequent

    def places(self, phrase: str | None) -> list[int]:
        """The clauses that have it."""
        return self._places.get(phrase or "", [])

    def example(self, phrase: str) -> str | None:
        clauses = sorted((self.clauses[index] for index in self.places(phrase)), key=len)
        return clauses[len(clauses) // 3] if clauses else None

    def telling(self, residuals: Floats, count: int, used: set[str]) -> list[str]:
        """Those whose clauses share the most of what is unexplained."""

        def promise(phrase: str) -> tuple[float, str]:
            at = self.places(phrase)
            return float((residuals[at].sum(0).clip(min=0) ** 2).sum() / (len(at) + FEWEST_TEXTS)), phrase

        chosen: list[str] = []
        for phrase in sorted(filter(self._is_fit, self.frequent - used), key=promise, reverse=True):
            at = set(self.places(phrase))
            if len(chosen) < count and all(
                len(at.intersection(self.places(each))) < OVERLAP * len(at) for each in chosen
            ):
                chosen.append(phrase)
        return chosen

    def parts_of(self, classes: Sequence[str]) -> Iterator[str]:
        """The words of names that have several, as the texts write them."""
        for part in (part for name in classes for part in name_parts(name) if len(part) > 1):
            for place, word in enumerate(part):
                joined = "-".join(part[place : place + 2])
                if self._is_fit(phrase := joined if joined in self.frequent else word):
                    yield phrase

    def _is_fit(self, phrase: str) -> bool:
        words = phrase.split()
        is_no_name = all(part in self.common or part == part.upper() for part in letter_words(phrase))
        has_content = words[-1] not in ENGLISH_STOP_WORDS and words[0] not in {*FRAME, *BEFORE_A_NOUN, *POSSESSIVES}
        return is_no_name and has_content and len(phrase) > (1 if re.search(UNSPACED, phrase) else 2)

    def as_topic(self, phrase: str) -> str | None:
        """That the text is about the phrase, if English texts use it as a noun."""
        if self.languages:
            return None
        size, articles = len(phrase.split()), Counter[str]()
        for words in (self.words[index] for index in self.places(phrase)):
            for start, before in enumerate(words, 1):
                is_last = ENGLISH_STOP_WORDS.issuperset(words[start + size :][:1])
                is_framed = before in POSSESSIVES or before in BEFORE_A_NOUN
                if is_framed and is_last and " ".join(words[start : start + size]) == phrase:
                    articles[BEFORE_A_NOUN.get(before, _indefinite(phrase))] += 1
        if articles.total() < max(1, LEAST_NOUN_SHARE * len(self.places(phrase))):
            return None
        return self.reworded(f"{ABOUT}{articles.most_common(1)[0][0]}{phrase}.")

    def reworded(self, statement: str) -> str:
        """As a scorer reads it best. To that, "the team" would be one in particular."""
        topic = topic_of(statement := with_a_subject(statement))
        if not topic or not statement.startswith(f"{ABOUT}the "):
            return statement
        any_one = _indefinite(topic) + topic
        return f"{ABOUT}{any_one}." if self.places(f"{topic}s") or self.places(any_one) else statement


def _split(clause: str, embedder: CosineScorer) -> list[str]:
    if not re.search(UNSPACED, clause):
        return re.findall(r"[^\W\d_]+(?:['\u2019-][^\W\d_]+)*", clause.lower())
    tokens = embedder.tokenizer(clause, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    return [word for start, end in tokens["offset_mapping"] if (word := clause[start:end].strip()).isalpha()]


def _indefinite(noun: str) -> str:
    return "" if re.search("[^s]s$", noun) else "an " if noun[0] in "aeiou" else "a "
