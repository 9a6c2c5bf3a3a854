"""Statements to try as concepts, for the rows that the concepts so far leave unexplained.

They come from a chat model that reads groups of like clauses, from the phrases that set classes apart, and from the
parts of the classes' names. Small writers know little but English, so in other languages the texts' own plainest
clauses are candidates too.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise, zip_longest

import numpy as np
from numpy.typing import NDArray
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from ..clauses import UNSPACED, WORD
from ..data.chats import Messages
from ..text import letter_words
from .chat import DEFAULT_WRITER, Chat
from .languages import foreign_languages
from .prompts import claim_question, phrase_question, topic_question, write_replies
from .rounds import Floats
from .scorers import CosineScorer
from .statements import ABOUT, FRAME, as_statement, name_parts, parse_statements, topic_of, with_a_subject

NEIGHBORS, SHOWN_NEIGHBORS = 20, slice(0, 5, 2)
# A word of fewer texts than this may be someone's own, so it enters no concept as a phrase or in a quoted clause.
FEWEST_TEXTS = 3
QUOTED, MOST_QUOTED_WORDS = 3, 7
# These words frame a noun. Each stands for the article that it takes as a topic.
BEFORE_A_NOUN = {"a": "a ", "an": "an ", "the": "the ", "of": "", "in": "", "for": "", "on": "", "about": ""}
POSSESSIVES = ("my", "our", "your", "his", "her", "its", "their")


class Candidates:
    """Reads `clauses`, each of which is from the text with its number in `rows`.

    Args:
        embeddings: The clauses', by `embedder`.
        members: `(texts, classes)`.
    """

    def __init__(
        self,
        clauses: Sequence[str],
        rows: NDArray[np.intp],
        embeddings: Floats,
        members: NDArray[np.bool_],
        writer: Chat,
        embedder: CosineScorer,
    ) -> None:
        self.clauses, self.rows, self.embeddings, self.members = clauses, rows, embeddings, members
        self.writer, self.embedder, self.languages = writer, embedder, foreign_languages(clauses)
        self.first_reply: str | None = None
        self._words = list(map(self._split, clauses))
        self._clauses_with: dict[str, list[int]] = defaultdict(list)
        for index, words in enumerate(self._words):
            for phrase in dict.fromkeys([*words, *map(" ".join, pairwise(words))]):
                self._clauses_with[phrase].append(index)
        self._frequent = {phrase for phrase, at in self._clauses_with.items() if len({*rows[at]}) >= FEWEST_TEXTS}
        self._common = {word for clause in clauses for word in letter_words(clause) if word.islower()}
        if self.languages[:1] == ["de"]:  # where every noun has a capital
            self._common |= self._frequent
        self._used_clauses, self._used_phrases = np.zeros(len(clauses), dtype=bool), set[str]()

    def _split(self, clause: str) -> list[str]:
        if not re.search(UNSPACED, clause):
            return re.findall(r"[^\W\d_]+(?:['’-][^\W\d_]+)*", clause.lower())
        tokens = self.embedder.tokenizer(clause, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return [word for start, end in tokens["offset_mapping"] if (word := clause[start:end].strip()).isalpha()]

    def for_residuals(self, residuals: Floats, count: int, classes: Sequence[str] = ()) -> list[str]:
        """From `count` groups and as many phrases that were not used before, the likeliest to help first.

        Args:
            residuals: `(clauses, classes)`: the classes less the probabilities that the concepts give them.
            classes: Names whose parts are to be tried too.
        """
        # So that a text with no reason counts the same in a common class as in a rare one.
        residuals = residuals / (1 - self.members.mean(0, dtype=np.float32)).clip(min=0.05)
        groups = list(self._groups(residuals, count))
        phrases = list(dict.fromkeys([*self._parts_of(classes), *self._phrases(residuals, count)]))
        self._used_phrases.update(phrases)
        topics = {phrase: self._as_topic(phrase) for phrase in phrases}
        shown = [[[self.clauses[index] for index in side] for side in group] for group in groups]
        sources: list[Iterable[str | None]] = [
            topics.values(),
            self._written([topic_question(each[0]) for each in shown]),
        ]
        # In another language the default writer makes out a topic, but not what is claimed.
        if not (self.languages and self.writer.public_name == DEFAULT_WRITER):
            others = [phrase for phrase, topic in topics.items() if not topic]
            sources.append(self._written([claim_question(*each) for each in shown]))
            sources.append(self._written([phrase_question(phrase, self._example(phrase)) for phrase in others]))
        if self.languages:
            places = [*(alike for alike, _ in groups), *(self._clauses_with[phrase] for phrase in phrases)]
            sources.append(chain(*zip_longest(*(self._plainest(each) for each in places if each))))
        return list(dict.fromkeys(filter(None, chain(*zip_longest(*sources)))))

    def _written(self, questions: Sequence[Messages]) -> list[str]:
        replies = write_replies(self.writer, questions)
        self.first_reply = self.first_reply or next(iter(replies), None)
        return [self._reworded(each) for reply in replies for each in parse_statements(reply, self._common)]

    def _reworded(self, statement: str) -> str:
        topic = topic_of(statement := with_a_subject(statement))
        if not topic or statement.startswith((f"{ABOUT}a ", f"{ABOUT}an ", ABOUT + topic)):
            return statement
        any_one = _indefinite(topic) + topic  # where "the team" would be one in particular
        return f"{ABOUT}{any_one}." if {f"{topic}s", any_one} & self._clauses_with.keys() else statement

    def mentions(self, statement: str) -> NDArray[np.bool_]:
        """Which clauses have the very phrase that `statement` says they are about."""
        return np.isin(range(len(self.clauses)), self._clauses_with.get(topic_of(statement) or "", []))

    def _groups(self, residuals: Floats, count: int) -> Iterator[tuple[list[int], list[int]]]:
        """Like clauses of one class, which it is not given for; and the likest of the class that is given instead."""
        likeness = self.embeddings @ self.embeddings.T
        near = np.argsort(-likeness, axis=1, kind="stable")[:, :NEIGHBORS]
        own, members = residuals.argmax(1), self.members[self.rows]
        weights = np.take_along_axis(likeness, near, 1).clip(min=0) * residuals.max(1, keepdims=True) ** 0.5
        # A clause that is there many times, such as a signature, counts once.
        weights[:, 1:] *= np.diff(np.take_along_axis(likeness, near, 1), axis=1) < -1e-6
        promise = (weights * residuals[near, own[:, None]]).sum(1)
        for _ in range(count):
            seed = int(np.where(self._used_clauses, -np.inf, promise).argmax())
            if self._used_clauses[seed]:
                return
            order = np.argsort(-likeness[seed], kind="stable")
            is_alike = members[order, own[seed]]
            alike, rival = order[is_alike][:NEIGHBORS], residuals[near[seed]].sum(0).argmin()
            self._used_clauses[[seed, *alike[: max(1, min(NEIGHBORS, is_alike.sum() // 8))]]] = True
            promise[order[: len(order) // (3 * count)]] /= 4  # so that one round looks at different things
            others = order[~is_alike & members[order, rival]]
            yield alike[SHOWN_NEIGHBORS].tolist(), (others if len(others) else order[~is_alike])[:2].tolist()

    def _plainest(self, group: Sequence[int]) -> list[str]:
        """Of the clauses most like the group, those that are short and whole, and have only common words."""
        found = []
        for index in np.argsort(-self.embeddings @ self.embeddings[group].mean(0), kind="stable")[: 3 * NEIGHBORS]:
            clause = self.clauses[index]
            is_short = len(WORD.findall(clause)) <= MOST_QUOTED_WORDS
            is_whole = not clause[0].islower() and clause[-1] in ".!。！，।"
            if is_short and is_whole and self._frequent.issuperset(self._words[index]):
                found.append(as_statement(clause, self._common))
        return list(filter(None, found))[:QUOTED]

    def _phrases(self, residuals: Floats, count: int) -> list[str]:
        """Those whose clauses share the most of what is unexplained."""

        def promise(phrase: str) -> float:
            places = self._clauses_with[phrase]
            return float((residuals[places].sum(0).clip(min=0) ** 2).sum() / (len(places) + FEWEST_TEXTS))

        chosen: list[str] = []
        for phrase in sorted(sorted(filter(self._is_fit, self._frequent - self._used_phrases)), key=promise)[::-1]:
            at = set(self._clauses_with[phrase])
            if len(chosen) < count and all(len(at & {*self._clauses_with[each]}) < 0.7 * len(at) for each in chosen):
                chosen.append(phrase)
        return chosen

    def _is_fit(self, phrase: str) -> bool:
        words = phrase.split()
        is_plain = all(part in self._common or part == part.upper() for part in letter_words(phrase))
        has_content = words[-1] not in ENGLISH_STOP_WORDS and words[0] not in {*FRAME, *BEFORE_A_NOUN, *POSSESSIVES}
        return is_plain and has_content and len(phrase) > (1 if re.search(UNSPACED, phrase) else 2)

    def _parts_of(self, classes: Sequence[str]) -> Iterator[str]:
        """The words of names that have several, as the texts write them."""
        for part in (part for name in classes for part in name_parts(name) if len(part) > 1):
            for place, word in enumerate(part):
                joined = "-".join(part[place : place + 2])
                if self._is_fit(phrase := joined if joined in self._frequent else word):
                    yield phrase

    def _example(self, phrase: str) -> str | None:
        clauses = sorted((self.clauses[index] for index in self._clauses_with.get(phrase, ())), key=len)
        return clauses[len(clauses) // 3] if clauses else None

    def _as_topic(self, phrase: str) -> str | None:
        """That the text is about the phrase, if English texts use it as a noun."""
        if self.languages:
            return None
        size, articles = len(phrase.split()), Counter[str]()
        for words in (self._words[index] for index in self._clauses_with.get(phrase, ())):
            for start in range(1, len(words)):
                is_last = {*words[start + size :][:1]} <= ENGLISH_STOP_WORDS
                if is_last and " ".join(words[start : start + size]) == phrase:
                    before = words[start - 1]
                    articles[_indefinite(phrase) if before in POSSESSIVES else BEFORE_A_NOUN.get(before, "none")] += 1
        del articles["none"]
        if articles.total() < max(1, 0.15 * len(self._clauses_with.get(phrase, ()))):
            return None
        return self._reworded(f"{ABOUT}{articles.most_common(1)[0][0]}{phrase}.")


def _indefinite(noun: str) -> str:
    return "" if re.search("[^s]s$", noun) else "an " if noun[0] in "aeiou" else "a "
