"""Plain fine-tuning with the stock classes, on the same budget as ours."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from numpy.typing import ArrayLike, NDArray
from peft import LoraConfig, get_peft_model
from sklearn.linear_model import LogisticRegressionCV
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    set_seed,
)

from cb_transformers.data.batches import Collator
from cb_transformers.hardware import has_fast_bfloat16
from cb_transformers.tasks.classification import classifier_epochs

from .common import cached

# `CBTrainingArguments`' defaults, spelled out for the stock Trainer.
SCHEDULE = {"per_device_train_batch_size": 16, "warmup_steps": 0.06, "save_strategy": "no"}


def logistic_regression(inverse_penalties: ArrayLike) -> LogisticRegressionCV:
    """A probe that chooses its penalty by cross-validation."""
    return LogisticRegressionCV(
        Cs=inverse_penalties, cv=3, l1_ratios=[0], scoring="accuracy", max_iter=500, use_legacy_attributes=False
    )


def train_quietly(trainer: Trainer) -> None:
    with redirect_stdout(sys.stderr):
        trainer.train()


def plain_classifier(
    cache: Path, backbone: str, data: Dataset, max_length: int, labels: list[str] | None, **settings: Any
) -> Path:
    """Without `labels`, it learns `label` as a number."""
    settings = SCHEDULE | {"learning_rate": 1e-4, "seed": 0} | settings

    def build(folder: Path) -> None:
        set_seed(settings["seed"])
        tokenizer = AutoTokenizer.from_pretrained(backbone)
        model = AutoModelForSequenceClassification.from_pretrained(backbone, num_labels=len(labels or [0]))
        rows = data.map(
            lambda row: {
                **tokenizer(row["text"], truncation=True, max_length=max_length),
                "labels": labels.index(row["label"]) if labels else row["label"],
            },
            remove_columns=data.column_names,
        )
        train_quietly(
            Trainer(model, TrainingArguments(str(folder), **settings), train_dataset=rows, processing_class=tokenizer)
        )
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)

    return cached(cache, "plain-classifier", [backbone, data.to_list(), max_length, labels, settings], build)


def plain_language_model(
    cache: Path, backbone: str, rows: Dataset, collator: Collator, rank: int, epochs: int, seed: int
) -> Path:
    """Train on `rows` of `input_ids`: the very tokens that ours trains on."""
    settings = SCHEDULE | {"learning_rate": 1e-3, "num_train_epochs": epochs, "seed": seed}

    def build(folder: Path) -> None:
        set_seed(seed)
        lora = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(backbone, dtype=torch.float32), lora)
        train_quietly(Trainer(model, TrainingArguments(str(folder), **settings), collator, rows))
        model.merge_and_unload().save_pretrained(folder)

    return cached(cache, "plain-language-model", [backbone, rows.to_list(), rank, settings], build)


@torch.no_grad()
def class_logits(model: Any, tokenizer: Any, texts: list[str], max_length: int) -> NDArray[np.float32]:
    order = np.argsort([len(text) for text in texts])
    logits = np.zeros((len(texts), model.config.num_labels), dtype=np.float32)
    for rows in np.array_split(order, len(texts) // 32 + 1):
        batch = tokenizer(
            [texts[row] for row in rows], padding=True, truncation=True, max_length=max_length, return_tensors="pt"
        )
        logits[rows] = model(**batch.to(model.device)).logits.cpu().numpy()
    return logits


def classify(model: Any, tokenizer: Any, texts: list[str], max_length: int) -> NDArray[np.int64]:
    return class_logits(model, tokenizer, texts, max_length).argmax(1)


def our_schedule(rows: int, epochs: float | None = None) -> dict[str, Any]:
    """The settings with which `cbt.train` trains a text classifier on a CPU."""
    return {
        "num_train_epochs": epochs or classifier_epochs(rows),
        "per_device_train_batch_size": 16,
        "train_sampling_strategy": "group_by_length",
        "bf16": has_fast_bfloat16(torch.device("cpu")),
        "use_cpu": True,
    }
