"""Choosing among candidate concepts: no duplicates, and only those that a trial finds to tell the classes apart."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .scorers import CosineScorer, Scorer

# Likenesses of statements. Opposites can be as close as paraphrases, so across classes the scorer decides.
PARAPHRASE = 0.8
RELATED = 0.6

TRIAL_PAIRS = 3000
FEWEST_TRIAL_TEXTS, MOST_TRIAL_TEXTS = 24, 60
# A concept's gap is its mean score in its class less that outside it. One that never applies has too small a gap, and
# one that always applies has too small a gap for its mean.
SMALLEST_GAP, SMALLEST_RELATIVE_GAP = 0.05, 0.2
# A wider gap earns nothing more, or the vaguest statements, which cover a whole class, would win.
AMPLE_GAP = 0.25


class Candidate(NamedTuple):
    statement: str
    label: int


def distinct_statements(counts: Counter[str], embedder: CosineScorer, limit: int) -> list[str]:
    """One class's statements, most echoed first, each standing for its paraphrases."""
    if not counts:
        return []
    statements, times = list(counts), np.array(list(counts.values()))
    cosines = embedder.likeness(statements)
    support = ((cosines - RELATED) / (1 - RELATED)).clip(min=0) @ times
    kept: list[int] = []
    for index in np.argsort(-support, kind="stable"):
        if len(kept) < limit and (cosines[index, kept] < PARAPHRASE).all():
            kept.append(index)
    return [statements[index] for index in kept]


def select_concepts(
    candidates: Sequence[Candidate], texts: Sequence[str], members: NDArray[np.bool_], scorer: Scorer, per_class: int
) -> list[Candidate]:
    """Take candidates one by one, for their gap and for being unlike those that their class already has.

    `members` says which texts are in which class.
    """
    inside, outside = _trial(candidates, texts, members, scorer)
    gaps = inside - outside
    useful = np.flatnonzero(gaps >= np.maximum(SMALLEST_GAP, SMALLEST_RELATIVE_GAP * inside)).tolist()
    if not useful:
        return []
    candidates, merit = [candidates[index] for index in useful], np.sqrt(gaps[useful].clip(max=AMPLE_GAP))
    statements, labels = [c.statement for c in candidates], np.array([c.label for c in candidates])
    cosines = scorer.shortlister.likeness(statements)
    same = _equivalent(statements, cosines, scorer)

    kept: list[int] = []
    novelty, is_open = np.ones(len(candidates)), np.ones(len(candidates), dtype=bool)
    while is_open.any():
        kept.append(best := int(np.where(is_open, merit * novelty, -np.inf).argmax()))
        classmates = labels == labels[best]
        novelty = np.where(classmates, np.minimum(novelty, 1 - cosines[best]), novelty)
        is_open &= ~same[best] & ~(classmates & (classmates[kept].sum() >= per_class))
    return [candidates[index] for index in kept]


def _trial(
    candidates: Sequence[Candidate], texts: Sequence[str], members: NDArray[np.bool_], scorer: Scorer
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Each candidate's mean score on texts of its class, and on other texts."""
    size = min(MOST_TRIAL_TEXTS, max(FEWEST_TRIAL_TEXTS, TRIAL_PAIRS // len(candidates)))
    inside = members & (members.cumsum(0) <= size - size // 3)
    outside = ~members & ((~members).cumsum(0) <= size // 3)
    rows, labels = np.flatnonzero((inside | outside).any(1)), [candidate.label for candidate in candidates]
    inside, outside = inside[rows][:, labels], outside[rows][:, labels]
    scores = scorer.score([texts[row] for row in rows.tolist()], [c.statement for c in candidates], inside | outside)

    def mean(where: NDArray[np.bool_]) -> NDArray[np.float32]:
        known = where & ~np.isnan(scores)
        return np.where(known, scores, 0).sum(0) / known.sum(0).clip(min=1)

    return mean(inside), np.where(outside.any(0), mean(outside), mean(inside))


def _equivalent(statements: Sequence[str], cosines: NDArray[np.float32], scorer: Scorer) -> NDArray[np.bool_]:
    """Which statements each follow from the other."""
    identical = np.equal.outer(statements, statements)
    if isinstance(scorer, CosineScorer):  # which would call all related statements true of each other
        return identical | (cosines >= PARAPHRASE)
    follows = scorer.score(statements, statements, (cosines >= RELATED) & ~identical) > 0.5
    return identical | (follows & follows.T)
