"""From a user's data to a saved model: read, label, train, fit, save, report."""

import hashlib
import os
import shutil
import sys
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import set_seed
from transformers.utils import logging

from .api import load_model
from .concepts import ConceptSet
from .data.sources import Source
from .data.table import refuse_options
from .files import refuse_existing
from .modeling.checkpoints import CONFIGS, STAGE, finish_save
from .pretrained.sharing import ConceptModel
from .reuse import earlier_model, fingerprint, note_model
from .tasks import setup_for, task_of
from .tasks.arguments import CBTrainingArguments
from .tasks.base import Setup
from .tasks.described import EXAMPLES
from .tasks.options import ConceptOptions, TrainOptions, takes_options
from .text import duration, printable
from .trainer import CBTrainer

logger = logging.get_logger(f"transformers.{__name__}")


CHECKPOINTS = "_cb_training"
CHECKPOINT_SHARE = 0.2
FIRST_LIST = "first_concepts.yaml"


@takes_options(TrainOptions)
def train(
    data: Source | None, out: str | os.PathLike, *, on_summary: Callable[[str], None] | None = None, **options: Any
) -> ConceptModel:
    """Train a model on labeled data and save it, as `cb-transformers train` does.

    If it is killed, the same call goes on from the cached answers and the last checkpoint, to the same weights.

    Args:
        data: A table's file, a folder of images, a Hub name, a `datasets.Dataset` or a pandas `DataFrame`. With None,
            a chat model learns `concepts` from their descriptions.
        out: The new or empty folder in which to save the model.
        on_summary: Called with the text that the command prints at its end, such as `print`.
        **options: The fields of `TrainOptions`, which are the command's flags.

    Returns:
        The saved model, loaded again.

    Example:
        ```python
        model = cbt.train("tickets.csv", "out", on_summary=print)
        ```
    """
    settings, out = TrainOptions(**options), Path(out)
    run = _Run(out, (data if isinstance(data, str | os.PathLike | None) else len(data), settings))
    if not run.was_interrupted:
        require_free_folder(out, settings.overwrite)
        refuse_existing(settings.rationales, "rationales")
    setup = setup_for(data, settings)
    rows, validation = setup.split()
    args = _arguments(setup, out)
    setup.check(rows)
    logger.info(f"Training on {len(rows):,} rows, and validating on {len(validation or ()):,}.")

    with run:
        concepts = setup.listed or setup.propose(rows, partial(_show_first_list, out / FIRST_LIST))
        if fitted := setup.fit(rows, validation, concepts, out):
            fitted.model.save_pretrained(out)
            lines, new_run, is_scored = fitted.summary, None, False
        else:
            (lines, new_run), is_scored = _train_and_save(setup, args, rows, validation, concepts, out), True
        _save_concepts(concepts, out / "concepts.yaml", proposed=setup.listed is None)

        del setup, fitted
        model = load_model(out, settings.device)
        if new_run is not None:
            note_model(new_run, out, model)
        if on_summary is not None:
            scores = task_of(model, "train").summary(validation, settings.seed) if is_scored else ()
            on_summary("\n".join([*scores, *lines]))
    logger.info(f"Saved the model in {out}.")
    return model


@takes_options(ConceptOptions)
def draft_concepts(data: Source, **options: Any) -> ConceptSet:
    """The concepts that `train` would propose, to read and edit first.

    Args:
        data: As in `train`.
        **options: The fields of `ConceptOptions`, which are the flags of `cb-transformers concepts`.

    Returns:
        The concepts, listed under their classes.

    Example:
        ```python
        cbt.draft_concepts("tickets.csv").save("concepts.yaml")
        ```
    """
    settings = TrainOptions(**vars(ConceptOptions(**options)))
    setup = setup_for(data, settings)
    if not setup.proposes_with_backbone:
        refuse_options(settings.given("backbone"), "the concepts do not depend on it")
    return setup.propose(setup.rows)


def _show_first_list(file: Path, concepts: ConceptSet, seconds: float) -> None:
    _save_concepts(concepts, file, proposed=True)
    listed = "".join(f"\n  {printable(each.name)} ({printable(', '.join(each.classes))})" for each in concepts)
    for line in f"The first concepts, saved in {file}:{listed}".splitlines():  # a message is one line
        logger.info(line)
    logger.info(
        f"The rest of the run will take about {duration(seconds)}. If these concepts miss the point, stop it, edit "
        "that file, and pass it as `concepts`."
    )


def _arguments(setup: Setup, out: Path) -> CBTrainingArguments:
    return CBTrainingArguments(
        str(out),
        num_train_epochs=setup.options.epochs,
        seed=setup.options.seed,
        device_name=str(setup.device),
        dataloader_pin_memory=setup.device.type == "cuda",
        save_strategy="steps" if setup.saves_checkpoints else "no",
        save_steps=CHECKPOINT_SHARE,
        save_total_limit=1,
        disable_tqdm=False,
        **setup.arguments(),
    )


def _train_and_save(
    setup: Setup, args: CBTrainingArguments, rows: Dataset, validation: Dataset | None, concepts: ConceptSet, out: Path
) -> tuple[list[str], str | None]:
    """Return the last lines of the summary, and the fingerprint of a run that a later one could go on from."""
    trainer, new_run = _trainer_after_training(setup, args, rows, validation, concepts)
    is_revised = setup.options.given("corrections", "start_from")
    on_corrections = setup.revise(trainer.recipe, rows, validation) if is_revised else []
    on_reasons = trainer.recipe.task.check_reasons(rows, validation)
    trainer.save_model(str(out))
    return [*on_reasons, *on_corrections], new_run


def _trainer_after_training(
    setup: Setup, args: CBTrainingArguments, rows: Dataset, validation: Dataset | None, concepts: ConceptSet
) -> tuple[CBTrainer, str | None]:
    if (model := setup.trained_already(concepts)) is None:
        rows, validation = setup.label(rows, validation, concepts)
        set_seed(args.seed)
        trainer = CBTrainer(setup.build(concepts), args, None, rows, validation, peft_config=setup.peft_config)
        setup.brief(trainer.recipe, rows, validation)
        run = fingerprint(trainer) if setup.saves_checkpoints else None
        is_corrected = setup.options.corrections is not None
        if not (run and is_corrected and (model := earlier_model(run, setup.options.device))):
            _train_resuming(trainer, run)
            is_reusable = "corrections" in setup.own_options and not setup.options.given("corrections", "start_from")
            return trainer, run if is_reusable else None
    return CBTrainer(model, args), None


def _train_resuming(trainer: CBTrainer, run: str | None) -> None:
    resuming = False
    if run is not None:
        trainer.args.output_dir = str(checkpoints := Path(trainer.args.output_dir, CHECKPOINTS, run))
        if resuming := any(checkpoints.glob("checkpoint-*")):
            logger.info("Going on from where the same run was interrupted.")
    with redirect_stdout(sys.stderr):  # where the Trainer prints its logs
        trainer.train(resume_from_checkpoint=resuming)


def require_free_folder(out: Path, overwrite: bool) -> None:
    """Refuse a folder that is in use. What a killed run left there does not count."""
    if out.is_file():
        raise FileExistsError(f"{out} is a file, not an empty folder. Choose another `out`.")
    finish_save(out)
    names = set(os.listdir(out) if out.exists() else ()) - {CHECKPOINTS, STAGE}
    names = {name for name in names if not name.startswith(Path(FIRST_LIST).stem)}
    names -= {EXAMPLES} if (out / CHECKPOINTS).exists() else set()
    if names and not overwrite:
        purpose = "replace the model in it" if names & set(CONFIGS) else "write into it"
        raise FileExistsError(
            f"{out} is not an empty folder. Choose another `out`, or pass `overwrite=True` to {purpose}."
        )


class _Run:
    """Marks the folder as one call's own until that has finished, even if it has saved its model already."""

    def __init__(self, out: Path, command: object) -> None:
        self.out = out
        self._mark = out / CHECKPOINTS / f"command-{hashlib.sha256(ascii(command).encode()).hexdigest()[:16]}"

    @property
    def was_interrupted(self) -> bool:
        return self._mark.exists()

    def __enter__(self) -> None:
        self._mark.parent.mkdir(parents=True, exist_ok=True)
        for other in self._mark.parent.glob("command-*"):
            other.unlink()
        self._mark.touch()

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        left_something = any(path not in (self._mark, self._mark.parent) for path in self.out.rglob("*"))
        if failure is None or not left_something:
            for path in filter(Path.is_dir, self._mark.parent.iterdir()):  # the mark goes last
                shutil.rmtree(path, ignore_errors=True)
            shutil.rmtree(self._mark.parent, ignore_errors=True)


def _save_concepts(concepts: ConceptSet, file: Path, proposed: bool) -> None:
    """Write proposed concepts beside their model. A file that lists others is set aside, since it may hold edits."""
    if file.exists():
        with suppress(ValueError):
            if ConceptSet.load(file) == concepts:
                return
        aside = next(path for n in count(1) if not (path := file.with_stem(f"{file.stem}.former-{n}")).exists())
        file.rename(aside)
        logger.info(f"{file} listed other concepts, and is now {aside}.")
    elif not proposed:
        return
    concepts.save(file)
