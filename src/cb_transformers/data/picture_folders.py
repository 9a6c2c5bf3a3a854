"""Finding the pictures in a folder, and their classes and splits in the names of its subfolders."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from datasets import Dataset, DownloadManager
from datasets import Image as ImageFeature
from transformers.utils import logging

from .pictures import PICTURE_SUFFIXES

logger = logging.get_logger(f"transformers.{__name__}")

PACKED_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz")
UNREADABLE_SUFFIXES = (".arw", ".cr2", ".cr3", ".dng", ".heic", ".heif", ".jxl", ".nef", ".psd", ".svg")
SYSTEM_NAMES = ("__macosx", "@eadir", "$recycle.bin")
SPLIT_NAMES = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing"),
}


def is_packed(path: Path) -> bool:
    return path.is_file() and path.name.lower().endswith(PACKED_SUFFIXES)


def unpacked(path: Path) -> Path:
    """The folder `path`, or the one in `datasets`' cache into which the archive `path` is unpacked."""
    if not is_packed(path):
        return path
    try:
        folder = Path(DownloadManager().extract(str(path.resolve())))
    except Exception as error:  # of any kind, from the zip, tar or gzip reader
        raise ValueError(f"Cannot unpack {path}: {error}") from error
    if not folder.is_dir():
        raise ValueError(f"Cannot unpack {path}: it is damaged, or no archive.")
    return folder


def visible_files(folder: Path) -> Iterator[Path]:
    """In order of name, without hidden files. A link to a folder is followed unless it leads back up."""
    for entry in _entries(folder):
        if not entry.is_dir():
            yield entry
        elif not folder.resolve().is_relative_to(entry.resolve()):
            yield from visible_files(entry)


def _entries(folder: Path) -> list[Path]:
    return sorted(e for e in folder.iterdir() if not e.name.startswith(".") and e.name.lower() not in SYSTEM_NAMES)


def is_picture(path: str | os.PathLike) -> bool:
    return str(path).lower().endswith(PICTURE_SUFFIXES)


def has_pictures(folder: Path) -> bool:
    return any(map(is_picture, visible_files(folder)))


def _subfolders(folder: Path) -> list[Path]:
    return [entry for entry in _entries(folder) if entry.is_dir() and has_pictures(entry)]


def folder_splits(folder: Path) -> dict[str, Path]:
    """The folders that hold the classes, by split. A folder without splits gives its classes under ""."""
    subfolders = _subfolders(folder)
    splits = {path: split for path in subfolders for split, names in SPLIT_NAMES.items() if path.name.lower() in names}
    # `train` beside `bus` and `car` is a class.
    if splits and (len(splits) == len(subfolders) or any(map(_subfolders, splits))):
        if len(set(splits.values())) < len(splits):
            raise ValueError(f"Two of {[path.name for path in splits]} in {folder} name the same split. Rename one.")
        if others := [path.name for path in subfolders if path not in splits]:
            logger.warning(f"The folders {others} in {folder} are not named after a split, so they are not read.")
        return {split: path for path, split in splits.items()}
    if len(subfolders) == 1 and _subfolders(subfolders[0]) and not any(map(is_picture, _entries(folder))):
        return folder_splits(subfolders[0])  # as archives often unpack
    return {"": folder}


def pictures_in(folder: Path, labelled: bool) -> Dataset:
    """`image`, and if `labelled`, the name of the subfolder that holds it as `label`."""
    files = list(visible_files(folder))
    if skipped := Counter(file.suffix.lower() for file in files if file.suffix.lower() in UNREADABLE_SUFFIXES):
        kinds = ", ".join(f"{count} {suffix}" for suffix, count in skipped.items())
        logger.warning(f"{folder} holds pictures that cannot be read ({kinds}). Save them as JPEG or PNG.")
    paths = list(filter(is_picture, files))
    if not paths:
        raise ValueError(f"{folder} holds no picture that ends in one of {', '.join(PICTURE_SUFFIXES)}.")
    if not labelled:
        return picture_data(paths)
    loose = [path for path in paths if path.parent == folder]
    if len(loose) == len(paths):
        raise ValueError(f"The pictures in {folder} have no classes. Put each in a subfolder named after its class.")
    if loose:
        logger.warning(f"{len(loose)} pictures, such as {loose[0]}, lie outside the class folders and are not read.")
    paths = [path for path in paths if path.parent != folder]
    return picture_data(paths, label=[path.relative_to(folder).parts[0] for path in paths])


def picture_data(paths: Sequence[Path], **columns: Sequence[object]) -> Dataset:
    """A data set that refers to the files, and does not copy them."""
    for path in paths:
        if (shown := str(path).encode(errors="replace").decode()) != str(path):
            raise ValueError(f"The name of {shown} is not UTF-8. Rename it.")
    return Dataset.from_dict({"image": list(map(str, paths)), **columns}).cast_column("image", ImageFeature())
