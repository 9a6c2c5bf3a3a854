"""Reading labeled texts or images from whatever the user names."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from datasets import Dataset
from datasets import Image as ImageFeature

from ..modeling.configuration_concepts import closest_names
from ..text import fold
from .archives import find_archive, load_archive
from .columns import label_names, read_column
from .concept_labels import COLUMN, with_concept_labels
from .image_folders import folder_splits, has_images, image_data, images_in, is_image, is_packed, unpacked
from .image_tables import (
    caption_cells,
    caption_column,
    captions_beside,
    path_cells,
    path_column,
    read_attribute_labels,
)
from .images import ImageColumn
from .labeled import class_cells, labeled_data, log_reading
from .sources import Source, as_table, read_source, read_table, source_name
from .table import CLASS_NAMES, Table, TableFormat, column_key

ANY_SPLIT = ("test", "validation", "train")

Classes = Sequence[str] | None


def load_table(
    source: str | os.PathLike,
    *,
    text_column: str | Sequence[str] = (),
    label_column: str | None = None,
    label_separator: str | None = None,
    labels: Sequence[str] | None = None,
    concepts: Sequence[str] = (),
    encoding: str = "utf-8",
    sheet: str | None = None,
    subset: str | None = None,
    split: str = "train",
    header_row: int | None = None,
    separator: str | None = None,
    quote: str | None = None,
) -> Dataset:
    """Read a labeled table as `cb-transformers train` does, into the columns `text` and `label`.

    A label is a name, in its most common spelling. If any row has several or none, every row holds a list.

    Args:
        source: A CSV, TSV, JSON, JSON Lines, Parquet or Excel file, or a Hub data set.
        text_column: The column of texts, or several to join; by default the one with a usual name.
        label_column: The column of labels; by default the one with a usual name.
        label_separator: What stands between a cell's labels.
        labels: The labels that may occur, such as the training rows' when these are for validation. A cell may then
            also hold a zero or one for each, in this order.
        concepts: The names of concepts. A column named after one is kept, as your own labels for it.
        encoding: The encoding of text files.
        sheet: The sheet of an Excel workbook.
        subset: The configuration of a Hub data set.
        split: The split of a Hub data set or a folder.
        header_row: The header's line or row. With 0 there is none, and the columns are called "1", "2" and so on.
        separator: What stands between cells.
        quote: What stands around a cell. "none" means that nothing does.

    Returns:
        The rows.

    Example:
        ```python
        rows = cbt.load_table("tickets.csv", text_column=["subject", "body"], label_column="team")
        ```
    """
    form = TableFormat(
        text_column=text_column,
        label_column=label_column,
        label_separator=label_separator,
        encoding=encoding,
        sheet=sheet,
        subset=subset,
        header_row=header_row,
        separator=separator,
        quote=quote,
    )
    table = read_table(source, form, form.needs(labeled=True), [split])
    data = labeled_data(table, form, classes=labels, ordered=True, concepts=concepts)
    return with_usual_spelling(data, labels)


def with_usual_spelling(data: Dataset, labels: Sequence[str] | None) -> Dataset:
    """Spell each label one way, and unpack the lists in `label` if every row has just one."""
    spelling = {fold(name): name for name in labels or label_names(data, "label")}
    rows = [[spelling[fold(name)] for name in names] for names in read_column(data, "label")]
    is_single = all(len(names) == 1 for names in rows)
    return data.remove_columns("label").add_column("label", [names[0] for names in rows] if is_single else rows)


def load_pictures(
    source: str | os.PathLike,
    *,
    split: str = "train",
    labelled: bool = True,
    attribute_labels: str | os.PathLike | None = None,
    encoding: str = "utf-8",
) -> Dataset:
    """Read images as `cb-transformers train` does, into the columns `image`, `label` and, if given, `captions`.

    Args:
        source: A folder with a subfolder per class, packed or not; CUB, AwA2 or SUN Attributes; a table that lists
            files; or a Hub data set.
        split: Which to read, if `source` has several.
        labelled: Without it there is no `label`, and the images may lie anywhere in the folder.
        attribute_labels: A table with a row per image or per class and a column per attribute. It gives
            `concept_labels`.
        encoding: That of the tables.

    Returns:
        A data set that refers to the files.

    Example:
        ```python
        images = cbt.load_pictures("photos")
        ```
    """
    form = TableFormat(encoding=encoding)
    data = read_data(source, form, [split], labeled=labelled)
    if isinstance(data, Table):
        raise ValueError(f"{source} holds no images, and has no column `image` or `path` that names some.")
    if attribute_labels is not None:
        data = with_attribute_labels(data, attribute_labels, form)
    return with_usual_spelling(data, None) if labelled else data


def read_data(
    source: Source,
    form: TableFormat,
    splits: Sequence[str],
    *,
    labeled: bool = True,
    classes: Classes = None,
    seed: int = 0,
) -> Dataset | Table:
    """A data set of images, with a list of names as each one's `label`; or the table, if `source` holds texts.

    Args:
        splits: The first of these that `source` has is read. Without any, all of a folder is.
        classes: The labels that may occur.
    """
    path = Path(source_name(source))  # of data in memory, no file; the images that it lists are found from here
    if path.is_file() and is_image(path) and not labeled:
        return image_data([path])
    if is_packed(path) or (path.is_dir() and not form.text_columns):
        folder = unpacked(path)
        if find_archive(folder):
            rows = _first_split(load_archive(path, seed=seed).splits, splits or ANY_SPLIT, path)
            return _with_classes(rows, _beside_images(rows, str(path)), form, labeled, classes)
        if is_packed(path) or has_images(folder):
            return _from_folder(folder, form, splits, labeled, classes)

    rows = read_source(source, form, form.needs(labeled), splits or ANY_SPLIT)
    if isinstance(rows, Dataset):
        images = [name for name, feature in rows.features.items() if isinstance(feature, ImageFeature)]
        if images and not form.text_columns:
            rows = rows if "image" in images else rows.rename_column(images[0], "image")
            return _with_classes(rows, _beside_images(rows, source_name(source)), form, labeled, classes)
    table = as_table(rows, source_name(source))
    if form.text_columns or table.find("text") is not None or (column := path_column(table)) is None:
        return table
    return _with_classes(_listed_images(table, column, path.parent), table, form, labeled, classes)


def has_split(source: Source, split: str) -> bool:
    """Whether `source` is a folder of images with a subfolder for `split`."""
    folder = unpacked(Path(source_name(source)))
    return folder.is_dir() and not find_archive(folder) and split in folder_splits(folder)


def with_attribute_labels(
    data: Dataset, file: str | os.PathLike, form: TableFormat, concepts: Sequence[str] = ()
) -> Dataset:
    """Give `data` the labels in `file`. A column that is named after one of `concepts` takes its spelling."""
    labels, names = read_attribute_labels(file, data, ImageColumn(data).paths(), form)
    spelling = {column_key(name): name for name in concepts}
    if concepts and not any(column_key(name) in spelling for name in names):
        raise ValueError(f"No column of {file} is named after a concept. {closest_names(names[0], concepts)}")
    return with_concept_labels(data, labels, [spelling.get(column_key(name), name) for name in names])


def _first_split(found: Mapping[str, Any], wanted: Sequence[str], source: Path) -> Any:
    for split in (*wanted, ""):
        if split in found:
            return found[split]
    raise ValueError(f"{source} has no split {wanted[0]!r}. Its splits are {list(found)}.")


def _from_folder(root: Path, form: TableFormat, splits: Sequence[str], labeled: bool, classes: Classes) -> Dataset:
    folder = _first_split(folder_splits(root), splits, root) if splits else root
    data = images_in(folder, labeled)
    if not labeled:
        return data
    paths = ImageColumn(data).paths()
    if captions := captions_beside(
        [each for each in (folder, *folder.parents) if each.is_relative_to(root)], paths, form
    ):
        data = data.add_column("captions", captions)
    return _with_classes(
        data, _FolderTable(str(folder), paths, list(data["label"])), TableFormat(label_separator=""), True, classes
    )


class _FolderTable(Table):
    """An image's class is its folder's name, and a message names its file."""

    def __init__(self, source: str, paths: Sequence[str | None], labels: Sequence[str]) -> None:
        super().__init__(source, ["label"], [[[label]] for label in labels], range(len(paths)))
        self.paths = paths

    def place(self, row: int) -> str:
        return str(self.paths[row])

    def describe(self, column: int) -> str:
        return f"The folder {self.source}"


def _beside_images(data: Dataset, source: str) -> Table:
    small = [name for name, kind in data.features.items() if not isinstance(kind, ImageFeature) and name != COLUMN]
    return (
        as_table(data.select_columns(small), source)
        if small
        else Table(source, [], [[]] * len(data), range(len(data)))
    )


def _listed_images(table: Table, column: int, folder: Path) -> Dataset:
    data = image_data([folder / file for file in path_cells(table, column)])
    captions = caption_column(table)
    return data if captions is None else data.add_column("captions", caption_cells(table, captions))


def _with_classes(data: Dataset, table: Table, form: TableFormat, labeled: bool, classes: Classes) -> Dataset:
    data = data.remove_columns("label") if "label" in data.column_names else data
    if not labeled:
        return data
    column = table.choose(form.label_column, CLASS_NAMES, "label_column")
    labels = class_cells(table, column, form.label_separator, classes)
    log_reading(table, [], column, labels)
    return data.add_column("label", labels)
