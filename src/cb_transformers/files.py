"""Writing a file so that no kill, full disk or slip loses an old one."""

import os
import shutil
import tempfile
from pathlib import Path


def write_whole(path: str | os.PathLike, content: bytes) -> None:
    target = Path(path).resolve()  # a link goes on pointing at the file
    try:
        with tempfile.TemporaryDirectory(prefix=".cb_writing", dir=target.parent) as folder:
            with open(staged := Path(folder, target.name), "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, staged)
            os.replace(staged, target)
    except OSError as error:
        raise type(error)(f"Cannot write {path}, which is as it was: {error.strerror or error}") from error


def refuse_existing(file: str | os.PathLike | None, argument: str) -> None:
    if file is not None and os.path.exists(file):
        raise FileExistsError(f"{file} exists. Choose another `{argument}`.")
