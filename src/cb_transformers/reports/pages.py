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
import rich.table
from PIL import Image
from rich.console import Console
from rich.text import Text

from ..files import write_whole
from ..text import printable

SHOWN_IN_A_NOTEBOOK = 50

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
        return f"{self.value:+6.3g}" if 0 < self.scale < 0.05 else f"{self.value:+6.2f}"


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
class Thumbnail:
    name: str
    open: Callable[[], Image.Image]
    draw: Callable[[Image.Image], Image.Image] = lambda image: image

    def __str__(self) -> str:
        return printable(self.name)

    @property
    def jpeg(self) -> bytes:
        image, file = self.open(), io.BytesIO()
        image.thumbnail(THUMBNAIL)
        self.draw(image).save(file, "JPEG", quality=85)
        return file.getvalue()

    @property
    def source(self) -> str:
        return f"data:image/jpeg;base64,{base64.b64encode(self.jpeg).decode()}"


@dataclass
class Gallery:
    """Images by their captions."""

    figures: dict[str, Thumbnail]

    def __str__(self) -> str:
        return "\n".join(f"  {printable(caption)}  {image}" for caption, image in self.figures.items())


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


Cell = str | Bar | Marked | Thumbnail | list[str] | list[Thumbnail]


@dataclass
class Grid:
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    def __str__(self) -> str:
        grid = rich.table.Table.grid(
            *(rich.table.Column(max_width=72, overflow="fold") for _ in self.header), padding=(0, 2)
        )
        for row in (self.header, *self.rows):
            grid.add_row(*(Text("\n".join(printable(str(part)) for part in _parts(cell))) for cell in row))
        Console(file=(file := io.StringIO()), width=1000, color_system=None, force_jupyter=False).print(grid)
        return "\n".join(f"  {line.rstrip()}" for line in file.getvalue().split("\n") if line.strip())


def _parts(cell: Cell) -> Sequence[Any]:
    return cell if isinstance(cell, list) else [cell]


Block = Heading | Paragraph | Marked | Thumbnail | Gallery | Plot | Grid


class Showable:
    """Prints as text, shows as HTML in a notebook, and saves as one file that needs nothing else."""

    title = "Explanation"

    def blocks(self) -> list[Block]:
        raise NotImplementedError

    def blocks_in_a_list(self) -> list[Block]:
        return self.blocks()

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


class Explanations(Showable, list):
    """A list of explanations, which shows as they do."""

    title = "Explanations"

    def to_dict(self) -> dict[str, Any]:
        return {"explanations": [each.to_dict() for each in self]}

    def blocks(self) -> list[Block]:
        return [block for each in self for block in each.blocks_in_a_list()]

    def _repr_html_(self) -> str:
        if len(self) <= SHOWN_IN_A_NOTEBOOK:
            return super()._repr_html_()
        rest = f"<p>And {len(self) - SHOWN_IN_A_NOTEBOOK:,} more.</p>"
        return Explanations(self[:SHOWN_IN_A_NOTEBOOK])._repr_html_() + rest


def shortened(text: str, length: int = 200) -> str:
    return text if len(text) <= length else f"{text[: length - 1]}…"
