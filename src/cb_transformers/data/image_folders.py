"""Folders of images, packed or not: finding the files, and their classes and splits in the names of subfolders."""

import gzip
import hashlib
import os
import re
import shutil
import tarfile
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import combinations
from pathlib import Path, PureWindowsPath
from typing import IO

from datasets import Dataset
from datasets import Image as ImageFeature
from filelock import FileLock
from huggingface_hub import cached_assets_path
from PIL import Image

from .images import FORMATS, IMAGE_SUFFIXES, UNREADABLE_SUFFIXES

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

Members = Iterator[tuple[str, IO[bytes]]]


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


def is_image(path: str | os.PathLike) -> bool:
    """By its name. One in a format that is not read counts, so that it gets its row and its error."""
    return str(path).lower().endswith(IMAGE_SUFFIXES + UNREADABLE_SUFFIXES)


def has_images(folder: Path) -> bool:
    # A logo does not make a folder of texts one of images.
    return any(is_image(file) and file.suffix.lower() != ".svg" for file in visible_files(folder))


def image_files(folder: Path) -> list[Path]:
    """By name or else by content. A camera's RAW file, or another twin of a readable image, is that image."""
    files = list(visible_files(folder))
    readable = {file for file in files if file.suffix.lower() in IMAGE_SUFFIXES}
    stems = readable | {file.with_suffix("") for file in readable}
    return [
        file
        for file in files
        if file in readable or (file.with_suffix("") not in stems and (is_image(file) or _opens_as_image(file)))
    ]


def _opens_as_image(file: Path) -> bool:
    if not file.is_file():  # a pipe would block
        return False
    try:
        with Image.open(file, formats=FORMATS):
            return True
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        return isinstance(error, Image.DecompressionBombError)


def _subfolders(folder: Path) -> list[Path]:
    return [entry for entry in _entries(folder) if entry.is_dir() and has_images(entry)]


def _wrapped(folder: Path) -> Path | None:
    """The one folder in `folder`, if it holds more folders and no image lies beside it."""
    inner = _subfolders(folder)
    return inner[0] if len(inner) == 1 and _subfolders(inner[0]) and not _loose_images(folder) else None


def _loose_images(folder: Path) -> list[Path]:
    return [entry for entry in _entries(folder) if is_image(entry) and not entry.is_dir()]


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
    if others := [path.name for path in (*subfolders, *_loose_images(folder)) if path not in splits]:
        raise ValueError(
            f"{folder} holds the splits {names}, and images that belong to none: {others[:5]}. Move those into a "
            f"split or away, {remedy}. If the former are classes, rename them."
        )
    return {split: _inside_wrappers(path) for path, split in splits.items()}


def _inside_wrappers(split: Path) -> Path:
    """`seg_train/seg_train` and `train/images` are no classes."""
    inner = _wrapped(split)
    return _inside_wrappers(inner) if inner and (not _words(inner) or _split_of(inner)) else split


def images_in(folder: Path, labeled: bool) -> Dataset:
    """`image`, and if `labeled`, the name of the subfolder that holds it as `label`."""
    if not (paths := image_files(folder)):
        raise ValueError(f"{folder} holds no image that ends in one of {', '.join(IMAGE_SUFFIXES)}.")
    if not labeled:
        return image_data(paths)
    loose = [path for path in paths if path.parent == folder]
    if len(loose) == len(paths):
        raise ValueError(f"The images in {folder} have no classes. Put each in a subfolder named after its class.")
    if loose:
        raise ValueError(
            f"{len(loose):,} of {len(paths):,} images, such as {loose[0]}, lie outside the class folders. "
            "Move each into its class's folder, or away."
        )
    places = [path.relative_to(folder).parts for path in paths]
    _refuse_repeated_folders(folder, places)
    return image_data(paths, label=[parts[0] for parts in places])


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
                "either level may be the classes. Arrange the images as `train/<class>` and `test/<class>`, put "
                "them directly in their classes' folders, or list them in a table with `path` and `label`."
            )


def image_data(paths: Sequence[Path], **columns: Sequence[object]) -> Dataset:
    """A data set that refers to the files, and does not copy them."""
    for path in paths:
        if (shown := str(path).encode(errors="replace").decode()) != str(path):
            raise ValueError(f"The name of {shown} is not UTF-8. Rename it.")
    return Dataset.from_dict({"image": list(map(str, paths)), **columns}).cast_column("image", ImageFeature())


def unpack(archive: Path) -> Path:
    """The folder with the present content of `archive`. It takes the place of the former content's."""
    home = cached_assets_path("cb_transformers", "unpacked", hashlib.sha256(bytes(archive.resolve())).hexdigest()[:16])
    stat = archive.stat()
    folder = home / _digest(archive.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    with FileLock(home.with_suffix(".lock")):
        if folder.is_dir():
            return folder
        for outdated in home.iterdir():
            shutil.rmtree(outdated)
        (partial := home / "partial").mkdir()
        try:
            _write(_zip_members(archive) if archive.name.lower().endswith(".zip") else _tar_members(archive), partial)
        except Exception as error:  # of any kind, from the zip, tar or gzip reader
            shutil.rmtree(partial)
            raise ValueError(f"Cannot unpack {archive}: {error}") from error
        return partial.rename(folder)


@cache
def _digest(archive: Path, *version: int) -> str:
    with open(archive, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def _write(members: Members, folder: Path) -> None:
    """It makes plain files only, so no link can lead a later one out of `folder`."""
    for name, content in members:
        path = PureWindowsPath(name)  # which knows both slashes, and drives
        if path.anchor or ".." in path.parts:
            raise ValueError(f"the path {name!r} leads out of it.")
        if (target := folder.joinpath(*path.parts)).exists():
            raise ValueError(f"it holds {name!r} twice.")
        target.parent.mkdir(parents=True, exist_ok=True)
        with content, open(target, "wb") as file:
            shutil.copyfileobj(content, file)


def _zip_members(archive: Path) -> Members:
    with zipfile.ZipFile(archive) as packed:
        for member in packed.infolist():
            if not member.filename.endswith(("/", "\\")):
                yield member.filename, packed.open(member)


def _tar_members(archive: Path) -> Members:
    with tarfile.open(archive) as packed:
        for member in (member for member in packed if not member.isdir()):
            try:
                content = packed.extractfile(member)
            except KeyError:
                content = None
            if content is None:
                raise ValueError(f"{member.name!r} is neither a file nor a link to one of its files.")
            yield member.name, content
        # `tarfile` takes a cut or damaged header for the end, and stops before gzip's checksum.
        packed.fileobj.seek(packed.offset)
        if packed.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise ValueError("it is cut short or damaged.")
        try:
            while rest := packed.fileobj.read(tarfile.RECORDSIZE):
                if any(rest):
                    raise ValueError("it is damaged: it goes on after its end.")
        except gzip.BadGzipFile as error:
            if not str(error).startswith("Not a gzipped file"):  # bytes after the checksum, which gzip allows too
                raise
