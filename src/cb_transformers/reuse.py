"""Finding the model that an earlier run trained on the same rows with the same settings.

The cache notes only where it was saved. It counts for as long as that folder holds the same weights.
"""

import hashlib
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from transformers.utils import logging

from .api import load_model
from .labeling.cache import answer_store
from .pretrained.adapters import weights_checksum
from .pretrained.sharing import ConceptModel
from .trainer import CBTrainer

logger = logging.get_logger(f"transformers.{__name__}")


def fingerprint(trainer: CBTrainer) -> str:
    """Of all that the weights will depend on: a changed row, option or backbone starts afresh."""
    settings = {
        name: value for name, value in trainer.args.to_dict().items() if name not in ("output_dir", "run_name")
    }
    start = trainer.model.config.to_json_string(), weights_checksum(trainer.model, ()), version("cb-transformers")
    checksum = hashlib.sha256(repr((settings, start)).encode())
    for rows in trainer.train_dataset.with_format(None).iter(1000):
        checksum.update(repr(rows).encode())
    return checksum.hexdigest()[:16]


def note_model(run: str, folder: Path, model: ConceptModel) -> None:
    with suppress(OSError), answer_store() as store:  # the model is saved, which is what counts
        store.set(f"model {run}", [str(folder.resolve()), model.weights_stamp()])


def earlier_model(run: str, device: str | None) -> ConceptModel | None:
    with suppress(OSError, ValueError), answer_store() as store:  # it may have been deleted or replaced
        folder, stamp = store.get(f"model {run}") or ("", None)
        if stamp and (model := load_model(folder, device)).weights_stamp() == stamp:
            logger.info(f"{folder} was trained on these rows with these settings, so it is not trained again.")
            return model
    return None
