"""Tables about images: lists of files with their labels, captions, and attribute labels."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from datasets import Dataset
from numpy.typing import NDArray
from transformers.utils import logging

from ..text import fold
from .archives import class_name
from .columns import as_text, is_empty
from .grids import NoHeaderError
from .image_folders import is_image
from .labeled import concept_cells
from .sources import SUFFIXES, read_table
from .table import CLASS_NAMES, PATH_NAMES, Table, TableFormat, column_key

logger = logging.get_logger(f"transformers.{__name__}")


CAPTION_NAMES = ("captions", "caption")
NOT_ATTRIBUTES = (*PATH_NAMES, *CLASS_NAMES, *CAPTION_NAMES, "id", "split")


def path_column(table: Table) -> int | None:
    """The first column that has a usual name and starts with an image's file."""
    for column, name in enumerate(table.header):
        if column_key(name) in PATH_NAMES and is_image(as_text(table.cells(column)[0])):
            return column
    return None


def path_cells(table: Table, column: int) -> list[str]:
    """Each row's file, with forward slashes."""
    cells = table.cells(column)
    if (row := next((row for row, cell in enumerate(cells) if is_empty(cell)), None)) is not None:
        raise ValueError(f"{table.place(row)} names no image in the column {table.header[column]!r}.")
    return [as_text(cell).replace("\\", "/") for cell in cells]


def caption_column(table: Table) -> int | None:
    return next((found for name in CAPTION_NAMES if (found := table.find(name)) is not None), None)


def _read(file: str | os.PathLike, form: TableFormat) -> Table:
    """The column that names the images or the classes need not have a usual name."""
    form = TableFormat(encoding=form.encoding)
    try:
        return read_table(file, form, [[*PATH_NAMES, *CLASS_NAMES]])
    except NoHeaderError:
        return read_table(file, form, [])


def path_parts(path: str) -> tuple[str, ...]:
    """Lists of files travel between systems that differ in slashes, letter case and accents' encoding."""
    return Path(unicodedata.normalize("NFC", path).replace("\\", "/").casefold()).parts


def _matching_rows(table: Table, column: int, paths: Sequence[str | None]) -> list[list[int]]:
    """For each image, the table's rows that name the end of its path."""
    listed = defaultdict(list)
    for row, file in enumerate(path_cells(table, column)):
        listed[path_parts(file)].append(row)
    matches, taken = [], dict[int, str | None]()
    for path in paths:
        parts = path_parts(os.path.abspath(path)) if path else ()
        matches.append(next((listed[parts[start:]] for start in range(len(parts)) if parts[start:] in listed), []))
        if matches[-1] and (other := taken.setdefault(matches[-1][0], path)) != path:
            raise ValueError(f"{table.place(matches[-1][0])} could mean {other} or {path}. Add its folder.")
    return matches


def _warn_of_mismatch(table: Table, column: int, matches: Sequence[Sequence[int]]) -> None:
    """A table may cover more images than are read, or fewer. Both at once suggests a misspelled name."""
    cells = table.cells(column)
    unused = set(range(len(cells))).difference(*matches)
    if unused and (missed := sum(not rows for rows in matches)):
        row = min(unused)
        logger.warning(
            f"{table.place(row)} names {as_text(cells[row])!r}, which matches no image, and {missed:,} of "
            f"{len(matches):,} images have no row. Check the names."
        )


def captions_beside(folders: Sequence[Path], paths: Sequence[str | None], form: TableFormat) -> list[list[str]] | None:
    """Each image's captions, from the first table called `captions` or `metadata` in `folders` that has some."""
    for file in (file for folder in folders for file in sorted(folder.iterdir())):
        if file.stem.lower() not in ("captions", "metadata") or file.suffix.lower() not in SUFFIXES:
            continue
        table = _read(file, form)
        column = caption_column(table)
        if column is None and file.stem.lower() == "metadata":
            continue
        if column is None or (files := path_column(table)) is None:
            raise ValueError(f"{file} needs a column `caption`, and a column `path` that names each image's file.")
        cells, matches = caption_cells(table, column), _matching_rows(table, files, paths)
        _warn_of_mismatch(table, files, matches)
        return [[each for row in rows for each in cells[row]] for rows in matches]
    return None


def caption_cells(table: Table, column: int) -> list[list[str]]:
    lists = (cell if isinstance(cell, list) else [cell] for cell in table.cells(column))
    return [[as_text(caption) for caption in captions if not is_empty(caption)] for captions in lists]


def read_attribute_labels(
    file: str | os.PathLike, data: Dataset, paths: Sequence[str | None], form: TableFormat
) -> tuple[NDArray[np.float32], list[str]]:
    """`(images, attributes)` labels and the attributes' names, from a table with a row per image or per class."""
    table = _read(file, form)
    keys = [column for column, name in enumerate(table.header) if column_key(name) in NOT_ATTRIBUTES]
    if (files := path_column(table)) is not None:
        matches = _matching_rows(table, files, paths)
    else:
        keys.insert(0, next((column for column in keys if column_key(table.header[column]) in CLASS_NAMES), 0))
        by_class = defaultdict(list)
        for row, cell in enumerate(table.cells(keys[0])):
            by_class[_class_key(as_text(cell))].append(row)
        matches = [[row for name in names for row in by_class[_class_key(name)]] for names in data["label"]]
    columns = [column for column, name in enumerate(table.header) if column not in keys and name]
    if not columns or not any(matches):
        raise ValueError(
            f"{file} labels none of the images. It needs a column `path` or `class` that names them, and a column "
            "per attribute."
        )
    _warn_of_mismatch(table, keys[0] if files is None else files, matches)
    for column in columns:
        table.find(table.header[column])  # refuses a repeated name
    values = np.array([concept_cells(table, column) for column in columns], dtype=np.float32).T
    labels = np.full((len(paths), len(columns)), np.nan, dtype=np.float32)
    for image, rows in enumerate(matches):
        if rows:  # several are several annotators, or several classes
            labels[image] = np.ma.masked_invalid(values[rows]).mean(0).filled(np.nan)
    return labels, [table.header[column] for column in columns]


def _class_key(name: str) -> str:
    return fold(class_name(name))
