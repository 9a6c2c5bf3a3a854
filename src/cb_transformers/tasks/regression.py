"""The text classifier's twin that predicts a number, as a sum of contributions in that number's own unit."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from numpy.typing import NDArray

from ..data.columns import require_dataset
from ..data.labeled import label_column, taught_data
from ..data.loading import read_data
from ..data.numbers import numbered_data, read_numbers
from ..data.rows import column_tensor, sample_rows
from ..data.sources import Source, source_name
from ..data.table import Table, TableFormat, refuse_options
from ..fitting.linear_head import fit_linear_head
from ..fitting.margin import lowest_number_margin
from ..labeling.rounds import Mask
from ..reports.audit import TOP_EXAMPLES, Audit, AuditSettings, resampled
from ..reports.audit_classifier import Rows, measure_concepts
from ..reports.audit_truth import measure_text_truth
from ..reports.overview import main_concepts
from ..text import counted, printable
from .base import NONE_HELD_OUT
from .classification import MOST_HEAD_ROWS, MOST_MARGIN_ROWS
from .options import TrainOptions
from .text_classification import TextClassificationTask, TextClassifierRecipe
from .text_setup import TextClassifierSetup

LISTED_CONCEPTS = 20


class RegressionSetup(TextClassifierSetup):
    own_options = tuple(name for name in TextClassifierSetup.own_options if name != "balance")
    reason = "the task is to predict a number from a text"

    @classmethod
    def read(cls, source: Source, options: TrainOptions) -> Table | Dataset:
        refuse_options(options.given("recipe", "label_separator"), cls.reason)
        return _texts_only(source, options, options.splits(["train"]), labeled=options.teacher is None)

    def parse(self, stored: Any) -> Dataset:
        rows, options = super().parse(stored), self.options
        if options.teacher is None:
            self.target = stored.header[label_column(stored, options, stored.text_columns(options.text_columns))]
        else:
            self.target = self.teacher().classes[0]
        return rows

    def check_labels(self, rows: Dataset) -> None:
        if np.ptp(values := read_numbers(rows, "label")) == 0:
            raise ValueError(f"Every row has the number {values[0]:g}, so there is nothing to predict.")

    def table_rows(self, table: Table, classes: Sequence[str] | None = None) -> Dataset:
        if self.options.teacher is None:
            return numbered_data(table, self.options, self.listed_names)
        if not (teacher := self.teacher()).gives_numbers or len(teacher.classes) > 1:
            raise ValueError(f"The teacher gives {teacher.classes}, and not one number. Leave out `task='regress'`.")
        return taught_data(table, self.options, lambda texts: teacher.logits(texts)[:, 0].tolist(), self.listed_names)

    def read_validation(self, source: Source, splits: Sequence[str]) -> Dataset:
        return self.table_rows(_texts_only(source, self.options, splits, labeled=self.options.teacher is None))

    @cached_property
    def classes(self) -> list[str]:
        return [self.target]

    def groups(self, rows: Dataset) -> tuple[list[str], Mask]:
        values = read_numbers(rows, "label")
        is_high = values > (middle := np.median(values))
        is_high = values >= middle if abs((values >= middle).mean() - 0.5) < abs(is_high.mean() - 0.5) else is_high
        return ["low", "high"], np.column_stack([~is_high, is_high])

    def config_fields(self) -> dict[str, Any]:
        return {"labels": self.classes, "problem_type": "regression"}


def _texts_only(source: Source, form: TableFormat, splits: Sequence[str], labeled: bool = True) -> Table:
    if not isinstance(table := read_data(source, form, splits, labeled=labeled), Table):
        raise ValueError(f"A number is predicted from texts alone, and {source_name(source)} holds images.")
    return table


class RegressionRecipe(TextClassifierRecipe):
    own_arguments = tuple(name for name in TextClassifierRecipe.own_arguments if name != "class_weights")

    def _metrics(self, prediction: Any) -> dict[str, float]:
        return errors(np.asarray(prediction.predictions)[:, 0], np.asarray(prediction.label_ids))

    def term_counts(self, batch: dict[str, Any]) -> dict[str, torch.Tensor]:
        known = {"task": batch["labels"].isfinite().sum()} if "labels" in batch else {}
        return super().term_counts(batch) | known

    def check_fit_rows(self, rows: Dataset) -> None:
        """There is no class that they could lack."""

    def before_step(self, rows: Dataset, step: int, total_steps: int) -> None:
        if step == 0 and not self.model.bottleneck.fitted:
            values = column_tensor(rows, "labels").double()
            self.model.bottleneck.fit_scale(values[~values.isnan()])
        super().before_step(rows, step, total_steps)


def errors(predicted: NDArray[Any], truth: NDArray[Any]) -> dict[str, float]:
    gaps = predicted.astype(float) - truth
    return {"mean_absolute_error": float(abs(gaps).mean()), "root_mean_squared_error": math.sqrt((gaps**2).mean())}


class NumberRows(Rows):
    @cached_property
    def groups(self) -> NDArray[np.int64]:
        """In place of a class, the fifth of the rows by their number."""
        return np.searchsorted(np.quantile(values := self.labels.numpy(), [0.2, 0.4, 0.6, 0.8]), values)


class RegressionTask(TextClassificationTask):
    name = "regress"
    description = "a model that predicts a number"
    setup_class = RegressionSetup
    recipes = {"default": RegressionRecipe}
    rows_class = NumberRows

    @classmethod
    def serves(cls, config: Any) -> bool:
        return super().serves(config) and config.is_regression

    def class_labels(self, data: Dataset, column: str) -> Any:
        require_dataset(data)
        is_prepared = column not in data.column_names and {"labels", self.encoded_name} <= set(data.column_names)
        return read_numbers(data, "labels" if is_prepared else column)

    def load_rows(self, source: Source, form: TableFormat, splits: Sequence[str], attribute_labels: Any) -> Dataset:
        self.refuse({"attribute_labels": attribute_labels})
        config, form = self.model.config, self._with_trained_columns(form)
        if form.label_column is None and config.teacher is None:
            form.label_column = config.class_names[0]
        return numbered_data(_texts_only(source, form, splits), form, config.concept_names)

    def refit(self, data: Dataset, eval_data: Dataset | None, columns: tuple[str, str], **settings: Any) -> None:
        self.refuse({"class_weights": settings["class_weights"]})
        super().refit(data, eval_data, columns, **settings)

    def fit_head(self, rows: Dataset, penalty: float, limit: int | None) -> None:
        rows = sample_rows(rows, MOST_HEAD_ROWS)
        concepts, targets = self.read(rows).concepts, column_tensor(rows, "labels")
        fit_linear_head(self.model.bottleneck.head, concepts, targets, penalty, limit)

    @torch.no_grad()
    def fit_margin(self, rows: Dataset, validation: Dataset | None) -> None:
        rows = sample_rows(validation or rows, MOST_MARGIN_ROWS)
        bottleneck, reading = self.model.bottleneck, self.read(rows)
        assert reading.plain_logits is not None
        leads = bottleneck.leads(reading.concepts, values := bottleneck.head(reading.concepts))
        plain, truth = reading.plain_logits[:, 0], column_tensor(rows, "labels").to(values)
        bottleneck.margin.fill_(lowest_number_margin(leads, values[:, 0], plain, truth))

    def summary(self, validation: Dataset | None, seed: int) -> Iterator[str]:
        if validation is None:
            yield NONE_HELD_OUT
        else:
            self._measure_error(report := Audit(len(validation)), self._labeled(validation, "text", "label"))
            yield f"On {counted(len(validation), 'validation row')}:"
            yield from (each.sentence for each in report.figures.values())
        yield from self.stand_in_lines()
        [(name, concepts)] = main_concepts(self.model, LISTED_CONCEPTS).items()
        yield f"\n{printable(name)}: {self.model.bottleneck.head.bias.item():.4g}, plus for each concept found:"
        yield from (f"  {weight:+9.4g}  {printable(concept)}" for concept, weight in concepts.items())

    def _measure_error(self, report: Audit, rows: Rows) -> None:
        truth = rows.labels.double().numpy()
        gaps, guessed = abs(rows.logits()[:, 0].double().numpy() - truth), abs(truth - np.median(truth)).mean()
        error = resampled(np.mean, gaps, bounds=(0, math.inf))
        sentence = f"It is off by {error[0]:.4g} on average, where one number for all rows is off by {guessed:.4g}."
        report.add("mean_absolute_error", error, sentence)
        error = resampled(lambda each: math.sqrt(np.mean(each**2)), gaps, bounds=(0, math.inf))
        report.add("root_mean_squared_error", error, f"The root of its mean squared error is {error[0]:.4g}.")

    def audit(self, report: Audit, data: Dataset, train_data: Dataset | None, settings: AuditSettings) -> None:
        self.refuse({"train_data": train_data})
        test = self._labeled(data, settings.column, settings.label_column)
        self.measure_reasons(report, test, settings.scorer)
        self._measure_error(report, test)
        measure_text_truth(report, test, settings, correctable=None)
        measure_concepts(report, test, self.active_above)
        report.overview = self._overview(TOP_EXAMPLES, test.reading.concepts, self.shown(data, settings.column))
