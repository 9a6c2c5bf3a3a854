"""The steps of `train` and `concepts` that are particular to texts."""

from dataclasses import dataclass
from typing import Any

import torch
from datasets import Dataset
from transformers import set_seed

import cb_transformers as cbt

from ..concepts.scorers import automatic_concept_scorer
from .models import choose_scorer, choose_writer, default_max_length

DEFAULT_BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass
class TextFlags:
    """Each is None unless it was given."""

    writer: str | None = None
    scorer: str | None = None
    endpoint: str | None = None
    budget: int | None = None
    learning_rate: float | None = None
    max_length: int | None = None
    max_windows: int | None = None


def text_trainer(
    rows: Dataset,
    concepts: cbt.ConceptSet | None,
    backbone: str | None,
    flags: TextFlags,
    args: cbt.CBTrainingArguments,
    validation: Dataset | None,
    *,
    device: torch.device,
    per_class: int | None,
    **config: Any,
) -> tuple[cbt.CBTrainer, cbt.ConceptSet]:
    """Propose the concepts unless they are given, score them, and build the trainer."""
    if concepts is not None and flags.scorer != "chat" and (flags.writer or flags.endpoint):
        raise ValueError("--writer and --endpoint do not apply to given concepts, unless you pass --scorer chat.")
    chat = choose_writer(flags.writer, flags.endpoint, device)
    backbone, windows = backbone or DEFAULT_BACKBONE, flags.max_windows or 1
    args.learning_rate, args.max_length = flags.learning_rate, flags.max_length or default_max_length(backbone)

    def build(concepts: cbt.ConceptSet, rows: Dataset | None) -> cbt.CBTrainer:
        set_seed(args.seed)
        model = cbt.CBLLMForSequenceClassification.from_backbone(backbone, concepts, max_windows=windows, **config)
        return cbt.CBTrainer(model, args, train_dataset=rows, eval_dataset=validation)

    # A trainer without rows refuses a backbone, a length or a folder that cannot work, before the slow steps.
    length = build(concepts or cbt.ConceptSet(config["labels"]), None).recipe.max_length  # type: ignore[attr-defined]
    judge = choose_scorer(flags.scorer, chat, device, length, windows)
    if concepts is None:
        concepts = cbt.propose_concepts(rows, writer=chat, scorer=judge, concepts_per_class=per_class, seed=args.seed)
    if config["recipe"] == "published" and flags.scorer is None:
        judge = automatic_concept_scorer(device)
    rows = cbt.score_concepts(rows, concepts, scorer=judge, budget=flags.budget, seed=args.seed)
    del chat, judge  # their memory is better spent on training
    return build(concepts, rows), concepts
