"""Unpacking a zip or tar file into the cache: whole, inside its folder, and again when the file changes."""

import gzip
import hashlib
import shutil
import tarfile
import zipfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import IO

from filelock import FileLock
from huggingface_hub import cached_assets_path

Members = Iterator[tuple[str, IO[bytes]]]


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
