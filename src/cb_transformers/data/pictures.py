"""Referring to an image by a name, as a corrections table and the workbench do."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

from datasets import Dataset

from ..text import from_spreadsheet
from .corrections import Answers, Correction, answers_for
from .image_folders import image_data
from .image_tables import path_parts
from .images import ImageColumn


class Picture(str):
    """An image's name, which knows its `row` among some `images`."""

    images: ImageColumn
    row: int

    def __new__(cls, name: str, images: ImageColumn, row: int) -> Self:
        picture = super().__new__(cls, name)
        picture.images, picture.row = images, row
        return picture


def pictures_in(data: Dataset) -> list[Picture]:
    images = ImageColumn(data)
    return [Picture(name, images, row) for row, name in enumerate(images.names())]


def images_of(pictures: Iterable[Picture]) -> Dataset:
    cells = [each.images.cell(each.row) for each in pictures]
    return Dataset.from_dict({"image": [{"path": path, "bytes": content} for path, content in cells]})


def located(corrections: Iterable[Correction], known: Sequence[Picture], folder: Path) -> list[Correction]:
    """Make each one's text a `Picture`: the `known` one whose path ends so, or else a file in `folder` or here."""
    by_ending: dict[tuple[str, ...], dict[Picture, None]] = defaultdict(dict)
    for picture in known:
        parts = path_parts(os.path.abspath(picture))
        for ending in (path_parts(picture), *(parts[start:] for start in range(len(parts)))):
            by_ending[ending][picture] = None

    def find(correction: Correction) -> Picture:
        path = from_spreadsheet(correction.text).replace("\\", "/")
        matches = list(by_ending.get(path_parts(path), ()))
        if len(matches := [each for each in matches if each == path] or matches) > 1:
            raise ValueError(f"{correction.place} could mean {matches[0]} or {matches[1]}. Add its folder.")
        if matches:
            return matches[0]
        if (file := next(filter(os.path.isfile, (folder / path, Path(path))), None)) is None:
            raise ValueError(f"{correction.place} names {path!r:.200}, which is neither in the data nor a file.")
        return Picture(str(file), ImageColumn(image_data([file])), 0)

    return [each._replace(text=find(each)) for each in corrections]


def picture_answers(corrections: Sequence[Correction], names: Sequence[str]) -> tuple[Dataset, Answers]:
    """The images that `located` corrections are about, and their answers."""
    answers = answers_for(corrections, names, [each.text for each in corrections])
    return images_of(answers.texts), answers  # type: ignore[arg-type]
