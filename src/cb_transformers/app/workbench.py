"""A classifier, its data, and what a person has done to them: marks, edited concepts, and a retrained model."""

import re
import shutil
import tempfile
from dataclasses import dataclass, fields
from pathlib import Path
from threading import Lock, Thread
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image

from ..api import load_model
from ..data.corrections import correction_columns, write_corrections
from ..data.table import TableFormat
from ..pretrained.sharing import model_name
from ..tasks import task_of
from ..workflow import require_free_folder
from .draft import Draft
from .marks import Marks
from .retraining import Retraining
from .survey import Survey

MOST_ROWS = 100_000


class Edits(NamedTuple):
    """All that a retraining depends on."""

    marks: frozenset[tuple[str, str, float]]
    concepts: Any


@dataclass
class Card:
    """A text or an image that can be marked. `place` is how the page refers to it."""

    text: str
    place: dict[str, Any]
    marks: Marks

    def mark(self, concept: str) -> bool | None:
        return self.marks.value(self.text, concept)


class Workbench:
    """Each retraining starts from the original model, with all the edits, so any of them can be taken back.

    Args:
        model: A classifier that was loaded from a folder or the Hub.
        data: The table or the images that it trained on.
        corrections: The file of marks; by default one named after the model, in the working directory.
        **options: Those of `train`, among them the fields of `TableFormat`.
    """

    def __init__(self, model: Any, data: str, corrections: Path | None = None, **options: Any) -> None:
        task, self.name = task_of(model, "app"), model_name(model).rpartition("/")[2]
        form = TableFormat(**{each.name: options[each.name] for each in fields(TableFormat) if each.name in options})
        texts, labels = task.load_inputs(data, form)
        self.data, self.table_rows = data, len(texts)
        self.marks = Marks(corrections or Path(f"{self.name}-corrections.csv"), form.encoding, task.input_name)
        self.draft = Draft(self.marks.file.with_suffix(".concepts.yaml"), model.config.concepts)
        teacher = getattr(model.config, "teacher", None)
        self.options: dict[str, Any] = options | {
            "start_from": model.name_or_path,
            "task": task.name,
            "teacher": teacher,
        }
        if model.config.is_regression and not teacher:
            self.options["label_column"] = form.label_column or model.config.class_names[0]
        order = np.random.default_rng(0).permutation(len(texts))[:MOST_ROWS]
        self.original = self.survey = Survey(
            task, [texts[row] for row in order], None if labels is None else labels[order]
        )
        self.learned = Edits(frozenset(), self.draft.original)
        self.running: Retraining | None = None
        self.result: Path | None = None
        self.retrainings, self.summary, self.news, self.has_failed = 0, "", "", False
        self._scratch, self._lock = Path(tempfile.mkdtemp(prefix="cb_workbench")), Lock()
        self._follower: Thread | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()
        for survey in (self.original, self.survey):
            survey.stop()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def subject(self, row: int) -> Any:
        if not 0 <= row < len(self.survey.texts):
            raise ValueError(f"The table has no row {row}.")
        return self.survey.texts[row]

    def open_image(self, row: int) -> Image.Image:
        if not self.survey.of_images:
            raise ValueError("The model reads texts.")
        picture = self.subject(row)
        return picture.images.open(picture.row)

    def card(self, text: str, place: dict[str, Any]) -> Card:
        return Card(text, place, self.marks)

    @property
    def edits(self) -> Edits:
        concepts = self.draft.concepts
        return Edits(frozenset(mark[:3] for mark in self.marks.of(concepts.names)), concepts)

    def retrain(self) -> None:
        with self._lock:
            if self.running:
                raise ValueError("A retraining is under way. Wait for it, or cancel it.")
            edits, folder = self.edits, Path(tempfile.mkdtemp(dir=self._scratch))
            edits.concepts.save(concepts := folder / "concepts.yaml")
            options = self.options | {"concepts": concepts}
            if edits.marks:
                options["corrections"] = folder / "corrections.csv"
                header = correction_columns(self.marks.kind)
                write_corrections(options["corrections"], header, sorted(edits.marks), self.marks.encoding)
            self.running, self.news, self.has_failed = Retraining(self.data, folder, options), "", False
            self._follower = Thread(target=self._follow, args=(self.running, edits), daemon=True)
            self._follower.start()

    def _follow(self, run: Retraining, edits: Edits) -> None:
        outdated: Path | None = run.out
        try:
            summary = run.wait()
            task = task_of(load_model(run.out, str(self.original.task.model.device)), "app")
            former, self.survey = self.survey, Survey(task, self.original.texts, self.original.labels)
            if former is not self.original:
                former.stop()
            with self._lock:
                outdated, self.result, self.summary, self.learned = self.result, run.out, summary, edits
            self.retrainings, self.news = self.retrainings + 1, "Retrained, and not saved yet."
        except (ValueError, OSError, RuntimeError) as error:
            self.has_failed = not run.is_cancelled
            self.news = f"Retraining failed. {error}" if self.has_failed else "Retraining was canceled."
        finally:
            if outdated is not None:
                shutil.rmtree(outdated.parent, ignore_errors=True)
            self.running = None

    def cancel(self) -> None:
        if (run := self.running) and self._follower:
            run.cancel()
            self._follower.join()

    def save(self, name: str) -> None:
        """Only under a plain name in the working directory, since whoever may log in can choose it."""
        if not re.fullmatch(r"\w[\w .-]{0,99}", name := name.strip()):
            raise ValueError("Give the new folder a plain name, of letters, digits, spaces, dots and dashes.")
        with self._lock:
            if self.result is None:
                raise ValueError("Retrain first: there is no new model to save.")
            try:
                require_free_folder(out := Path(name), overwrite=False)
            except FileExistsError:
                raise FileExistsError(f"“{name}” exists, and is never overwritten. Choose another name.") from None
            self.survey.task.model.save_pretrained(out)
            self.learned.concepts.save(out / "concepts.yaml")
        self.news, self.has_failed = f"Saved the retrained model in the folder “{name}”.", False
