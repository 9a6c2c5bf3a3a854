"""People's marks, kept as a corrections table that is on disk before a mark is confirmed."""

import math
from collections.abc import Collection
from pathlib import Path
from threading import Lock
from typing import Any

from ..data.corrections import (
    WORDS,
    Correction,
    correction_columns,
    corrections_in,
    corrections_table,
    subject_columns,
    text_key,
    write_corrections,
)
from ..data.table import Table


class Marks:
    """The file is read again before each mark, so that its other columns, and edits made meanwhile, are kept."""

    def __init__(self, file: Path, encoding: str, kind: str = "text") -> None:
        if file.suffix.lower() != ".csv":
            raise ValueError(f"The app writes its marks as CSV, so `corrections` must end in .csv, got {file}.")
        if not file.parent.is_dir():
            raise FileNotFoundError(f"There is no folder {file.parent} for `corrections`.")
        self.file, self.encoding, self.kind, self._lock = file, encoding, kind, Lock()
        self._read()

    def value(self, text: str, concept: str) -> bool | None:
        mark = self._answered.get((text_key(text), text_key(concept)))
        return mark and mark.value > 0.5

    def of(self, concepts: Collection[str]) -> list[Correction]:
        keys = set(map(text_key, concepts))
        return [mark for (_, concept), mark in self._answered.items() if concept in keys]

    def set(self, text: str, concept: str, value: bool | None) -> None:
        """None takes a mark back."""
        with self._lock:
            table, marks = self._read()
            width, key = len(table.header), (text_key(text), text_key(concept))
            rows: list[list[Any]] = [[*row, *[""] * (width - len(row))] for row in table.rows]
            own = [row for row, mark in zip(rows, marks, strict=True) if _key(mark) == key]
            if not own:
                rows += (own := [[""] * width])
            columns = [
                *subject_columns(table, self.kind),
                *(table.require(name, "corrections") for name in ("concept", "value")),
            ]
            for row in own:
                for column, cell in zip(columns, (text, concept, WORDS[value]), strict=True):
                    row[column] = cell
            write_corrections(self.file, table.header, rows, self.encoding)
            self._read()

    def _read(self) -> tuple[Table, list[Correction]]:
        empty = Table(str(self.file), list(correction_columns(self.kind)), [], [])
        table = corrections_table(self.file, self.encoding, self.kind) if self.file.exists() else empty
        marks = corrections_in(table, self.kind)
        self._answered = {_key(mark): mark for mark in marks if not math.isnan(mark.value)}
        return table, marks


def _key(mark: Correction) -> tuple[str, str]:
    return text_key(mark.text), text_key(mark.concept)
