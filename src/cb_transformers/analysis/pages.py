"""The parts of an explanation or a report, and showing them in a terminal, a notebook or a file.

Everything that is shown passes through here, which is what keeps users' text from acting as markup or escapes.
"""

import base64
import io
import os
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import jinja2
from PIL import Image

from ..files import write_whole
from ..models.printable import printable

WIDTH = 110
THUMBNAIL = (192, 192)


@dataclass
class Heading:
    text: str

    def __str__(self) -> str:
        return printable(self.text)


@dataclass
class Paragraph:
    text: str
    warning: bool = False

    def __str__(self) -> str:
        return textwrap.fill(printable("Warning: " * self.warning + self.text), WIDTH)


@dataclass
class Bar:
    """A signed number, drawn in proportion to `scale`."""

    value: float
    scale: float

    def __str__(self) -> str:
        return f"{self.value:+6.2f}"


@dataclass
class Marked:
    """A text in pieces, each with a weight from -1 to 1. A terminal shows brackets around the heavy ones."""

    pieces: Sequence[tuple[str, float]]

    def __str__(self) -> str:
        shown = ""
        for text, weight in self.pieces:
            space = text[: len(text) - len(text.lstrip())]
            shown += f"{space}[{text.lstrip()}]" if weight > 0.5 and text.strip() else text
        return printable(shown.replace("] [", " ").replace("][", "") if "[" not in self._plain else shown)

    @property
    def _plain(self) -> str:
        return "".join(text for text, _ in self.pieces)


@dataclass
class Picture:
    name: str
    open: Callable[[], Image.Image]

    def __str__(self) -> str:
        return printable(self.name)

    @property
    def source(self) -> str:
        picture, file = self.open(), io.BytesIO()
        picture.thumbnail(THUMBNAIL)
        picture.save(file, "JPEG", quality=85)
        return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


@dataclass
class Plot:
    """Lines, by name, of `(x, y)` points. A terminal leaves it out."""

    title: str
    x_label: str
    y_label: str
    lines: dict[str, list[tuple[float, float]]]

    def __str__(self) -> str:
        return ""

    @property
    def source(self) -> str:
        from matplotlib.figure import Figure

        figure, file = Figure(figsize=(4.4, 3.1), layout="constrained"), io.BytesIO()
        axes = figure.subplots(subplot_kw={"title": self.title, "xlabel": self.x_label, "ylabel": self.y_label})
        for name, points in self.lines.items():
            axes.plot(*zip(*points, strict=True), marker="o", markersize=4, label=name)
        axes.spines[["top", "right"]].set_visible(False)
        if len(self.lines) > 1:
            axes.legend(frameon=False, fontsize="small")
        figure.savefig(file, format="png", dpi=150)
        return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


Cell = str | Bar | Marked | Picture | list[str] | list[Picture]


@dataclass
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    def __str__(self) -> str:
        rows = [[_cell_lines(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(len(line) for cell in column for line in cell) for column in zip(*rows, strict=True)]
        lines = []
        for row in rows:
            for nth in range(max(map(len, row))):
                cells = (cell[nth] if nth < len(cell) else "" for cell in row)
                lines.append("  " + "  ".join(map(str.ljust, cells, widths)).rstrip())
        return "\n".join(filter(str.strip, lines))


def _cell_lines(cell: Cell) -> list[str]:
    parts = [printable(part) if isinstance(part, str) else str(part) for part in _parts(cell)]
    return [line for part in parts for line in textwrap.wrap(part, 72, drop_whitespace=len(part) > 72)] or [""]


def _parts(cell: Cell) -> Sequence[Any]:
    return cell if isinstance(cell, list) else [cell]


Block = Heading | Paragraph | Marked | Picture | Plot | Table


class Showable:
    """Prints as text, shows as HTML in a notebook, and saves as one file that needs nothing else."""

    title = "Explanation"

    def blocks(self) -> list[Block]:
        raise NotImplementedError

    def __str__(self) -> str:
        shown = (f"\n{block}" if isinstance(block, Heading) else str(block) for block in self.blocks())
        return "\n".join(filter(None, shown)).strip("\n")

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return as_html(self.blocks())

    def to_html(self) -> str:
        return as_html(self.blocks(), self.title)

    def save_html(self, path: str | os.PathLike) -> None:
        write_whole(path, self.to_html().encode(errors="replace"))


def as_html(blocks: Sequence[Block], title: str | None = None) -> str:
    """A whole page if it has a `title`, and else a fragment for a notebook or the app."""
    return _template().render(blocks=blocks, title=title)


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"kind": lambda part: type(part).__name__, "text": lambda text: printable(text, "\n\t")}
    return environment.get_template("page.html")


def shortened(text: str, length: int = 200) -> str:
    return text if len(text) <= length else f"{text[: length - 1]}…"
