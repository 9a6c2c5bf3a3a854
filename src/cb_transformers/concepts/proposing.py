"""Proposing concepts for a data set of texts or pictures, and labels."""

import math
import os
from collections import Counter
from collections.abc import Sequence

import numpy as np
from datasets import Dataset
from numpy.typing import NDArray
from transformers.utils import logging

from ..data.columns import read_classes, read_texts
from ..data.pictures import holds_pictures
from .captions import Captioner
from .chat import Chat, ChatModel
from .concept_set import ConceptSet
from .picture_embeddings import DualEncoder
from .rationales import select_rationales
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
    captioner: str | os.PathLike | Captioner | None = None,
    encoder: str | os.PathLike | DualEncoder | None = None,
    concepts_per_class: int | None = None,
    text_column: str = "text",
    image_column: str = "image",
    label_column: str = "label",
    seed: int = 0,
) -> ConceptSet:
    """Propose short statements that hold for many of the texts and tell their classes apart.

    The writer says why each of a sample of texts has its label. Statements with names or numbers, restated class
    names and duplicates are dropped. The scorer tries the rest on other texts, and those that never or always apply
    are dropped too. By default all of it runs on this machine, with no key.

    Data that has pictures and no `text_column` gets the concepts of `select_rationales`.

    Args:
        writer: A `ChatModel` or the Hub name or folder of one, or a `ChatEndpoint`. By default SmolLM2-360M-Instruct.
        scorer: What tries the candidates, as in `score_concepts`.
        captioner, encoder: For pictures, as in `select_rationales`.
        concepts_per_class: The most concepts to keep for a class. By default from 12 for two classes down to 4 for
            eight or more.
        seed: The seed of the samples of texts.
    """
    if holds_pictures(data, image_column) and text_column not in data.column_names:
        if writer is not None or scorer != "entailment":
            raise ValueError("`writer` and `scorer` are for texts. For pictures, pass `captioner` and `encoder`.")
        return select_rationales(
            data,
            captioner=captioner,
            encoder=encoder,
            concepts_per_class=concepts_per_class,
            image_column=image_column,
            label_column=label_column,
            seed=seed,
        ).concepts
    if captioner is not None or encoder is not None:
        raise ValueError(f"`captioner` and `encoder` are for data with pictures and no column {text_column!r}.")
    if concepts_per_class is not None and concepts_per_class < 1:
        raise ValueError(f"`concepts_per_class` must be at least 1, got {concepts_per_class}.")
    if not isinstance(writer, Chat):
        writer = ChatModel() if writer is None else ChatModel(writer)
    scorer = as_scorer(scorer)

    classes, members = read_classes(data, label_column)
    order = np.random.default_rng(seed).permutation(len(data))
    members, texts = members[order], np.array(read_texts(data, text_column), dtype=object)[order].tolist()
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
