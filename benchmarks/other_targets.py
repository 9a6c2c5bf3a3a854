"""Targets other than a table's classes, with no concept list: a teacher's answers, and a number."""

import argparse
import operator
import sys
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import cb_transformers as cbt
from cb_transformers.data.tokens import DEFAULT_MAX_LENGTH
from cb_transformers.labeling.languages import ENGLISH

from .common import data_parser, interval, print_table, read_rows, run_folder
from .plain import class_logits, classify, our_schedule, plain_classifier
from .proposed import TRAIN_ROWS, print_sample, true_share

TEACHER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def trained(options: argparse.Namespace, name: str, rows: Dataset, **settings: Any) -> Any:
    if not (out := run_folder(options, "targets", name)).joinpath("model.safetensors").exists():
        with redirect_stdout(sys.stderr):
            cbt.train(rows, out, on_summary=print, **settings)
    return cbt.load_model(out)


def report(model: Any, found: Any, header: list[str], cells: list[str]) -> None:
    cells += [str(model.config.num_concepts), interval([each.named for each in found]), true_share(model, found)]
    print_table([*header, "concepts", "named", "top reason true"], [cells])
    print_sample(found)


def teacher(options: argparse.Namespace) -> None:
    train, held_out = (
        [row["text"] for row in read_rows(options.data / "sst2", each)] for each in ("train", options.split)
    )
    model = trained(options, "teacher", Dataset.from_dict({"text": train[:TRAIN_ROWS]}), teacher=TEACHER)
    stock = AutoModelForSequenceClassification.from_pretrained(TEACHER)
    theirs = classify(stock, AutoTokenizer.from_pretrained(TEACHER), held_out, DEFAULT_MAX_LENGTH)
    found = cbt.explain(model, held_out)
    agrees = [each.label == stock.config.id2label[label] for each, label in zip(found, theirs, strict=True)]
    report(model, found, ["agreement"], [interval(agrees)])


def stars(options: argparse.Namespace) -> None:
    def rows(split: str, limit: int | None = None) -> Dataset:
        found = read_rows(options.data / "cebab", split)[:limit]
        return Dataset.from_list([{"text": row["text"], "label": float(row["label"][0])} for row in found])

    train, held_out = rows("train", TRAIN_ROWS), rows(options.split)
    model, texts = trained(options, "stars", train, task="regress", eval=rows("validation")), list(held_out["text"])
    # The plain model too gets its targets standardized.
    mean, std = np.mean(train["label"]), np.std(train["label"])
    scaled = train.map(lambda row: {"label": (row["label"] - mean) / std})
    folder = plain_classifier(
        options.cache, ENGLISH.embedder, scaled, DEFAULT_MAX_LENGTH, None, **our_schedule(len(train))
    )
    plain = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    found = cbt.explain(model, texts)
    answers = (
        np.array([each.score for each in found]),
        mean + std * class_logits(*plain, texts, DEFAULT_MAX_LENGTH)[:, 0],
    )
    errors = [abs(each - np.array(held_out["label"])) for each in answers]
    ratios = [
        interval(*errors, statistic=operator.truediv),
        interval(*(each**2 for each in errors), statistic=lambda ours, theirs: (ours / theirs) ** 0.5),
    ]
    header = ["mean error", "plain's", "ratio", "ratio of root mean squares"]
    report(model, found, header, [*(f"{each.mean():.3f}" for each in errors), *ratios])


def main() -> None:
    parser, parts = data_parser(__doc__), {"teacher": teacher, "stars": stars}
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--reuse", action="store_true", help="measure the models of ours that the last run trained")
    options = parser.parse_args()
    for part in options.parts:
        parts[part](options)


if __name__ == "__main__":
    main()
