"""Labeling a data set's texts clause by clause, which tells a text classifier where each concept is."""

import time
from collections.abc import Sequence
from functools import partial
from itertools import chain

import numpy as np
from datasets import Dataset
from numpy.typing import NDArray
from transformers.utils import logging

from ..clauses import clause_spans
from ..concepts import ConceptSet, ConceptsLike
from ..data.clause_labels import clause_names, highest_labels, with_clause_labels
from ..data.columns import read_texts, require_dataset
from ..data.concept_labels import label_sources, read_concept_labels, with_concept_labels, without_stored_labels
from .languages import models_for
from .rounds import Floats, Mask, Rounds, Score
from .scorers import UNRELATED, CosineScorer, Scorer, ScorerLike, as_scorer
from .scoring import check_budget
from .statements import VERDICTS, topic_of

logger = logging.get_logger(f"transformers.{__name__}")

DEFAULT_BUDGET = 12_000
FEWEST_PAIRS_PER_CONCEPT = 200
# With fewer scores than this for each clause, most of those that have a concept would go unscored.
PAIRS_PER_CLAUSE = 2

# Model-written, about all kinds of things. They show how the scorer answers where a concept is absent.
BACKGROUND = (
    *UNRELATED,
    "The sequel is funnier and warmer than the original.",
    "The battery died after two days.",
    "These headphones sound wonderful.",
    "The last three chapters drag badly.",
)


def score_clauses(
    data: Dataset,
    concepts: ConceptsLike,
    *,
    scorer: ScorerLike = "entailment",
    budget: int | None = None,
    text_column: str = "text",
    seed: int = 0,
) -> Dataset:
    """Label a text classifier's rows as `train` does: return `data` with `concept_labels` and `clause_labels`.

    Labels that `data` already has are kept: those in a column named after a concept, and those in an earlier
    `concept_labels`. The class in `label` is never read. Scores are cached on disk as they come.

    Args:
        data: Rows of texts.
        concepts: A `ConceptSet`, or the list or mapping that would build one. Pass all of a model's together, since
            they compete for each clause.
        scorer: As in `score_concepts`, but "entailment" is a larger model.
        budget: How many clause-concept pairs to have scored: by default 12,000, or 200 a concept if that is more. That
            labels up to half as many clauses. Any other rows stay NaN, and teach the class alone.
        text_column: The column of texts.
        seed: The seed of the draw of rows.

    Returns:
        The same rows, each with a mapping from concept to label, and a list of clauses with theirs.

    Example:
        ```python
        rows = cbt.score_clauses(rows, ["The food was bad.", "The wait was long."])
        ```
    """
    concepts = ConceptSet(concepts)
    require_dataset(data)
    texts, given = read_texts(data, text_column), read_concept_labels(data, concepts.names, [text_column])
    scorer, is_due = as_scorer(scorer, models_for(texts, concepts.descriptions), strong=True), np.isnan(given)
    if clause_names(data):  # those are all made again, since a new concept needs its rivals
        is_due = np.isnan(read_concept_labels(without_stored_labels(data), concepts.names, [text_column]))
    if not (due := np.flatnonzero(is_due.any(0)).tolist()):
        return with_concept_labels(data, given, concepts.names, label_sources(data))
    budget = default_budget(len(due)) if budget is None else budget
    check_budget(budget, len(due))

    order = np.random.default_rng(seed).permutation(np.flatnonzero(is_due.any(1)))
    by_row = clauses_of_some(texts, order, budget // min(PAIRS_PER_CLAUSE, len(due)))
    places = {clause: place for place, clause in enumerate(dict.fromkeys(chain(*by_row)))}
    labels = np.full((len(places), len(concepts)), np.nan, dtype=np.float32)
    if places:
        wanted = ConceptSet([concepts[index] for index in due]).descriptions
        labels[:, due] = _label(list(places), wanted, scorer, budget, seed)
    if missing := [repr(concepts[index].name) for index in due if not (labels[:, index] > 0.5).any()]:
        logger.warning(f"The scorer found these concepts in no clause, so reword or drop them: {', '.join(missing)}")

    for row, clauses in enumerate(by_row):
        if clauses:
            found = highest_labels(labels[[places[clause] for clause in clauses]])
            given[row] = np.where(np.isnan(given[row]), found, given[row])
    sources = list(dict.fromkeys([*label_sources(data), scorer.description]))
    data = with_concept_labels(data, given, concepts.names, sources)
    return with_clause_labels(data, by_row, labels[[places[clause] for clause in chain(*by_row)]], concepts.names)


def default_budget(concepts: int) -> int:
    return max(DEFAULT_BUDGET, FEWEST_PAIRS_PER_CONCEPT * concepts)


def clauses_of_some(
    texts: Sequence[str], rows: NDArray[np.intp], most: int, of_each: int | None = None
) -> list[list[str]]:
    """The clauses of `rows`, taken in turn until there are `most` different ones, and none for the others."""
    by_row: list[list[str]] = [[] for _ in texts]
    seen: set[str] = set()
    for row in rows:
        by_row[row] = [texts[row][start:end] for start, end in clause_spans(texts[row])[:of_each]]
        seen.update(by_row[row])
        if len(seen) >= most:
            break
    return by_row


def _label(clauses: list[str], descriptions: list[str], scorer: Scorer, budget: int, seed: int) -> Floats:
    if isinstance(scorer, CosineScorer):
        return scorer.score(clauses, descriptions, np.ones((len(clauses), len(descriptions)), dtype=bool))
    rounds, score = ClauseReader(clauses, scorer).rounds(descriptions)
    rounds.spend(score, budget, seed)
    return rounds.labels()[: len(clauses)]


class ClauseReader:
    """Holds `clauses`, followed by the background, ready to be scored for any concepts."""

    def __init__(self, clauses: Sequence[str], scorer: Scorer) -> None:
        self.clauses, self.scorer, embed = [*clauses, *BACKGROUND], scorer, scorer.shortlister.embed
        self.embeddings, self.is_background = embed(self.clauses), np.arange(len(self.clauses)) >= len(clauses)
        self._center = self.embeddings[: len(clauses)].mean(0)
        self._verdicts = np.linalg.qr(np.stack([embed(each).mean(0) - self._center for each in VERDICTS], axis=1)).Q
        self.seconds = 0.0

    def rounds(self, descriptions: Sequence[str]) -> tuple[Rounds, Score]:
        claims = self.scorer.shortlister.embed([topic_of(each) or each for each in descriptions], as_queries=True)
        cosines = self._subjects(self.embeddings) @ self._subjects(claims).T
        return Rounds(self.embeddings, cosines, self.is_background), partial(self._score, descriptions)

    def _score(self, descriptions: Sequence[str], wanted: Mask) -> Floats:
        start, scores = time.perf_counter(), self.scorer.score(self.clauses, descriptions, wanted)
        self.seconds += time.perf_counter() - start
        return scores

    def _subjects(self, vectors: Floats) -> Floats:
        """Without what verdicts on nothing share, which leaves what a clause is about."""
        vectors = (vectors - self._center) - (vectors - self._center) @ self._verdicts @ self._verdicts.T
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-6)
