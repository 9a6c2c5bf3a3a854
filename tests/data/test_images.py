"""Folders and images as people keep them."""

import io
import re
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from datasets import Dataset
from PIL import Image
from torch.testing import assert_close

import cb_transformers as cbt
from cb_transformers.data.concept_labels import read_concept_labels
from cb_transformers.data.images import ImageColumn, as_images, open_image
from cb_transformers.labeling.embeddings import ImageEmbedder

from .. import tiny_vision as vision
from ..cli.test_commands import run

RAMP = np.linspace(0, 1, 1024).reshape(32, 32)


def names(data):
    return [Path(path).name for path in ImageColumn(data).paths()]


def opened(path):
    return np.asarray(ImageColumn(cbt.load_pictures(path, labelled=False)).open(0)).astype(int)


@pytest.fixture
def photos(tmp_path):
    return vision.save_images(tmp_path / "photos", per_class=1)


def test_stray_files_upper_case_and_packing_change_nothing(photos, tmp_path):
    (photos / "lime" / "lime0.png").rename(photos / "lime" / "lime0.PNG")
    for stray in ("notes.txt", ".DS_Store", "sea/Thumbs.db", "sea/._sea0.png", "__MACOSX/sea/x.png", "empty/a.txt"):
        (photos / stray).parent.mkdir(parents=True, exist_ok=True)
        (photos / stray).write_text("not an image")
    (photos / "sea" / "again").symlink_to(photos)
    data = cbt.load_pictures(photos)
    assert (names(data), list(data["label"])) == (["cherry0.png", "lime0.PNG", "sea0.png"], vision.CLASSES)
    (photos / "sea" / "again").unlink()
    packed = cbt.load_pictures(shutil.make_archive(tmp_path / "photos", "zip", tmp_path, "photos"))
    assert (ImageColumn(packed).digests(), packed["label"]) == (ImageColumn(data).digests(), data["label"])


def test_splits_above_the_classes_are_not_classes(tmp_path):
    vision.save_images(tmp_path / "Train", per_class=2)
    vision.save_images(tmp_path / "test", per_class=1)
    assert len(cbt.load_pictures(tmp_path)) == 6
    assert list(cbt.load_pictures(tmp_path, split="test")["label"]) == vision.CLASSES
    with pytest.raises(ValueError, match=r"no split 'validation'. Its splits are \['train', 'test'\]"):
        cbt.load_pictures(tmp_path, split="validation")


def lay_out(root, *folders):
    for folder in folders:
        (root / folder).mkdir(parents=True, exist_ok=True)
        vision.image("sea").save(root / folder / "a.png")
    return root


@pytest.mark.parametrize(
    "splits",
    [
        {"train": "train_set", "test": "test_set"},
        {"train": "Training Data", "validation": "Validation Data"},
        {"train": "train2017", "validation": "val2017", "test": "test2017"},
        {"train": "trainset", "test": "TestImages"},
        {"train": "seg_train/seg_train", "test": "seg_test/seg_test", "unlabeled": "seg_pred"},
        {"train": "pets/myTrain/images", "test": "pets/final-test/images"},
        {"train": "training", "validation": "validation", "test": "evaluation"},
        {"train": "1_train", "validation": "2_eval", "test": "3_holdout"},
    ],
)
def test_splits_are_known_under_their_usual_names(splits, tmp_path):
    lay_out(tmp_path, *(f"{folder}/{label}" for folder in splits.values() for label in ("cat", "dog")))
    for split, folder in splits.items():
        data = cbt.load_pictures(tmp_path, split=split)
        assert list(data["label"]) == ["cat", "dog"]
        assert ImageColumn(data).paths() == [str(tmp_path / folder / label / "a.png") for label in ("cat", "dog")]


@pytest.mark.parametrize(
    "folders",
    [
        ["freight train", "passenger train"],
        ["beaker", "test tube", "train"],
        ["invalid", "valid"],
        ["abbey", "train_station/outdoor", "train_station/platform"],
        ["cat/images", "dog/images"],
        ["cat/other", "cat/persian", "dog/other", "dog/pug"],
    ],
)
def test_classes_are_not_taken_for_splits(folders, tmp_path):
    assert list(cbt.load_pictures(lay_out(tmp_path, *folders))["label"]) == [name.split("/")[0] for name in folders]


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["old/cat", "old/dog", "new/cat", "new/Dog"], "'new' and 'old' in .* hold the same folders, such as 'cat'"),
        (["a/a/cat", "a/a/dog", "b/images/cat"], "hold the same folders"),
        (["cat/train", "cat/test", "dog/train", "dog/test"], "hold the same folders"),
        (["train/cat", "train/dog", "extra/cat", "extra/dog"], r"belong to none: \['extra'\]"),
        (["train/steam", "train/diesel", "bus"], r"belong to none: \['bus'\]"),
        (["train/cat", "test/cat", "."], r"belong to none: \['a.png'\]"),
        (["train1/cat", "train2/cat"], "name the same split"),
        (["cars_train", "cars_test"], "have no classes"),
        (["cat", "dog", "."], r"1 of 3 images, such as .*a\.png, lie outside the class folders"),
    ],
)
def test_a_layout_that_would_lose_or_mislabel_images_is_refused(folders, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        cbt.load_pictures(lay_out(tmp_path, *folders))


def test_folders_that_link_to_each_other_are_read_once_through_each_link(tmp_path):
    lay_out(tmp_path, "a", "b")
    (tmp_path / "a" / "to").symlink_to(tmp_path / "b")
    (tmp_path / "b" / "to").symlink_to(tmp_path / "a")
    assert len(cbt.load_pictures(tmp_path, labelled=False)) == 4


def test_every_image_keeps_its_row_in_predict_and_an_unread_one_fails_it(tmp_path):
    photos = lay_out(tmp_path / "photos", ".", "old/cat", "old/dog", "new/cat", "new/dog")
    for name, kind in [("a.NEF", "TIFF"), ("b.NEF", "TIFF"), ("c.HEIC", "HEIF"), ("d.pgm", "PPM"), ("e", "JPEG")]:
        vision.image("sea").save(photos / name, kind)
    (photos / "notes").write_text("no image")
    vision.classifier().save_pretrained(tmp_path / "model")
    result = run("predict", tmp_path / "model", photos, code=1)
    table = pd.read_csv(io.StringIO(result.stdout))
    assert [Path(path).name for path in table["path"]] == ["a.png", "b.NEF", "c.HEIC", "d.pgm", "e", *["a.png"] * 4]
    assert table["label"].isna().tolist() == [row == 1 for row in range(9)]
    assert "b.NEF: its format is not read" in result.stderr


def test_a_class_of_raw_files_stops_training_rather_than_vanish(photos):
    (photos / "sea" / "sea0.png").rename(photos / "sea" / "sea0.dng")
    with pytest.raises(ValueError, match=r"sea0\.dng: its format is not read"):
        cbt.embed_pictures(vision.classifier(), cbt.load_pictures(photos))


def test_a_class_may_be_called_train(photos):
    (photos / "sea").rename(photos / "train")
    assert list(cbt.load_pictures(photos)["label"]) == ["cherry", "lime", "train"]


def test_images_without_classes_serve_only_unlabeled(photos):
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
    for name, (image, color) in cases.items():
        image.save(tmp_path / name)
        assert np.abs(opened(tmp_path / name) - color).max() <= 2, name


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        *(("float32", *span) for span in [(0, 1), (0, 255), (-1, 1), (0, 1e-6), (-3e38, 3e38), (280, 310)]),
        *(("uint16", *span) for span in [(0, 255), (0, 1023), (0, 4095), (0, 65535), (30000, 30400)]),
        *(("int32", *span) for span in [(0, 255), (-1024, 3071), (0, 2**24), (0, 2**31 - 1), (-900, -100)]),
    ],
)
def test_a_deep_image_shows_its_content_whatever_its_range(dtype, low, high, tmp_path):
    image = Image.fromarray((low + RAMP * (high - low)).astype(dtype))
    image.save(tmp_path / "deep.tif")
    assert np.abs(opened(tmp_path / "deep.tif") - 255 * RAMP[..., None]).max() <= 2.5
    assert (np.asarray(open_image(image)) == opened(tmp_path / "deep.tif")).all()


@pytest.mark.parametrize(("dtype", "white"), [("float32", 1), ("uint16", 4095), ("uint16", 65535)])
def test_a_deep_image_on_a_usual_scale_keeps_its_brightness(dtype, white):
    gray = 0.3 + 0.4 * RAMP
    shown = open_image(Image.fromarray((gray * white).astype(dtype)))
    assert np.abs(np.asarray(shown) - 255 * gray[..., None]).max() <= 1


@pytest.mark.parametrize("stray", [np.nan, np.inf, -np.inf, 65535, -9999])
def test_a_stray_value_does_not_blacken_the_rest(stray):
    values = RAMP.astype("float32")
    values[0, 0] = stray
    shown = np.asarray(open_image(Image.fromarray(values)))[..., 0]
    assert np.abs(shown - 255 * RAMP)[1:].max() <= 1
    assert shown[0, 0] == 255 * (stray > 0)


def test_an_image_without_a_number_is_refused():
    with pytest.raises(ValueError, match="none of its pixels is a finite number"):
        open_image(Image.new("F", (4, 4), np.nan))


def test_a_tiffs_unsigned_32_bits_do_not_wrap_round(tmp_path):
    Image.fromarray((RAMP * (2**32 - 1)).astype("uint32").view("int32")).save(file := tmp_path / "deep.tif")
    signed, unsigned = (struct.pack("<HHIH", 339, 3, 1, kind) for kind in (2, 1))
    file.write_bytes(file.read_bytes().replace(signed, unsigned))
    assert np.abs(opened(file) - 255 * RAMP[..., None]).max() <= 1


@pytest.mark.parametrize(("white", "tolerance"), [(4095, 16), (65535, 1)])
def test_twelve_bit_color_in_a_sixteen_bit_file_is_not_black(white, tolerance, tmp_path):
    colors = np.stack([RAMP, RAMP.T, 1 - RAMP], -1)
    rows = b"".join(b"\0" + row.tobytes() for row in (colors * white).astype(">u2"))
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", 32, 32, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"]
    body = b"".join(struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks)
    (tmp_path / "deep.png").write_bytes(b"\x89PNG\r\n\x1a\n" + body)
    assert np.abs(opened(tmp_path / "deep.png") - 255 * colors).max() <= tolerance


@pytest.mark.parametrize("suffix", ["png", "jpg", "tiff", "webp", "heic"])
def test_a_rotated_photograph_is_upright_as_a_file_and_as_a_pillow_image(suffix, tmp_path):
    upright, exif = Image.fromarray((255 * RAMP[:, :24]).astype("uint8")).convert("RGB"), Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(file := tmp_path / f"turned.{suffix}", exif=exif.tobytes())
    assert np.abs(opened(file) - np.asarray(upright)).mean() < 3

    model, in_memory = vision.classifier(), Image.open(io.BytesIO(file.read_bytes()))
    with Image.open(file) as image:
        inputs = pd.Series([file, image, in_memory, in_memory.copy(), open_image(image)], index=list("abcde"))
        assert all((np.asarray(as_images(inputs).open(row)) == opened(file)).all() for row in range(5))
        assert cbt.explain(model, image).score == cbt.explain(model, file).score
        embeds = cbt.embed_pictures(model, Dataset.from_dict({"image": [image, open_image(in_memory)]}))
    assert_close(embeds, cbt.embed_pictures(model, cbt.load_pictures(file, labelled=False)).expand(2, -1))


def test_a_broken_pillow_image_gives_the_error_of_its_file(photos):
    file = photos / "sea" / "sea0.png"
    file.write_bytes(file.read_bytes()[:200])
    with Image.open(file) as image, pytest.raises(ValueError, match=r"Cannot read the image .*sea0\.png"):
        cbt.explain(vision.classifier(), image)


@pytest.mark.parametrize("family", ["clip", "siglip"])
@pytest.mark.parametrize("size", [(20, 1), (20, 3), (3, 3), (1, 1)])
def test_a_thin_images_rows_are_not_taken_for_its_colors(family, size, tmp_path):
    for name, each in (("thin.png", size), ("usual.png", (16, 16))):
        Image.new("RGB", each, "orange").save(tmp_path / name)
    thin, usual = cbt.embed_pictures(vision.classifier(family), cbt.load_pictures(tmp_path, labelled=False))
    assert_close(thin, usual)


@pytest.mark.parametrize("kept", [0, 10, 200])
def test_a_broken_image_is_named(photos, kept):
    file = photos / "lime" / "lime0.png"
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(ValueError, match=re.escape(str(file))):
        cbt.embed_pictures(vision.classifier(), cbt.load_pictures(photos))


@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_a_cut_heic_file_is_named(share, tmp_path):
    vision.image("sea", size=(64, 64)).save(file := tmp_path / "sea.heic")
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
    with pytest.raises(ValueError, match=r"sea\.heic"):
        open_image(file)


@pytest.mark.parametrize("side", [9000, 100_000])
def test_a_huge_image_is_refused_by_its_header(photos, side):
    file = photos / "sea" / "sea0.png"
    content = file.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    file.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(ValueError, match=r"sea0\.png has more than the limit of 80,000,000 pixels"):
        ImageColumn(cbt.load_pictures(photos)).digests()


def test_a_table_may_list_the_files(photos):
    (photos / "list.csv").write_text("File Name;Class;Caption\nsea\\sea0.png;wet;waves\nlime/lime0.png;dry;\n")
    data = cbt.load_pictures(photos / "list.csv")
    assert (list(data["label"]), list(data["captions"])) == (["wet", "dry"], [["waves"], []])
    assert ImageColumn(data).open(0) == vision.image("sea")


def test_captions_beside_the_classes_find_their_images(photos):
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
def test_attribute_labels_go_by_class_or_by_image(photos, tmp_path, table):
    (tmp_path / "attributes.csv").write_text(table)
    data = cbt.load_pictures(photos, attribute_labels=tmp_path / "attributes.csv")
    np.testing.assert_array_equal(read_concept_labels(data, ["wet", "red"]), [[np.nan, 0.5], [np.nan] * 2, [1, 0]])


@pytest.mark.parametrize(
    ("table", "message"),
    [("class,wet\nriver,1\n", "labels none of the images"), ("path,wet\na.png,1\n", "could mean .*lime.* or .*sea")],
)
def test_attribute_labels_that_fit_no_image_or_two_are_refused(photos, tmp_path, table, message):
    for label in ("lime", "sea"):
        vision.image(label).save(photos / label / "a.png")
    (tmp_path / "attributes.csv").write_text(table)
    with pytest.raises(ValueError, match=message):
        cbt.load_pictures(photos, attribute_labels=tmp_path / "attributes.csv")


@pytest.mark.parametrize("family", vision.FAMILIES)
@pytest.mark.parametrize("size", [(20, 1), (20, 3), (1, 1), (3, 20)])
def test_a_thin_images_rows_are_not_taken_for_its_channels(family, size):
    embedder = ImageEmbedder.of(vision.classifier(family))
    thin, usual = (embedder.pixels(Image.new("RGB", each, (200, 30, 90))) for each in (size, (16, 16)))
    assert torch.allclose(thin["pixel_values"][0, 0], usual["pixel_values"][0, 0])


@pytest.mark.parametrize(("last", "is_named"), [("see,1", True), ("sea,1\nsky,1", False), ("", False)])
def test_a_misspelled_name_in_a_table_is_pointed_out(last, is_named, tmp_path, warnings_logged):
    photos = vision.save_images(tmp_path / "photos", per_class=1)
    (tmp_path / "table.csv").write_text(f"class,wet\ncherry,0\nlime,0\n{last}")
    cbt.load_pictures(photos, attribute_labels=tmp_path / "table.csv")
    assert ("matches no image, and 1 of 3 images have no row" in warnings_logged.text) == is_named
    (photos / "captions.csv").write_text("path,caption\nsea0.jpg,blue water")
    cbt.load_pictures(photos)
    assert "names 'sea0.jpg', which matches no image" in warnings_logged.text
