"""A table as it was read, and finding its columns by the names that people give them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from .columns import MAX_TEXT_CHARACTERS, as_text, fold, is_empty

# Taken for the text or the label, if just one of them is there and no column is called "text" or "label".
TEXT_NAMES = ("text", "body", "comment", "content", "description", "document", "message", "review", "sentence")
LABEL_NAMES = ("label", "labels", "category", "class", "intent", "sentiment", "tag", "tags", "target", "topic")
CHAT_NAMES = ("messages", "prompt", "completion")


def column_key(name: object) -> str:
    return "" if name is None else fold(as_text(name).replace("_", " "))


@dataclass
class Table:
    """
    Args:
        source: What to call the table in a message.
        numbers: Each row's number where the user would look for it, counted in `unit`s.
    """

    source: str
    header: list[str]
    rows: list[Sequence[Any]]
    numbers: Sequence[int]
    unit: str = "Row"

    def place(self, row: int) -> str:
        return f"{self.unit} {self.numbers[row]} of {self.source}"

    def describe(self, column: int) -> str:
        return f"The column {self.header[column]!r} of {self.source}"

    def cells(self, column: int) -> list[Any]:
        return [row[column] if column < len(row) else None for row in self.rows]

    def find(self, name: str) -> int | None:
        """The column of that name, whatever its letter case and spacing."""
        matches = [index for index, header in enumerate(self.header) if column_key(header) == column_key(name)]
        if len(matches) > 1:
            names = " and ".join(repr(self.header[index]) for index in matches)
            raise ValueError(f"The column {name!r} is ambiguous in {self.source}, which has {names}. Rename one.")
        return matches[0] if matches else None

    def require(self, name: str, flag: str) -> int:
        if (column := self.find(name)) is None:
            raise ValueError(f"{self.source} has no column {name!r}. Choose among {self.header} with {flag}.")
        return column

    def choose(self, name: str | None, usual: Sequence[str], flag: str, taken: Collection[int] = ()) -> int:
        """The column `name`, or without one, the column that has one of the `usual` names."""
        if name is None and self.find(usual[0]) is None:
            found = [index for index, header in enumerate(self.header) if column_key(header) in usual]
            names = [self.header[index] for index in found if index not in taken]
            if len(names) > 1:
                raise ValueError(f"Any of the columns {names} of {self.source} could be the {usual[0]}. Use {flag}.")
            name = next(iter(names), None)
        return self.require(name or usual[0], flag)

    def text_columns(self, names: Sequence[str]) -> list[int]:
        return [self.choose(name, TEXT_NAMES, "--text-column") for name in names or [None]]  # type: ignore[list-item]

    def texts(self, columns: Sequence[int]) -> list[str]:
        """Each row's cells in `columns`, a line each. A row with none gives the empty text."""
        texts = []
        for row, cells in enumerate(zip(*map(self.cells, columns), strict=True)):
            for column, cell in zip(columns, cells, strict=True):
                if isinstance(cell, list | dict | bytes):
                    raise ValueError(f"{self.place(row)} holds no text in the column {self.header[column]!r}.")
            text = "\n".join(as_text(cell) for cell in cells if not is_empty(cell)).replace("\r\n", "\n")
            if len(text) > MAX_TEXT_CHARACTERS:
                raise ValueError(f"{self.place(row)} is longer than the limit of {MAX_TEXT_CHARACTERS:,} characters.")
            # JSON can hold half of an emoji, which no tokenizer takes.
            texts.append(text.encode(errors="replace").decode())
        return texts
