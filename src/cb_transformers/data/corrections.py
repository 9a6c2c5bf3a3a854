"""A corrections table: people's answers to whether a text or an image has a concept, a row each."""

import csv
import io
import math
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..files import write_whole
from ..modeling.configuration_concepts import closest_names
from ..text import fold, from_spreadsheet, in_spreadsheet
from .grids import NoHeaderError
from .labeled import concept_cells
from .sources import Source, read_table, source_name
from .table import PATH_NAMES, TEXT_NAMES, Table, TableFormat

WORDS: dict[float | None, str] = {1: "yes", 0: "no", None: ""}
# By the kind of input, the names of the column that says which one a row is about. The first is written.
SUBJECT_NAMES = {"text": ("text", *TEXT_NAMES), "image": ("path", *PATH_NAMES)}
MAX_CORRECTIONS = 20_000


class Correction(NamedTuple):
    """For an image, `text` is its path."""

    text: str
    concept: str
    value: float
    place: str


class Answers(NamedTuple):
    """`labels` is `(texts, concepts)`, with NaN where nobody answered."""

    texts: list[str]
    labels: NDArray[np.float32]


def text_key(text: str) -> str:
    """The same for a text and for what a spreadsheet gives back of it."""
    return fold(in_spreadsheet(text.replace("\r\n", "\n")))


def correction_columns(kind: str) -> tuple[str, str, str]:
    return SUBJECT_NAMES[kind][0], "concept", "value"


def corrections_table(source: Source, encoding: str, kind: str = "text") -> Table:
    needed = "Corrections need the columns {}, {} and {}.".format(*correction_columns(kind))
    try:
        table = read_table(source, TableFormat(encoding=encoding), [SUBJECT_NAMES[kind], ["concept"], ["value"]])
    except NoHeaderError as error:  # whose advice is about flags that apply to the data alone
        raise ValueError(f"{str(error).partition(' Name the columns')[0]} {needed}") from None
    missing = [name for name in ("concept", "value") if table.find(name) is None]
    if missing := missing + ["path"] * (kind == "image" and not subject_columns(table, kind)):
        raise ValueError(f"{table.source} has no column {missing[0]!r}. {needed}")
    if len(table.rows) > MAX_CORRECTIONS:
        raise ValueError(f"{table.source} has more rows than the limit of {MAX_CORRECTIONS:,} corrections.")
    return table


def subject_columns(table: Table, kind: str) -> list[int]:
    if kind == "text":
        return table.text_columns(())
    return [column for name in SUBJECT_NAMES[kind] if (column := table.find(name)) is not None][:1]


def corrections_in(table: Table, kind: str = "text") -> list[Correction]:
    """One for each row. Its value is NaN if the row is not answered."""
    texts, concepts = table.texts(subject_columns(table, kind)), table.texts([table.require("concept", "corrections")])
    rows = zip(texts, concepts, concept_cells(table, table.find("value")), strict=True)
    found = [Correction(*cells, table.place(row)) for row, cells in enumerate(rows)]
    for each in found:
        if not math.isnan(each.value) and not (each.text and each.concept):
            raise ValueError(f"{each.place} has a value, but no {'concept' if each.text else SUBJECT_NAMES[kind][0]}.")
    return found


def read_corrections(source: Source, encoding: str, kind: str = "text") -> list[Correction]:
    """The rows that are answered."""
    table = corrections_table(source, encoding, kind)
    found = [each for each in corrections_in(table, kind) if not math.isnan(each.value)]
    if not found:
        raise ValueError(f"No row of {source_name(source)} is answered. Write yes or no in its column 'value'.")
    return found


def answers_for(corrections: Iterable[Correction], names: Sequence[str], known_texts: Iterable[str] = ()) -> Answers:
    """A text that is one of `known_texts` but for letter case and spacing is spelled as there."""
    spelling, columns = {text_key(text): text for text in known_texts}, _concept_columns(names)
    given: dict[tuple[str, int], Correction] = {}
    for each in corrections:
        if (column := columns.get(each.concept, columns.get(text_key(each.concept)))) is None:
            raise ValueError(
                f"{each.place} has the unknown concept {each.concept!r:.200}. {closest_names(each.concept, names)}"
            )
        text = spelling.setdefault(text_key(each.text), from_spreadsheet(each.text))
        if (earlier := given.setdefault((text, column), each)).value != each.value:
            raise ValueError(
                f"{each.place} and {earlier.place} give one input different values for {names[column]!r}. Delete one."
            )
    rows = {text: row for row, text in enumerate(dict.fromkeys(text for text, _ in given))}
    labels = np.full((len(rows), len(names)), np.nan, dtype=np.float32)
    for (text, column), each in given.items():
        labels[rows[text], column] = each.value
    return Answers(list(rows), labels)


def _concept_columns(names: Sequence[str]) -> dict[str, int | None]:
    """By each name, and by its key unless two names share that."""
    by_key: dict[str, int | None] = {}
    for column, name in enumerate(names):
        by_key[text_key(name)] = None if text_key(name) in by_key else column
    return by_key | {name: column for column, name in enumerate(names)}


def write_corrections(
    file: str | os.PathLike, header: Sequence[str], rows: Iterable[Sequence[Any]], encoding: str
) -> None:
    """As CSV. A byte order mark tells a spreadsheet that it is UTF-8."""
    writer = csv.writer(content := io.StringIO())
    writer.writerows([in_spreadsheet("" if cell is None else str(cell)) for cell in row] for row in (header, *rows))
    write_whole(file, content.getvalue().encode("utf-8-sig" if encoding == "utf-8" else encoding))
