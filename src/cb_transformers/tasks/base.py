"""What a kind of model must say about itself. Nothing outside this package asks which kind a model is.

A `Setup` leads from a user's data to an untrained model, a `Recipe` trains it, and a `Task` works with the result.
"""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from datasets import Dataset
from numpy.typing import NDArray
from torch import Tensor
from transformers import Pipeline, PreTrainedTokenizerBase

from ..concepts import ConceptSet
from ..data.concept_labels import COLUMN, label_sources, read_concept_labels
from ..data.corrections import Correction
from ..data.holdout import hold_out
from ..data.rows import column_tensor
from ..data.sources import Source, source_name
from ..data.table import Table, TableFormat, refuse_options
from ..data.tokens import choose_tokenizer
from ..hardware import choose_device
from ..labeling.scoring import scored_texts
from ..modeling.bottleneck import Intervention
from ..modeling.losses import known_targets
from ..pretrained.sharing import ConceptModel
from ..reports.audit import Audit, AuditSettings
from ..reports.decisions import Explanation
from ..reports.overview import Overview
from ..reports.streaming import Step
from ..text import fold
from .arguments import CBTrainingArguments
from .options import TrainOptions

BOTTLENECK = "cb_bottleneck"
COMMON_OPTIONS = (
    "task",
    "overwrite",
    "eval",
    "eval_split",
    "concepts",
    "backbone",
    "recipe",
    "epochs",
    "seed",
    "device",
)

OWN_LABELS = "labels that came with the training data"

# What identifies a row, such as its `id`; and its decision, if it has anything to decide on.
Prediction = tuple[dict[str, str], Explanation | None]

# Called with concepts that more may follow, and the seconds that the rest of `train` may take.
FirstList = Callable[[ConceptSet, float], None]

NONE_HELD_OUT = "No rows could be held out, so there are no scores. To get some, pass `eval`."


class NotApplicableError(TypeError, ValueError):
    """A call or an argument is for another kind of model."""


class UnreadInputsError(ValueError):
    """Raised after the last prediction, if some inputs could not be read."""


class Fitted(NamedTuple):
    """A model that needed no trainer, and the lines with which `train` ends."""

    model: ConceptModel
    summary: list[str]


class Setup(ABC):
    """The steps of `train` around the trainer, in the order in which they stand here."""

    # The fields of `TrainOptions` that it reads, beyond the common ones, and why no others apply.
    own_options: tuple[str, ...] = ()
    reason: str
    peft_config: Any = None
    proposes_with_backbone = False
    saves_checkpoints = True

    @classmethod
    @abstractmethod
    def read(cls, source: Source, options: TrainOptions) -> Table | Dataset:
        """The rows as they are stored. Tasks of one name share this step."""

    @classmethod
    def takes(cls, rows: Table | Dataset) -> bool:
        return True

    def __init__(self, source: Any, stored: Table | Dataset, options: TrainOptions) -> None:
        self.source, self.options, self.device = source, options, choose_device(options.device)
        known = {*(each.name for each in fields(TableFormat)), *COMMON_OPTIONS, *self.own_options}
        unused = {name: value for name, value in options.given().items() if name not in known}
        refuse_options(unused, self.reason.format(source=source_name(source)))
        self.listed = self.list_concepts()
        if self.listed is not None:
            refuse_options(
                options.given("concepts_per_class", "concepts_from", "rounds"), "`concepts` lists the concepts"
            )
        self.rows = self.parse(stored)

    def list_concepts(self) -> ConceptSet | None:
        """None if they are to be proposed."""
        return self.options.listed_concepts()

    @abstractmethod
    def parse(self, stored: Any) -> Dataset:
        """The inputs, the labels, and the user's own labels for the `listed` concepts."""

    def split(self) -> tuple[Dataset, Dataset | None]:
        """The training rows and the validation rows."""
        options = self.options
        if options.eval is None and options.eval_split is None:
            return hold_out(self.rows, options.seed, self.row_keys())
        splits = [options.eval_split] if options.eval_split else ["validation", "test"]
        return self.rows, self.read_validation(self.source if options.eval is None else options.eval, splits)

    def row_keys(self) -> list[str]:
        """Rows with the same key stay on one side of the split."""
        return list(map(fold, scored_texts(self.rows, "text")))

    @abstractmethod
    def read_validation(self, source: Source, splits: Sequence[str]) -> Dataset: ...

    def check(self, rows: Dataset) -> None:  # noqa: B027
        """Refuse what cannot work, before the slow steps."""

    def propose(self, rows: Dataset, on_first_list: FirstList | None = None) -> ConceptSet:
        raise ValueError("This task proposes no concepts. List them as `concepts`.")

    def fit(self, rows: Dataset, validation: Dataset | None, concepts: ConceptSet, out: Path) -> Fitted | None:
        """In the place of all the steps below, if no trainer is needed. It may leave files for the user in `out`."""
        return None

    def trained_already(self, concepts: ConceptSet) -> ConceptModel | None:
        """A model that reads these concepts, and so needs only `revise`."""
        return None

    def label(self, rows: Dataset, validation: Dataset | None, concepts: ConceptSet) -> tuple[Dataset, Dataset | None]:
        """Add the concept labels that are missing."""
        return rows, validation

    @abstractmethod
    def build(self, concepts: ConceptSet) -> ConceptModel: ...

    def arguments(self) -> dict[str, Any]:
        """For `CBTrainingArguments`."""
        return self.options.given("learning_rate", "max_length", "head_concepts_per_class")

    def brief(self, recipe: "Recipe", rows: Dataset, validation: Dataset | None) -> None:  # noqa: B027
        """Hand the recipe what else it needs before it trains."""

    def revise(self, recipe: "Recipe", rows: Dataset, validation: Dataset | None) -> list[str]:
        """With `corrections` or `start_from`, change the trained model. Return lines for the summary."""
        return []


class Recipe(ABC):
    """Prepares one kind of model's rows, and runs its fits before, during and after training."""

    # Values for the arguments that were left at None.
    defaults: dict[str, Any]
    own_arguments: tuple[str, ...] = ()
    # Layers of the bottleneck that learn at another rate than `bottleneck_learning_rate`, by the start of their name.
    learning_rate_factors: dict[str, float] = {}
    # The modules that have no pretrained weights, and so train in full beside an adapter.
    new_modules: tuple[str, ...] = (BOTTLENECK,)
    how_to_label = "Add them with `score_concepts`, or in columns named after the concepts."
    peft_task_type: str | None = None
    collator: Callable[..., dict[str, Tensor]]
    compute_metrics: Callable[[Any], dict[str, float]] | None = None
    # What a training step passes to the model besides its batch.
    training_settings: dict[str, Any] = {}

    def __init__(self, task: Any, args: CBTrainingArguments) -> None:
        self.task, self.model, self.args = task, task.model, args
        self._label_sources: list[str] = []

    @classmethod
    @abstractmethod
    def schedule(cls, model: Any, rows: int, args: CBTrainingArguments, uses_peft: bool) -> dict[str, Any]:
        """The learning rate, batch size and epochs, for those that were left at None. A stream has 0 `rows`."""

    def prepare_and_check(self, data: Dataset) -> Dataset:
        """Prepare and check the rows that the model is to train on."""
        rows = self.prepare_training(data)
        self.check_concept_labels(rows)
        self.check_fit_rows(rows)
        self._label_sources = self._sources_of_labels(data) if self.args.concept_loss_weight else []
        return rows

    def _sources_of_labels(self, data: Dataset) -> list[str]:
        scorers = label_sources(data)
        own = set(self.model.config.concept_names) & set(data.column_names)
        return scorers + [OWN_LABELS] * bool(own or (COLUMN in data.column_names and not scorers))

    @property
    def supervises(self) -> bool:
        """Whether this training ties the concepts to their names."""
        return bool(self.args.concept_loss_weight)

    def begin(self) -> None:
        """Record in the config how the model is about to be trained."""
        config = self.model.config
        config.label_sources = list(dict.fromkeys([*(config.label_sources or ()), *self._label_sources])) or None

    def record(self, metrics: dict[str, Any], rows: int) -> None:
        """Note an evaluation for the model card."""
        figures = {
            name: {"value": value}
            for name, value in metrics.items()
            if isinstance(value, float) and math.isfinite(value) and not name.endswith(("loss", "time"))
        }
        if figures:
            self.model.record_figures(figures, f"{rows:,} validation rows")

    @abstractmethod
    def prepare(self, data: Dataset, *, need_labels: bool = True) -> Dataset:
        """Encode `data`, and put its labels in the form and order that the model takes."""

    def prepare_training(self, data: Dataset) -> Dataset:
        """`prepare`, and whatever must touch the training rows alone."""
        return self.prepare(data)

    def before_step(self, rows: Dataset, step: int, total_steps: int) -> None:  # noqa: B027
        """Run the fits that are due. They depend on the step alone, so a resumed run repeats none and misses none."""

    @abstractmethod
    def finish(self, rows: Dataset, validation: Dataset | None) -> None:
        """Run the final fits."""

    def training_inputs(self, batch: dict[str, Any], step: int) -> dict[str, Any]:
        return batch

    def term_counts(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        """What each loss term of `batch` is a mean over, so that the means of several batches can be combined."""
        rows = torch.tensor(len(next(iter(batch.values()))))
        known = torch.tensor(0)
        if "concept_labels" in batch:
            known = known_targets(batch["concept_labels"], self.model.bottleneck.exclusive)[1].sum()
        by_row = dict.fromkeys(("entropy", "elastic_net", "alignment"), rows)
        return {"concept": known, "detection": known, "clause": torch.tensor(0)} | by_row

    def check_fit_rows(self, rows: Dataset) -> None:  # noqa: B027
        """Refuse training rows that lack something which the fits would then forget."""

    def check_concept_labels(self, rows: Dataset) -> None:
        """Refuse to train concepts whose names would mean nothing."""
        if not self.args.concept_loss_weight:
            return
        labeled = self.known_concept_targets(rows)[1].any(0).tolist()
        missing = [
            name for name, is_known in zip(self.model.config.concept_names, labeled, strict=True) if not is_known
        ]
        if missing:
            which = (
                f"for {len(missing)} of the concepts, such as {missing[0]!r}"
                if any(labeled)
                else "for any of the model's concepts"
            )
            raise ValueError(
                f"The training rows have no concept labels {which}, so the names would mean nothing. "
                f"{self.how_to_label} To train without them, set `concept_loss_weight=0`."
            )

    def _concept_labels(self, data: Dataset) -> NDArray[np.float32]:
        reserved = [self.args.text_column, self.args.image_column, self.args.label_column]
        return read_concept_labels(data, self.model.config.concept_names, reserved)

    def known_concept_targets(self, rows: Dataset) -> tuple[Tensor, Tensor]:
        return known_targets(column_tensor(rows, "concept_labels"), self.model.bottleneck.exclusive)

    def _prior(self, rows: Dataset) -> Tensor:
        """Each concept's mean over its known labels."""
        targets, known = self.known_concept_targets(rows)
        return targets.sum(0) / known.sum(0).clamp(min=1)


class Task(ABC):
    """One model with its tokenizer or image processor, and all that is done with it after training.

    To add a kind of model, subclass this, `Setup` and `Recipe`, and call `register_task`.
    """

    # What `train` takes as `task`, and what messages call the model.
    name: str
    description: str
    model_class: type[ConceptModel]
    setup_class: type[Setup]
    recipes: Mapping[str, type[Recipe]]
    # The column of a data set that holds the inputs.
    input_name = "text"
    # The page of the app, and the pipeline with its keyword for the tokenizer or image processor.
    app_page: str | None = None
    pipeline_class: type[Pipeline] | None = None
    processor_keyword = "tokenizer"

    def __init__(self, model: Any, processing_class: Any = None) -> None:
        self.model, self.given_processor = model, processing_class

    @classmethod
    def serves(cls, config: Any) -> bool:
        """Of the tasks that serve a config, the last to be registered gets the model."""
        return config.model_type == cls.model_class.config_class.model_type

    @classmethod
    def choose_setup(cls, source: Source | None, options: TrainOptions) -> type[Setup]:
        if source is None:
            raise ValueError("Give DATA to learn from. Only `task='generate'` can do with descriptions alone.")
        if options.recipe == "frozen":
            raise ValueError("Only `task='generate'` has the frozen recipe.")
        return cls.setup_class

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return choose_tokenizer(self.model, self.given_processor)

    @abstractmethod
    def load_rows(self, source: Source, form: TableFormat, splits: Sequence[str], attribute_labels: Any) -> Dataset:
        """Labeled rows for this model, with any labels for its concepts."""

    @abstractmethod
    def explain(self, inputs: Any, intervene: Intervention | None, top: int | None, **settings: Any) -> Any:
        """`settings` are the other arguments of `explain` that were given."""

    @abstractmethod
    def overview(self, data: Dataset | None, top: int) -> Overview: ...

    @abstractmethod
    def audit(self, report: Audit, data: Dataset, train_data: Dataset | None, settings: AuditSettings) -> None: ...

    @abstractmethod
    def summary(self, validation: Dataset | None, seed: int) -> Iterator[str]:
        """The lines with which `train` ends."""

    def check_reasons(self, rows: Dataset, validation: Dataset | None) -> list[str]:
        """Before `train` saves: note figures for the card, and return lines for the end of the summary."""
        return []

    def template_keywords(self, keywords: Mapping[str, Any]) -> Collection[str]:
        return ()

    def predict(self, source: Source, form: TableFormat, intervene: Any, **settings: Any) -> Iterator[Prediction]:
        raise self.inapplicable("`predict` needs a concept bottleneck classifier")

    def refit(self, data: Dataset, eval_data: Dataset | None, columns: tuple[str, str], **settings: Any) -> None:
        raise self.inapplicable("`fit_head` needs a concept bottleneck classifier, with a sparse head")

    def load_inputs(self, source: Source, form: TableFormat) -> tuple[list[str], Any]:
        """The texts or `Picture`s in `source`, and their labels as the model takes them, or None if it has none."""
        raise self.inapplicable("Corrections need a classifier")

    def review(self, texts: list[str], count: int, earlier: list[Correction]) -> list[dict[str, str]]:
        raise self.inapplicable("Corrections need a classifier")

    def export(self, path: str | os.PathLike) -> None:
        raise self.inapplicable("Only the two classifiers export to ONNX")

    def stream(self, prompt: Any, intervene: Intervention | None, generate_kwargs: dict[str, Any]) -> Iterator[Step]:
        raise self.inapplicable("`stream` needs a concept bottleneck language model")

    def inapplicable(self, need: str) -> NotApplicableError:
        return NotApplicableError(f"{need}, and this is {self.description}.")

    def refuse(self, settings: Mapping[str, object]) -> None:
        if given := [name for name, value in settings.items() if value is not None and value is not False]:
            raise NotApplicableError(f"`{given[0]}` does not apply to {self.description}.")


def epochs_for(steps: int, rows: int, batch_size: int) -> int:
    """As many as make `steps`. A stream, whose `rows` are not known, has its own number of steps."""
    return math.ceil(steps / math.ceil(max(rows, 1) / batch_size))
