"""Labeling a data set's texts with concepts."""

import zlib
from collections.abc import Sequence

import numpy as np
from datasets import Dataset
from numpy.typing import NDArray

from ..concepts import ConceptSet, ConceptsLike
from ..data.chats import chat_columns, read_conversations
from ..data.columns import read_texts, require_dataset
from ..data.concept_labels import label_sources, read_concept_labels, with_concept_labels, without_stored_labels
from .languages import models_for
from .scorers import PairScorer, ScorerLike, as_scorer

DEFAULT_BUDGET = 8000
FEWEST_PAIRS_PER_CONCEPT = 100


def score_concepts(
    data: Dataset,
    concepts: ConceptsLike,
    *,
    scorer: ScorerLike = "entailment",
    budget: int | None = None,
    text_column: str = "text",
    seed: int = 0,
) -> Dataset:
    """Return `data` with a `concept_labels` column: for each text, a score in [0, 1] or NaN per concept.

    Labels that `data` already has are kept: those in a column named after a concept, and those in an earlier
    `concept_labels`. The class in `label` is never read. Scores by entailment or a chat model are cached on disk as
    they come, so a run that was killed goes on where it stopped. Of `messages`, or `prompt` and `completion`, the
    replies alone are scored.

    Args:
        data: Rows of texts or conversations.
        concepts: A `ConceptSet`, or the list or mapping that would build one.
        scorer: "entailment", "cosine", an `EntailmentScorer` or `CosineScorer` with a model of your choice, a
            `ChatModel` or a `ChatEndpoint`.
        budget: How many text-concept pairs to have scored, counting those in an earlier `concept_labels`. The rest
            stay NaN and add no loss in training. By default 8,000, or 100 a concept if that is more; for cosine, all.
            Concepts get equal shares. Half of a share goes to the texts closest by cosine, which finds the positives
            of a rare concept, and half to texts drawn uniformly.
        text_column: The column of texts.
        seed: The seed of that draw.

    Returns:
        The same rows, each with a mapping from concept to score.

    Example:
        ```python
        rows = cbt.score_concepts(rows, ["The food was bad.", "The wait was long."])
        ```
    """
    concepts, texts = ConceptSet(concepts), scored_texts(data, text_column)
    scorer = as_scorer(scorer, models_for(texts, concepts.descriptions))
    if budget is None and isinstance(scorer, PairScorer):
        budget = max(DEFAULT_BUDGET, FEWEST_PAIRS_PER_CONCEPT * len(concepts))

    labels = read_concept_labels(data, concepts.names, reserved=[text_column])
    wanted = np.isnan(labels)
    scorable = np.isnan(read_concept_labels(without_stored_labels(data), concepts.names, [text_column])).sum(0)
    if budget is not None and budget < scorable.sum():
        check_budget(budget, int(np.count_nonzero(scorable)))
        due = (equal_shares(budget, scorable) - (scorable - wanted.sum(0))).clip(min=0)
        cosines = scorer.shortlister.cosines(texts, concepts.descriptions) if due.any() else np.zeros_like(labels)
        wanted = choose_pairs(wanted, cosines, due, concepts.descriptions, seed)
    if wanted.any():
        labels[wanted] = scorer.score(texts, concepts.descriptions, wanted)[wanted]
    sources = dict.fromkeys([*label_sources(data), *[scorer.description] * bool(wanted.any())])
    return with_concept_labels(data, labels, concepts.names, list(sources))


def check_budget(budget: int, concepts: int) -> None:
    if budget < concepts:
        raise ValueError(f"A budget of {budget} pairs is less than one for each of the {concepts} concepts.")


def scored_texts(data: Dataset, text_column: str) -> list[str]:
    require_dataset(data)
    if chat_columns(data.column_names):
        return [conversation.replies for conversation in read_conversations(data)]
    return read_texts(data, text_column)


def equal_shares(budget: int, capacities: NDArray[np.int64]) -> NDArray[np.int64]:
    """Share out `budget`. What one concept cannot spend passes to the others."""
    shares = np.zeros_like(capacities)
    for done, column in enumerate(np.argsort(capacities, kind="stable")):
        shares[column] = min(capacities[column], (budget - shares.sum()) // (len(capacities) - done))
    return shares


def choose_pairs(
    missing: NDArray[np.bool_],
    cosines: NDArray[np.float32],
    counts: NDArray[np.int64],
    descriptions: Sequence[str],
    seed: int,
) -> NDArray[np.bool_]:
    """Choose `counts` of each concept's `missing` pairs.

    Each concept takes the head of a queue of its own, in which close and random texts alternate. So whatever other
    concepts come or go, it asks for the pairs that are already cached.
    """
    chosen = np.zeros_like(missing)
    for column, description in enumerate(descriptions):
        generator = np.random.default_rng([seed, zlib.crc32(description.encode())])
        closest = np.argsort(-cosines[:, column], kind="stable")
        queue = np.column_stack([closest, generator.permutation(len(missing))]).ravel()
        queue = queue[np.sort(np.unique(queue, return_index=True)[1])]
        chosen[queue[missing[queue, column]][: counts[column]], column] = True
    return chosen
