"""One round after another: draw candidates for what is unexplained, try them, and keep the best."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain

import numpy as np

from ..concepts import ConceptSet
from .candidates import Candidates
from .chat import Chat
from .clause_scoring import ClauseReader, clauses_of_some
from .languages import MULTILINGUAL, models_for
from .rounds import Floats, Mask, Rounds, Score, against_rival, as_labels
from .scorers import CosineScorer, Scorer
from .selection import Coverage
from .statements import say_too_little

SAMPLED_TEXTS, SAMPLED_CLAUSES, FEWEST_PER_CLASS = 1000, 2500, 20
# For the rows that rare classes add; and of one text.
MOST_EXTRA_CLAUSES, MOST_CLAUSES_OF_A_TEXT = 7500, 50
FEWEST_GROUPS, MOST_GROUPS = 16, 64
CANDIDATES_PER_GROUP = 4
# Closer statements are one candidate. Opposites can be nearly as close, and other wordings deserve their trial.
SAME = 0.9

# A trial scores this many clauses drawn at random, as many of the closest, and as many of the likeliest after those.
TRIAL_PAIRS = 16
# A candidate that is about to be kept is followed up in larger steps, as long as this share of a step has it.
FOLLOWING_PAIRS, LEAST_YIELD = 48, 0.2
# The label from which a model learns to be sure enough of a concept to show it.
SURE = 0.85
# Of the clauses with such a label, the share that must have its very words, or a plain yes from the scorer.
LEAST_RELIABILITY = 0.5
# A clause that has a reason already gets a truer one from a candidate that is this much closer to its subject. That
# counts for this share of what a first reason would.
CLOSER, TRUER_WEIGHT = 0.15, 0.05
# A clause with no concept this close to its subject is looked at again, with this weight, in any text.
BARE, BARE_WEIGHT = 0.2, 0.3
# The mean cosine to its clauses, under which a statement is about nothing in particular.
LEAST_CLOSENESS = 0.06
# Two concepts that share this much of their clauses, both ways, are one.
SYNONYMS = 0.6


@dataclass
class Kept:
    statement: str
    classes: list[int]
    strengths: Floats
    cosines: Floats


class Search:
    """Works on a sample of `texts`, which are in the `classes` that `members` says."""

    def __init__(
        self,
        texts: Sequence[str],
        members: Mask,
        classes: Sequence[str],
        writer: Chat,
        scorer: Scorer,
        per_class: int,
        seed: int,
    ) -> None:
        self.classes, self.scorer, self.per_class, self.seed = classes, scorer, per_class, seed
        sample = _sample(texts, members, seed)
        clauses, members = list(chain(*sample.values())), members[list(sample)]
        self.rows = np.repeat(np.arange(len(sample)), list(map(len, sample.values())))
        self.reader, self.coverage = ClauseReader(clauses, scorer), Coverage(members)
        embeddings, self.embedder = self.reader.embeddings[: len(clauses)], scorer.shortlister
        self.candidates = Candidates(clauses, self.rows, embeddings, members, writer, self.embedder)
        if models_for((), classes) == MULTILINGUAL and not self.candidates.phrases.languages:
            self.embedder = CosineScorer(MULTILINGUAL.embedder, device=self.embedder.device)
        self.tried: list[str] = []
        self.kept: list[Kept] = []
        self.pairs, self._sure = 0, np.zeros((len(clauses), 0), dtype=bool)
        self._nothing_kept, self._closest = Coverage(members), np.full(len(clauses), -1.0)

    @property
    def named_share(self) -> float:
        return float(self.coverage.named.mean())

    @property
    def concepts(self) -> ConceptSet:
        by_class = enumerate(self.classes)
        return ConceptSet({name: [c.statement for c in self.kept if label in c.classes] for label, name in by_class})

    def run_round(self) -> None:
        if not (statements := self._draw()):
            return
        self.tried += statements
        trials, score = self.reader.rounds(statements)
        trials.start(score, TRIAL_PAIRS, TRIAL_PAIRS, self.seed)
        trials.pursue(score, is_open := np.ones(len(statements), dtype=bool), TRIAL_PAIRS)
        is_followed, is_literal = ~is_open, np.column_stack(list(map(self.candidates.mentions, statements)))
        while True:
            found, reliability = self._assess(trials, is_followed, is_literal)
            merits = np.where(is_open, self._merits(found, trials.cosines[: len(self.rows)], reliability), -np.inf)
            if merits[best := int(merits.argmax())] == -np.inf:
                break
            if is_followed[best]:
                is_open[best] = False
                self._keep(statements[best], trials, best, found[:, [best]])
            else:  # and then it has to be the best again
                is_followed[best] = True
                self._follow(trials, score, best)
        self.pairs += int(trials.asked.sum())

    def _draw(self) -> list[str]:
        groups = min(MOST_GROUPS, FEWEST_GROUPS + len(self.classes) // 2)
        is_bare = (self._closest < BARE)[:, None] & bool(self.kept)
        residuals, at_first = (each.residuals[self.rows] for each in (self.coverage, self._nothing_kept))
        residuals = residuals + BARE_WEIGHT * is_bare * at_first
        drawn = self.candidates.for_residuals(residuals, groups, () if self.tried else self.classes)
        return self._new(drawn)[: CANDIDATES_PER_GROUP * groups + 2 * len(self.classes)]

    def _merits(self, found: Mask, cosines: Floats, reliability: Floats) -> Floats:
        """Of the candidates that are `found` in these clauses, and minus infinity for those that are unfit."""
        present, sizes = self._by_text(found), found.sum(0)
        truer = self._by_text(found & (cosines > self._closest[:, None] + CLOSER))
        gains = self.coverage.gains(present) + TRUER_WEIGHT * self._nothing_kept.gains(truer)
        closeness = (cosines * found).sum(0) / sizes.clip(min=1)
        shared = found.T.astype(float) @ self._sure
        is_new = (shared <= SYNONYMS * np.maximum.outer(sizes, self._sure.sum(0))).all(1)
        is_fit = (gains >= self.coverage.least_gain) & (reliability >= LEAST_RELIABILITY)
        is_fit &= (
            (closeness >= LEAST_CLOSENESS) & is_new & self._has_room[self._nothing_kept.excess(present).argmax(1)]
        )
        # A vague statement gains most, so a specific one has to go first, and take its clauses.
        return np.where(is_fit, gains * reliability**2 * closeness, -np.inf)

    @property
    def _has_room(self) -> Mask:
        taken = Counter(label for each in self.kept for label in each.classes)
        return np.array([taken[label] < self.per_class for label in range(len(self.classes))])

    def _keep(self, statement: str, trials: Rounds, column: int, found: Mask) -> None:
        [excess] = self._nothing_kept.excess(self._by_text(found))
        classes = np.flatnonzero((excess >= excess.max() / 2) & self._has_room).tolist()
        strengths, cosines = self._scored_strengths(trials)[:, column], trials.cosines[: len(self.rows), column]
        self.kept.append(Kept(statement, classes, strengths, cosines))
        self._sure = self._is_sure(np.column_stack([each.strengths for each in self.kept]))
        self._closest = np.where(self._sure, np.column_stack([each.cosines for each in self.kept]), -1).max(1)
        self.coverage.fit(self._by_text(self._sure))

    def _follow(self, trials: Rounds, score: Score, column: int) -> None:
        found, least = -np.inf, LEAST_YIELD * FOLLOWING_PAIRS
        while (now := self._is_sure(self._scored_strengths(trials))[:, column].sum()) - found >= least:
            found = now
            trials.pursue(score, np.arange(trials.asked.shape[1]) == column, FOLLOWING_PAIRS)

    def _new(self, statements: list[str]) -> list[str]:
        if not statements:
            return []
        is_empty = say_too_little(statements, self.classes, self.embedder)
        likeness = self.embedder.likeness([*self.tried, *statements])
        known = list(range(len(self.tried)))
        for index in (len(self.tried) + np.flatnonzero(~is_empty)).tolist():
            if (likeness[index, known] < SAME).all():
                known.append(index)
        return [statements[index - len(self.tried)] for index in known[len(self.tried) :]]

    def _assess(self, trials: Rounds, is_followed: Mask, is_literal: Mask) -> tuple[Mask, Floats]:
        """Which clauses have each candidate, by estimates too until it is followed up; and how reliably it is read."""
        scored = self._is_sure(self._scored_strengths(trials))
        estimated = self._is_sure(trials.strengths[: len(self.rows)])
        agreed = scored & (is_literal | (trials.logits[: len(self.rows)] > 0))
        reliability = agreed.sum(0) / scored.sum(0).clip(min=1)
        return np.where(is_followed, scored, estimated), reliability

    def _scored_strengths(self, trials: Rounds) -> Floats:
        return np.where(np.isnan(trials.logits), 0, trials.strengths)[: len(self.rows)]

    def _is_sure(self, strengths: Floats) -> Mask:
        rival = reduce(np.maximum, (each.strengths for each in self.kept), np.zeros(len(self.rows), np.float32))
        return as_labels(against_rival(strengths, rival[:, None])) > SURE

    def _by_text(self, by_clause: Mask) -> Mask:
        return np.logical_or.reduceat(by_clause, np.flatnonzero(np.diff(self.rows, prepend=-1)))


def _sample(texts: Sequence[str], members: Mask, seed: int) -> dict[int, list[str]]:
    """Clauses by row. They are drawn in the order of `score_clauses`, which so finds their scores in the cache."""
    order = np.random.default_rng(seed).permutation(len(texts))
    drawn = clauses_of_some(texts, order[:SAMPLED_TEXTS], SAMPLED_CLAUSES, MOST_CLAUSES_OF_A_TEXT)
    lacking = FEWEST_PER_CLASS - members[list(map(bool, drawn))].sum(0)
    rest = order[[not drawn[row] for row in order]]
    rare = rest[(members[rest] & (members[rest].cumsum(0) <= lacking)).any(1)]
    added = clauses_of_some(texts, rare, MOST_EXTRA_CLAUSES, MOST_CLAUSES_OF_A_TEXT)
    return {row: clauses for row in range(len(texts)) if (clauses := drawn[row] or added[row])}
