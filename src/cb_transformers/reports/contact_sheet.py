"""The images that `review` asks about, to look at while filling in its table."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Any

from .pages import Block, Gallery, Heading, Paragraph, Showable, Thumbnail


class ContactSheet(Showable):
    title = "Images to review"

    def __init__(self, pictures: Sequence[Any], rows: Sequence[dict[str, str]]) -> None:
        self.pictures, self.rows = {picture: picture for picture in pictures}, rows

    def blocks(self) -> list[Block]:
        blocks: list[Block] = [
            Paragraph("Does the image show the concept? Answer yes or no in its line of the table.")
        ]
        asked = [(line, row) for line, row in enumerate(self.rows, start=2) if not row["value"]]
        for concept, group in groupby(asked, key=lambda pair: pair[1]["concept"]):
            shown = ((line, self.pictures[row["path"]]) for line, row in group)
            figures = {f"line {line}": Thumbnail(each, partial(each.images.open, each.row)) for line, each in shown}
            blocks += [Heading(concept), Gallery(figures)]
        return blocks
