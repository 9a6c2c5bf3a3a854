"""Labeling images with concepts: the text scorer reads their captions."""

import os
from collections import Counter
from collections.abc import Sequence

import numpy as np
from datasets import Dataset
from numpy.typing import NDArray
from scipy.sparse import csr_array

from ..clauses import clause_spans
from ..concepts import ConceptSet, ConceptsLike
from ..data.columns import read_classes
from ..data.concept_labels import label_sources, read_concept_labels, with_concept_labels
from ..data.images import ImageColumn
from ..fitting.directions import FEWEST_LABELS
from .captions import Captioner, as_captioner, captions_a_class, class_samples, own_captions, with_written_captions
from .rationales import caption_phrases
from .scorers import Scorer, ScorerLike, as_scorer
from .scoring import check_budget

DEFAULT_BUDGET, FEWEST_PAIRS_PER_CONCEPT = 12_000, 50
MOST_CLAIMS = 20_000
# In cosine, for each time that a claim is `e` times as common.
COMMON_BONUS = 0.04
ENTAILED, SURELY_ENTAILED = 0.8, 0.99
# In cosine. A claim that is so much closer to another concept is about that one, unless the scorer is sure.
FARTHER = 0.2
# A single word that so many concepts share, as they may "white", says none of them.
AMBIGUOUS = 3
FEWEST_FRAMED = 10
ENDS = (".", "!", "?")


def score_captions(
    data: Dataset,
    concepts: ConceptsLike,
    *,
    captioner: str | os.PathLike | Captioner | None = None,
    scorer: ScorerLike = "entailment",
    budget: int | None = None,
    captions_per_class: int | None = None,
    image_column: str = "image",
    label_column: str = "label",
    seed: int = 0,
) -> Dataset:
    """Return images with `concept_labels`: whether their captions mention each concept, or NaN if they have none.

    A concept that `data` labels in ten images or more is left as it is.

    Args:
        data: Images, labels and optionally `captions`, a text or a list of texts in English.
        concepts: A `ConceptSet`, or the list or mapping that would build one.
        captioner: Describes the classes that have no captions: a `Captioner`, or its model's Hub name or folder.
        scorer: As in `score_clauses`.
        budget: How many pairs of a phrase and a concept to score: 12,000, or 50 a concept if that is more.
        captions_per_class: How many images of a class the captioner describes: 10, or as many as make 200 to 1,000.
        image_column: The column of images.
        label_column: The column of labels. They only spread the captioner's images over the classes.
        seed: The seed of that sample.

    Returns:
        The same rows, each with a mapping from concept to score.

    Example:
        ```python
        images = cbt.score_captions(images, ["whiskers", "a beak"])
        ```
    """
    concepts, scorer = ConceptSet(concepts), as_scorer(scorer, strong=True)
    labels = read_concept_labels(data, concepts.names, [image_column, label_column])
    if not (due := np.flatnonzero(np.isfinite(labels).sum(0) < min(FEWEST_LABELS, len(data))).tolist()):
        return data
    check_budget(budget or len(due), len(due))
    own, members, captioner = own_captions(data), read_classes(data, label_column)[1], as_captioner(captioner)
    samples, count = class_samples(own, members, seed), captions_a_class(members.shape[1], captions_per_class)
    captions = with_written_captions(own, ImageColumn(data, image_column), samples, count, captioner)
    descriptions = _without_frame(concepts.descriptions)
    read = caption_labels(captions, [descriptions[column] for column in due], scorer, budget)
    labels[:, due] = np.where(np.isnan(labels[:, due]), read, labels[:, due])
    writers = ["the images' own captions"] * any(own) + [f"captions by {captioner.public_name}"] * (captions != own)
    source = f"{scorer.description}, reading {' and '.join(writers)}"
    return with_concept_labels(data, labels, concepts.names, list(dict.fromkeys([*label_sources(data), source])))


def caption_labels(
    captions: Sequence[Sequence[str]], descriptions: Sequence[str], scorer: Scorer, budget: int | None = None
) -> NDArray[np.float32]:
    """`(images, concepts)`: whether an image's captions mention a concept, and NaN if it has none.

    Captions repeat themselves, so the scorer reads each of their claims once, and only those close to the concept.
    """
    budget = budget or max(DEFAULT_BUDGET, FEWEST_PAIRS_PER_CONCEPT * len(descriptions))
    said = [_claims(caption) for own in captions for caption in own]
    if not any(said):
        raise ValueError("The captions say nothing, so no concept can be labeled.")
    claims, counts = zip(*Counter(claim for each in said for claim in each).most_common(MOST_CLAIMS), strict=True)
    cosines = scorer.shortlister.cosines(claims, descriptions)
    closeness = cosines + COMMON_BONUS * np.log(counts)[:, None]
    closeness[_are_fragments(claims, descriptions)] = -np.inf
    wanted = np.isfinite(closeness) & ((-closeness).argsort(0, kind="stable").argsort(0) < budget // len(descriptions))
    scores = scorer.score(list(map(_statement, claims)), list(map(_statement, descriptions)), wanted)
    entails = scores > np.where(cosines >= cosines.max(1, keepdims=True) - FARTHER, ENTAILED, SURELY_ENTAILED)

    places = {claim: place for place, claim in enumerate(claims)}
    pairs = np.array([(row, places[claim]) for row, each in enumerate(said) for claim in each if claim in places])
    mentions = csr_array((np.ones(len(pairs), np.float32), pairs.T), (len(said), len(claims))) @ entails > 0
    labels = np.full((len(captions), len(descriptions)), np.nan, np.float32)
    for row, own in enumerate(np.split(mentions, np.cumsum(list(map(len, captions)))[:-1])):
        if len(own):
            labels[row] = own.any(0)  # no caption says all that is there
    return labels


def _claims(caption: str) -> list[str]:
    clauses = [caption[start:end].lower().rstrip(".,;") + "." for start, end in clause_spans(caption)]
    return list(dict.fromkeys([*caption_phrases(caption), *clauses]))


def _are_fragments(claims: Sequence[str], descriptions: Sequence[str]) -> NDArray[np.bool_]:
    wordings = [set(each.lower().rstrip(".").split()) for each in descriptions]
    counts = Counter(word for words in wordings for word in words)
    words = [claim.rstrip(".") for claim in claims]
    return np.array([counts[word] >= AMBIGUOUS and {word} not in wordings for word in words])


def _without_frame(descriptions: Sequence[str]) -> list[str]:
    """Words with which all phrases start, such as "a bird with", would make every claim about a bird seem close."""
    words = [each.split() for each in descriptions]
    if any(each.endswith(ENDS) for each in descriptions):
        return list(descriptions)
    shared = 0
    while len(words) >= FEWEST_FRAMED and all(
        each[shared + 1 :] and each[shared] == words[0][shared] for each in words
    ):
        shared += 1
    return [" ".join(each[shared:]) for each in words]


def _statement(text: str) -> str:
    return text if text.endswith(ENDS) else f"The picture shows {text}."
