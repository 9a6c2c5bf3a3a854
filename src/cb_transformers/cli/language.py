"""The steps of `train --task generate`."""

from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import PreTrainedModel, set_seed

import cb_transformers as cbt

from ..concepts.scoring import scored_texts
from ..data.chats import chat_columns
from ..data.columns import fold, label_names, read_column
from ..data.holdout import hold_out
from ..data.language_tables import language_data
from ..data.readers import read_table
from ..data.table import TableFormat
from ..training.schedule import language_schedule
from .models import choose_scorer, choose_writer, default_max_length
from .output import note, printable
from .texts import TextFlags

DEFAULT_BACKBONE = "HuggingFaceTB/SmolLM2-135M"
DEFAULT_CHAT_BACKBONE = "HuggingFaceTB/SmolLM2-135M-Instruct"
LORA_RANK = 16
SHOWN_CONCEPTS, SHOWN_TOKENS = 20, 24


def read_language_rows(
    source: str,
    form: TableFormat,
    split: str | None,
    eval_source: str | None,
    eval_split: str | None,
    concepts: cbt.ConceptSet | None,
    seed: int,
) -> tuple[Dataset, Dataset | None, cbt.ConceptSet]:
    """The training rows, the validation rows, and the concepts: those given, or else the labels."""
    needs = form.needs(labelled=concepts is None or form.label_column is not None)
    table = read_table(source, form, needs, [split or "train"])
    rows = language_data(table, form, concepts=concepts.names if concepts else None)
    concepts, labelled = concepts or cbt.ConceptSet(label_names(rows, "label")), "label" in rows.column_names
    if eval_source is None and eval_split is None:
        return *hold_out(rows, seed, list(map(fold, scored_texts(rows, "text")))), concepts
    table = read_table(eval_source or source, form, needs, [eval_split] if eval_split else ["validation", "test"])
    return rows, language_data(table, form, concepts=concepts.names, labels_are_complete=labelled), concepts


def language_trainer(
    rows: Dataset,
    concepts: cbt.ConceptSet,
    backbone: str | None,
    flags: TextFlags,
    validation: Dataset | None,
    *,
    device: torch.device,
    epochs: int | None,
    recipe: str,
    **arguments: Any,
) -> cbt.CBTrainer:
    """Score the concepts unless the labels name them, and build the trainer."""
    backbone = backbone or (DEFAULT_CHAT_BACKBONE if chat_columns(rows.column_names) else DEFAULT_BACKBONE)
    labelled = "label" in rows.column_names
    exclusive = labelled and len(concepts) > 1 and all(len(each) == 1 for each in read_column(rows, "label"))
    note(f"Training on {len(rows):,} rows. Each has {'one' if exclusive else 'any'} of {len(concepts)} concepts.")
    args = cbt.CBTrainingArguments(
        **language_schedule(len(rows), device, epochs),
        learning_rate=flags.learning_rate,
        max_length=flags.max_length or default_max_length(backbone),
        **arguments,
    )
    set_seed(args.seed)
    model = cbt.CBLLMForCausalLM.from_backbone(backbone, concepts, exclusive=exclusive, recipe=recipe)
    if not labelled:
        cbt.CBTrainer(model, args, eval_dataset=rows.select([0]))  # refuses what cannot work, before the slow step
        if flags.scorer != "chat" and (flags.writer or flags.endpoint):
            raise ValueError("--writer and --endpoint do not apply to given concepts, unless you pass --scorer chat.")
        chat = choose_writer(flags.writer, flags.endpoint, device)
        scorer = choose_scorer(flags.scorer, chat, device)
        rows = cbt.score_concepts(rows, concepts, scorer=scorer, budget=flags.budget, seed=args.seed)
        if validation is not None:
            budget = max(len(concepts), (flags.budget or 8000) // 4)
            validation = cbt.score_concepts(validation, concepts, scorer=scorer, budget=budget, seed=args.seed)
    lora = LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK)
    return cbt.CBTrainer(model, args, train_dataset=rows, eval_dataset=validation, peft_config=lora)


def print_language_summary(model: PreTrainedModel, seed: int) -> None:
    if measured := model.current_figures():
        print(f"Perplexity {measured['figures']['perplexity']['value']:.1f} on the validation rows.")
    else:
        print("There were too few rows to hold any out, so there are no scores.")
    set_seed(seed)
    prompt = "Tell me something." if model.config.trained_on_chats else ""
    for name, strength in zip(model.config.concept_names[:SHOWN_CONCEPTS], model.bottleneck.strength, strict=False):
        steps = cbt.stream(model, prompt, intervene=name, do_sample=True, max_new_tokens=SHOWN_TOKENS)
        print(f"\n{printable(name)} (strength {strength:g})\n  {printable(''.join(s.text for s in steps).strip())}")
