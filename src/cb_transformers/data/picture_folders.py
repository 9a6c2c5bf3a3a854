"""Finding the pictures in a folder, and their classes and splits in the names of its subfolders."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path

from datasets import Dataset
from datasets import Image as ImageFeature
from PIL import Image

from .pictures import FORMATS, PICTURE_SUFFIXES, UNREADABLE_SUFFIXES
from .unpacking import unpack

PACKED_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz")
SYSTEM_NAMES = ("__macosx", "@eadir", "$recycle.bin")
SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "validate", "valid", "val", "dev"),
    "test": ("test", "testing", "holdout"),
    "evaluation": ("evaluation", "eval"),
    "unlabeled": ("unlabeled", "unlabelled", "pred", "predict", "prediction", "predictions", "inference"),
}
FILLER = re.compile(r"(data|sets?|splits?|images?|imgs?|pictures|pics|photos|files|folder|dir)+$")


def is_packed(path: Path) -> bool:
    return path.is_file() and path.name.lower().endswith(PACKED_SUFFIXES)


def unpacked(path: Path) -> Path:
    """The folder `path`, or the one in the cache into which the archive `path` is unpacked."""
    return unpack(path) if is_packed(path) else path


def visible_files(folder: Path, above: Sequence[Path] = ()) -> Iterator[Path]:
    """In order of name, without hidden files. A link to a folder is followed unless it leads back up."""
    above = [*above, folder.resolve()]
    for entry in _entries(folder):
        if not entry.is_dir():
            yield entry
        elif not any(each.is_relative_to(entry.resolve()) for each in above):
            yield from visible_files(entry, above)


def _entries(folder: Path) -> list[Path]:
    return sorted(e for e in folder.iterdir() if not e.name.startswith(".") and e.name.lower() not in SYSTEM_NAMES)


def is_picture(path: str | os.PathLike) -> bool:
    """By its name. One in a format that is not read counts, so that it gets its row and its error."""
    return str(path).lower().endswith(PICTURE_SUFFIXES + UNREADABLE_SUFFIXES)


def has_pictures(folder: Path) -> bool:
    # A logo does not make a folder of texts one of pictures.
    return any(is_picture(file) and file.suffix.lower() != ".svg" for file in visible_files(folder))


def picture_files(folder: Path) -> list[Path]:
    """By name or else by content. A camera's RAW file, or another twin of a readable picture, is that picture."""
    files = list(visible_files(folder))
    readable = {file for file in files if file.suffix.lower() in PICTURE_SUFFIXES}
    stems = readable | {file.with_suffix("") for file in readable}
    return [
        file
        for file in files
        if file in readable or (file.with_suffix("") not in stems and (is_picture(file) or _opens_as_picture(file)))
    ]


def _opens_as_picture(file: Path) -> bool:
    if not file.is_file():  # a pipe would block
        return False
    try:
        with Image.open(file, formats=FORMATS):
            return True
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        return isinstance(error, Image.DecompressionBombError)


def _subfolders(folder: Path) -> list[Path]:
    return [entry for entry in _entries(folder) if entry.is_dir() and has_pictures(entry)]


def _wrapped(folder: Path) -> Path | None:
    """The one folder in `folder`, if it holds more folders and no picture lies beside it."""
    inner = _subfolders(folder)
    return inner[0] if len(inner) == 1 and _subfolders(inner[0]) and not _loose_pictures(folder) else None


def _loose_pictures(folder: Path) -> list[Path]:
    return [entry for entry in _entries(folder) if is_picture(entry) and not entry.is_dir()]


def _words(folder: Path) -> list[str]:
    """Those that tell something: of `segTrain_set2`, "seg" and "train"."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", folder.name).lower())
    return list(filter(None, (FILLER.sub("", word) for word in words)))


def _split_of(folder: Path) -> str | None:
    found = [split for split, words in SPLIT_WORDS.items() if set(words) & set(_words(folder))]
    return found[0] if len(found) == 1 else None


def _named_splits(subfolders: Sequence[Path]) -> dict[Path, str]:
    """Nothing, if the names are those of classes, as `train` is beside `bus`, or `test tube` beside `beaker`."""
    named = {path: split for path in subfolders if (split := _split_of(path))}
    plain = {path for path in named if len(_words(path)) == 1}
    nested = set(filter(_subfolders, named))
    likely = set(named) if len(named) == len(subfolders) else plain | nested
    if not (plain & nested or plain == set(subfolders) or len({named[path] for path in likely}) > 1):
        return {}
    free = "test" if "validation" in named.values() else "validation"
    return {path: free if split == "evaluation" else split for path, split in named.items()}


def folder_splits(folder: Path) -> dict[str, Path]:
    """The folders that hold the classes, by split. A folder without splits gives its classes under ""."""
    subfolders = _subfolders(folder)
    if not (splits := _named_splits(subfolders)):
        return folder_splits(inner) if (inner := _wrapped(folder)) else {"": folder}  # as archives often unpack
    names, remedy = [path.name for path in splits], "or give the folder of one split"
    if len(set(splits.values())) < len(splits):
        raise ValueError(f"Two of {names} in {folder} name the same split. Rename one, {remedy}.")
    if others := [path.name for path in (*subfolders, *_loose_pictures(folder)) if path not in splits]:
        raise ValueError(
            f"{folder} holds the splits {names}, and pictures that belong to none: {others[:5]}. Move those into a "
            f"split or away, {remedy}. If the former are classes, rename them."
        )
    return {split: _inside_wrappers(path) for path, split in splits.items()}


def _inside_wrappers(split: Path) -> Path:
    """`seg_train/seg_train` and `train/images` are no classes."""
    inner = _wrapped(split)
    return _inside_wrappers(inner) if inner and (not _words(inner) or _split_of(inner)) else split


def pictures_in(folder: Path, labelled: bool) -> Dataset:
    """`image`, and if `labelled`, the name of the subfolder that holds it as `label`."""
    if not (paths := picture_files(folder)):
        raise ValueError(f"{folder} holds no picture that ends in one of {', '.join(PICTURE_SUFFIXES)}.")
    if not labelled:
        return picture_data(paths)
    loose = [path for path in paths if path.parent == folder]
    if len(loose) == len(paths):
        raise ValueError(f"The pictures in {folder} have no classes. Put each in a subfolder named after its class.")
    if loose:
        raise ValueError(
            f"{len(loose):,} of {len(paths):,} pictures, such as {loose[0]}, lie outside the class folders. "
            "Move each into its class's folder, or away."
        )
    places = [path.relative_to(folder).parts for path in paths]
    _refuse_repeated_folders(folder, places)
    return picture_data(paths, label=[parts[0] for parts in places])


def _refuse_repeated_folders(folder: Path, places: Sequence[tuple[str, ...]]) -> None:
    """In `old/cat`, `old/dog`, `new/cat` and `new/dog`, either level may be the classes."""
    inside = defaultdict(set)
    for outer, *inner, _ in places:
        # Past wrappers such as `old/old` and `old/images`.
        inside[outer].update(
            [name.casefold() for name in inner if name != outer and not FILLER.match(name.lower())][:1]
        )
    for (first, ours), (second, theirs) in combinations([each for each in inside.items() if each[1]], 2):
        if len(ours | theirs) > 1 and 2 * len(ours & theirs) > min(len(ours), len(theirs)):
            raise ValueError(
                f"{first!r} and {second!r} in {folder} hold the same folders, such as {min(ours & theirs)!r}, so "
                "either level may be the classes. Arrange the pictures as `train/<class>` and `test/<class>`, put "
                "them directly in their classes' folders, or list them in a table with `path` and `label`."
            )


def picture_data(paths: Sequence[Path], **columns: Sequence[object]) -> Dataset:
    """A data set that refers to the files, and does not copy them."""
    for path in paths:
        if (shown := str(path).encode(errors="replace").decode()) != str(path):
            raise ValueError(f"The name of {shown} is not UTF-8. Rename it.")
    return Dataset.from_dict({"image": list(map(str, paths)), **columns}).cast_column("image", ImageFeature())
