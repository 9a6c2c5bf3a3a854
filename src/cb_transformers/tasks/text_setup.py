"""From a table of texts to an untrained text classifier: its labels, its language, its concepts and their labels."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from datasets import Dataset
from transformers import EvalPrediction
from transformers.utils import logging

from ..concepts import ConceptSet
from ..data.clause_labels import clause_names
from ..data.columns import label_names, read_classes, read_texts
from ..data.corrections import answers_for
from ..data.labeled import taught_data
from ..data.loading import read_data
from ..data.rows import column_tensor
from ..data.sources import Source
from ..data.table import Table, refuse_options
from ..data.tokens import DEFAULT_MAX_LENGTH, choose_max_length, choose_tokenizer
from ..labeling.clause_scoring import default_budget, score_clauses
from ..labeling.languages import ENGLISH, MULTILINGUAL, Models, foreign_languages, models_for
from ..labeling.proposing import find_concepts
from ..labeling.rounds import Mask
from ..labeling.scorers import ChatScorer, Scorer, automatic_concept_scorer
from ..labeling.scoring import score_concepts
from ..labeling.teacher import Teacher
from ..pretrained import CBLLMForSequenceClassification
from .base import FirstList
from .classification import classifier_epochs
from .correcting import correct
from .duration import training_seconds
from .options import TrainOptions
from .starting import CorrectableSetup, former_columns, with_concepts
from .text import TEXT_OPTIONS, choose_scorer, choose_writer

logger = logging.get_logger(f"transformers.{__name__}")


class TextClassifierSetup(CorrectableSetup):
    own_options = (
        *(*CorrectableSetup.own_options, *TEXT_OPTIONS),
        *("concepts_per_class", "rounds", "max_windows", "named_only", "teacher"),
    )
    input_name = "text"
    max_length = DEFAULT_MAX_LENGTH

    @classmethod
    def read(cls, source: Source, options: TrainOptions) -> Table | Dataset:
        if options.teacher is None:
            return super().read(source, options)
        refuse_options(options.given("label_column", "label_separator"), "the teacher gives the labels")
        return read_data(source, options, options.splits(["train"]), seed=options.seed, labeled=False)

    def can_start_from(self, config: Any) -> bool:
        return getattr(config, "reads_tokens", False)

    def held_out_keys(self, validation: Dataset) -> list[str]:
        return read_texts(validation, "text")

    def parse(self, stored: Any) -> Dataset:
        if self.start and not self.options.text_columns:
            self.options.text_column = self.start.config.text_columns
        self.check_labels(rows := super().parse(stored))
        return rows

    def check_labels(self, rows: Dataset) -> None:
        if self.options.teacher is not None and len(found := label_names(rows, "label")) < 2:
            raise ValueError(f"The teacher answers {found} to every text. Add texts of its other classes.")

    def table_rows(self, table: Table, classes: Sequence[str] | None = None) -> Dataset:
        classes = classes or (self.start and self.start.config.class_names)
        if self.options.teacher is None:
            return super().table_rows(table, classes)
        if (teacher := self.teacher()).gives_numbers:
            raise ValueError("The teacher gives a number, and no class. Pass `task='regress'`.")
        rows = taught_data(table, self.options, teacher.labels, self.listed_names)
        return rows if classes is None else rows.filter(set(classes).issuperset, input_columns="label")

    def read_validation(self, source: Source, splits: Sequence[str]) -> Dataset:
        if self.options.teacher is None:
            return super().read_validation(source, splits)
        return self.table_rows(read_data(source, self.options, splits, labeled=False), self.classes)

    def teacher(self) -> Teacher:
        assert self.options.teacher is not None
        return Teacher(self.options.teacher, self.device)

    @cached_property
    def classes(self) -> list[str]:
        if self.start:
            return self.start.config.class_names
        found = label_names(self.rows, "label")
        if self.options.teacher is None:
            return found
        if unused := [name for name in self.teacher().classes if name not in found]:
            logger.warning(f"The teacher gives no text the classes {unused}, so the stand-in will not have them.")
        return [name for name in self.teacher().classes if name in found]

    @cached_property
    def models(self) -> Models:
        """The scorer also has to read any concepts that the user wrote."""
        return models_for(read_texts(self.rows, "text"), self.listed.descriptions if self.listed else ())

    @cached_property
    def languages(self) -> list[str]:
        return foreign_languages(read_texts(self.rows, "text"))

    @property
    def backbone(self) -> Any:
        """A stand-in agrees best with its teacher if it starts from that one's weights."""
        return self.options.backbone or self.options.teacher or (MULTILINGUAL if self.languages else ENGLISH).embedder

    def check(self, rows: Dataset) -> None:
        scorer = self.scorer()
        if self.corrections and self.listed:
            answers_for(self.corrections, self.listed.names)
        if self.languages and not self.start:
            backbone = getattr(self.backbone, "name_or_path", self.backbone)
            logger.info(
                f"The texts are in {', '.join(self.languages)}. The backbone is {backbone}, and the scorer "
                f"{getattr(scorer, 'model_name', scorer.description)}."
            )
        model = self.start or self.build(self.listed or ConceptSet(self.classes))
        self.max_length = choose_max_length(model, choose_tokenizer(model, None), self.options.max_length)

    def scorer(self, strong: bool = True) -> Scorer:
        """A new one for each step, so that none holds memory during training."""
        length = DEFAULT_MAX_LENGTH if strong else self.max_length
        return choose_scorer(self.options, self.device, self.models, strong, length)

    def groups(self, rows: Dataset) -> tuple[list[str], Mask]:
        """What the concepts are to tell apart, and which rows are in which."""
        return read_classes(rows, "label")

    def propose(self, rows: Dataset, on_first_list: FirstList | None = None) -> ConceptSet:
        options, scorer, texts = self.options, self.scorer(), read_texts(rows, "text")
        writer = (
            scorer.chat
            if isinstance(scorer, ChatScorer) and options.scorer == "chat"
            else choose_writer(options, self.device)
        )

        if self.languages and options.writer is None:
            logger.warning(
                "The default writer knows little but English, so most concepts will be short sentences from your "
                "texts, and some English topics. A multilingual `writer` gives a better list."
            )

        def report(concepts: ConceptSet, searching: float, per_pair: float) -> None:
            if on_first_list is not None:
                epochs = options.epochs or classifier_epochs(len(rows))
                training = training_seconds(self.build(concepts), texts, self.max_length, epochs, self.device)
                labeling = per_pair * (options.budget or default_budget(len(concepts)))
                on_first_list(concepts, searching + labeling + training)

        classes, members = self.groups(rows)
        settings = options.given("concepts_per_class", "rounds", "budget", "seed")
        concepts = find_concepts(texts, members, classes, writer, scorer, on_first_list=report, **settings)
        answers_for(self.corrections, concepts.names)  # refuses those of another list before the slow steps
        return concepts

    def trained_already(self, concepts: ConceptSet) -> CBLLMForSequenceClassification | None:
        """Unless a concept is new or reworded, or was added and never trained."""
        if not self.start:
            return None
        columns, is_trained = former_columns(self.start, concepts), self.start.bottleneck.reader.weight.any(1)
        return self.build(concepts) if all(each is not None and is_trained[each] for each in columns) else None

    def label(self, rows: Dataset, validation: Dataset | None, concepts: ConceptSet) -> tuple[Dataset, Dataset | None]:
        options, settings = self.options, self.options.given("budget", "seed")
        if options.recipe == "published":
            scorer = automatic_concept_scorer(self.device) if options.scorer is None else self.scorer(strong=False)
            return score_concepts(rows, concepts, scorer=scorer, **settings), validation
        if set(concepts.names) <= set(clause_names(rows)):
            return rows, validation
        return score_clauses(rows, concepts, scorer=self.scorer(), **settings), validation

    def build(self, concepts: ConceptSet) -> CBLLMForSequenceClassification:
        fields = self.options.given("max_windows", "named_only") | {"held_out": self.held_out}
        if self.start:
            self.start.config.update(fields)
            return with_concepts(self.start, concepts, {"reader.weight": 0, "reader.bias": 0})
        fields |= self.config_fields()
        fields["text_columns"] = self.text_columns
        if self.options.teacher is not None:
            fields["teacher"] = self.teacher().public_name
        return CBLLMForSequenceClassification.from_backbone(self.backbone, concepts, **fields)

    def revise(self, recipe: Any, rows: Dataset, validation: Dataset | None) -> list[str]:
        texts = [*read_texts(rows, "text"), *(read_texts(validation, "text") if validation else ())]
        recipe.task.states.keep()
        answers = answers_for(self.corrections, recipe.model.config.concept_names, texts)
        lines = correct(recipe.task, answers, rows, self.groups(rows)) if answers.texts else []
        prepared = validation and recipe.prepare(validation)
        recipe.fit_decisions(recipe.weighted(rows), prepared)
        if prepared:  # for the card
            logits = recipe.task.read(prepared).decided(recipe.model.bottleneck)[0].cpu().numpy()
            prediction = EvalPrediction(logits, column_tensor(prepared, "labels").numpy())
            recipe.record(recipe.compute_metrics(prediction), len(prepared))
        return lines
