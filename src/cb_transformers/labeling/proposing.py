"""Proposing concepts for labeled texts: a chat model writes statements, and a trial keeps the useful ones."""

import math
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from datasets import Dataset
from numpy.typing import NDArray
from transformers.utils import logging

from ..concepts import ConceptSet
from ..data.chats import Messages
from ..data.columns import read_classes, read_texts
from ..data.images import holds_images
from ..text import letter_words
from .cache import cached_map
from .captions import Captioner
from .chat import Chat, ChatModel
from .embeddings import DualEncoder
from .rationales import select_rationales
from .scorers import CosineScorer, Scorer, ScorerLike, as_scorer

logger = logging.get_logger(f"transformers.{__name__}")


TEXTS_PER_CONCEPT = 4
CANDIDATES_PER_CONCEPT = 2.5
VOCABULARY_TEXTS = 10_000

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

# Asked for a list per class, a small model repeats itself. Shown one text at a time without its label, it names the
# topic and misses the opinion.
INSTRUCTION = (
    "Give three different reasons why the text has its label. Each reason is a short, simple sentence that could be "
    "true of many other texts, with no names or numbers."
)
WORKED_EXAMPLES = [
    (
        "Senate backs rail bill, 61 to 38, after unions threaten a walkout over pay",
        "politics",
        "This is about a new law.\nWorkers are on strike.\nThis is about a vote.",
    ),
    (
        "a warm , witty memoir whose pages fly by , and i cried at the end",
        "positive",
        "The book is funny.\nThe story is moving.\nThe pace is lively.",
    ),
    (
        "The Orla Viaduct is a stone railway bridge in northern Spain, completed in 1884 and now a protected "
        "monument.",
        "Landmark",
        "This is about a bridge.\nThe site is historic.\nThis is about a railway.",
    ),
    (
        "Ordered the blue kettle on 3 May and it turned up two weeks later with a cracked lid. Nobody at Brewline "
        "answers my emails.",
        "negative",
        "The delivery was late.\nThe product was damaged.\nThe staff were unhelpful.",
    ),
]
TEXT_CHARACTERS = 320
STATEMENT_TOKENS = 26
WORDS_IN_A_CONCEPT = range(3, 13)

OPENERS = {"a", "an", "he", "i", "it", "she", "someone", "the", "there", "these", "they", "this", "we"}
# Words that say nothing of their own in "This is a negative review." or "The topic is related to sports."
FRAME = OPENERS | set(
    letter_words(
        "about and are article as category class comment describes description event experience feedback field focus "
        "has in is issue its kind label labelled message news not of on or overall related review reviews s sentiment "
        "story text to tone topic type very was were"
    )
)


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

    Data that has images and no `text_column` gets the concepts of `select_rationales`.

    Args:
        data: Labeled texts or images.
        writer: A `ChatModel` or the Hub name or folder of one, or a `ChatEndpoint`. By default SmolLM2-360M-Instruct.
        scorer: What tries the candidates, as in `score_concepts`.
        captioner: For images, as in `select_rationales`.
        encoder: For images, as in `select_rationales`.
        concepts_per_class: The most concepts to keep for a class. By default from 12 for two classes down to 4 for
            eight or more.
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
        if writer is not None or scorer != "entailment":
            raise ValueError("`writer` and `scorer` are for texts. For images, pass `captioner` and `encoder`.")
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
    common_words = {word for text in texts[:VOCABULARY_TEXTS] for word in letter_words(text) if word.islower()}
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


def write_replies(writer: Chat, examples: Sequence[tuple[str, str]]) -> list[str]:
    """The writer's reply to each pair of a text and its label."""
    return cached_map(
        lambda batch: writer.reply(batch, STATEMENT_TOKENS),
        [_conversation(text, label) for text, label in examples],
        identity=writer.identity,
        batch_size=writer.batch_size,
        task="Reading texts",
        warm_up=writer.load,
        failure=lambda: writer.failure,
    )


def _conversation(text: str, label: str) -> Messages:
    messages = [{"role": "system", "content": INSTRUCTION}]
    for shown, its_label, reply in [*WORKED_EXAMPLES, (" ".join(text.split())[:TEXT_CHARACTERS], label, "")]:
        messages.append({"role": "user", "content": f"{shown}\nWhy is this labelled {its_label}?"})
        messages.append({"role": "assistant", "content": reply})
    return messages[:-1]


def parse_statements(reply: str, common_words: Collection[str]) -> list[str]:
    """The whole sentences in `reply` that hold no name or number.

    Args:
        common_words: Words that the texts write in lower case, and which so are no name at the start of a sentence.
    """
    lines = re.sub(r"(?m)^\W*\d+[.)]", "", reply.replace("*", "")).strip().splitlines()
    # A last line without its full stop was cut off, unless the writer uses none.
    if len(lines) > 1 and not any("." in line for line in lines):
        lines = [f"{line}." for line in lines]
    statements = []
    for sentence in (sentence for line in lines for sentence in re.findall(r"\w[^.!?]*[.!]", line)):
        if not re.fullmatch(r"(?:[^\W\d_]|[ ,'\u2019-])+[.!]", sentence):
            continue
        first, *others = letter_words(sentence)
        has_name = any(not word.islower() and word != "I" for word in others) or not (
            first.lower() in OPENERS or first.lower() in common_words
        )
        if len(sentence.split()) in WORDS_IN_A_CONCEPT and first[0].isupper() and not has_name:
            statements.append(" ".join(sentence[:-1].split()) + ".")
    return list(dict.fromkeys(statements))


def restates_a_class(statement: str, classes: Iterable[str]) -> bool:
    """Whether `statement` says no more than a class's name, as "This is about technology." does for "Sci/Tech"."""
    content = set(letter_words(statement.lower())) - FRAME
    for name in classes:
        stems = [word.removesuffix("s") for word in letter_words(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())]
        if all(any(_has_stem(word, stem) for stem in stems) for word in content):
            return True
    return False


def _has_stem(word: str, stem: str) -> bool:
    return word.startswith(stem) if len(stem) > 3 else word.removesuffix("s") == stem
