"""The rationale selector: which words and phrases of an image's captions say why it has its class."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from datasets import Dataset
from numpy.typing import NDArray
from torch import Tensor

from ..concepts import ConceptSet
from ..data.archives import class_name
from ..data.columns import read_classes
from ..data.images import ImageColumn
from ..text import letter_words
from .captions import Captioner, as_captioner, captions_a_class, class_samples, own_captions, with_written_captions
from .embeddings import DualEncoder

LONGEST_PHRASE = 3
# A phrase is a run of other words, so what is left is mostly a noun with the words that describe it.
BREAKS = set(
    letter_words(
        "a about above across against all almost along also although among an and another any are around as at away "
        "be because been behind being below beneath beside between both but by can could do does down each either "
        "except few for from had has have having he her here him his how however i if in including inside into is it "
        "its itself just like likely may might more most mostly much near nearby next no not of off on one only onto "
        "or other others our out outside over overall own perhaps possibly predominantly primarily quite rather "
        "really s same several she slightly so some something somewhat such than that the their them there these they "
        "this those three through throughout to too toward towards two under up upon various very was we well were "
        "what when where whereas which while who whose will with within without would you "
        # What captions say of the picture, and not of what is in it.
        "adding appear appearance appears background camera captures center central centre characterized color "
        "coloration colored coloring colors colour coloured colours compared comparison composed consists contains "
        "covered creating depicted depicts detail details displaying elements facing feature features featuring "
        "filled focus foreground frame giving image includes indicating kind left located look looking looks made "
        "main mix part parts photo photograph picture placed positioned prominent proportion relative rest right "
        "scene see seems seen set setting showcasing showing shown shows side situated subject suggesting suggests "
        "surrounded surrounding surroundings type typical variety view viewer visible way"
    )
)
NEGATIONS = {"no", "not", "without"}

COMPARED_PER_CLASS = 30
PHRASES_PER_CONCEPT = 3
# Phrases whose cosines correlate more closely over the images are one concept to the encoder.
DUPLICATE = 0.97


def caption_phrases(caption: str) -> list[str]:
    """Each run of content words, and its endings: "long black bill" gives "black bill" and "bill" too."""
    phrases, negated = [], False
    run: list[str] = []
    for token in [*re.findall(r"[^\W\d_]+(?:-[^\W\d_]+)*|[^\s\ufffd]", caption.lower()), "."]:
        if len(token) > 1 and token not in BREAKS:
            run.append(token)
            continue
        if not negated:
            phrases += [" ".join(run[-length:]) for length in range(min(len(run), LONGEST_PHRASE), 0, -1)]
        negated, run = token in NEGATIONS or (negated and not run and token.isalpha()), []
    return list(dict.fromkeys(phrases))


class ClassNames:
    """Says whether a phrase holds a class's name, is part of one or ends as one does, and so would explain nothing."""

    def __init__(self, classes: Iterable[str]) -> None:
        names = list(filter(None, (_stems(class_name(name)) for name in classes)))
        self._names = list(map(set, names))
        # "Albatross" names a few of many birds. "Leaf" names nothing among "healthy leaf" and "spotted leaf".
        self._kinds = {kind for kind, count in Counter(name[-1] for name in names).items() if count <= len(names) / 2}

    def restated_by(self, phrase: str) -> bool:
        stems = _stems(phrase)
        if self._kinds.intersection(stems[-1:]):
            return True
        return any(name <= set(stems) or set(stems) <= name for name in self._names)


def _stems(text: str) -> list[str]:
    return [re.sub(r"(?<=..)(ves|ies|es|[sefy])$", "", word) for word in letter_words(text.lower())]


@dataclass
class Rationale:
    """A phrase of an image's caption.

    Args:
        match: How well it fits that image, in [0, 1].
        specificity: How much better it fits the image's class than the images at large, in [0, 1].
        score: Their product.
    """

    phrase: str
    score: float
    match: float
    specificity: float


@dataclass
class ImageRationales:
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

    pictures: list[ImageRationales]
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
    """Score the phrases in a sample of the images' captions, and keep the best as concepts.

    Args:
        data: Images, labels and optionally `captions`, a text or a list of texts in English.
        captioner: Describes the classes that have no captions: a `Captioner`, or its model's Hub name or folder.
        encoder: The Hub name or folder of the dual encoder that the model will be built on; by default SigLIP base.
        concepts_per_class: The most concepts to keep for a class: 10, or fewer past 60 classes.
        captions_per_class: How many images of a class the captioner describes: 10, or as many as make 200 to 1,000.
        image_column: The column of images.
        label_column: The column of labels.
        seed: The seed of the samples of images.

    Returns:
        The `concepts`, and in `pictures` each image's scored phrases.

    Example:
        ```python
        concepts = cbt.select_rationales(images).concepts
        ```
    """
    if concepts_per_class is not None and concepts_per_class < 1:
        raise ValueError(f"`concepts_per_class` must be at least 1, got {concepts_per_class}.")
    if not isinstance(encoder, DualEncoder):
        encoder = DualEncoder() if encoder is None else DualEncoder(encoder)
    images, captions = ImageColumn(data, image_column), own_captions(data)
    classes, members = read_classes(data, label_column)
    wanted = concepts_per_class or min(10, max(2, 600 // len(classes)))
    described = captions_a_class(len(classes), captions_per_class)

    samples = class_samples(captions, members, seed)
    rows = sorted({row for sample in samples for row in sample[: max(described, COMPARED_PER_CLASS)]})
    embeds = encoder.images.embed(images, rows)
    captions = with_written_captions(captions, images, samples, described, as_captioner(captioner, encoder.device))

    members = members[rows]
    said = [{phrase for caption in captions[row] for phrase in caption_phrases(caption)} for row in rows]
    phrases = _candidates(said, members, ClassNames(classes), PHRASES_PER_CONCEPT * wanted)
    if not phrases:
        example = next((caption for each in captions for caption in each), "")
        raise ValueError(f"The captions, such as {example[:200]!r}, hold no phrase but the classes' names.")
    cosines = embeds @ encoder.embed_texts(phrases).T
    mentions = torch.tensor([[phrase in each for phrase in phrases] for each in said])
    selector = _Selector(phrases, cosines, mentions, torch.tensor(members))

    paths = images.paths()
    read = [
        ImageRationales(row, paths[row], np.array(classes)[members[i]].tolist(), captions[row], selector.rationales(i))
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
    """Learns from `(images, phrases)` cosines what counts as a match, and what each class looks like."""

    def __init__(self, phrases: list[str], cosines: Tensor, mentions: Tensor, members: Tensor) -> None:
        self.phrases, self.mentions, self.members = phrases, mentions, members
        self.match = ((cosines - cosines.mean()) / cosines.std(correction=0).clamp(min=1e-6) / 2).tanh().relu()
        self.standard = (cosines - cosines.mean(0)) / cosines.std(0, correction=0).clamp(min=1e-6)
        class_means = members.T.float() @ self.standard / members.sum(0).clamp(min=1)[:, None]
        # The share of images that the class's mean lies above, less the share that it lies below.
        self.specificity = torch.erf(class_means / math.sqrt(2)).relu()

    def rationales(self, image: int) -> list[Rationale]:
        match, specificity = self.match[image], self.specificity[self.members[image]].amax(0)
        found = [
            Rationale(self.phrases[i], float(match[i] * specificity[i]), float(match[i]), float(specificity[i]))
            for i in self.mentions[image].nonzero()[:, 0].tolist()
        ]
        return sorted(found, key=lambda rationale: -rationale.score)

    def choose(self, per_class: int) -> list[list[str]]:
        """Each class's phrases with the highest scores over its images, without duplicates."""
        chosen, taken = [], list[int]()
        bonus = torch.tensor(list(map(_length_bonus, self.phrases)))
        for specificity, inside in zip(self.specificity, self.members.T, strict=True):
            merit = (self.match[inside] * self.mentions[inside]).sum(0) * specificity * bonus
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
