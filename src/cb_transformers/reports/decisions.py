"""A classifier's decisions, each with the concepts that add up to it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..modeling.bottleneck import Intervention, apply_rule
from ..modeling.configuration_concepts import closest_names
from ..pretrained import ConceptClassifier
from .pages import Bar, Block, Cell, Grid, Heading, Marked, Paragraph, Showable, Thumbnail, shortened

SHOWN_CHARACTERS = 3000
UNSUPERVISED = "This model was not last trained with its concept loss, so the names of its concepts may mean nothing."

Floats = NDArray[np.float64]
Changes = dict[int, float]

# A change has to win by this much, so that float32 agrees.
MARGIN = 1e-4


class Reading(NamedTuple):
    """A row per input.

    Args:
        states: What the bottleneck read the concepts from.
        concept_logits: A text classifier's, before removals.
        cut: Whether the end of a text was not read.
    """

    concepts: Tensor
    states: Tensor
    concept_logits: Tensor | None = None
    cut: list[bool] | None = None


@dataclass
class Word:
    """`score` is what the word, at `start:end` in the text, adds to a concept's logit."""

    text: str
    start: int
    end: int
    score: float


@dataclass
class Contribution:
    name: str
    activation: float
    contribution: float
    words: list[Word] | None = None


@dataclass
class Flip:
    """With `intervene` set, the model answers `label`. In a multi-label model, `label` comes or goes."""

    label: str
    intervene: dict[str, float]


@dataclass(repr=False)
class Explanation(Showable):
    """`logit = bias + the listed contributions + remainder`, all for `label`, or for `label` less `against`.

    Args:
        score: The probability of `label`.
        prediction: The likeliest label, if that is another.
        labels: In a multi-label model, all that pass their thresholds.
        truncated: Whether the end of a text was not read.
        intervened: The concepts that were set, with their values.
        flip: The fewest changes found that lead to another decision.
    """

    label: str
    score: float
    logit: float
    bias: float
    concepts: list[Contribution]
    remainder: float
    against: str | None = None
    prediction: str | None = None
    labels: list[str] | None = None
    truncated: bool | None = None
    intervened: dict[str, float] | None = None
    removed: list[str] | None = None
    flip: Flip | None = None
    warning: str | None = None
    subject: str | Thumbnail | None = field(default=None, compare=False)

    def to_dict(self) -> dict[str, Any]:
        return {key: _plain(value) for key, value in vars(self).items() if value is not None and key != "subject"}

    def blocks(self) -> list[Block]:
        versus = f" rather than {self.against}" if self.against else ""
        blocks: list[Block] = [Heading(f"{self.label} ({self.score:.1%}){versus}")]
        if isinstance(self.subject, str):
            blocks.append(self._marked(self.subject))
        elif self.subject is not None:
            blocks.append(self.subject)
        warnings = [Paragraph(self.warning, warning=True)] if self.warning else []
        return [*blocks, *warnings, self._table(), *map(Paragraph, self._notes())]

    def _marked(self, text: str) -> Marked:
        """The text, with the words of the concept that counts most."""
        words = sorted((self.concepts[0].words if self.concepts else None) or [], key=lambda word: word.start)
        pieces, done, heaviest = [], 0, max((word.score for word in words), default=1)
        for word in words:
            pieces += [(text[done : word.start], 0.0), (word.text, word.score / heaviest)]
            done = word.end
        return Marked([*pieces, (shortened(text[done:], max(1, SHOWN_CHARACTERS - done)), 0.0)])

    def _table(self) -> Grid:
        scale = max(abs(value) for value in (self.bias, self.remainder, *(c.contribution for c in self.concepts)))
        rows: list[list[Cell]] = [
            [Bar(c.contribution, scale), c.name, f"{c.activation:.2f}", ", ".join(w.text for w in c.words or ())]
            for c in sorted(self.concepts, key=lambda each: -each.contribution)
        ]
        rows += [[Bar(self.remainder, scale), "the other concepts", "", ""], [Bar(self.bias, scale), "bias", "", ""]]
        columns = 3 + any(each.words for each in self.concepts)
        header = [f"logit {self.logit:+.2f}", "concept", "activation", "raised by"]
        return Grid(header[:columns], [row[:columns] for row in rows])

    def _notes(self) -> Iterator[str]:
        if self.prediction:
            yield f"The likeliest label is {self.prediction}."
        if self.labels is not None:
            yield f"Labels: {'; '.join(self.labels) or 'none'}."
        if self.flip:
            outcome = "the answer becomes" if self.labels is None else "the model changes its mind about"
            yield f"With {_settings(self.flip.intervene)}, {outcome} {self.flip.label}."
        if self.intervened:
            yield f"Set by you: {_settings(self.intervened)}."
        if self.removed:
            yield f"Removed: {', '.join(f'“{name}”' for name in self.removed)}."
        if self.truncated:
            yield "The end of the text was not read."


def _settings(values: dict[str, float]) -> str:
    return " and ".join(f"“{name}” at {value:.3g}" for name, value in values.items())


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, Contribution | Word | Flip):
        return {key: _plain(each) for key, each in vars(value).items() if each is not None}
    return dict(value) if isinstance(value, dict) else value


class Decider:
    """Turns readings into explanations. The arguments are `explain`'s."""

    def __init__(
        self,
        model: ConceptClassifier,
        top: int | None = 5,
        label: str | int | None = None,
        against: str | int | None = None,
        flip: bool = True,
    ) -> None:
        if top is not None and top < 0:
            raise ValueError(f"`top` must not be negative, got {top}.")
        self.model, self.top, self.flip = model, top, flip
        self.names, self.classes = model.config.concept_names, model.config.class_names
        self.label, self.against = self._class_index(label), self._class_index(against)
        if self.against is not None and self.against == self.label:
            raise ValueError("`label` and `against` are the same class.")
        bottleneck = model.bottleneck
        self.weight, self.bias = _array(bottleneck.head.weight), _array(bottleneck.head.bias)
        self.kept, self.removed = _array(bottleneck.kept) > 0, model.removed_concepts
        self.thresholds = None if bottleneck.thresholds is None else _array(bottleneck.thresholds.logit(eps=1e-7))

    def _class_index(self, label: str | int | None) -> int | None:
        if label in self.classes:
            return self.classes.index(label)
        if label is None or (isinstance(label, int) and 0 <= label < len(self.classes)):
            return label
        raise ValueError(f"Unknown label {label!r}. {closest_names(label, self.classes)}")

    def rule(self, intervene: Intervention | None, rows: int) -> Tensor:
        return self.model.encode_intervention(intervene, rows)

    def decide(self, reading: Reading, rule: Tensor) -> Iterator[Explanation]:
        concepts = _array(apply_rule(reading.concepts, rule))
        logits = concepts @ self.weight.T + self.bias
        as_tensor = torch.from_numpy(logits)
        scores = (as_tensor.softmax(-1) if self.thresholds is None else as_tensor.sigmoid()).numpy()
        touched = np.broadcast_to(_array(rule[:, 1]) != 1, concepts.shape)
        for row, values in enumerate(concepts):
            explanation = self._explain(values, logits[row], scores[row])
            explanation.truncated = reading.cut[row] if reading.cut else None
            explanation.intervened = {self.names[i]: float(values[i]) for i in np.flatnonzero(touched[row])} or None
            yield explanation

    def _explain(self, concepts: Floats, logits: Floats, scores: Floats) -> Explanation:
        best, runner_up = (int(index) for index in np.resize(np.argsort(-logits, kind="stable"), 2))
        label = self.label if self.label is not None else runner_up if best == self.against else best
        weight, bias = self.weight[label], self.bias[label]
        if self.against is not None:
            weight, bias = weight - self.weight[self.against], bias - self.bias[self.against]
        parts = weight * concepts
        order = np.argsort(-abs(parts), kind="stable")[: np.count_nonzero(parts)]
        listed = order[: self.top].tolist()
        passed = None if self.thresholds is None else np.flatnonzero(logits > self.thresholds)
        return Explanation(
            label=self.classes[label],
            score=float(scores[label]),
            logit=float(bias + parts.sum()),
            bias=float(bias),
            concepts=[Contribution(self.names[i], float(concepts[i]), float(parts[i])) for i in listed],
            remainder=float(parts[order[len(listed) :]].sum()),
            against=None if self.against is None else self.classes[self.against],
            prediction=None if label == best else self.classes[best],
            labels=None if passed is None else [self.classes[index] for index in passed],
            removed=list(self.removed) or None,
            flip=self._flip(concepts, logits, label, best) if self.flip else None,
            warning=None if self.model.config.concepts_supervised else UNSUPERVISED,
        )

    def _flip(self, concepts: Floats, logits: Floats, label: int, best: int) -> Flip | None:
        """Towards the label that was asked about, if it lost; else towards `against`; else towards any other."""
        changes: Changes | None
        target = label if label != best else self.against
        if self.thresholds is not None:
            lead = logits[[label]] - self.thresholds[label]
            changes = overturn(np.where(lead > 0, 1, -1) * self.weight[[label]], abs(lead), concepts, self.kept)
        elif target is not None:
            changes = make_win(self.weight, self.bias, concepts, self.kept, target)
        else:
            rivals = np.arange(len(logits)) != best
            directions = self.weight[best] - self.weight[rivals]
            changes = overturn(directions, logits[best] - logits[rivals], concepts, self.kept)
        if not changes:
            return None
        changed = concepts.copy()
        changed[list(changes)] = list(changes.values())
        outcome = label if self.thresholds is not None else int((self.weight @ changed + self.bias).argmax())
        return Flip(self.classes[outcome], {self.names[index]: value for index, value in changes.items()})


def _array(tensor: Tensor) -> Floats:
    return tensor.detach().cpu().double().numpy()


def overturn(directions: Floats, leads: Floats, concepts: Floats, kept: NDArray[np.bool_]) -> Changes | None:
    """The fewest changes that take any one of the `leads` below 0, or None if none can.

    A lead is linear in the concepts, with a row of `directions` as its weights. So the largest gains, taken in turn,
    are the exact answer.
    """
    targets = (directions < 0) & kept
    gains = (directions * (concepts - targets)).clip(min=0)
    left = leads[:, None] + MARGIN - np.sort(gains, axis=1)[:, ::-1].cumsum(1)
    counts = (left >= 0).sum(1) + 1
    if (fewest := counts.min()) > len(concepts):
        return None
    rival = left[:, fewest - 1].argmin()
    return {int(i): float(targets[rival, i]) for i in np.argsort(-gains[rival], kind="stable")[:fewest]}


def make_win(weight: Floats, bias: Floats, concepts: Floats, kept: NDArray[np.bool_], label: int) -> Changes | None:
    """Few changes after which `label` beats all others, or None if none were found. Each is the best at its turn."""
    changes: Changes = {}
    concepts, rivals = concepts.copy(), np.arange(len(weight)) != label
    directions, offsets = weight[rivals] - weight[label], bias[rivals] - bias[label]
    while (leads := directions @ concepts + offsets).max() > -MARGIN:
        moves = np.stack([-concepts, np.where(kept, 1 - concepts, 0)])
        after = leads[:, None, None] + directions[:, None] * moves
        shortfall = (after + MARGIN).clip(min=0).sum(0)
        shortfall[:, list(changes)] = np.inf
        value, index = np.unravel_index(shortfall.argmin(), shortfall.shape)
        if shortfall[value, index] >= (leads + MARGIN).clip(min=0).sum():
            return None
        changes[int(index)] = concepts[index] = float(value)
    return changes
