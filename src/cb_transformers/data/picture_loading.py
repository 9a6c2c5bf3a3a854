"""Reading pictures, or else a table of texts, from whatever the user names."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from datasets import Dataset
from datasets import Image as ImageFeature

from ..models.concept import closest_names
from .archives import find_archive, load_archive
from .concept_labels import COLUMN, with_concept_labels
from .labelled import class_cells, log_reading
from .loading import with_usual_spelling
from .picture_folders import folder_splits, has_pictures, is_packed, is_picture, picture_data, pictures_in, unpacked
from .picture_tables import (
    caption_cells,
    caption_column,
    captions_beside,
    path_cells,
    path_column,
    read_attribute_labels,
)
from .pictures import Pictures
from .readers import as_table, read_source
from .table import CLASS_NAMES, Table, TableFormat, column_key

ANY_SPLIT = ("test", "validation", "train")

Classes = Sequence[str] | None
Split = TypeVar("Split")


def load_pictures(
    source: str | os.PathLike,
    *,
    split: str = "train",
    labelled: bool = True,
    attribute_labels: str | os.PathLike | None = None,
    encoding: str = "utf-8",
) -> Dataset:
    """Read pictures as `cb-transformers train` does, into the columns `image`, `label` and, if given, `captions`.

    Args:
        source: A folder with a subfolder per class, packed or not; CUB, AwA2 or SUN Attributes; a table that lists
            files; or a Hub data set.
        split: Which to read, if `source` has several.
        labelled: Without it there is no `label`, and the pictures may lie anywhere in the folder.
        attribute_labels: A table with a row per picture or per class and a column per attribute. It gives
            `concept_labels`.
        encoding: That of the tables.
    """
    form = TableFormat(encoding=encoding)
    data = read_data(source, form, [split], labelled=labelled)
    if isinstance(data, Table):
        raise ValueError(f"{source} holds no pictures, and has no column `image` or `path` that names some.")
    if attribute_labels is not None:
        data = with_attribute_labels(data, attribute_labels, form)
    return with_usual_spelling(data, None) if labelled else data


def read_data(
    source: str | os.PathLike,
    form: TableFormat,
    splits: Sequence[str],
    *,
    labelled: bool = True,
    classes: Classes = None,
    seed: int = 0,
) -> Dataset | Table:
    """A data set of pictures, with a list of names as each one's `label`; or the table, if `source` holds texts.

    Args:
        splits: The first of these that `source` has is read. Without any, all of a folder is.
        classes: The labels that may occur.
    """
    path = Path(source)
    if path.is_file() and is_picture(path) and not labelled:
        return picture_data([path])
    if is_packed(path) or (path.is_dir() and not form.text_columns):
        folder = unpacked(path)
        if find_archive(folder):
            rows = _first_split(load_archive(path, seed=seed).splits, splits or ANY_SPLIT, path)
            return _with_classes(rows, _beside_pictures(rows, str(path)), form, labelled, classes)
        if is_packed(path) or has_pictures(folder):
            return _from_folder(folder, form, splits, labelled, classes)

    rows = read_source(source, form, form.needs(labelled), splits or ANY_SPLIT)
    if isinstance(rows, Dataset):
        images = [name for name, feature in rows.features.items() if isinstance(feature, ImageFeature)]
        if images and not form.text_columns:
            rows = rows if "image" in images else rows.rename_column(images[0], "image")
            return _with_classes(rows, _beside_pictures(rows, str(source)), form, labelled, classes)
    table = as_table(rows, str(source))
    if form.text_columns or table.find("text") is not None or (column := path_column(table)) is None:
        return table
    return _with_classes(_listed_pictures(table, column, path.parent), table, form, labelled, classes)


def has_split(source: str | os.PathLike, split: str) -> bool:
    """Whether `source` is a folder of pictures with a subfolder for `split`."""
    folder = unpacked(Path(source))
    return folder.is_dir() and not find_archive(folder) and split in folder_splits(folder)


def with_attribute_labels(
    data: Dataset, file: str | os.PathLike, form: TableFormat, concepts: Sequence[str] = ()
) -> Dataset:
    """Give `data` the labels in `file`. A column that is named after one of `concepts` takes its spelling."""
    labels, names = read_attribute_labels(file, data, Pictures(data).paths(), form)
    spelling = {column_key(name): name for name in concepts}
    if concepts and not any(column_key(name) in spelling for name in names):
        raise ValueError(f"No column of {file} is named after a concept. {closest_names(names[0], concepts)}")
    return with_concept_labels(data, labels, [spelling.get(column_key(name), name) for name in names])


def _first_split(found: Mapping[str, Split], wanted: Sequence[str], source: Path) -> Split:
    for split in (*wanted, ""):
        if split in found:
            return found[split]
    raise ValueError(f"{source} has no split {wanted[0]!r}. Its splits are {list(found)}.")


def _from_folder(root: Path, form: TableFormat, splits: Sequence[str], labelled: bool, classes: Classes) -> Dataset:
    folder = _first_split(folder_splits(root), splits, root) if splits else root
    data = pictures_in(folder, labelled)
    if not labelled:
        return data
    paths = Pictures(data).paths()
    if captions := captions_beside(
        [each for each in (folder, *folder.parents) if each.is_relative_to(root)], paths, form
    ):
        data = data.add_column("captions", captions)
    return _with_classes(
        data, _FolderTable(str(folder), paths, list(data["label"])), TableFormat(label_separator=""), True, classes
    )


class _FolderTable(Table):
    """A picture's class is its folder's name, and a message names its file."""

    def __init__(self, source: str, paths: Sequence[str | None], labels: Sequence[str]) -> None:
        super().__init__(source, ["label"], [[[label]] for label in labels], range(len(paths)))
        self.paths = paths

    def place(self, row: int) -> str:
        return str(self.paths[row])

    def describe(self, column: int) -> str:
        return f"The folder {self.source}"


def _beside_pictures(data: Dataset, source: str) -> Table:
    """The other columns, and one that keeps a row without any of them from being dropped as empty."""
    small = [name for name, kind in data.features.items() if not isinstance(kind, ImageFeature) and name != COLUMN]
    numbered = data.add_column("(row)", range(len(data)))
    return as_table(numbered.select_columns([*small, "(row)"]), source)


def _listed_pictures(table: Table, column: int, folder: Path) -> Dataset:
    data = picture_data([folder / file for file in path_cells(table, column)])
    captions = caption_column(table)
    return data if captions is None else data.add_column("captions", caption_cells(table, captions))


def _with_classes(data: Dataset, table: Table, form: TableFormat, labelled: bool, classes: Classes) -> Dataset:
    data = data.remove_columns("label") if "label" in data.column_names else data
    if not labelled:
        return data
    column = table.choose(form.label_column, CLASS_NAMES, "--label-column")
    labels = class_cells(table, column, form.label_separator, classes)
    log_reading(table, [], column, labels)
    return data.add_column("label", labels)
