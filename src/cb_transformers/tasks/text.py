"""What the two text models share: a tokenizer, a backbone that trains, and concepts that a scorer labels."""

import math
import os
from collections.abc import Iterator
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor, nn

from ..data.batches import Batches, Collator
from ..data.rows import sample_rows
from ..data.table import refuse_options
from ..data.tokens import DEFAULT_MAX_LENGTH, choose_max_length
from ..labeling.chat import DEFAULT_WRITER, Chat, ChatModel
from ..labeling.endpoint import ChatEndpoint
from ..labeling.languages import Models
from ..labeling.scorers import ChatScorer, CosineScorer, EntailmentScorer, Scorer, as_scorer
from ..pretrained.sharing import ConceptModel
from .arguments import CBTrainingArguments
from .base import Recipe
from .options import TrainOptions

TEXT_OPTIONS = ("writer", "scorer", "endpoint", "budget", "learning_rate", "max_length")
TEXT_ARGUMENTS = ("learning_rate", "text_column", "max_length")

HIGHEST_RATE, LOWEST_RATE = 1e-4, 1e-5
PEFT_FACTOR = 10


def choose_writer(options: TrainOptions, device: torch.device) -> Chat:
    if options.concepts is not None and options.scorer != "chat":
        refuse_options(options.given("writer", "endpoint"), "the concepts are given, and `scorer` is not 'chat'")
    return given_writer(options, device) or ChatModel(DEFAULT_WRITER, device=device)


def given_writer(options: TrainOptions, device: torch.device) -> Chat | None:
    if options.endpoint is None:
        is_name = isinstance(options.writer, str | os.PathLike)
        return ChatModel(options.writer, device=device) if is_name else options.writer
    if not isinstance(options.writer, str):
        raise ValueError("`endpoint` needs `writer`, the name of the model there.")
    return ChatEndpoint(options.endpoint, options.writer)


def choose_scorer(
    options: TrainOptions,
    device: torch.device,
    models: Models,
    strong: bool = False,
    max_length: int = DEFAULT_MAX_LENGTH,
    writer: Chat | None = None,
) -> Scorer:
    """An entailment scorer reads as much of a text as the classifier will."""
    name, writer = options.scorer, writer or choose_writer(options, device)
    if name == "chat":
        if options.writer in (None, DEFAULT_WRITER):
            raise ValueError("The default writer is too small to score concepts. Name a larger one as `writer`.")
        return ChatScorer(writer, models.embedder)
    if not isinstance(name, str | os.PathLike | None):
        return as_scorer(name, models)
    embedder = CosineScorer(models.embedder, device=device)
    if name == "cosine":
        return embedder
    if name in (None, "entailment"):
        name = models.scorer if strong else models.quick_scorer
    windows = options.max_windows or 1
    return EntailmentScorer(name, max_length=max_length, max_windows=windows, shortlister=embedder, device=device)


def default_learning_rate(model: ConceptModel, uses_peft: bool, small: float, power: float) -> float:
    """The highest up to `small` weights, and from there falling with their number to the `power`."""
    layers = (module for module in model.base_model.backbone.modules() if not isinstance(module, nn.Embedding))
    # A 4-bit weight is packed, and keeps its true shape aside.
    weights = (getattr(each, "quant_state", each) for layer in layers for each in layer.parameters(recurse=False))
    size = sum(math.prod(weight.shape) for weight in weights)
    rate = max(LOWEST_RATE, HIGHEST_RATE * min(1, small / size) ** power)
    return float(f"{rate * (PEFT_FACTOR if uses_peft else 1):.0e}")


class TextRecipe(Recipe):
    collator: Collator
    token_labels = False
    # The arguments of `default_learning_rate`.
    learning_rate_curve: tuple[float, float]

    def __init__(self, task: Any, args: CBTrainingArguments) -> None:
        super().__init__(task, args)
        model = self.model
        model.set_processing_class(task.tokenizer)
        self.tokenizer = task.given_processor = model.processing_class
        self.max_length = choose_max_length(model, self.tokenizer, args.max_length)
        self.collator = Collator(self.tokenizer.pad_token_id, self.token_labels)
        self._pad_token_id = getattr(model.config.text_config, "pad_token_id", None)

    @classmethod
    def schedule(cls, model: Any, rows: int, args: CBTrainingArguments, uses_peft: bool) -> dict[str, Any]:
        return {"learning_rate": default_learning_rate(model, uses_peft, *cls.learning_rate_curve)}

    def begin(self) -> None:
        super().begin()
        config = self.model.config
        config.max_seq_length = self.max_length
        # The Trainer has just copied the tokenizer's, which on reload would renumber RoBERTa's positions, and make
        # GPT-2 warn that every start token is padding. Our models go by the attention mask.
        config.text_config.pad_token_id = self._pad_token_id

    def _batches(self, rows: Dataset, limit: int, progress: str) -> Iterator[dict[str, Tensor]]:
        batches = Batches(sample_rows(rows, limit), self.collator, most_rows=self.args.train_batch_size)
        return batches.on(self.model.device, None if self.args.disable_tqdm else progress)
