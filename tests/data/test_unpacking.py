"""Zip and tar files: what is read is what the file holds now, whole."""

import io
import os
import shutil
import tarfile
import zipfile
from functools import partial
from pathlib import Path

import pytest
from huggingface_hub import cached_assets_path

import cb_transformers as cbt
from cb_transformers.data import image_folders
from cb_transformers.data.images import ImageColumn

from .. import tiny_vision as vision

KINDS = ["zip", "tar", "gztar"]


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(
        image_folders, "cached_assets_path", partial(cached_assets_path, assets_dir=tmp_path / "store")
    )
    return tmp_path / "store"


def packed(tmp_path, kind, per_class=2, seed=0):
    photos = vision.save_images(tmp_path / f"photos{per_class}-{seed}", per_class, seed)
    return Path(shutil.make_archive(tmp_path / "photos", kind, photos)), digests(photos)


def digests(source):
    return ImageColumn(cbt.load_pictures(source)).digests()


def tar_of(file, *members):
    with tarfile.open(file, "w") as archive:
        for name, kind, link in members:
            member, content = tarfile.TarInfo(name), b"content" * (kind == tarfile.REGTYPE)
            member.type, member.linkname, member.size = kind, str(link), len(content)
            archive.addfile(member, io.BytesIO(content))
    return file


@pytest.mark.parametrize("kind", KINDS)
def test_a_replaced_archive_is_unpacked_again_and_an_unchanged_one_is_not(kind, tmp_path, store):
    for per_class, seed in [(1, 0), (2, 0), (2, 1)]:
        archive, expected = packed(tmp_path, kind, per_class, seed)
        os.utime(archive, (0, 0))
        assert digests(archive) == expected
    assert len(list(store.rglob("*.png"))) == 6
    (image_folders.unpack(archive) / "mark").touch()
    assert (image_folders.unpack(archive) / "mark").exists()


@pytest.mark.parametrize("kind", KINDS)
def test_an_archive_that_is_cut_anywhere_is_refused_until_it_is_whole(kind, tmp_path, store):
    archive, expected = packed(tmp_path, kind)
    content = archive.read_bytes()
    end = len(content.rstrip(b"\0")) if kind == "tar" else len(content)
    for kept in [*range(0, end, 256), end - 1]:
        archive.write_bytes(content[:kept])
        with pytest.raises(ValueError, match=r"Cannot unpack .*photos\."):
            cbt.load_pictures(archive)
        assert not list(store.rglob("*.png"))
    archive.write_bytes(content)
    assert digests(archive) == expected


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("filling", [b"\0", b"x"])
def test_a_damaged_archive_is_refused(kind, filling, tmp_path):
    archive, _ = packed(tmp_path, kind)
    content = bytearray(archive.read_bytes())
    start, length = len(content) // 2, 64
    if kind == "tar":  # which has checksums of its headers only
        with tarfile.open(archive) as whole:
            start, length = whole.getmembers()[-1].offset, 512
    content[start : start + length] = filling * length
    archive.write_bytes(content)
    with pytest.raises(ValueError, match="Cannot unpack"):
        cbt.load_pictures(archive)


def test_bytes_after_gzips_checksum_do_no_harm(tmp_path):
    archive, expected = packed(tmp_path, "gztar")
    archive.write_bytes(archive.read_bytes() + b"a signature")
    assert digests(archive) == expected


def test_an_interrupted_unpacking_is_never_served(tmp_path, store, monkeypatch):
    (archive, expected), copy = packed(tmp_path, "zip"), shutil.copyfileobj

    def interrupted(source, target):
        if len(list(store.rglob("*.png"))) > 3:
            raise KeyboardInterrupt
        copy(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfileobj", interrupted)
        with pytest.raises(KeyboardInterrupt):
            cbt.load_pictures(archive)
    assert len(list(store.rglob("*.png"))) == 4  # nothing tidied up, as after a kill
    assert digests(archive) == expected
    assert len(list(store.rglob("*.png"))) == 6


@pytest.mark.parametrize("name", ["../out.png", "a/../../out.png", "..\\out.png", "{folder}/out.png"])
def test_a_path_that_leads_out_is_refused(name, tmp_path):
    name = name.format(folder=tmp_path)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(name, "content")
    for file in (tmp_path / "a.zip", tar_of(tmp_path / "a.tar", (name, tarfile.REGTYPE, ""))):
        with pytest.raises(ValueError, match="leads out of it"):
            image_folders.unpack(file)
    assert not list(tmp_path.rglob("*out.png"))


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE])
def test_a_link_is_a_copy_of_a_file_in_the_archive_or_is_refused(kind, tmp_path):
    folder = image_folders.unpack(tar_of(tmp_path / "a.tar", ("a.png", tarfile.REGTYPE, ""), ("b.png", kind, "a.png")))
    assert ((folder / "b.png").read_text(), (folder / "b.png").is_symlink()) == ("content", False)
    (tmp_path / "mine.png").write_text("mine")
    with pytest.raises(ValueError, match=r"'b\.png' is neither a file nor a link to one of its files"):
        image_folders.unpack(tar_of(tmp_path / "b.tar", ("b.png", kind, tmp_path / "mine.png")))


def test_one_image_does_not_replace_another_of_its_name(tmp_path):
    with pytest.raises(ValueError, match=r"holds 'a\.png' twice"):
        image_folders.unpack(tar_of(tmp_path / "a.tar", *[("a.png", tarfile.REGTYPE, "")] * 2))
