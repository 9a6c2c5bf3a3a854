"""Finding a checkpoint that a killed run left whole, and clearing one that the disk had no room for."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR
from transformers.utils import logging

logger = logging.get_logger(f"transformers.{__name__}")


@contextmanager
def writing_checkpoint(folder: Path) -> Iterator[None]:
    """If a write fails, delete what there is of the checkpoint, and name the cause."""
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
        cause = error if isinstance(error, OSError) else _write_error(folder)
        if cause is None:
            raise
        shutil.rmtree(folder, ignore_errors=True)
        raise OSError(f"Cannot write {folder}. Any earlier checkpoint is whole. {cause}") from error


def _write_error(folder: Path) -> OSError | None:
    """`torch.save` does not say why it failed, so try a write past the end of the largest file."""
    size = max((path.stat().st_size for path in folder.glob("*")), default=0)
    try:
        with tempfile.TemporaryFile(dir=folder if folder.exists() else folder.parent) as file:
            file.seek(size)
            file.write(bytes(2**20))
    except OSError as error:
        return error
    return None


def is_complete(checkpoint: str | os.PathLike) -> bool:
    """The Trainer writes its state last."""
    try:
        json.loads(Path(checkpoint, TRAINER_STATE_NAME).read_bytes())
    except (OSError, ValueError):
        return False
    return True


def choose_checkpoint(request: str | os.PathLike | bool | None, folder: str) -> str | None:
    """For `resume_from_checkpoint`. True means the newest complete one, or the start if the first was cut short."""
    if not request:
        return None
    if request is not True:
        if not is_complete(request):
            raise ValueError(f"{request} is no complete checkpoint. With True, the newest complete one is taken.")
        return os.fspath(request)
    found = [
        path for path in Path(folder).glob(f"{PREFIX_CHECKPOINT_DIR}-*") if path.name.rpartition("-")[2].isdecimal()
    ]
    if not found:
        raise ValueError(f"There is no checkpoint in {folder} to resume from.")
    for path in sorted(found, key=lambda path: -int(path.name.rpartition("-")[2])):
        if is_complete(path):
            return str(path)
        logger.warning(f"{path} was cut short, so it is passed over.")
    return None
