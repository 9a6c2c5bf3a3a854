"""Images with human attribute labels: a whole archive, or a subset of one."""

import csv
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from datasets import ClassLabel, Dataset
from numpy.typing import NDArray

import cb_transformers as cbt
from cb_transformers.data.archives import awa_tables, cub_tables, sun_tables
from cb_transformers.data.concept_labels import COLUMN, read_concept_labels
from cb_transformers.data.images import ImageColumn

SUBSETS = ["cub50", "cub100_crops", "awa10", "sun23"]
SUN_ANNOTATORS = 3
VALIDATION_EVERY = 4


@dataclass
class ImageSet:
    """
    Args:
        class_attributes: The `(classes, attributes)` table.
        human_labels: `(held-out images, attributes)`: an image's own where the source has any, else its class's.
    """

    train: Dataset
    held_out: Dataset
    attributes: list[cbt.Concept]
    class_attributes: NDArray[np.float32]
    human_labels: NDArray[np.float32]


def load_image_set(source: Path, split: str) -> ImageSet:
    """With the split "validation", every fourth training image is held out and the test images are not used."""
    whole = _subset(source) if (source / "index.csv").exists() else _archive(source)
    if split == "test":
        return whole
    held = np.argsort(whole.train["label"], kind="stable")[::VALIDATION_EVERY]
    train, held_out = whole.train.select(np.setdiff1d(range(len(whole.train)), held)), whole.train.select(held)
    table = whole.class_attributes
    return ImageSet(train, held_out, whole.attributes, table, table[list(held_out["label"])])


def _archive(source: Path) -> ImageSet:
    archive = cbt.load_archive(source)
    own = read_concept_labels(archive.splits["test"], [concept.name for concept in archive.concepts])
    splits = archive.splits.remove_columns(COLUMN)
    return ImageSet(splits["train"], splits["test"], archive.concepts, archive.class_attributes, own)


def _subset(folder: Path) -> ImageSet:
    with open(folder / "index.csv", encoding="utf-8") as file:
        class_ids = {Path(row["path"]).parent.name: int(row["class_id"]) - 1 for row in csv.DictReader(file)}
    train, test = (
        cbt.load_pictures(folder, split=split).cast_column("label", ClassLabel(names=list(class_ids)))
        for split in ("train", "test")
    )
    attributes, table = _attribute_table(folder.with_name(f"{folder.name[:3]}_metadata"))
    table = table[list(class_ids.values())].astype(np.float32)
    human_labels = table[list(test["label"])]
    if (votes := folder / "image_attribute_votes.csv").exists():
        with open(votes, encoding="utf-8") as file:
            counts = {str(folder / path): row for path, *row in csv.reader(file)}
        unknown = [np.nan] * len(attributes)
        human_labels = np.array([counts.get(path, unknown) for path in ImageColumn(test).paths()], np.float32)
        human_labels /= SUN_ANNOTATORS
    return ImageSet(train, test, attributes, table, human_labels)


def _attribute_table(metadata: Path) -> tuple[list[cbt.Concept], NDArray[np.float64]]:
    if (metadata / "CUB_200_2011").exists():
        return cub_tables(metadata / "CUB_200_2011")
    if (metadata / "SUNAttributeDB").exists():
        return sun_tables(metadata / "SUNAttributeDB")[0], np.loadtxt(metadata / "class_attribute_means.txt")
    return awa_tables(metadata)
