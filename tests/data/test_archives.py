"""Small archives in the layouts of CUB, AwA2 and SUN Attributes."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from scipy.io import savemat

import cb_transformers as cbt
from cb_transformers.data.concept_labels import read_concept_labels
from cb_transformers.data.images import ImageColumn

from .. import tiny_vision as vision


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            vision.image("sea", len(name)).save(folder / name)
        else:
            (folder / name).write_text(content)


def labels(archive, split):
    return read_concept_labels(archive.splits[split], [concept.name for concept in archive.concepts])


def files(data):
    return [Path(path).name for path in ImageColumn(data).paths()]


@pytest.fixture
def cub(tmp_path):
    paths = ["001.Red_Finch/a.jpg", "001.Red_Finch/b.jpg", "002.Grey_Gull/c.jpg"]
    tables = {
        "images.txt": "".join(f"{number} {path}\n" for number, path in enumerate(paths, 1)),
        "classes.txt": "1 001.Red_Finch\n2 002.Grey_Gull\n",
        "image_class_labels.txt": "1 1\n2 1\n3 2\n",
        "train_test_split.txt": "1 1\n2 0\n3 1\n",
        "attributes/class_attribute_labels_continuous.txt": "80.0 10.0\n0.0 50.0\n",
        "attributes/image_attribute_labels.txt": "1 1 1 3 2.5\n1 2 0 1 4.0\n2 1 0 4 1.0\n3 1 0 4 0 1.2\n3 2 1 2 9.9\n",
        "../attributes.txt": "1 has_wing_color::red\n2 has_bill_shape::hooked_seabird\n",
    }
    write(tmp_path / "cub" / "CUB_200_2011", tables | {f"images/{path}": None for path in paths})
    return tmp_path / "cub"


@pytest.fixture
def awa(tmp_path):
    tables = {
        "classes.txt": "     1\tblue+whale\n     2\tantelope\n",
        "predicates.txt": "     1\tlongleg\n     2\tocean\n",
        "predicate-matrix-binary.txt": "0 1\n1 0\n",
    }
    images = {f"JPEGImages/{name}/{name}_{n}.jpg": None for name in ("blue+whale", "antelope") for n in range(10)}
    write(tmp_path / "awa" / "Animals_with_Attributes2", tables | images)
    return tmp_path / "awa"


@pytest.fixture
def sun(tmp_path):
    paths = [f"{folder}/sun_{folder[0]}{n}.jpg" for folder in ("a/abbey", "b/bazaar/indoor") for n in range(5)]
    write(tmp_path / "images" / "images", dict.fromkeys(paths))
    (root := tmp_path / "sun" / "SUNAttributeDB").mkdir(parents=True)
    for name, cells in (("images", paths), ("attributes", ["sailing/ boating", "wood"])):
        savemat(root / f"{name}.mat", {name: np.array(cells, dtype=object)[:, None]})
    savemat(root / "attributeLabels_continuous.mat", {"labels_cv": [[row / 10, 1] for row in range(10)]})
    shutil.make_archive(tmp_path / "SUNAttributeDB_Images", "gztar", tmp_path / "images")
    return shutil.make_archive(tmp_path / "SUNAttributeDB", "gztar", tmp_path / "sun")


def test_cub_has_its_official_split_and_each_images_own_labels(cub, tmp_path):
    packed = shutil.make_archive(tmp_path / "CUB_200_2011", "gztar", cub)
    for archive in map(cbt.load_archive, [cub, cub / "CUB_200_2011", packed]):
        assert [concept.name for concept in archive.concepts] == ["red wing", "hooked seabird bill"]
        assert archive.splits["train"].features["label"].names == ["Red Finch", "Grey Gull"]
        assert (files(archive.splits["train"]), files(archive.splits["test"])) == (["a.jpg", "c.jpg"], ["b.jpg"])
        np.testing.assert_array_equal(labels(archive, "train"), [[1, np.nan], [0, 1]])
        np.testing.assert_allclose(archive.class_attributes, [[0.8, 0.1], [0, 0.5]])
        assert ImageColumn(archive.splits["test"]).open(0).size == (20, 16)


def test_cubs_captions_are_read_where_they_were_added(cub):
    write(cub, {"text_c10/001.Red_Finch/a.txt": "a red bird\nshort bill\n"})
    assert list(cbt.load_pictures(cub)["captions"]) == [["a red bird", "short bill"], []]


def test_awa_has_a_seeded_split_and_its_classes_labels(awa, tmp_path):
    archive = cbt.load_archive(shutil.make_archive(tmp_path / "AwA2-data", "zip", awa))
    train, test = archive.splits["train"], archive.splits["test"]
    assert [concept.name for concept in archive.concepts] == ["long legs", "lives in the ocean"]
    assert test.features["label"].names == ["blue whale", "antelope"]
    assert (Counter(train["label"]), Counter(test["label"])) == ({0: 8, 1: 8}, {0: 2, 1: 2})
    assert not set(files(train)) & set(files(test))
    assert labels(archive, "test").tolist() == [[0, 1], [0, 1], [1, 0], [1, 0]]
    assert files(cbt.load_archive(awa).splits["test"]) == files(test)
    assert files(cbt.load_archive(awa, seed=1).splits["test"]) != files(test)


def test_sun_finds_its_second_archive_and_keeps_each_images_labels(sun):
    archive = cbt.load_archive(sun)
    test = archive.splits["test"]
    assert [concept.name for concept in archive.concepts] == ["sailing or boating", "wood"]
    assert test.features["label"].names == ["abbey", "bazaar indoor"]
    rows = [int(name[5]) + 5 * label for name, label in zip(files(test), test["label"], strict=True)]
    np.testing.assert_allclose(labels(archive, "test"), [[row / 10, 1] for row in rows])
    np.testing.assert_allclose(archive.class_attributes, [[0.2, 1], [0.7, 1]])
    assert len(ImageColumn(test).digests()) == 2


def test_an_incomplete_archive_says_what_is_wrong(cub, awa, tmp_path):
    (cub / "attributes.txt").unlink()
    with pytest.raises(FileNotFoundError, match=r"lacks attributes\.txt"):
        cbt.load_archive(cub)
    (awa / "Animals_with_Attributes2" / "predicate-matrix-binary.txt").write_text("0 1\n")
    with pytest.raises(ValueError, match="2 classes and 2 attributes for a"):
        cbt.load_archive(awa)
    with pytest.raises(ValueError, match="is not CUB, AwA2 or SUN"):
        cbt.load_archive(tmp_path)
    (tmp_path / "cut.tgz").write_bytes(Path(shutil.make_archive(tmp_path / "a", "gztar", cub)).read_bytes()[:300])
    with pytest.raises(ValueError, match=r"Cannot unpack .*cut\.tgz"):
        cbt.load_archive(tmp_path / "cut.tgz")
