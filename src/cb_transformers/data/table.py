"""A table as it was read, and finding its columns by the names that people give them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from .columns import MAX_TEXT_CHARACTERS, as_text, fold, is_empty

# Taken for the text or the label, if just one of them is there and no column is called "text" or "label".
TEXT_NAMES = ("text", "body", "comment", "content", "description", "document", "message", "review", "sentence")
LABEL_NAMES = ("label", "labels", "category", "class", "intent", "sentiment", "tag", "tags", "target", "topic")
CHAT_NAMES = ("messages", "prompt", "completion")
PATH_NAMES = ("image", "path", "file name", "file", "filename", "image path", "photo", "picture")
CLASS_NAMES = (*LABEL_NAMES, "class name")

# For each column that must be there, the names that it may have, the usual one first.
Needs = Sequence[Sequence[str]]


@dataclass
class TableFormat:
    """How to read a user's tables.

    Args:
        text_columns, label_column: By default, those with the usual names.
        label_separator: What stands between a cell's labels. With it, an empty cell means that none applies.
        subset: A Hub data set's configuration.
        header_row: The header's line or row. With 0 there is none, and the columns are called 1, 2 and so on.
        separator, quote: What stands between cells, and around them. A `quote` of "none" means that nothing does.
    """

    text_columns: Sequence[str] = ()
    label_column: str | None = None
    label_separator: str | None = None
    encoding: str = "utf-8"
    sheet: str | None = None
    subset: str | None = None
    header_row: int | None = None
    separator: str | None = None
    quote: str | None = None

    def __post_init__(self) -> None:
        if self.separator in ("tab", r"\t"):
            self.separator = "\t"
        if self.separator is not None and (len(self.separator) != 1 or self.separator in "\r\n\"'"):
            raise ValueError(f"--separator must be one character that is no quotation mark, got {self.separator!r}.")
        if self.quote not in (None, "none", '"', "'"):
            raise ValueError(f"""--quote must be ", ' or none, got {self.quote!r}.""")

    def needs(self, labelled: bool) -> Needs:
        inputs = [[name] for name in self.text_columns] or [[*TEXT_NAMES, *CHAT_NAMES, *PATH_NAMES]]
        return [*inputs, [self.label_column] if self.label_column else CLASS_NAMES] if labelled else inputs


class Placeholder(str):
    """A cell such as R's bare NA or Excel's #N/A. It is a text like any other, but no label."""


def column_key(name: object) -> str:
    return "" if name is None else fold(as_text(name).replace("_", " "))


@dataclass
class Table:
    """
    Args:
        source: What to call the table in a message.
        numbers: Each row's number where the user would look for it, counted in `unit`s.
        named: Whether the file itself names the columns.
        files: Each row's file, if the rows come from several.
    """

    source: str
    header: list[str]
    rows: list[Sequence[Any]]
    numbers: Sequence[int]
    unit: str = "Row"
    named: bool = True
    files: Sequence[str] = ()

    def place(self, row: int) -> str:
        return f"{self.unit} {self.numbers[row]} of {self.files[row] if self.files else self.source}"

    def select(self, rows: Sequence[int]) -> Self:
        per_row = {name: getattr(self, name) for name in ("rows", "numbers", "files")}
        return replace(self, **{name: [values[row] for row in rows] for name, values in per_row.items() if values})  # type: ignore[arg-type]

    def describe(self, column: int) -> str:
        return f"The column {self.header[column]!r} of {self.source}"

    def cells(self, column: int) -> list[Any]:
        return [row[column] if column < len(row) else None for row in self.rows]

    @cached_property
    def _columns_by_key(self) -> dict[str, list[int]]:
        columns: dict[str, list[int]] = {}
        for index, name in enumerate(self.header):
            columns.setdefault(column_key(name), []).append(index)
        return columns

    def find(self, name: str) -> int | None:
        """The column of that name, whatever its letter case and spacing."""
        matches = self._columns_by_key.get(column_key(name), [])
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
        if not self.named and len(self.header) == 1:
            return [0]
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


def join_tables(tables: Sequence[Table], source: str) -> Table:
    """The rows of several files, whose columns are matched by name."""
    if len(tables) == 1:
        return tables[0]
    header = list({column_key(name): name for table in tables for name in table.header if name}.values())
    rows: list[Sequence[Any]] = []
    for table in tables:
        columns = (
            [None] * len(table.rows) if (at := table.find(name)) is None else table.cells(at) for name in header
        )
        rows += zip(*columns, strict=True)
    numbers = [number for table in tables for number in table.numbers]
    files = [table.source for table in tables for _ in table.rows]
    return Table(source, header, rows, numbers, tables[0].unit, tables[0].named, files)
