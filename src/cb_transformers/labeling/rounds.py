"""Labeling many clauses with few scores, on plain arrays: which pairs to score, and what the scores mean.

An entailment model ranks clauses well, but its probabilities hang on the wording: for one it says 0.9 of a true
clause, and for another 0.01. So a pair is judged by its strength: how far it stands above its concept's own floor.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit
from sklearn.linear_model import Ridge

Floats = NDArray[np.float32]
Mask = NDArray[np.bool_]
# Gives probabilities for the pairs that it is asked about.
Score = Callable[[Mask], Floats]

# Of the budget: what the first round may spend on clauses drawn at random, and then on the closest.
DRAWN_SHARE, CLOSEST_SHARE = 0.1, 0.2
MOST_DRAWN = 64
LATER_ROUNDS = 3

FLOOR_QUANTILE = 0.3
# In logits: what a cosine of 1 to the concept adds. It keeps a claim to the clauses that are about its subject.
SUBJECT_WEIGHT = 10.0
# The share of its lag behind the clause's strongest concept that a concept loses. "The waiter was rude" makes every
# complaint a little likelier, and only one of them much.
RIVALRY = 0.5
# The strength at which a label is 0.5, and the step that adds 1 to its logit.
PRESENT_AT, SOFTNESS = 5.3, 1.5
# A pair that was not scored is absent if its estimate is this far below that, and else unknown.
DOUBT = 1.0
# Some clauses stand out even for nonsense. So a concept is found only if the scorer says yes to this share of them.
CLEAR_SHARE = 0.02


class Rounds:
    """What is known so far of each `(clause, concept)` pair.

    Args:
        embeddings: The clauses', from which the logits that are not scored are estimated.
        cosines: `(clauses, concepts)`.
        is_background: Which clauses are not the user's, but about all kinds of things.
    """

    def __init__(self, embeddings: Floats, cosines: Floats, is_background: Mask) -> None:
        self.embeddings, self.cosines, self.is_background = embeddings, cosines, is_background
        self.logits = np.full_like(cosines, np.nan)
        self.asked = np.zeros_like(cosines, dtype=bool)
        # The clauses that are scored whatever they say, and so show the floor.
        self.drawn = np.ones_like(is_background)
        # Of each pair, by its score or else by an estimate of that.
        self.strengths = np.zeros_like(cosines)

    def spend(self, score: Score, budget: int, seed: int) -> None:
        """Score the pairs that may be present."""
        if budget >= self.asked.size:
            return self._ask(score, ~self.asked)
        share = budget // self.asked.shape[1]
        self.start(score, max(1, min(MOST_DRAWN, int(share * DRAWN_SHARE))), int(share * CLOSEST_SHARE), seed)
        for rounds_left in range(LATER_ROUNDS, 0, -1):
            self._ask(score, self._likeliest(~self.asked, max(0, budget - self.asked.sum()) // rounds_left))

    def start(self, score: Score, drawn: int, closest: int, seed: int) -> None:
        """Score each concept on so many clauses drawn at random, and on so many of the closest."""
        order = np.random.default_rng(seed).permutation(len(self.drawn))
        self.drawn[:] = False
        self.drawn[order[~self.is_background[order]][: drawn - drawn // 4]] = True
        self.drawn[order[self.is_background[order]][: drawn // 4]] = True
        wanted = np.zeros_like(self.asked)
        wanted[self.drawn] = True
        np.put_along_axis(wanted, np.argsort(-self.cosines, axis=0, kind="stable")[:closest], True, axis=0)
        self._ask(score, wanted)

    def pursue(self, score: Score, concepts: Mask, count: int) -> None:
        """Score the `count` likeliest other clauses for each of `concepts`."""
        wanted = np.zeros_like(self.asked)
        for column in np.flatnonzero(concepts):
            wanted |= self._likeliest(~self.asked & (np.arange(len(concepts)) == column), count)
        self._ask(score, wanted)

    def _likeliest(self, among: Mask, count: int) -> Mask:
        places, wanted = np.flatnonzero(among), np.zeros_like(among)
        wanted.flat[places[np.argsort(-self.strengths.flat[places], kind="stable")[:count]]] = True
        return wanted

    def _ask(self, score: Score, wanted: Mask) -> None:
        if len(changed := np.flatnonzero(wanted.any(0))):
            self.logits[wanted], self.asked[wanted] = logit(score(wanted)[wanted].clip(1e-5, 1 - 1e-5)), True
            self.strengths[:, changed] = self._strengths(changed)

    def _strengths(self, concepts: NDArray[np.intp]) -> Floats:
        logits, cosines = self.logits[:, concepts], self.cosines[:, concepts]
        for column, known in enumerate(~np.isnan(logits.T)):
            if known.any() and not known.all():
                features = np.column_stack([self.embeddings, 3 * cosines[:, column]])
                logits[~known, column] = Ridge().fit(features[known], logits[known, column]).predict(features[~known])
        claim = self._above_floor(np.nan_to_num(logits))
        # The subject alone never makes a concept present: "The food was good" is close to "The food was bad".
        return claim + np.minimum(SUBJECT_WEIGHT * self._above_floor(cosines), claim + PRESENT_AT / 2)

    def _above_floor(self, values: Floats) -> Floats:
        floor = np.quantile(values[self.drawn & ~self.is_background], FLOOR_QUANTILE, axis=0)
        # The background gives the floor of a concept that most of the user's clauses have.
        if len(others := values[self.drawn & self.is_background]):
            floor = np.minimum(floor, np.median(others, axis=0))
        return values - floor

    def labels(self) -> Floats:
        """In [0, 1], or NaN where a pair may be present and was not scored."""
        strengths, is_scored = self.strengths, ~np.isnan(self.logits)
        standing_out = is_scored & (strengths > PRESENT_AT) & ~self.is_background[:, None]
        is_found = (standing_out & (self.logits > 0)).sum(0) >= np.maximum(1, CLEAR_SHARE * standing_out.sum(0))
        strengths = np.where(is_found, strengths, -1e3)
        strengths = against_rival(strengths, strengths.max(1, keepdims=True))
        guessed = np.where(strengths < PRESENT_AT - DOUBT, 0, np.nan)
        return np.where(is_scored, as_labels(strengths), guessed).astype(np.float32)


def against_rival(strengths: Floats, rival: Floats) -> Floats:
    return strengths - RIVALRY * (rival - strengths).clip(min=0)


def as_labels(strengths: Floats) -> Floats:
    return expit((strengths - PRESENT_AT) / SOFTNESS)
