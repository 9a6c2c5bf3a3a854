"""A classifier's decisions, each with the concepts that add up to it."""

from collections.abc import Iterable, Iterator
from dataclasses import MISSING, dataclass, field, fields, is_dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..modeling.bottleneck import UNREAD, Intervention, apply_rule
from ..modeling.configuration_concepts import closest_names
from ..pretrained import ConceptClassifier
from .pages import Bar, Block, Cell, Grid, Heading, Marked, Paragraph, Showable, Thumbnail, shortened
from .regions import Region

SHOWN_CHARACTERS = 3000
UNSUPERVISED = "This model was not last trained with its concept loss, so the names of its concepts may mean nothing."
UNNAMED = "The concepts do not settle this. A plain head decided, so there are no reasons to show."
ILLEGIBLE = "This is not like anything that the model was trained on, so do not trust this answer."
ABSTAINED = "The concepts do not settle this, and only they may decide."

Floats = NDArray[np.float64]
Changes = dict[int, float]

# A change has to win by this much, so that float32 agrees.
MARGIN = 1e-4


class Reading(NamedTuple):
    """A row per input.

    Args:
        states: What the bottleneck read the concepts from.
        concept_logits: What the bottleneck's `activate` takes, before removals.
        cut: Whether the end of a text was not read.
        plain_logits: Those of the plain head, if the model has one.
        peaks: The token that set each concept, if the model reads each.
    """

    concepts: Tensor
    states: Tensor
    concept_logits: Tensor | None = None
    cut: list[bool] | None = None
    plain_logits: Tensor | None = None
    peaks: Tensor | None = None

    @classmethod
    def joined(cls, readings: Iterable["Reading"]) -> "Reading":
        def join(parts: tuple[Any, ...]) -> Any:
            return torch.cat(parts) if isinstance(parts[0], Tensor) else parts[0] and list(chain(*parts))

        return cls(*map(join, zip(*readings, strict=True)))

    @torch.no_grad()
    def decided(self, bottleneck: Any, rule: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The logits, and whether the concepts gave them."""
        if self.plain_logits is not None:
            return bottleneck.decide(self.concept_logits, self.plain_logits, rule)[:2]
        logits = bottleneck.head(apply_rule(self.concepts, rule).to(bottleneck.kept))
        return logits, torch.ones_like(logits[:, 0], dtype=torch.bool)


@dataclass
class Word:
    """`score` is what the word, at `start:end` in the text, adds to a concept's logit."""

    text: str
    start: int
    end: int
    score: float


@dataclass
class Evidence:
    """The clause, at `start:end` in the text, in which a concept was found."""

    start: int
    end: int
    text: str


@dataclass
class Contribution:
    name: str
    activation: float
    contribution: float
    evidence: Evidence | Region | None = None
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
        label: None if the model abstains, and then so are the numbers.
        score: The probability of `label`. In regression it is the number, as is `logit`, and `label` is its name.
        concepts: Those that are present and count, the strongest reason for `label` first.
        named: Whether the concepts decided. If not, none is listed, and the whole logit is the remainder.
        prediction: The likeliest label, if that is another.
        labels: In a multi-label model, all that pass their thresholds.
        truncated: Whether the end of a text was not read.
        intervened: The concepts that were set, with their values.
        flip: The fewest changes found that lead to another decision.
    """

    label: str | None
    score: float | None
    logit: float | None
    bias: float | None
    concepts: list[Contribution]
    remainder: float | None
    named: bool = True
    against: str | None = None
    prediction: str | None = None
    labels: list[str] | None = None
    truncated: bool | None = None
    intervened: dict[str, float] | None = None
    removed: list[str] | None = None
    flip: Flip | None = None
    warning: str | None = None
    subject: str | Thumbnail | None = field(default=None, compare=False)
    is_number: bool = field(default=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        return {key: each for key, each in _plain(replace(self, subject=None)).items() if key != "is_number"}

    def blocks(self) -> list[Block]:
        versus = f" rather than {self.against}" if self.against else ""
        title = "No answer" if self.label is None else f"{self.label} ({self.score:.1%}){versus}"
        blocks: list[Block] = [Heading(f"{self.label}: {self.score:.4g}" if self.is_number and self.label else title)]
        if isinstance(self.subject, str):
            blocks.append(self._marked(self.subject))
        elif self.subject is not None:
            blocks.append(self.subject)
        warnings = [Paragraph(self.warning, warning=True)] if self.warning else []
        reasons = self._table() if self.named else Paragraph(ABSTAINED if self.label is None else UNNAMED)
        return [*blocks, *warnings, reasons, *map(Paragraph, self._notes())]

    def _marked(self, text: str) -> Marked:
        """The text, with the evidence or else the words of the concept that counts most."""
        marks: list[tuple[Evidence | Word, float]] = []
        if self.concepts and isinstance(evidence := self.concepts[0].evidence, Evidence):
            marks = [(evidence, 0.6)]
        elif self.concepts and (words := self.concepts[0].words):
            marks = [(word, word.score / words[0].score) for word in sorted(words, key=lambda word: word.start)]
        pieces, done = [], 0
        for mark, weight in marks:
            pieces += [(shortened(text[done : mark.start], SHOWN_CHARACTERS), 0.0), (mark.text, weight)]
            done = mark.end
        return Marked([*pieces, (shortened(text[done:], max(1, SHOWN_CHARACTERS - done)), 0.0)])

    def _table(self) -> Grid:
        rest = {"the other concepts": self.remainder or 0, "bias": self.bias or 0}
        scale = max(map(abs, (*rest.values(), *(each.contribution for each in self.concepts))))
        total = f"sum {self.logit:.4g}" if self.is_number else f"logit {self.logit:+.2f}"
        columns: dict[str, list[Cell]] = {
            total: [Bar(each.contribution, scale) for each in self.concepts],
            "concept": [each.name for each in self.concepts],
            "activation": [f"{each.activation:.2f}" for each in self.concepts],
        }
        if any(each.evidence for each in self.concepts):
            columns["evidence"] = [self._evidence_cell(each.evidence) for each in self.concepts]
        if any(each.words for each in self.concepts):
            columns["raised by"] = [", ".join(word.text for word in each.words or ()) for each in self.concepts]
        blanks = [""] * (len(columns) - 2)
        others: list[list[Cell]] = [
            [Bar(value, scale), name, *blanks] for name, value in rest.items() if value or name == "bias"
        ]
        return Grid(list(columns), [*zip(*columns.values(), strict=True), *others])

    def _evidence_cell(self, evidence: Evidence | Region | None) -> Cell:
        if isinstance(evidence, Region) and isinstance(self.subject, Thumbnail):
            return Thumbnail(evidence.text, self.subject.open, evidence.drawn_on)
        return shortened(evidence.text) if evidence else ""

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


# For a row that has nothing to decide on.
NO_DECISION = Explanation(None, None, None, None, [], None, named=False)


def _settings(values: dict[str, float]) -> str:
    return ", ".join(f"“{name}” at {value:.3g}" for name, value in values.items())


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if is_dataclass(value):
        always = {"evidence", *(each.name for each in fields(value) if each.default is MISSING)}
        return {key: _plain(each) for key, each in vars(value).items() if each is not None or key in always}
    return dict(value) if isinstance(value, dict) else value


def stand_in_note(config: Any) -> str | None:
    teacher = getattr(config, "teacher", None)
    return (
        teacher and f"This model is a stand-in for {teacher}. These are its own reasons, and need not be that one's."
    )


class Decider:
    """Turns readings into explanations. The arguments are `explain`'s."""

    def __init__(
        self,
        model: ConceptClassifier,
        top: int | None = 5,
        label: str | int | None = None,
        against: str | int | None = None,
        flip: bool = True,
        named_only: bool | None = None,
    ) -> None:
        if top is not None and top < 0:
            raise ValueError(f"`top` must not be negative, got {top}.")
        self.is_number = model.config.is_regression
        self.model, self.top, self.flip = model, top, flip and not self.is_number
        self.named_only = getattr(model.config, "named_only", False) if named_only is None else named_only
        self.warning = stand_in_note(model.config) if model.config.concepts_supervised else UNSUPERVISED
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
        decided, named = reading.decided(self.model.bottleneck, rule)
        is_named = named.cpu().numpy()
        logits = np.where(is_named[:, None], concepts @ self.weight.T + self.bias, _array(decided))
        as_tensor = torch.from_numpy(logits)
        scores = (as_tensor.softmax(-1) if self.thresholds is None else as_tensor.sigmoid()).numpy()
        scores = logits if self.is_number else scores
        is_unread = reading.concept_logits is not None and reading.concept_logits.eq(UNREAD).all(1).tolist()
        touched = np.broadcast_to(_array(rule[:, 1]) != 1, concepts.shape)
        for row, values in enumerate(concepts):
            if self.named_only and not is_named[row]:
                explanation = Explanation(None, None, None, None, [], None, named=False)
            else:
                explanation = self._explain(values if is_named[row] else None, logits[row], scores[row])
            explanation.truncated = reading.cut[row] if reading.cut else None
            explanation.intervened = {self.names[i]: float(values[i]) for i in np.flatnonzero(touched[row])} or None
            explanation.removed, explanation.warning = list(self.removed) or None, self.warning
            if is_unread and is_unread[row] and not is_named[row]:
                explanation.warning = " ".join(filter(None, [ILLEGIBLE, self.warning]))
            yield explanation

    def _explain(self, concepts: Floats | None, logits: Floats, scores: Floats) -> Explanation:
        """`concepts` is None if they did not decide."""
        best, runner_up = (int(index) for index in np.resize(np.argsort(-logits, kind="stable"), 2))
        label = self.label if self.label is not None else runner_up if best == self.against else best

        def of_label(by_class: Floats) -> Any:
            return by_class[label] - (0 if self.against is None else by_class[self.against])

        passed = None if self.thresholds is None else np.flatnonzero(logits > self.thresholds)
        explanation = Explanation(
            label=self.classes[label],
            score=float(scores[label]),
            logit=float(of_label(logits)),
            bias=0.0,
            concepts=[],
            remainder=float(of_label(logits)),
            named=concepts is not None,
            against=None if self.against is None else self.classes[self.against],
            prediction=None if label == best else self.classes[best],
            labels=None if passed is None else [self.classes[index] for index in passed],
            is_number=self.is_number,
        )
        if concepts is not None:
            parts = of_label(self.weight) * concepts
            # The reasons for a number are those that move it the way that it went.
            favor = -parts if self.is_number and parts.sum() < 0 else parts
            # The strongest reason is listed even beside larger ones against, and the rest go by their size.
            sizes = np.where(favor == max(favor.max(), 1e-30), np.inf, abs(parts))
            order = np.argsort(-sizes, kind="stable")[: np.count_nonzero(parts)]
            listed = sorted(order[: self.top].tolist(), key=lambda index: -favor[index])
            explanation.concepts = [Contribution(self.names[i], float(concepts[i]), float(parts[i])) for i in listed]
            explanation.bias, explanation.remainder = (
                float(of_label(self.bias)),
                float(parts[order[len(listed) :]].sum()),
            )
            explanation.flip = self._flip(concepts, logits, label, best) if self.flip else None
        return explanation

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
