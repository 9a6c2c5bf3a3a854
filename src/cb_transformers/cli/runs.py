"""Running a trainer for the command line, so that the same command goes on after a kill."""

import hashlib
import os
import shutil
import sys
from contextlib import redirect_stdout
from pathlib import Path

from transformers.trainer_utils import SaveStrategy

import cb_transformers as cbt

from ..models.saving import CONFIGS, STAGE, finish_save
from .output import note

CHECKPOINTS = "_cb_training"
CHECKPOINT_SHARE = 0.2


def check_out(out: Path, overwrite: bool) -> None:
    """Refuse a folder that is in use. What a killed run left there does not count."""
    if out.is_file():
        raise FileExistsError(f"{out} is a file, not an empty folder. Choose another --out.")
    finish_save(out)
    names = set(os.listdir(out) if out.exists() else ()) - {CHECKPOINTS, STAGE}
    if names and not overwrite:
        purpose = "replace the model in it" if names & set(CONFIGS) else "write into it"
        raise FileExistsError(f"{out} is not an empty folder. Choose another --out, or pass --overwrite to {purpose}.")


def train_and_save(trainer: cbt.CBTrainer, out: Path) -> None:
    args, resuming = trainer.args, False
    # Once its pictures are embedded, an image classifier trains in less time than its checkpoints would take.
    if trainer.model.main_input_name == "input_ids":
        checkpoints = out / CHECKPOINTS / _fingerprint(trainer)
        args.output_dir, args.save_total_limit = str(checkpoints), 1
        # Batches that are grouped by length come back in the same order only from the start of an epoch.
        args.save_strategy = SaveStrategy.STEPS if args.train_sampling_strategy == "random" else SaveStrategy.EPOCH
        args.save_steps = CHECKPOINT_SHARE
        if resuming := any(checkpoints.glob("checkpoint-*")):
            note("Going on from where the same command was interrupted.")
    with redirect_stdout(sys.stderr):  # where the Trainer prints its logs
        trainer.train(resume_from_checkpoint=resuming)
    trainer.save_model(str(out))
    shutil.rmtree(out / CHECKPOINTS, ignore_errors=True)


def _fingerprint(trainer: cbt.CBTrainer) -> str:
    """Of all that the weights depend on: a changed row or flag starts afresh."""
    settings = {
        name: value for name, value in trainer.args.to_dict().items() if name not in ("output_dir", "run_name")
    }
    checksum = hashlib.sha256(repr((settings, trainer.model.config.to_json_string())).encode())
    for rows in trainer.train_dataset.with_format(None).iter(1000):
        checksum.update(repr(rows).encode())
    return checksum.hexdigest()[:16]
