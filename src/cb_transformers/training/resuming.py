"""Finding a checkpoint that a killed run left whole."""

import json
import os
from pathlib import Path

from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR
from transformers.utils import logging

logger = logging.get_logger(f"transformers.{__name__}")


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
