"""The classifier's accuracy on AG News, beside plain fine-tuning of the same backbone."""

import operator
from pathlib import Path

import numpy as np
from datasets import Dataset
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer, PreTrainedModel, set_seed

import cb_transformers as cbt

from .common import TOPICS, interval, load_splits, parse_arguments, print_table
from .concept_truth import auc_cells, read_concepts
from .plain import classify, plain_classifier, train_quietly

BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"
MAX_LENGTH = 64
EPOCHS = 3
CHECKED_ROWS = 1000
CHECKED_PAIRS = 2000
CONCEPTS = cbt.ConceptSet.load(Path(__file__).with_name("ag_news_concepts.yaml"))


def concept_aucs(model: PreTrainedModel, data: Dataset) -> list[str]:
    """How well the model's concepts agree with the scorer's on held-out rows."""
    activations, _ = read_concepts(model, list(data["text"]))
    return auc_cells(activations, np.array(list(data["concept_labels"])).round(), np.array(list(data["label"])))


def train_ours(folder: Path, data: Dataset, seed: int) -> None:
    set_seed(seed)
    model = cbt.CBLLMForSequenceClassification.from_backbone(BACKBONE, CONCEPTS, TOPICS)
    args = cbt.CBTrainingArguments(
        str(folder), num_train_epochs=EPOCHS, max_length=MAX_LENGTH, save_strategy="no", seed=seed
    )
    trainer = cbt.CBTrainer(model, args, train_dataset=data)
    train_quietly(trainer)
    trainer.save_model()


def main() -> None:
    options = parse_arguments(__doc__)
    train, held_out = load_splits(options.data, options.split)
    texts, truth = list(held_out["text"]), [TOPICS.index(label) for label in held_out["label"]]
    tokenizer = AutoTokenizer.from_pretrained(BACKBONE)
    checked = cbt.score_concepts(held_out.select(range(CHECKED_ROWS)), CONCEPTS, budget=CHECKED_PAIRS)

    correct, table = [], []
    for seed in options.seeds:
        folder = options.cache / f"our-classifier-{seed}"
        if not options.reuse:
            train_ours(folder, cbt.score_concepts(train, CONCEPTS), seed)
        ours = AutoModel.from_pretrained(folder)
        plain = AutoModelForSequenceClassification.from_pretrained(
            plain_classifier(options.cache, BACKBONE, train, MAX_LENGTH, num_train_epochs=EPOCHS, seed=seed)
        )
        correct.append([100 * (classify(model, tokenizer, texts, MAX_LENGTH) == truth) for model in (plain, ours)])
        weight = ours.bottleneck.head.weight
        table.append(
            [
                str(seed),
                *accuracies(*correct[-1]),
                f"{int(weight.count_nonzero())} of {weight.numel()}",
                *concept_aucs(ours, checked),
            ]
        )
    if len(correct) > 1:
        table.append(["mean", *accuracies(*np.mean(correct, axis=0)), "", "", ""])
    print(f"{len(train)} training rows, {len(texts)} {options.split} rows")
    print_table(
        ["seed", "plain, %", "ours, %", "ours - plain", "non-zero head weights", "concept AUC", "within a class"],
        table,
    )


def accuracies(plain: np.ndarray, ours: np.ndarray) -> list[str]:
    return [f"{plain.mean():.2f}", f"{ours.mean():.2f}", interval(ours, plain, statistic=operator.sub, digits=2)]


if __name__ == "__main__":
    main()
