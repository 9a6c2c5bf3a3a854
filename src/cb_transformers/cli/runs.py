"""Running a trainer for the command line, so that the same command goes on after a kill."""

import hashlib
import os
import shutil
import sys
from contextlib import redirect_stdout, suppress
from itertools import count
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


class Run:
    """Marks the folder as one command's own until that has finished, even if it has saved its model already."""

    def __init__(self, out: Path, command: object) -> None:
        self.out = out
        self._mark = out / CHECKPOINTS / f"command-{hashlib.sha256(ascii(command).encode()).hexdigest()[:16]}"

    @property
    def was_interrupted(self) -> bool:
        return self._mark.exists()

    def begin(self) -> None:
        self._mark.parent.mkdir(parents=True, exist_ok=True)
        for other in self._mark.parent.glob("command-*"):
            other.unlink()
        self._mark.touch()

    def finish(self) -> None:
        for path in filter(Path.is_dir, self._mark.parent.iterdir()):
            shutil.rmtree(path, ignore_errors=True)
        shutil.rmtree(self._mark.parent, ignore_errors=True)


def save_concepts(concepts: cbt.ConceptSet, file: Path, proposed: bool) -> None:
    """Write proposed concepts beside their model. A file that lists others is set aside, since it may hold edits."""
    if file.exists():
        with suppress(ValueError):
            if cbt.ConceptSet.load(file) == concepts:
                return
        aside = next(path for n in count(1) if not (path := file.with_stem(f"{file.stem}.former-{n}")).exists())
        file.rename(aside)
        note(f"{file} listed other concepts, and is now {aside}.")
    elif not proposed:
        return
    concepts.save(file)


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


def _fingerprint(trainer: cbt.CBTrainer) -> str:
    """Of all that the weights depend on: a changed row or flag starts afresh."""
    settings = {
        name: value for name, value in trainer.args.to_dict().items() if name not in ("output_dir", "run_name")
    }
    checksum = hashlib.sha256(repr((settings, trainer.model.config.to_json_string())).encode())
    for rows in trainer.train_dataset.with_format(None).iter(1000):
        checksum.update(repr(rows).encode())
    return checksum.hexdigest()[:16]
