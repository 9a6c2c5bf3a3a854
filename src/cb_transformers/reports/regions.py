"""From a concept's scores over an image's patches to a map with a peak, and drawing that on the image."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from torch import Tensor

from ..fitting.maps import smoothed

Box = tuple[float, float, float, float]

WHOLE: Box = (0.0, 0.0, 1.0, 1.0)
# What is left of an image's brightness where the map is 0.
DIMMED = 0.3


@dataclass
class Region:
    """Where in an image a concept is. Places are shares of the image's width and height, from its top left.

    Args:
        map: Rows of numbers, from 0 at the image's mean or below to 1 at the peak.
        peak: Its `(x, y)`.
        box: The `(left, top, right, bottom)` that the map covers, which is less than all if the encoder crops.
    """

    map: list[list[float]]
    peak: tuple[float, float]
    box: Box = WHOLE

    @property
    def text(self) -> str:
        return f"{self.peak[0]:.0%} across, {self.peak[1]:.0%} down"

    def drawn_on(self, image: Image.Image) -> Image.Image:
        """The image, dim but where the concept is, and with a ring at the peak."""
        left, top, right, bottom = (round(share * side) for share, side in zip(self.box, 2 * image.size, strict=True))
        light, weights = Image.new("L", image.size), Image.fromarray((255 * np.array(self.map)).astype(np.uint8))
        light.paste(
            weights.resize((max(1, right - left), max(1, bottom - top)), Image.Resampling.BICUBIC), (left, top)
        )
        drawn = Image.composite(image, image.point(lambda value: value * DIMMED), light)
        x, y, radius = self.peak[0] * image.width, self.peak[1] * image.height, max(image.size) / 16
        for color, width, outer in (("black", 4, radius + 1), ("white", 2, radius)):
            ImageDraw.Draw(drawn).ellipse((x - outer, y - outer, x + outer, y + outer), outline=color, width=width)
        return drawn


@dataclass
class Maps:
    """One image's `(concepts, patches)` scores."""

    scores: Tensor
    grid: tuple[int, int]
    box: Box

    def region(self, concept: int) -> Region | None:
        """None if the concept has no query."""
        if not self.scores[concept].any():
            return None
        scores = smoothed(self.scores[concept], *self.grid).cpu().double().numpy()
        weights = ((scores - scores.mean()) / max(scores.max() - scores.mean(), 1e-12)).clip(min=0)
        down, across = (np.array(np.unravel_index(scores.argmax(), self.grid)) + 0.5) / self.grid
        left, top, right, bottom = self.box
        peak = round(float(left + across * (right - left)), 3), round(float(top + down * (bottom - top)), 3)
        return Region(weights.round(2).tolist(), peak, self.box)


def seen_box(processor: Any, size: tuple[int, int]) -> Box:
    """The part of an image of that `size` that the processor keeps."""
    if not getattr(processor, "do_center_crop", False):
        return WHOLE
    resized, wanted = np.array(size, dtype=float), processor.size
    if processor.do_resize:
        edge = wanted.get("shortest_edge")
        resized = resized * edge / min(size) if edge else np.array([wanted["width"], wanted["height"]])
    x, y = (
        ((1 - np.array([processor.crop_size["width"], processor.crop_size["height"]]) / resized) / 2).round(3).tolist()
    )
    return x, y, round(1 - x, 3), round(1 - y, 3)
