"""Proposing concepts for labeled texts, in rounds."""

import math
import os
import time
from collections.abc import Callable, Sequence

from datasets import Dataset
from transformers.utils import logging

from ..concepts import ConceptSet
from ..data.columns import read_classes, read_texts
from ..data.images import holds_images
from ..text import counted
from .captions import Captioner
from .chat import Chat, ChatModel
from .clause_scoring import DEFAULT_BUDGET
from .embeddings import DualEncoder
from .languages import models_for
from .rationales import select_rationales
from .rounds import Mask
from .scorers import Scorer, ScorerLike, as_scorer
from .search import Search

logger = logging.get_logger(f"transformers.{__name__}")


ROUNDS, PER_CLASS, PAIRS_PER_CLASS = 4, 16, 400
# A round that names a smaller share of the decisions than this is the last.
LEAST_PROGRESS = 0.01


def propose_concepts(
    data: Dataset,
    *,
    writer: str | os.PathLike | Chat | None = None,
    scorer: ScorerLike = "entailment",
    captioner: str | os.PathLike | Captioner | None = None,
    encoder: str | os.PathLike | DualEncoder | None = None,
    concepts_per_class: int | None = None,
    rounds: int | None = None,
    budget: int | None = None,
    text_column: str = "text",
    image_column: str = "image",
    label_column: str = "label",
    seed: int = 0,
) -> ConceptSet:
    """Propose short statements that hold for many of the texts and tell their classes apart.

    Each round draws candidates for the texts that are still unexplained: from the writer, from the texts' own phrases
    and from the parts of the classes' names. It keeps those that the scorer reads reliably, and that name more
    decisions. By default all of it runs on this machine, with no key.

    Data that has images and no `text_column` gets the concepts of `select_rationales`.

    Args:
        data: Labeled texts or images.
        writer: A `ChatModel` or the Hub name or folder of one, or a `ChatEndpoint`. By default SmolLM2-360M-Instruct.
        scorer: What tries the candidates, as in `score_clauses`.
        captioner: For images, as in `select_rationales`.
        encoder: For images, as in `select_rationales`.
        concepts_per_class: The most concepts to keep for a class: 16 for texts.
        rounds: The most rounds: 4. They end sooner once one gains little.
        budget: No round starts once the scorer has read this many pairs: 12,000, or 400 a class if that is more.
        text_column: The column of texts.
        image_column: The column of images.
        label_column: The column of labels.
        seed: The seed of the samples of texts.

    Returns:
        The concepts, listed under their classes.

    Example:
        ```python
        cbt.propose_concepts(rows).save("concepts.yaml")
        ```
    """
    if holds_images(data, image_column) and text_column not in data.column_names:
        if writer is not None or scorer != "entailment" or rounds or budget:
            raise ValueError(
                "`writer`, `scorer`, `rounds` and `budget` are for texts. For images, pass `captioner` and `encoder`."
            )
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
        raise ValueError(f"`captioner` and `encoder` are for data with images and no column {text_column!r}.")
    for name, value in {"concepts_per_class": concepts_per_class, "rounds": rounds, "budget": budget}.items():
        if value is not None and value < 1:
            raise ValueError(f"`{name}` must be at least 1, got {value}.")
    if not isinstance(writer, Chat):
        writer = ChatModel() if writer is None else ChatModel(writer)
    texts, (classes, members) = read_texts(data, text_column), read_classes(data, label_column)
    scorer = as_scorer(scorer, models_for(texts), strong=True)
    return find_concepts(texts, members, classes, writer, scorer, concepts_per_class, rounds, budget, seed)


def find_concepts(
    texts: Sequence[str],
    members: Mask,
    classes: Sequence[str],
    writer: Chat,
    scorer: Scorer,
    concepts_per_class: int | None = None,
    rounds: int | None = None,
    budget: int | None = None,
    seed: int = 0,
    on_first_list: Callable[[ConceptSet, float, float], None] | None = None,
) -> ConceptSet:
    """`on_first_list` gets the first concepts, the seconds that the other rounds may take, and those of one pair."""
    search = Search(texts, members, classes, writer, scorer, concepts_per_class or PER_CLASS, seed)
    rounds, budget = rounds or ROUNDS, budget or max(DEFAULT_BUDGET, PAIRS_PER_CLASS * len(classes))
    for number in range(1, rounds + 1):
        had_any, before, start = bool(search.kept), search.named_share, time.perf_counter()
        search.run_round()
        logger.info(
            f"Round {number}: {len(search.kept)} of {counted(len(search.tried), 'candidate')} are kept. By the "
            f"scorer, they name {search.named_share:.0%} of a sample's decisions."
        )
        if search.kept and not had_any and on_first_list:
            rounds_left = min(rounds - number, math.ceil(budget / search.pairs) - 1)
            seconds = (time.perf_counter() - start) * rounds_left
            on_first_list(search.concepts, seconds, search.reader.seconds / search.pairs)
        # Counted in pairs and not in seconds, so that a run that is resumed finds the same concepts.
        if search.pairs >= budget or (number > 1 and search.named_share - before < LEAST_PROGRESS):
            break
    if not search.tried:
        raise ValueError(
            "Neither the writer nor the texts gave a usable statement; the writer's first reply was "
            f"{search.candidates.first_reply!r:.200}. Try another writer, or write the concepts yourself."
        )
    if not search.kept:
        raise ValueError(
            f"None of the {len(search.tried)} candidate concepts, such as {search.tried[0]!r}, tells the classes "
            "apart. Try more rows, a larger writer or scorer, or write the concepts yourself."
        )
    concepts = search.concepts
    if bare := [name for name in classes if not any(name in concept.classes for concept in concepts)]:
        logger.warning(f"No concept was found for {bare}, so few of those decisions will have reasons. Add your own.")
    return concepts
