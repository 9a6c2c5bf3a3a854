"""Steerability against perplexity, a panel per run."""

import json
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter

COLORS = {"plain": "grey", "ours": "C0", "prompt": "C1", "vector": "C2", "published": "C3"}
COLUMNS = 3
# Loops have a low perplexity, so a point with fewer distinct bigrams than this is drawn hollow.
LOOPING = 0.9


class Point(NamedTuple):
    perplexity: float
    share: float
    distinct: float


def share_at(curve: list[Point], perplexity: float) -> float:
    """Interpolate a curve, given from weak to strong, in log perplexity. Beyond its ends, the nearest point stands."""
    perplexities, shares, _ = zip(*curve, strict=True)
    # A stronger setting earns nothing by a lower perplexity, which comes from loops.
    costs = np.log(np.maximum.accumulate(perplexities))
    return float(np.interp(math.log(perplexity), costs, np.maximum.accumulate(shares)))


def add_panel(image: Path, title: str, curves: dict[str, list[Point]]) -> None:
    """Redraw `image` with these curves. A JSON file beside it keeps the points, since each run takes long."""
    points = image.with_suffix(".json")
    panels = json.loads(points.read_text()) if points.exists() else {}
    panels[title] = {name: [[round(x, 3) for x in point] for point in curve] for name, curve in curves.items()}
    lines = (f"{json.dumps(name)}: {json.dumps(panel)}" for name, panel in panels.items())
    points.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    draw(panels).savefig(image, dpi=110)


def draw(panels: dict[str, dict[str, list[Point]]]) -> Figure:
    rows, columns = math.ceil(len(panels) / COLUMNS), min(COLUMNS, len(panels))
    figure, lines = Figure(figsize=(3 * columns + 1.5, 2.7 * rows + 0.4), layout="constrained"), {}
    for place, (title, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, place, xscale="log", ylim=(0, 1.03))
        for name, curve in curves.items():
            perplexities, shares, distinct = zip(*curve, strict=True)
            (lines[name],) = axes.plot(perplexities, shares, color=COLORS[name])
            fills = ["white" if each < LOOPING else COLORS[name] for each in distinct]
            axes.scatter(perplexities, shares, facecolors=fills, edgecolors=COLORS[name], zorder=3)
        axes.set_title(title, fontsize="medium")
        lowest, highest = axes.get_xlim()
        wide = highest > 10 * lowest
        axes.xaxis.set(
            major_locator=LogLocator(subs=(1, 2, 3, 5) if wide else (1, 1.5, 2, 3, 5, 7)),
            major_formatter=ScalarFormatter(),
            minor_formatter=NullFormatter(),
        )
    figure.supxlabel("GPT-2's perplexity", fontsize="medium")
    figure.supylabel("share that obeys, from opposed prompts", fontsize="medium")
    figure.legend(lines.values(), lines, loc="outside right center", frameon=False)
    return figure
