"""Folders and pictures as people keep them."""

import re
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import cb_transformers as cbt
from cb_transformers.concepts.picture_embeddings import PictureEmbedder
from cb_transformers.data.concept_labels import read_concept_labels
from cb_transformers.data.pictures import Pictures

from . import tiny_vision as vision


def names(data):
    return [Path(path).name for path in Pictures(data).paths()]


def opened(path):
    return np.asarray(Pictures(cbt.load_pictures(path, labelled=False)).open(0)).astype(int)


@pytest.fixture
def photos(tmp_path):
    return vision.save_pictures(tmp_path / "photos", per_class=1)


def test_stray_files_upper_case_and_packing_change_nothing(photos, tmp_path):
    (photos / "lime" / "lime0.png").rename(photos / "lime" / "lime0.PNG")
    for stray in ("notes.txt", ".DS_Store", "sea/Thumbs.db", "sea/._sea0.png", "__MACOSX/sea/x.png", "empty/a.txt"):
        (photos / stray).parent.mkdir(parents=True, exist_ok=True)
        (photos / stray).write_text("not a picture")
    (photos / "sea" / "again").symlink_to(photos)
    data = cbt.load_pictures(photos)
    assert (names(data), list(data["label"])) == (["cherry0.png", "lime0.PNG", "sea0.png"], vision.CLASSES)
    (photos / "sea" / "again").unlink()
    packed = cbt.load_pictures(shutil.make_archive(tmp_path / "photos", "zip", tmp_path, "photos"))
    assert (Pictures(packed).digests(), packed["label"]) == (Pictures(data).digests(), data["label"])


def test_splits_above_the_classes_are_not_classes(tmp_path):
    vision.save_pictures(tmp_path / "Train", per_class=2)
    vision.save_pictures(tmp_path / "test", per_class=1)
    assert len(cbt.load_pictures(tmp_path)) == 6
    assert list(cbt.load_pictures(tmp_path, split="test")["label"]) == vision.CLASSES
    with pytest.raises(ValueError, match=r"no split 'validation'. Its splits are \['train', 'test'\]"):
        cbt.load_pictures(tmp_path, split="validation")


def test_a_class_may_be_called_train(photos):
    (photos / "sea").rename(photos / "train")
    assert list(cbt.load_pictures(photos)["label"]) == ["cherry", "lime", "train"]


def test_pictures_without_classes_serve_only_unlabelled(photos):
    assert names(cbt.load_pictures(photos / "sea", labelled=False)) == ["sea0.png"]
    with pytest.raises(ValueError, match="have no classes"):
        cbt.load_pictures(photos / "sea")


def test_every_mode_opens_as_a_viewer_shows_it(tmp_path):
    cases = {
        "grey.png": (Image.new("L", (4, 4), 90), (90, 90, 90)),
        "deep.png": (Image.new("I;16", (4, 4), 90 * 257), (90, 90, 90)),
        "print.jpg": (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), (255, 0, 0)),
        "clear.png": (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), (255, 255, 255)),
        "half.webp": (Image.new("LA", (4, 4), (0, 128)).convert("RGBA"), (127, 127, 127)),
        "palette.gif": (Image.new("RGB", (4, 4), "blue").convert("P"), (0, 0, 255)),
    }
    for name, (picture, colour) in cases.items():
        picture.save(tmp_path / name)
        assert np.abs(opened(tmp_path / name) - colour).max() <= 2, name


def test_a_rotated_photograph_is_turned_upright(tmp_path):
    upright, exif = vision.picture("sea"), Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    assert (opened(tmp_path / "turned.png") == np.asarray(upright)).all()


@pytest.mark.parametrize("family", ["clip", "siglip"])
@pytest.mark.parametrize("size", [(20, 1), (20, 3), (3, 3), (1, 1)])
def test_a_thin_pictures_rows_are_not_taken_for_its_colours(family, size, tmp_path):
    for name, each in (("thin.png", size), ("usual.png", (16, 16))):
        Image.new("RGB", each, "orange").save(tmp_path / name)
    thin, usual = cbt.embed_pictures(vision.classifier(family), cbt.load_pictures(tmp_path, labelled=False))
    assert_close(thin, usual)


@pytest.mark.parametrize("kept", [0, 10, 200])
def test_a_broken_picture_is_named(photos, kept):
    file = photos / "lime" / "lime0.png"
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(ValueError, match=re.escape(str(file))):
        cbt.embed_pictures(vision.classifier(), cbt.load_pictures(photos))


@pytest.mark.parametrize("side", [9000, 100_000])
def test_a_huge_picture_is_refused_by_its_header(photos, side):
    file = photos / "sea" / "sea0.png"
    content = file.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    file.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(ValueError, match=r"sea0\.png has more than the limit of 80,000,000 pixels"):
        Pictures(cbt.load_pictures(photos)).digests()


def test_a_table_may_list_the_files(photos):
    (photos / "list.csv").write_text("File Name;Class;Caption\nsea\\sea0.png;wet;waves\nlime/lime0.png;dry;\n")
    data = cbt.load_pictures(photos / "list.csv")
    assert (list(data["label"]), list(data["captions"])) == (["wet", "dry"], [["waves"], []])
    assert Pictures(data).open(0) == vision.picture("sea")


def test_captions_beside_the_classes_find_their_pictures(photos):
    (photos / "captions.csv").write_text("path,caption\nSEA/sea0.png,waves\nsea/sea0.png,foam\nlime0.png,peel\n")
    assert list(cbt.load_pictures(photos)["captions"]) == [[], ["peel"], ["waves", "foam"]]


@pytest.mark.parametrize(
    "table",
    [
        "class,wet,red\nSea,1,0\ncherry,,0.5\n",
        "\ufeffMy notes;;\n;;\nAnimal;wet;red\nsea;yes;no\n\ncherry;;0.5\n",
        "path,wet,red\nsea0.png,1,0\ncherry/cherry0.png,,1\ncherry/cherry0.png,,0\n",
    ],
)
def test_attribute_labels_go_by_class_or_by_picture(photos, tmp_path, table):
    (tmp_path / "attributes.csv").write_text(table)
    data = cbt.load_pictures(photos, attribute_labels=tmp_path / "attributes.csv")
    np.testing.assert_array_equal(read_concept_labels(data, ["wet", "red"]), [[np.nan, 0.5], [np.nan] * 2, [1, 0]])


@pytest.mark.parametrize(
    ("table", "message"),
    [("class,wet\nriver,1\n", "labels none of the pictures"), ("path,wet\na.png,1\n", "could mean .*lime.* or .*sea")],
)
def test_attribute_labels_that_fit_no_picture_or_two_are_refused(photos, tmp_path, table, message):
    for label in ("lime", "sea"):
        vision.picture(label).save(photos / label / "a.png")
    (tmp_path / "attributes.csv").write_text(table)
    with pytest.raises(ValueError, match=message):
        cbt.load_pictures(photos, attribute_labels=tmp_path / "attributes.csv")


@pytest.mark.parametrize("family", vision.FAMILIES)
@pytest.mark.parametrize("size", [(20, 1), (20, 3), (1, 1), (3, 20)])
def test_a_thin_pictures_rows_are_not_taken_for_its_channels(family, size):
    embedder = PictureEmbedder.of(vision.classifier(family))
    thin, usual = (embedder.pixels(Image.new("RGB", each, (200, 30, 90))) for each in (size, (16, 16)))
    assert torch.allclose(thin["pixel_values"][0, 0], usual["pixel_values"][0, 0])


@pytest.mark.parametrize(("last", "is_named"), [("see,1", True), ("sea,1\nsky,1", False), ("", False)])
def test_a_misspelt_name_in_a_table_is_pointed_out(last, is_named, tmp_path, warnings_logged):
    photos = vision.save_pictures(tmp_path / "photos", per_class=1)
    (tmp_path / "table.csv").write_text(f"class,wet\ncherry,0\nlime,0\n{last}")
    cbt.load_pictures(photos, attribute_labels=tmp_path / "table.csv")
    assert ("matches no picture, and 1 of 3 pictures have no row" in warnings_logged.text) == is_named
    (photos / "captions.csv").write_text("path,caption\nsea0.jpg,blue water")
    cbt.load_pictures(photos)
    assert "names 'sea0.jpg', which matches no picture" in warnings_logged.text
