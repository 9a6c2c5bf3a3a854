"""A model's decisions on a table. They are made in the background, and those so far can be used at any time."""

from threading import Event, Thread
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..reports.decisions import Evidence
from ..reports.sides import Sides

# The first rows are read before the app opens. Later runs are longer, since those sort into fuller batches.
FIRST_ROWS, LATER_ROWS = 64, 256

Rows = NDArray[np.intp]


class Survey:
    """Of the rows before `done`, the arrays hold what the model read and decided.

    Args:
        texts: Or `Picture`s. In a random order, so that those read so far are a fair sample.
        labels: As the task's `class_labels` gives them, or None if the table has none.
    """

    def __init__(self, task: Any, texts: list[str], labels: NDArray[Any] | None) -> None:
        self.task, self.texts, self.labels, self.sides = task, texts, labels, Sides(task.model)
        self.config, self.names = task.model.config, task.model.config.concept_names
        self.concepts = np.zeros((len(texts), len(self.names)), np.float32)
        self.of_images = task.input_name == "image"
        self.presence = np.zeros(self.concepts.shape if self.of_images else 0, np.float32)
        self.peaks = np.full(self.concepts.shape, -1, np.int32)
        self.answers = np.zeros((len(texts), len(self.sides.names)), bool)
        self.named, self.wrong = (np.zeros(len(texts), bool) for _ in range(2))
        self.numbers, self.done = np.zeros(len(texts)), 0
        self.failure: str | None = None
        self._read(FIRST_ROWS)
        self._stopped, self._thread = Event(), Thread(target=self._read_the_rest, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _read_the_rest(self) -> None:
        try:
            while self.done < len(self.texts) and not self._stopped.is_set():
                self._read(LATER_ROWS)
        except (ValueError, RuntimeError) as error:
            self.failure = str(error)

    @torch.no_grad()
    def _read(self, count: int) -> None:
        rows, bottleneck = slice(self.done, min(self.done + count, len(self.texts))), self.task.model.bottleneck
        reading = self.task.read_inputs(self.texts[rows])
        logits, named = reading.decided(bottleneck)
        self.concepts[rows] = reading.concepts.cpu()
        self.named[rows], self.answers[rows] = named.cpu(), self.sides.answers(logits)
        self.numbers[rows] = logits[:, 0].cpu()
        if self.of_images:
            self.presence[rows] = self.task.presence(reading.states)
        if reading.peaks is not None:
            self.peaks[rows] = reading.peaks.cpu()
        if self.labels is not None:
            self.wrong[rows] = self._differ(rows, self.labels[rows])
        self.done = rows.stop

    def _differ(self, rows: slice, labels: NDArray[Any]) -> NDArray[np.bool_]:
        if self.config.is_regression:
            return abs(self.numbers[rows] - labels) > self.tolerance
        if self.config.multi_label:
            return (self.answers[rows] != (labels > 0.5)).any(1)
        return self.answers[rows].argmax(1) != labels

    @property
    def tolerance(self) -> float:
        """A number counts as wrong if it is off by more."""
        return self.task.model.bottleneck.target_std.item()

    def where(self, mask: NDArray[np.bool_]) -> Rows:
        return np.flatnonzero(mask[: self.done])

    def answer(self, row: int) -> str:
        return f"{self.numbers[row]:.4g}" if self.config.is_regression else self._listed(self.answers[row])

    def label(self, row: int) -> str | None:
        if self.labels is None:
            return None
        if self.config.is_regression:
            return f"{self.labels[row]:g}"
        return self._listed(self.labels[row] > 0.5) if self.config.multi_label else self.sides.names[self.labels[row]]

    def _listed(self, sides: NDArray[np.bool_]) -> str:
        return "; ".join(self.sides.names[side] for side in np.flatnonzero(sides)) or "no label"

    def top_reasons(self, rows: Rows) -> NDArray[np.intp]:
        """Of each row's answer, the concept that adds most to it, or -1 if none does or the row is unnamed."""
        parts = self.answers[rows].astype(np.float32) @ self.sides.weights * self.concepts[rows]
        return np.where(self.named[rows] & (parts.max(1) > 0), parts.argmax(1), -1)

    def evidence(self, row: int, concept: int) -> Evidence | None:
        return None if (peak := self.peaks[row, concept]) < 0 else self.task.evidence(self.texts[row], peak)
