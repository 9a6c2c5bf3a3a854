"""Proposing concepts for a data set of texts and labels."""

import math
import os
from collections import Counter
from collections.abc import Sequence

import numpy as np
from datasets import Dataset
from numpy.typing import NDArray
from transformers.utils import logging

from ..data.columns import label_names, read_labels, read_texts
from .chat import Chat, ChatModel
from .concept_set import ConceptSet
from .scorers import ScorerLike, as_scorer
from .selection import Candidate, distinct_statements, select_concepts
from .statements import parse_statements, restates_a_class, words, write_replies

logger = logging.get_logger(f"transformers.{__name__}")

TEXTS_PER_CONCEPT = 4
CANDIDATES_PER_CONCEPT = 2.5
VOCABULARY_TEXTS = 10_000


def propose_concepts(
    data: Dataset,
    *,
    writer: str | os.PathLike | Chat | None = None,
    scorer: ScorerLike = "entailment",
    concepts_per_class: int | None = None,
    text_column: str = "text",
    label_column: str = "label",
    seed: int = 0,
) -> ConceptSet:
    """Propose short statements that hold for many of the texts and tell their classes apart.

    The writer says why each of a sample of texts has its label. Statements with names or numbers, restated class
    names and duplicates are dropped. The scorer tries the rest on other texts, and those that never or always apply
    are dropped too. By default all of it runs on this machine, with no key.

    Args:
        writer: A `ChatModel` or the Hub name or folder of one, or a `ChatEndpoint`. By default SmolLM2-360M-Instruct.
        scorer: What tries the candidates, as in `score_concepts`.
        concepts_per_class: The most concepts to keep for a class. By default from 12 for two classes down to 4 for
            eight or more.
        seed: The seed of the samples of texts.
    """
    if concepts_per_class is not None and concepts_per_class < 1:
        raise ValueError(f"`concepts_per_class` must be at least 1, got {concepts_per_class}.")
    if not isinstance(writer, Chat):
        writer = ChatModel() if writer is None else ChatModel(writer)
    scorer = as_scorer(scorer)

    classes = label_names(data, label_column)
    order = np.random.default_rng(seed).permutation(len(data))
    members = read_labels(data, label_column, classes)[order] == 1
    texts = np.array(read_texts(data, text_column), dtype=object)[order].tolist()
    if not (members.any(0) & ~members.all(0)).any():
        raise ValueError(f"The column {label_column!r} holds a single class, so there is nothing to tell apart.")
    wanted = concepts_per_class or min(12, max(4, 32 // len(classes)))

    candidates = [
        Candidate(statement, label)
        for label, counts in enumerate(_statements(writer, texts, members, classes, TEXTS_PER_CONCEPT * wanted))
        for statement in distinct_statements(counts, scorer.shortlister, math.ceil(CANDIDATES_PER_CONCEPT * wanted))
    ]
    # The writer read from the front, so the trial reads from the back.
    chosen = select_concepts(candidates, texts[::-1], members[::-1], scorer, wanted)
    if not chosen:
        raise ValueError(
            f"None of the {len(candidates)} candidate concepts, such as {candidates[0].statement!r}, tells the "
            "classes apart. Try a larger writer or scorer, or write the concepts yourself."
        )
    by_class = {name: [c.statement for c in chosen if c.label == label] for label, name in enumerate(classes)}
    if bare := [name for name, statements in by_class.items() if not statements]:
        logger.warning(f"No concept was found for {bare}, which will be told by the absence of others. Add your own.")
    return ConceptSet(by_class)


def _statements(
    writer: Chat, texts: Sequence[str], members: NDArray[np.bool_], classes: Sequence[str], per_class: int
) -> list[Counter[str]]:
    """How often the writer makes each usable statement about each class's first texts."""
    shown = [(row, label) for label, column in enumerate(members.T) for row in np.flatnonzero(column)[:per_class]]
    replies = write_replies(writer, [(texts[row], classes[label]) for row, label in shown])
    common_words = {word for text in texts[:VOCABULARY_TEXTS] for word in words(text) if word.islower()}
    counts: list[Counter[str]] = [Counter() for _ in classes]
    for (_, label), reply in zip(shown, replies, strict=True):
        statements = parse_statements(reply, common_words)
        counts[label].update(statement for statement in statements if not restates_a_class(statement, classes))
    if not any(counts):
        raise ValueError(
            f"The writer gave no usable statement for any of {len(shown)} texts; its first reply was "
            f"{replies[0][:200]!r}. Try another writer, or write the concepts yourself."
        )
    return counts
