"""What the classifiers share: concepts in, a linear head, and classes out."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor
from torch.utils.data import default_collate
from transformers.utils import logging

from ..data.columns import as_text, checked_text, is_empty, label_names, read_column, read_texts, require_dataset
from ..data.labeled import labeled_data
from ..data.loading import ANY_SPLIT, read_data
from ..data.rows import (
    ClassWeights,
    class_labels,
    class_members,
    column_tensor,
    covering_sample,
    require_all,
    sample_rows,
    with_array,
    with_loss_weights,
)
from ..data.sources import Source, read_chunks, source_name
from ..data.table import Table, TableFormat
from ..fitting.margin import lowest_margin
from ..fitting.sparse_head import DEFAULT_PENALTY, best_thresholds, fit_sparse_head, plain_signs
from ..modeling.bottleneck import Intervention
from ..pretrained import ConceptClassifier
from ..reports.audit import TOP_EXAMPLES, Audit, AuditSettings
from ..reports.audit_classifier import (
    CONTROLS,
    Rows,
    measure_concepts,
    measure_controls,
    measure_decisions,
    measure_recovery,
    random_direction_logits,
)
from ..reports.audit_reasons import measure_naming
from ..reports.audit_truth import measure_text_truth
from ..reports.decisions import Decider, Reading, stand_in_note
from ..reports.metrics import accuracy, compute_metrics, f1_scores
from ..reports.overview import Overview, main_concepts, overview
from ..reports.pages import Explanations
from ..reports.trials import Trial
from ..text import counted, printable
from .arguments import CBTrainingArguments
from .base import NONE_HELD_OUT, Prediction, Recipe, Setup, Task, epochs_for
from .options import TrainOptions

logger = logging.get_logger(f"transformers.{__name__}")


MOST_HEAD_ROWS, MOST_MARGIN_ROWS = 100_000, 5000
# Among fewer, one or two rows would set the margin.
FEWEST_MARGIN_ROWS = 150


class ClassifierSetup(Setup):
    """Reads labeled texts. A classifier of other inputs overrides `takes`, `parse` and `read_validation`."""

    own_options: tuple[str, ...] = ("balance", "head_concepts_per_class")
    reason = "{source} holds texts"

    @classmethod
    def read(cls, source: Source, options: TrainOptions) -> Table | Dataset:
        return read_data(source, options, options.splits(["train"]), seed=options.seed)

    @classmethod
    def takes(cls, rows: Table | Dataset) -> bool:
        return isinstance(rows, Table)

    def parse(self, stored: Any) -> Dataset:
        self.text_columns = [stored.header[column] for column in stored.text_columns(self.options.text_columns)]
        return self.table_rows(stored)

    def table_rows(self, table: Table, classes: Sequence[str] | None = None) -> Dataset:
        return labeled_data(table, self.options, classes=classes, concepts=self.listed_names)

    @property
    def listed_names(self) -> list[str]:
        return self.listed.names if self.listed else []

    @cached_property
    def classes(self) -> list[str]:
        return label_names(self.rows, "label")

    def read_validation(self, source: Source, splits: Sequence[str]) -> Dataset:
        rows = read_data(source, self.options, splits, classes=self.classes, seed=self.options.seed)
        if not self.takes(rows):
            raise ValueError(f"The training rows and those of {source_name(source)} are not of one kind.")
        return self.table_rows(rows, self.classes) if isinstance(rows, Table) else rows

    def config_fields(self) -> dict[str, Any]:
        """For `from_backbone`."""
        has_several = any(len(labels) != 1 for labels in read_column(self.rows, "label"))
        problem_type = "multi_label_classification" if has_several else None
        return {
            "labels": self.classes,
            "ordered_labels": False,
            "recipe": self.options.recipe,
            "problem_type": problem_type,
        }

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {"class_weights": "balanced" if self.options.balance else None}


def classifier_epochs(rows: int) -> int:
    """3, or on a small table as many as make 300 steps, up to 30."""
    return min(30, max(3, epochs_for(300, rows, 16)))


class ClassifierRecipe(Recipe):
    """Trains on the class loss and the concept loss; then fits the head exactly, and its thresholds and margin."""

    task: "ClassifierTask"
    defaults: dict[str, Any] = {"concept_loss_weight": 2.0, "elastic_net_weight": DEFAULT_PENALTY}
    own_arguments: tuple[str, ...] = ("class_weights", "head_concepts_per_class")
    learning_rate_factors = {"head": 3.0}

    def __init__(self, task: Any, args: CBTrainingArguments) -> None:
        super().__init__(task, args)
        self.collator = default_collate
        self.compute_metrics = None if args.batch_eval_metrics else self._metrics

    @classmethod
    def schedule(cls, model: Any, rows: int, args: CBTrainingArguments, uses_peft: bool) -> dict[str, Any]:
        # With no backbone to train, the logs show the bottleneck's rate.
        return {
            "learning_rate": args.bottleneck_learning_rate,
            "per_device_train_batch_size": 16,
            "num_train_epochs": classifier_epochs(rows),
        }

    def _metrics(self, prediction: Any) -> dict[str, float]:
        thresholds = self.model.bottleneck.thresholds
        return compute_metrics(prediction, 0.5 if thresholds is None else thresholds.cpu().numpy())

    def encode(self, data: Dataset) -> Dataset:
        return self.task.encode(data, self.task.input_name)

    def prepare(self, data: Dataset, *, need_labels: bool = True) -> Dataset:
        # The labels come first, so that a bad one is found before the slow step.
        require_dataset(data)
        column, columns = self.args.label_column, {}
        if need_labels or column in data.column_names or {"labels", self.task.encoded_name} <= set(data.column_names):
            columns["labels"] = self.task.class_labels(data, column)
        columns["concept_labels"] = self._concept_labels(data)
        rows = self.encode(data)
        for name, values in columns.items():
            rows = with_array(rows, name, values)
        return rows

    def prepare_training(self, data: Dataset) -> Dataset:
        return self.weighted(data)

    def weighted(self, data: Dataset) -> Dataset:
        return with_loss_weights(self.prepare(data), self.model.config, self.args.class_weights)

    @property
    def fits_head(self) -> bool:
        return self.args.final_head_fit

    def check_fit_rows(self, rows: Dataset) -> None:
        if self.fits_head:
            require_all(class_members(rows, self.model.config), self.model.config.class_names, "class")

    def finish(self, rows: Dataset, validation: Dataset | None) -> None:
        self.fit_decisions(rows, validation)

    def fit_decisions(self, rows: Dataset, validation: Dataset | None) -> None:
        args, penalty = self.args, self.head_penalty
        if self.fits_head:
            self.task.fit_head(rows, penalty, args.head_concepts_per_class)
        self.task.fit_thresholds(rows)  # not on the validation rows, whose F1 is reported
        self.task.fit_margin(rows, validation)
        self.task.remember_fit(penalty, args.head_concepts_per_class, args.class_weights)

    @property
    def head_penalty(self) -> float:
        return self.args.elastic_net_weight or 0.0


class ClassifierTask(Task):
    """A subclass says how to `encode` inputs and `read` concepts from them. The rest serves a classifier of texts."""

    name = "classify"
    model: ConceptClassifier
    # The column that `encode` makes.
    encoded_name = "input_ids"
    batch_size = math.inf
    finds_words = False
    rows_class = Rows

    @abstractmethod
    def encode(self, data: Dataset, column: str) -> Dataset:
        """The model's inputs for what `column` holds."""

    @abstractmethod
    def read(self, rows: Dataset) -> Reading:
        """The concepts of encoded rows."""

    def class_labels(self, data: Dataset, column: str) -> Any:
        require_dataset(data)
        return class_labels(data, self.model.config, column, encoded=self.encoded_name in data.column_names)

    def read_data(self, data: Dataset, column: str) -> Reading:
        return self.read(self.encode(data, column))

    def trial(self, given: Any, top: int) -> Trial:
        reading = self.read_data(Dataset.from_dict({self.input_name: [given]}), self.input_name)
        return Trial(Decider(self.model, top), reading, given)

    def shown(self, data: Dataset, column: str) -> Sequence[Any]:
        return read_texts(data, column)

    def load_rows(self, source: Source, form: TableFormat, splits: Sequence[str], attribute_labels: Any) -> Dataset:
        self.refuse({"attribute_labels": attribute_labels})
        config, form = self.model.config, self._with_trained_columns(form)
        if not isinstance(rows := read_data(source, form, splits, classes=config.class_names), Table):
            raise ValueError(f"The model reads texts, and {source_name(source)} holds none.")
        return labeled_data(rows, form, classes=config.class_names, concepts=config.concept_names)

    def _with_trained_columns(self, form: TableFormat) -> TableFormat:
        return replace(form, text_column=form.text_columns or getattr(self.model.config, "text_columns", None))

    def explain(self, inputs: Any, intervene: Intervention | None, top: int | None, **settings: Any) -> Any:
        inputs = inputs.tolist() if getattr(inputs, "ndim", None) == 1 else inputs
        is_single = not isinstance(inputs, Dataset | Sequence) or isinstance(inputs, str | bytes)
        if isinstance(inputs, str):
            checked_text(inputs, "The text")
        chosen = {name: settings.pop(name, None) for name in ("label", "against", "named_only")}
        decider = Decider(self.model, top, **chosen)
        words, rows = settings.pop("words", None), [inputs] if is_single else inputs
        self.refuse(settings | {"words": not self.finds_words and words})
        words = self.finds_words and (is_single if words is None else words)
        found = Explanations(self.explanations(decider, rows, intervene, words) if len(rows) else ())
        return found[0] if is_single else found

    def explanations(self, decider: Decider, inputs: Any, intervene: Any, words: bool) -> Iterator[Any]:
        """One for each of `inputs`, a sequence or a data set."""
        data = inputs if isinstance(inputs, Dataset) else Dataset.from_dict({self.input_name: inputs})
        return decider.decide(self.read_data(data, self.input_name), decider.rule(intervene, len(data)))

    def predict(self, source: Source, form: TableFormat, intervene: Any, **settings: Any) -> Iterator[Prediction]:
        form, id_column = self._with_trained_columns(form), settings["id_column"]
        self.refuse({"words": not self.finds_words and settings["words"]})
        decider = Decider(self.model, settings["top"], flip=settings["flip"], named_only=settings["named_only"])
        chunks = read_chunks(source, form, form.needs(labeled=False), form.splits(ANY_SPLIT))
        rows = cut = 0
        empty: list[str] = []
        for table in chunks:
            columns = table.text_columns(form.text_columns)
            texts = table.texts(columns)
            if isinstance(source, list):  # as they are, so that the evidence is in characters of the input
                texts = [
                    given if text and isinstance(given, str) else text
                    for given, text in zip(source, texts, strict=True)
                ]
            keys = [{"text": text} for text in texts]
            if id_column is not None:
                keys = [
                    {"id": "" if is_empty(cell) else as_text(cell)}
                    for cell in table.cells(table.require(id_column, "id_column"))
                ]
            rows, empty = rows + len(texts), empty + [table.place(row) for row, text in enumerate(texts) if not text]
            decisions = self.explanations(decider, list(filter(None, texts)), intervene, settings["words"])
            for key, text in zip(keys, texts, strict=True):
                decision = next(decisions) if text else None
                cut += bool(decision and decision.truncated)
                yield key, decision
        if not isinstance(source, list):
            named = " and ".join(repr(table.header[column]) for column in columns)
            logger.info(f"Read {rows:,} rows of {table.source}: texts in {named}.")
        if cut:
            logger.warning(f"{cut:,} of {rows:,} texts were cut, since they are longer than the model reads.")
        if empty:
            logger.warning(f"{len(empty):,} of {rows:,} rows have no text, so no label. The first: {empty[0]}.")

    def overview(self, data: Dataset | None, top: int) -> Overview:
        if data is None:
            return self._overview(top, None, ())
        return self._overview(top, self.read_data(data, self.input_name).concepts, self.shown(data, self.input_name))

    def _overview(self, top: int, concepts: Tensor | None, rows: Sequence[Any]) -> Overview:
        return overview(self.model, top, concepts, rows, classes=main_concepts(self.model, top))

    def summary(self, validation: Dataset | None, seed: int) -> Iterator[str]:
        names = self.model.config.class_names
        scores = dict.fromkeys(names, "")
        if validation is None:
            yield NONE_HELD_OUT
        else:
            rows = self._labeled(validation, self.input_name, "label")
            predicted, truth = (
                each.numpy() > 0 if each.ndim == 2 else each.numpy()[:, None] == np.arange(len(names))
                for each in (rows.decisions(rows.logits()), rows.labels)
            )
            f1 = f1_scores(predicted, truth)
            measure = "Agreement with the teacher" if self.stand_in_lines() else "Accuracy"
            scored = f"{measure} {accuracy(predicted, truth):.3f}, macro F1 {np.nanmean(f1):.3f}"
            yield f"{scored} on {counted(len(validation), 'validation row')}."
            if getattr(self.model.config, "named_only", False) and rows.named.any():
                right = rows.hits(rows.logits())[rows.named].mean()
                yield f"That counts the answers that it withholds. Of those that it gives, {right:.1%} are right."
            if cut := sum(rows.reading.cut or ()):
                yield f"{cut:,} of them were cut. To read more of each, raise `max_length` or `max_windows`."
            for name, score, count in zip(names, f1, truth.sum(0), strict=True):
                scores[name] = f" (F1 {score:.3f} on {counted(count, 'row')})" if count else " (no validation row)"
        yield from self.stand_in_lines()
        for name, concepts in main_concepts(self.model).items():
            yield f"\n{printable(name)}{scores[name]}"
            yield from (f"  {weight:+6.2f}  {printable(concept)}" for concept, weight in concepts.items())

    def stand_in_lines(self) -> list[str]:
        return [printable(note)] if (note := stand_in_note(self.model.config)) else []

    def _labeled(self, data: Dataset, column: str, label_column: str) -> Rows:
        labels = torch.tensor(self.class_labels(data, label_column))
        return self.rows_class(self.model, data, column, labels, self.read_data(data, column))

    def audit(self, report: Audit, data: Dataset, train_data: Dataset | None, settings: AuditSettings) -> None:
        test = self._labeled(data, settings.column, settings.label_column)
        self.measure_reasons(report, test, settings.scorer)
        measure_decisions(report, test)
        if train_data is None:
            report.skip("It is fitted on training rows, and none were given.", *CONTROLS)
        else:
            train = self._labeled(train_data, settings.column, settings.label_column)
            measure_controls(report, test, train, self.random_concept_logits(test, train, settings))
            measure_recovery(report, test, train, self.read_again)
        self.measure_truth(report, test, settings)
        measure_concepts(report, test, self.active_above)
        report.overview = self._overview(TOP_EXAMPLES, test.reading.concepts, self.shown(data, settings.column))

    def measure_reasons(self, report: Audit, rows: Rows, scorer: Any) -> None:
        measure_naming(report, rows)

    @property
    def active_above(self) -> float:
        return 0.5

    def measure_truth(self, report: Audit, rows: Rows, settings: AuditSettings) -> None:
        measure_text_truth(report, rows, settings)

    def random_concept_logits(self, test: Rows, train: Rows, settings: AuditSettings) -> Tensor:
        return random_direction_logits(test, train, settings.seed)

    def read_again(self, bottleneck: Any, reading: Reading) -> Tensor:
        """The concepts that another `bottleneck` finds in the same inputs."""
        return bottleneck.activate(reading.concept_logits)

    def refit(self, data: Dataset, eval_data: Dataset | None, columns: tuple[str, str], **settings: Any) -> None:
        config, self.batch_size = self.model.config, settings.pop("batch_size")
        given = {name: value for name, value in settings.items() if value is not None}
        fit: dict[str, Any] = {"penalty": DEFAULT_PENALTY} | (config.head_fit or {}) | given
        penalty, limit, weights = fit["penalty"], fit.get("concepts_per_class"), fit.get("class_weights")
        if not 0 <= penalty < math.inf:
            raise ValueError(f"`penalty` must be a finite number that is not negative, got {penalty}.")
        if limit is not None and limit < 1:
            raise ValueError(f"`concepts_per_class` must be at least 1, got {limit}.")

        def prepare(data: Dataset) -> Dataset:
            return with_array(self.encode(data, columns[0]), "labels", self.class_labels(data, columns[1]))

        rows = with_loss_weights(prepare(data), config, weights)
        validation = None if eval_data is None else prepare(eval_data)
        self.fit_head(rows, penalty, limit)
        self.fit_thresholds(validation or rows)
        self.fit_margin(rows, validation)
        self.remember_fit(penalty, limit, weights)

    def fit_head(self, rows: Dataset, penalty: float, limit: int | None) -> None:
        config = self.model.config
        require_all(members := class_members(rows, config), config.class_names, "class")
        rows = covering_sample(rows, members, MOST_HEAD_ROWS)
        weights = column_tensor(rows, "loss_weights") if "loss_weights" in rows.column_names else None
        concepts, signs = self.concepts_to_fit(reading := self.read(rows)), None
        if reading.plain_logits is not None:  # then the head need not be right everywhere, and can keep to plain sense
            signs = plain_signs(concepts, class_members(rows, config), rivals=not config.multi_label)
        labels = column_tensor(rows, "labels")
        fit_sparse_head(self.model.bottleneck.head, concepts, labels, weights, penalty, limit, signs)

    def concepts_to_fit(self, reading: Reading) -> Tensor:
        return reading.concepts

    @torch.no_grad()
    def fit_thresholds(self, rows: Dataset) -> None:
        if (bottleneck := self.model.bottleneck).thresholds is not None:
            rows = covering_sample(rows, class_members(rows, self.model.config), MOST_HEAD_ROWS)
            reading = self.read(rows)
            logits = bottleneck.head(reading.concepts) if reading.plain_logits is None else reading.plain_logits
            bottleneck.thresholds.copy_(best_thresholds(logits.sigmoid().cpu(), column_tensor(rows, "labels")).float())

    @torch.no_grad()
    def fit_margin(self, rows: Dataset, validation: Dataset | None) -> None:
        if hasattr(bottleneck := self.model.bottleneck, "margin"):
            parts = [sample_rows(validation or rows, MOST_MARGIN_ROWS)]
            if validation and len(validation) < FEWEST_MARGIN_ROWS:
                parts.append(sample_rows(rows, FEWEST_MARGIN_ROWS - len(validation)))
            reading = Reading.joined(map(self.read, parts))
            logits, plain_logits = bottleneck.head(reading.concepts), reading.plain_logits
            assert plain_logits is not None
            leads = bottleneck.leads(reading.concepts, logits)
            bottleneck.margin.fill_(lowest_margin(leads, logits, plain_logits, bottleneck.thresholds))

    def remember_fit(self, penalty: float, limit: int | None, weights: ClassWeights) -> None:
        weights = (
            {name: float(weight) for name, weight in weights.items()} if isinstance(weights, Mapping) else weights
        )
        self.model.config.head_fit = {"penalty": penalty, "concepts_per_class": limit, "class_weights": weights}
