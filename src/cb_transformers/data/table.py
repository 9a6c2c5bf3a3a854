"""A table as it was read, and finding its columns by the names that people give them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any, Self

from ..text import fold
from .columns import MAX_TEXT_CHARACTERS, as_text, is_empty

# Taken for the text or the label, if just one of them is there and no column is called "text" or "label".
TEXT_NAMES = ("text", "body", "comment", "content", "description", "document", "message", "review", "sentence")
LABEL_NAMES = ("label", "labels", "category", "class", "intent", "sentiment", "tag", "tags", "target", "topic")
CHAT_NAMES = ("messages", "prompt", "completion")
PATH_NAMES = ("image", "path", "file name", "file", "filename", "image path", "photo", "picture")
CLASS_NAMES = (*LABEL_NAMES, "class name")

# For each column that must be there, the names that it may have, the usual one first.
Needs = Sequence[Sequence[str]]


def option(help: str, default: Any = None, *, group: str, least: float | None = None, **command_line: Any) -> Any:
    """A field that is a keyword in Python and a flag on the command line, which may want another `type` for it."""
    return field(default=default, metadata={"help": help, "group": group, "least": least, **command_line})


data_option = partial(option, group="Data")


@dataclass(kw_only=True)
class TableFormat:
    """How to read a user's tables."""

    text_column: str | Sequence[str] | None = data_option(
        "The column of texts, or several to join.", type=list[str] | None
    )
    label_column: str | None = data_option("The column of labels.")
    label_separator: str | None = data_option("What stands between the labels of a text that has several.")
    encoding: str = data_option("The encoding of text files.", "utf-8")
    sheet: str | None = data_option("The sheet of an Excel workbook.")
    subset: str | None = data_option("The configuration of a Hub data set.")
    split: str | None = data_option("The split of a Hub data set or a folder.")
    header_row: int | None = data_option("The header's line. With 0 there is none: columns are 1, 2, ...", least=0)
    separator: str | None = data_option("What stands between cells: one character, or tab.")
    quote: str | None = data_option("""What stands around a cell: ", ' or none.""")

    def __post_init__(self) -> None:
        for each in fields(self):
            value, least = getattr(self, each.name), each.metadata["least"]
            if value is not None and least is not None and not value >= least:
                raise ValueError(f"`{each.name}` must be at least {least}, got {value}.")
        if self.separator in ("tab", r"\t"):
            self.separator = "\t"
        if self.separator is not None and (len(self.separator) != 1 or self.separator in "\r\n\"'"):
            raise ValueError(f"`separator` must be one character that is no quotation mark, got {self.separator!r}.")
        if self.quote not in (None, "none", '"', "'"):
            raise ValueError(f"""`quote` must be ", ' or none, got {self.quote!r}.""")

    @property
    def text_columns(self) -> Sequence[str]:
        return [self.text_column] if isinstance(self.text_column, str) else self.text_column or ()

    def splits(self, usual: Sequence[str]) -> Sequence[str]:
        return [self.split] if self.split else usual

    def needs(self, labeled: bool) -> Needs:
        inputs = [[name] for name in self.text_columns] or [[*TEXT_NAMES, *CHAT_NAMES, *PATH_NAMES]]
        return [*inputs, [self.label_column] if self.label_column else CLASS_NAMES] if labeled else inputs


def refuse_options(options: Mapping[str, object], reason: str) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise ValueError(f"`{given[0]}` does not apply, since {reason}.")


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
        scorers: Those that wrote its `concept_labels`, where that is known.
    """

    source: str
    header: list[str]
    rows: list[Sequence[Any]]
    numbers: Sequence[int]
    unit: str = "Row"
    named: bool = True
    files: Sequence[str] = ()
    scorers: Sequence[str] = ()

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

    def require(self, name: str, argument: str) -> int:
        if (column := self.find(name)) is None:
            raise ValueError(f"{self.source} has no column {name!r}. Choose among {self.header} with `{argument}`.")
        return column

    def choose(self, name: str | None, usual: Sequence[str], argument: str, taken: Collection[int] = ()) -> int:
        """The column `name`, or without one, the column that has one of the `usual` names."""
        if name is None and self.find(usual[0]) is None:
            found = [index for index, header in enumerate(self.header) if column_key(header) in usual]
            names = [self.header[index] for index in found if index not in taken]
            if len(names) > 1:
                raise ValueError(
                    f"Any of the columns {names} of {self.source} could be the {usual[0]}. Name one as `{argument}`."
                )
            name = next(iter(names), None)
        return self.require(name or usual[0], argument)

    def text_columns(self, names: Sequence[str]) -> list[int]:
        if not self.named and len(self.header) == 1:
            return [0]
        return [self.choose(name, TEXT_NAMES, "text_column") for name in names or [None]]  # type: ignore[list-item]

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
