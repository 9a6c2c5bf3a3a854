"""The official CUB-200-2011, Animals with Attributes 2 and SUN Attributes archives."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from datasets import ClassLabel, DatasetDict
from numpy.typing import NDArray
from scipy.io import loadmat

from ..modeling.configuration_concepts import Concept
from .concept_labels import with_concept_labels
from .image_folders import image_data, image_files, unpacked

TEST_SHARE = 0.2
CUB_NOT_VISIBLE = 1

# AwA's names that are run together, misspelled, or unclear without their group.
AWA_NAMES = {
    "toughskin": "tough skin",
    "longleg": "long legs",
    "longneck": "long neck",
    "chewteeth": "chewing teeth",
    "meatteeth": "meat-eating teeth",
    "buckteeth": "buck teeth",
    "strainteeth": "straining teeth",
    "flys": "flies",
    "muscle": "muscular",
    "quadrapedal": "quadrupedal",
    "hibernate": "hibernates",
    "agility": "agile",
    "newworld": "lives in the New World",
    "oldworld": "lives in the Old World",
    "coastal": "lives on the coast",
    "group": "lives in a group",
    "nestspot": "keeps a nest",
}


@dataclass
class AttributeArchive:
    """
    Args:
        splits: "train" and "test", with `image`, `label`, `concept_labels`, and `captions` where there are some. The
            concept labels are each image's own where the archive has them, and else its class's.
        concepts: The attributes, with readable names.
        class_attributes: `(classes, concepts)` labels in [0, 1], in the order of `label`'s names.
    """

    splits: DatasetDict
    concepts: list[Concept]
    class_attributes: NDArray[np.float32]


def load_archive(source: str | os.PathLike, *, seed: int = 0) -> AttributeArchive:
    """Read CUB, AwA2 or SUN Attributes from its packed file, the folder that it unpacks to, or that folder's parent.

    CUB has an official split. For the others, `seed` draws a fifth of each class's images for the test split.

    Args:
        source: The file or folder.
        seed: The seed of the split, for an archive that has none of its own.

    Returns:
        Its `splits`, its `concepts` and its `class_attributes`.

    Example:
        ```python
        birds = cbt.load_archive("CUB_200_2011.tgz")
        ```
    """
    source = Path(source)
    if not source.exists():
        raise FileNotFoundError(f"There is no file or folder {source}.")
    if (found := find_archive(unpacked(source))) is None:
        markers = ", ".join(f"{folder}/{marker}" for folder, marker, _ in LAYOUTS)
        raise ValueError(f"{source} is not CUB, AwA2 or SUN Attributes: it holds none of {markers}.")
    root, reader = found
    try:
        return reader(root, source, seed)
    except (IndexError, KeyError, ValueError) as error:
        raise ValueError(f"The archive {source} is damaged or incomplete: {error!r}") from error


def find_archive(folder: Path) -> tuple[Path, Callable[[Path, Path, int], AttributeArchive]] | None:
    for name, marker, reader in LAYOUTS:
        for root in (folder, folder / name):
            if (root / marker).is_file():
                return root, reader
    return None


def _fields(path: Path) -> list[list[str]]:
    return [line.split() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]


def _by_id(path: Path) -> dict[int, str]:
    return {int(number): " ".join(rest) for number, *rest in _fields(path)}


def _first_existing(*paths: Path) -> Path:
    for path in paths:
        if path.exists():
            return path
    raise FileNotFoundError(f"The archive lacks {paths[0].name}, which belongs at {' or '.join(map(str, paths))}.")


def cub_tables(root: Path) -> tuple[list[Concept], NDArray[np.float64]]:
    """The attributes, and the share of annotators who saw each in each class."""
    names = _first_existing(*(folder / "attributes.txt" for folder in (root.parent, root, root / "attributes")))
    shares = np.loadtxt(root / "attributes" / "class_attribute_labels_continuous.txt", ndmin=2) / 100
    return list(map(cub_attribute, _by_id(names).values())), shares


def _read_cub(root: Path, source: Path, seed: int) -> AttributeArchive:
    files, folders = _by_id(root / "images.txt"), _by_id(root / "classes.txt")
    classes, is_train = _by_id(root / "image_class_labels.txt"), _by_id(root / "train_test_split.txt")
    concepts, table = cub_tables(root.resolve())
    labels, own, columns = [int(classes[image]) - 1 for image in files], None, {}
    if (votes := root / "attributes" / "image_attribute_labels.txt").exists():
        # Some lines have a stray field after these four.
        image, attribute, present, certainty = np.loadtxt(votes, dtype=int, usecols=range(4), ndmin=2).T
        own = np.full((max(files) + 1, len(concepts)), np.nan)
        own[image, attribute - 1] = np.where(certainty == CUB_NOT_VISIBLE, np.nan, present)
        own = own[list(files)]
    for folder in (place / name for place in (root, root.resolve().parent) for name in ("text_c10", "text")):
        if folder.is_dir():
            captions = [(folder / file).with_suffix(".txt") for file in files.values()]
            columns["captions"] = [list(map(" ".join, _fields(path))) if path.exists() else [] for path in captions]
    paths = [_first_existing(root / "images") / file for file in files.values()]
    in_test = np.array([is_train[image] == "0" for image in files])
    return _archive(paths, labels, list(folders.values()), in_test, concepts, table, own, **columns)


def awa_tables(root: Path) -> tuple[list[Concept], NDArray[np.float64]]:
    """The attributes, and the official binary matrix."""
    names = _by_id(root / "predicates.txt").values()
    return list(map(awa_attribute, names)), np.loadtxt(root / "predicate-matrix-binary.txt", ndmin=2)


def _read_awa(root: Path, source: Path, seed: int) -> AttributeArchive:
    folders = list(_by_id(root / "classes.txt").values())
    paths, labels = list[Path](), list[int]()
    for label, folder in enumerate(folders):
        paths += image_files(_first_existing(root / "JPEGImages" / folder))
        labels += [label] * (len(paths) - len(labels))
    return _archive(paths, labels, folders, _drawn_for_test(paths, labels, seed), *awa_tables(root), None)


def sun_tables(root: Path) -> tuple[list[Concept], list[str], NDArray[np.float64]]:
    """The attributes, the images' paths, and the share of annotators who saw each attribute in each image."""

    def read(name: str, variable: str) -> Any:
        with open(root / f"{name}.mat", "rb") as file:
            return loadmat(file)[variable]

    names, files = ([str(cell[0]) for cell in read(name, name)[:, 0]] for name in ("attributes", "images"))
    return list(map(sun_attribute, names)), files, read("attributeLabels_continuous", "labels_cv")


def _read_sun(root: Path, source: Path, seed: int) -> AttributeArchive:
    concepts, files, own = sun_tables(root)
    packed = source.resolve().with_name("SUNAttributeDB_Images.tar.gz")
    images = unpacked(_first_existing(root.resolve().parent / "images", root / "images", packed))
    images = images / "images" if (images / "images").is_dir() else images
    folders, labels = np.unique([file.rpartition("/")[0] for file in files], return_inverse=True)
    table = np.array([own[labels == label].mean(0) for label in range(len(folders))])
    paths = [images / file for file in files]
    in_test = _drawn_for_test(paths, labels.tolist(), seed)
    return _archive(paths, labels.tolist(), folders.tolist(), in_test, concepts, table, own)


def _drawn_for_test(paths: Sequence[Path], labels: Sequence[int], seed: int) -> NDArray[np.bool_]:
    """Each class's first images in the order of a checksum of the seed and the file's name, which no library's
    version can change."""
    by_class, in_test = defaultdict(list), np.zeros(len(paths), dtype=bool)
    for row in sorted(range(len(paths)), key=lambda row: _checksum(f"{seed}/{paths[row].name}")):
        by_class[labels[row]].append(row)
    for rows in by_class.values():
        in_test[rows[: round(TEST_SHARE * len(rows))]] = True
    return in_test


def _checksum(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()


def _archive(
    paths: Sequence[Path],
    labels: list[int],
    folders: Sequence[str],
    in_test: NDArray[np.bool_],
    concepts: list[Concept],
    table: NDArray[np.float64],
    own_labels: NDArray[np.float64] | None,
    **columns: Sequence[object],
) -> AttributeArchive:
    if table.shape != (len(folders), len(concepts)):
        raise ValueError(f"it lists {len(folders)} classes and {len(concepts)} attributes for a {table.shape} matrix")
    data = image_data(paths, label=labels, **columns)
    data = data.cast_column("label", ClassLabel(names=list(map(class_name, folders))))
    concept_labels = (table[labels] if own_labels is None else own_labels).astype(np.float32)
    data = with_concept_labels(data, concept_labels, [concept.name for concept in concepts])
    splits = DatasetDict(train=data.select(np.flatnonzero(~in_test)), test=data.select(np.flatnonzero(in_test)))
    return AttributeArchive(splits, concepts, table.astype(np.float32))


# The folder that an archive unpacks to, a file that only it has, and its reader.
LAYOUTS = [
    ("CUB_200_2011", "image_class_labels.txt", _read_cub),
    ("Animals_with_Attributes2", "predicates.txt", _read_awa),
    ("SUNAttributeDB", "attributeLabels_continuous.mat", _read_sun),
]


AWA_NAMES |= {food: f"eats {food}" for food in ("fish", "meat", "plankton", "vegetation", "insects")}
AWA_NAMES |= {place: f"lives in the {place}" for place in ("arctic", "desert", "bush", "forest", "jungle", "ocean")}
AWA_NAMES |= {place: f"lives in {place}" for place in ("fields", "mountains", "water")}
AWA_NAMES |= {place: f"lives in {place}s" for place in ("tree", "cave")}
AWA_NAMES |= {place: f"lives on the {place}" for place in ("plains", "ground")}


def cub_attribute(raw: str) -> Concept:
    """`has_wing_color::blue` becomes "blue wing"."""
    group, _, value = raw.removeprefix("has_").replace("_", " ").partition("::")
    value = value.replace("-wings", " wings").removesuffix(" pattern")
    if group == "bill length":
        name = f"bill {value.replace('the same', 'as long')}"
    elif group in ("tail shape", "wing shape"):
        name = value
    elif group in ("size", "shape", "primary color", "head pattern"):
        name = f"{value} {group}"
    else:
        name = f"{value} {group.rpartition(' ')[0] or group}"
    return Concept(name, f"a bird with {name}")


def awa_attribute(raw: str) -> Concept:
    name = AWA_NAMES.get(raw, raw)
    return Concept(name, f"an animal: {name}")


def sun_attribute(raw: str) -> Concept:
    name = re.sub(r"\s*/\s*", " or ", raw.strip())
    return Concept(name, f"a scene: {name}")


def class_name(folder: str) -> str:
    """Without CUB's number and SUN's initial, and with spaces for `_`, `+` and `/`."""
    return re.sub(r"[_+/]", " ", re.sub(r"^(\d{3}\.|[a-z]/)", "", folder))
