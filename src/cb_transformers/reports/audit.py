"""A measured figure, its interval, and the audit that collects them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from datasets import Dataset
from numpy.typing import ArrayLike

from .overview import Overview
from .pages import Block, Grid, Heading, Paragraph, Plot, Showable

DRAWS = 200
SHOWN_RECORDS = 40
Z = 1.96

Estimate = tuple[float, tuple[float, float]]

TOP_EXAMPLES = 3


def share(hits: ArrayLike) -> Estimate:
    """With Wilson's 95% interval, which does not shrink to nothing at 0 or 1."""
    if not (count := np.size(hits)):
        return exact(math.nan)
    value, pull = float(np.asarray(hits).mean()), Z**2 / count
    center, margin = value + pull / 2, math.sqrt(pull * value * (1 - value) + pull**2 / 4)
    return value, (
        max(0, min(value, (center - margin) / (1 + pull))),
        min(1, max(value, (center + margin) / (1 + pull))),
    )


def resampled(statistic: Callable[..., float], *columns: Any, bounds: tuple[float, float] = (0, 1)) -> Estimate:
    """`statistic` of the columns, with a 95% interval from its spread over random halves of the rows.

    That spread matches the bootstrap's, and no row meets a copy of itself, which would flatter a figure about pairs.
    """
    columns, generator = tuple(map(np.asarray, columns)), np.random.default_rng(0)
    if math.isnan(value := float(statistic(*columns))):
        return exact(value)
    halves = (generator.permutation(len(columns[0]))[: -(-len(columns[0]) // 2)] for _ in range(DRAWS))
    draws = np.array([statistic(*(column[rows] for column in columns)) for rows in halves], dtype=float)
    draws = draws[~np.isnan(draws)]
    low, high = np.percentile(draws - draws.mean(), [2.5, 97.5]) if len(draws) else (0, 0)
    return value, (max(bounds[0], value + min(0, float(low))), min(bounds[1], value + max(0, float(high))))


def exact(value: float) -> Estimate:
    return value, (value, value)


def perplexity(losses: ArrayLike, tokens: ArrayLike) -> Estimate:
    return resampled(lambda a, b: math.exp(a.sum() / max(1, b.sum())), losses, tokens, bounds=(1, math.inf))


@dataclass
class Figure:
    """
    Args:
        interval: 95%, over the rows or samples. It does not cover another training run.
        flagged: Whether the figure says that the model's concepts should not be trusted.
    """

    value: float
    interval: tuple[float, float]
    sentence: str
    flagged: bool = False


@dataclass(repr=False)
class Audit(Showable):
    """
    Args:
        unmeasured: Why each missing figure is missing.
        tables: The details behind the figures, as lists of records.
    """

    title = "Audit"

    rows: int
    figures: dict[str, Figure] = field(default_factory=dict)
    unmeasured: dict[str, str] = field(default_factory=dict)
    tables: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    plots: list[Plot] = field(default_factory=list)
    overview: Overview | None = None

    def __getitem__(self, name: str) -> Figure:
        if name in self.unmeasured:
            raise KeyError(f"{name} was not measured. {self.unmeasured[name]}")
        return self.figures[name]

    @property
    def flags(self) -> list[str]:
        """The names of the figures that speak against the model."""
        return [name for name, figure in self.figures.items() if figure.flagged]

    def add(self, name: str, estimate: Estimate, sentence: str, flagged: bool = False, if_nan: str = "") -> None:
        low, high = estimate[1]
        if math.isnan(estimate[0]):
            self.skip(if_nan or "The rows are too few, or too much alike.", name)
        else:
            self.figures[name] = Figure(
                estimate[0], (type(estimate[0])(low), type(estimate[0])(high)), sentence, bool(flagged)
            )

    def skip(self, reason: str, *names: str) -> None:
        self.unmeasured |= dict.fromkeys(names, reason)

    def figure_dicts(self) -> dict[str, dict[str, Any]]:
        return {name: vars(figure) | {"interval": list(figure.interval)} for name, figure in self.figures.items()}

    def to_dict(self) -> dict[str, Any]:
        tables = {
            name: [{key: None if value != value else value for key, value in row.items()} for row in rows]
            for name, rows in self.tables.items()
        }
        details = {"rows": self.rows} | tables | (self.overview.to_dict() if self.overview else {})
        return self.figure_dicts() | {"flags": self.flags, "unmeasured": dict(self.unmeasured), "details": details}

    def blocks(self) -> list[Block]:
        blocks: list[Block] = [Heading(f"Audit on {self.rows:,} rows")]
        blocks += [Paragraph(self.figures[name].sentence, warning=True) for name in self.flags]
        if not self.figures.keys() & {"reason_precision", "concept_auc", "top_example_precision", "concept_agreement"}:
            blocks.append(Paragraph("Whether the concepts mean what they say was not measured.", warning=True))
        elif not self.flags:
            blocks.append(Paragraph("None of the figures that were measured speaks against the model's concepts."))
        figures = [
            [_words(name), _number(each.value), " to ".join(map(_number, each.interval)), each.sentence]
            for name, each in self.figures.items()
        ]
        blocks += [Grid(["figure", "value", "95% interval", "meaning"], figures), *self.plots]
        if self.unmeasured:
            by_reason: dict[str, list[str]] = {}
            for name, reason in self.unmeasured.items():
                by_reason.setdefault(reason, []).append(_words(name))
            rows: list[Any] = [[names, reason] for reason, names in by_reason.items()]
            blocks += [Heading("Not measured"), Grid(["figure", "reason"], rows)]
        for name, records in self.tables.items():
            if records:
                rows = [list(map(_number, record.values())) for record in records[:SHOWN_RECORDS]]
                blocks += [Heading(_words(name).capitalize()), Grid(list(map(_words, records[0])), rows)]
            if len(records) > SHOWN_RECORDS:
                blocks.append(Paragraph(f"And {len(records) - SHOWN_RECORDS:,} more, which are in the JSON."))
        return blocks + (self.overview.blocks() if self.overview else [])


def _words(name: str) -> str:
    return name.replace("_", " ")


def _number(value: Any) -> str:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.3f}" if abs(value) < 1.5 else f"{value:.1f}"
    return str(value)


@dataclass
class AuditSettings:
    """The arguments of `audit`, with the one column that the model reads; and a function that trains a control."""

    column: str
    label_column: str
    scorer: Any
    budget: int
    samples: int
    backbone: Any
    seed: int
    train: Callable[[Any, Dataset], None]
