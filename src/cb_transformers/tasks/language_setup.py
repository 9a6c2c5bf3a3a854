"""From a user's texts or chats to an untrained language model."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from transformers.utils import logging

from ..concepts import ConceptSet
from ..data.chats import chat_columns
from ..data.columns import label_names, read_column
from ..data.labeled import language_data
from ..data.language_rows import language_rows
from ..data.sources import Source, read_table
from ..data.table import Table, refuse_options
from ..data.tokens import choose_max_length, choose_tokenizer
from ..labeling.languages import ENGLISH, models_for
from ..labeling.scoring import DEFAULT_BUDGET, score_concepts, scored_texts
from ..pretrained import CBLLMForCausalLM
from .base import FirstList, Setup
from .options import TrainOptions
from .text import TEXT_OPTIONS, choose_scorer

logger = logging.get_logger(f"transformers.{__name__}")


DEFAULT_LANGUAGE_BACKBONE = "HuggingFaceTB/SmolLM2-135M"
DEFAULT_CHAT_BACKBONE = "HuggingFaceTB/SmolLM2-135M-Instruct"


class LanguageSetup(Setup):
    own_options: tuple[str, ...] = TEXT_OPTIONS
    reason = "the task is to generate"
    peft_config = LoraConfig(r=16, lora_alpha=32)

    @classmethod
    def read(cls, source: Source, options: TrainOptions, splits: Sequence[str] = ()) -> Table:
        needs = options.needs(labeled=options.concepts is None or options.label_column is not None)
        return read_table(source, options, needs, splits or options.splits(["train"]))

    def parse(self, stored: Any) -> Dataset:
        rows = language_data(stored, self.options, concepts=self.listed.names if self.listed else None)
        self.is_labeled = "label" in rows.column_names
        if self.is_labeled:
            refuse_options(
                self.options.given("writer", "scorer", "endpoint", "budget"), "the labels name the concepts"
            )
        return rows

    def read_validation(self, source: Source, splits: Sequence[str]) -> Dataset:
        table, concepts = self.read(source, self.options, splits), self.listed or self.propose(self.rows)
        return language_data(table, self.options, concepts=concepts.names, labels_are_complete=self.is_labeled)

    def check(self, rows: Dataset) -> None:
        if not self.is_labeled:
            choose_scorer(self.options, self.device, ENGLISH)
            tokenizer = choose_tokenizer(model := self.build(self.listed or self.propose(rows)), None)
            length = choose_max_length(model, tokenizer, self.options.max_length)
            language_rows(rows.select([0]), tokenizer, "text", length, split=True)

    def propose(self, rows: Dataset, on_first_list: FirstList | None = None) -> ConceptSet:
        return ConceptSet(label_names(self.rows, "label"))

    def label(self, rows: Dataset, validation: Dataset | None, concepts: ConceptSet) -> tuple[Dataset, Dataset | None]:
        logger.info(f"Each row has {'one' if self._is_exclusive(concepts) else 'any'} of {len(concepts)} concepts.")
        if self.is_labeled:
            return rows, validation
        options, models = self.options, models_for(scored_texts(rows, "text"), concepts.descriptions)
        scorer = choose_scorer(options, self.device, models)
        score = partial(score_concepts, concepts=concepts, scorer=scorer, seed=options.seed)
        if validation is not None:
            validation = score(validation, budget=max(len(concepts), (options.budget or DEFAULT_BUDGET) // 4))
        return score(rows, budget=options.budget), validation

    def _is_exclusive(self, concepts: ConceptSet) -> bool:
        return (
            self.is_labeled and len(concepts) > 1 and all(len(each) == 1 for each in read_column(self.rows, "label"))
        )

    @property
    def default_backbone(self) -> str:
        return DEFAULT_CHAT_BACKBONE if chat_columns(self.rows.column_names) else DEFAULT_LANGUAGE_BACKBONE

    def build(self, concepts: ConceptSet) -> CBLLMForCausalLM:
        fields: dict[str, Any] = {"exclusive": self._is_exclusive(concepts), "recipe": self.options.recipe}
        return CBLLMForCausalLM.from_backbone(self.options.backbone or self.default_backbone, concepts, **fields)
