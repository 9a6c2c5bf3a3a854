"""Statements to try as concepts, for the rows that the concepts so far leave unexplained.

They come from a chat model that reads groups of like clauses, from the phrases that set classes apart, and from the
parts of the classes' names. Small writers know little but English, so in other languages the texts' own plainest
clauses are candidates too.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, zip_longest

import numpy as np
from numpy.typing import NDArray

from ..clauses import WORD
from ..data.chats import Messages
from .chat import DEFAULT_WRITER, Chat
from .phrases import Phrases
from .prompts import claim_question, phrase_question, topic_question, write_replies
from .rounds import Floats
from .scorers import CosineScorer
from .statements import as_statement, parse_statements, topic_of

NEIGHBORS, SHOWN_NEIGHBORS = 20, slice(0, 5, 2)
QUOTED, MOST_QUOTED_WORDS = 3, 7
# The rows of the table of likenesses that are in memory at once.
CHUNK = 1024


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
        self.writer, self.phrases = writer, Phrases(clauses, rows, embedder)
        self.first_reply: str | None = None
        self._used_clauses, self._used_phrases = np.zeros(len(clauses), dtype=bool), set[str]()
        chunks = (embeddings[start : start + CHUNK] @ embeddings.T for start in range(0, len(clauses), CHUNK))
        self._near, self._likeness = map(np.concatenate, zip(*map(_nearest, chunks), strict=True))

    def for_residuals(self, residuals: Floats, count: int, classes: Sequence[str] = ()) -> list[str]:
        """From `count` groups and as many phrases that were not used before, the likeliest to help first.

        Args:
            residuals: `(clauses, classes)`: the classes less the probabilities that the concepts give them.
            classes: Names whose parts are to be tried too.
        """
        # So that a text with no reason counts the same in a common class as in a rare one.
        residuals = residuals / (1 - self.members.mean(0, dtype=np.float32)).clip(min=0.05)
        groups = list(self._groups(residuals, count))
        telling = self.phrases.telling(residuals, count, self._used_phrases)
        phrases = list(dict.fromkeys([*self.phrases.parts_of(classes), *telling]))
        self._used_phrases.update(phrases)
        topics = {phrase: self.phrases.as_topic(phrase) for phrase in phrases}
        shown = [[[self.clauses[index] for index in side] for side in group] for group in groups]
        sources: list[Iterable[str | None]] = [
            topics.values(),
            self._written([topic_question(each[0]) for each in shown]),
        ]
        # In another language the default writer makes out a topic, but not what is claimed.
        if not (self.phrases.languages and self.writer.public_name == DEFAULT_WRITER):
            others = [phrase for phrase, topic in topics.items() if not topic]
            sources.append(self._written([claim_question(*each) for each in shown]))
            sources.append(self._written([phrase_question(phrase, self.phrases.example(phrase)) for phrase in others]))
        if self.phrases.languages:
            places = [*(alike for alike, _ in groups), *map(self.phrases.places, phrases)]
            sources.append(chain(*zip_longest(*(self._plainest(each) for each in places if each))))
        return list(dict.fromkeys(filter(None, chain(*zip_longest(*sources)))))

    def _written(self, questions: Sequence[Messages]) -> list[str]:
        replies = write_replies(self.writer, questions)
        self.first_reply = self.first_reply or next(iter(replies), None)
        return [
            self.phrases.reworded(each) for reply in replies for each in parse_statements(reply, self.phrases.common)
        ]

    def mentions(self, statement: str) -> NDArray[np.bool_]:
        """Which clauses have the very phrase that `statement` says they are about."""
        return np.isin(range(len(self.clauses)), self.phrases.places(topic_of(statement)))

    def _groups(self, residuals: Floats, count: int) -> Iterator[tuple[list[int], list[int]]]:
        """Like clauses whose class the concepts miss, and the likest of the class that they are taken for."""
        near, own, members = self._near, residuals.argmax(1), self.members[self.rows]
        weights = self._likeness.clip(min=0) * residuals.max(1, keepdims=True).clip(min=0) ** 0.5
        # A clause that is there many times, such as a signature, counts once.
        weights[:, 1:] *= np.diff(self._likeness, axis=1) < -1e-6
        promise = (weights * residuals[near, own[:, None]]).sum(1)
        for _ in range(count):
            seed = int(np.where(self._used_clauses, -np.inf, promise).argmax())
            if self._used_clauses[seed]:
                return
            order = np.argsort(-self.embeddings @ self.embeddings[seed], kind="stable")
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
            if is_short and is_whole and self.phrases.frequent.issuperset(self.phrases.words[index]):
                found.append(as_statement(clause, self.phrases.common))
        return list(filter(None, found))[:QUOTED]


def _nearest(likeness: Floats) -> tuple[NDArray[np.intp], Floats]:
    near = np.argsort(-likeness, axis=1, kind="stable")[:, :NEIGHBORS].copy()
    return near, np.take_along_axis(likeness, near, 1)
