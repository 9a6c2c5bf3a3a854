"""Running a trainer for the command line."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

import cb_transformers as cbt


def train_and_save(trainer: cbt.CBTrainer, out: Path) -> dict[str, float]:
    """Return the metrics on the validation rows, if there are any."""
    with redirect_stdout(sys.stderr):  # where the Trainer prints its logs
        trainer.train()
        metrics = {} if trainer.eval_dataset is None else trainer.evaluate()
    trainer.save_model(str(out))
    return metrics
