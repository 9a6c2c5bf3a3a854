"""The rationale selector: which words and phrases of a picture's captions say why it has its class."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from datasets import Dataset
from numpy.typing import NDArray
from torch import Tensor

from ..data.columns import read_classes
from ..data.pictures import Pictures
from .captions import Captioner, own_captions
from .concept_set import ConceptSet
from .phrases import ClassNames, caption_phrases
from .picture_embeddings import DualEncoder

MOST_CAPTIONS, CAPTIONS_PER_CLASS, FEWEST_CAPTIONS_PER_CLASS = 1000, 10, 2
COMPARED_PER_CLASS = 30
CANDIDATES_PER_CONCEPT = 3
# Phrases whose cosines correlate more closely over the pictures are one concept to the encoder.
DUPLICATE = 0.97


@dataclass
class Rationale:
    """A phrase of a picture's caption.

    Args:
        match: How well it fits that picture, in [0, 1].
        telling: How much better it fits the picture's class than the pictures at large, in [0, 1].
        score: Their product.
    """

    phrase: str
    score: float
    match: float
    telling: float


@dataclass
class PictureRationales:
    row: int
    path: str | None
    labels: list[str]
    captions: list[str]
    rationales: list[Rationale]


@dataclass
class RationaleSelection:
    """
    Args:
        pictures: Those whose captions were read, each with its rationales, best first.
        concepts: The best rationales, by class.
    """

    pictures: list[PictureRationales]
    concepts: ConceptSet


def select_rationales(
    data: Dataset,
    *,
    captioner: str | os.PathLike | Captioner | None = None,
    encoder: str | os.PathLike | DualEncoder | None = None,
    concepts_per_class: int | None = None,
    captions_per_class: int | None = None,
    image_column: str = "image",
    label_column: str = "label",
    seed: int = 0,
) -> RationaleSelection:
    """Score the phrases in a sample of the pictures' captions, and keep the best as concepts.

    Args:
        data: Pictures, labels and optionally `captions`, a text or a list of texts in English.
        captioner: Describes the classes that have no captions: a `Captioner`, or its model's Hub name or folder.
        encoder: The Hub name or folder of the dual encoder that the model will be built on; by default SigLIP base.
        concepts_per_class: The most concepts to keep for a class: 10, or fewer past 60 classes.
        captions_per_class: How many pictures of a class the captioner describes: 10, or fewer past 100 classes.
        seed: The seed of the samples of pictures.
    """
    for name, value in (("concepts_per_class", concepts_per_class), ("captions_per_class", captions_per_class)):
        if value is not None and value < 1:
            raise ValueError(f"`{name}` must be at least 1, got {value}.")
    if not isinstance(encoder, DualEncoder):
        encoder = DualEncoder() if encoder is None else DualEncoder(encoder)
    pictures, captions = Pictures(data, image_column), own_captions(data)
    classes, members = read_classes(data, label_column)
    wanted = concepts_per_class or min(10, max(2, 600 // len(classes)))
    described = captions_per_class or min(
        CAPTIONS_PER_CLASS, max(FEWEST_CAPTIONS_PER_CLASS, MOST_CAPTIONS // len(classes))
    )

    order = sorted(np.random.default_rng(seed).permutation(len(data)).tolist(), key=lambda row: not captions[row])
    samples = [np.array(order)[column[order]][: max(described, COMPARED_PER_CLASS)].tolist() for column in members.T]
    rows = sorted({row for sample in samples for row in sample})
    embeds = encoder.pictures.embed(pictures, rows)

    if due := sorted({row for sample in samples if sample and not captions[sample[0]] for row in sample[:described]}):
        if not isinstance(captioner, Captioner):
            captioner = (
                Captioner(device=encoder.device) if captioner is None else Captioner(captioner, device=encoder.device)
            )
        for row, caption in zip(due, captioner.caption(pictures, due), strict=True):
            captions[row] = [caption]

    members = members[rows]
    said = [{phrase for caption in captions[row] for phrase in caption_phrases(caption)} for row in rows]
    phrases = _candidates(said, members, ClassNames(classes), CANDIDATES_PER_CONCEPT * wanted)
    if not phrases:
        example = next(caption for each in captions for caption in each)
        raise ValueError(f"The captions, such as {example[:200]!r}, hold no phrase but the classes' names.")
    cosines = embeds @ encoder.embed_texts(phrases).T
    mentions = torch.tensor([[phrase in each for phrase in phrases] for each in said])
    selector = _Selector(phrases, cosines, mentions, torch.tensor(members))

    paths = pictures.paths()
    read = [
        PictureRationales(
            row, paths[row], np.array(classes)[members[i]].tolist(), captions[row], selector.rationales(i)
        )
        for i, row in enumerate(rows)
        if captions[row]
    ]
    chosen = selector.choose(wanted)
    if not any(chosen):
        raise ValueError(f"None of the {len(phrases)} phrases, such as {phrases[0]!r}, tells the classes apart.")
    return RationaleSelection(read, ConceptSet(dict(zip(classes, chosen, strict=True))))


def _candidates(said: Sequence[set[str]], members: NDArray[np.bool_], names: ClassNames, per_class: int) -> list[str]:
    """The phrases worth embedding: those said often of a class, and more of it than of others."""
    overall = Counter(phrase for each in said for phrase in each)
    candidates: set[str] = set()
    for column in members.T:
        counts = Counter(phrase for row in np.flatnonzero(column).tolist() for phrase in said[row])
        merit = {phrase: count / overall[phrase] ** 0.5 * _length_bonus(phrase) for phrase, count in counts.items()}
        ranked = sorted(sorted(merit), key=merit.__getitem__, reverse=True)
        candidates.update(islice((phrase for phrase in ranked if not names.restated_by(phrase)), per_class))
    return sorted(candidates)


def _length_bonus(phrase: str) -> float:
    """ "red crown" explains more than "red" or "crown", which are said at least as often."""
    return 2.0 if " " in phrase else 1.0


class _Selector:
    """Learns from `(pictures, phrases)` cosines what counts as a match, and what each class looks like."""

    def __init__(self, phrases: list[str], cosines: Tensor, mentions: Tensor, members: Tensor) -> None:
        self.phrases, self.mentions, self.members = phrases, mentions, members
        self.match = ((cosines - cosines.mean()) / cosines.std(correction=0).clamp(min=1e-6) / 2).tanh().relu()
        self.standard = (cosines - cosines.mean(0)) / cosines.std(0, correction=0).clamp(min=1e-6)
        class_means = members.T.float() @ self.standard / members.sum(0).clamp(min=1)[:, None]
        # The share of pictures that the class's mean lies above, less the share that it lies below.
        self.telling = torch.erf(class_means / math.sqrt(2)).relu()

    def rationales(self, picture: int) -> list[Rationale]:
        match, telling = self.match[picture], self.telling[self.members[picture]].amax(0)
        found = [
            Rationale(self.phrases[i], float(match[i] * telling[i]), float(match[i]), float(telling[i]))
            for i in self.mentions[picture].nonzero()[:, 0].tolist()
        ]
        return sorted(found, key=lambda rationale: -rationale.score)

    def choose(self, per_class: int) -> list[list[str]]:
        """Each class's phrases with the highest scores over its pictures, without duplicates."""
        chosen, taken = [], list[int]()
        bonus = torch.tensor(list(map(_length_bonus, self.phrases)))
        for telling, inside in zip(self.telling, self.members.T, strict=True):
            merit = (self.match[inside] * self.mentions[inside]).sum(0) * telling * bonus
            own: list[int] = []
            for index in merit.argsort(descending=True, stable=True)[: int(merit.count_nonzero())].tolist():
                if len(own) == per_class:
                    break
                alike = self.standard[:, index] @ self.standard[:, taken] / len(self.standard) > DUPLICATE
                is_new = index in taken or not alike.any()
                if is_new and not any(_overlap(self.phrases[index], self.phrases[other]) for other in own):
                    own.append(index)
            taken += own
            chosen.append([self.phrases[index] for index in own])
        return chosen


def _overlap(first: str, second: str) -> bool:
    return first.endswith(f" {second}") or second.endswith(f" {first}")
