"""`cb-transformers train` with proposed concepts, beside plain fine-tuning, a frozen probe and the paper's recipe."""

import argparse
import operator
import sys
from contextlib import redirect_stdout
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

import cb_transformers as cbt
from cb_transformers.data.tokens import DEFAULT_MAX_LENGTH
from cb_transformers.labeling.languages import ENGLISH

from .common import CACHE, interval, mean_gap, print_table, run_folder
from .concept_truth import auc_cells, human_labels, judged_labels, read_concepts
from .plain import classify, logistic_regression, our_schedule, plain_classifier
from .text_sets import CEBAB_CONCEPTS, STANDARD_SETS, load_set

METHODS = ["plain", "probe", "ours", "five", "published"]
SHARED_FLAGS = ["backbone", "epochs", "learning_rate", "seed", "budget"]
JUDGED_SETS = ["yelp_polarity", "ag_news"]


class Comparison:
    """The methods on one data set."""

    def __init__(self, options: argparse.Namespace, name: str) -> None:
        self.options, self.name = options, name
        self.train = load_set(options.data, name, "train", options.rows)
        self.held_out = load_set(options.data, name, options.split)
        self.labels = sorted(self.train.unique("label"), key=str.casefold)
        self.texts = list(self.held_out["text"])
        self.truth = np.array([self.labels.index(label) for label in self.held_out["label"]])
        settings = options.backbone, options.rows, options.seed, options.epochs, options.budget
        self.folder = run_folder(options, name, *settings)
        self.folder.mkdir(parents=True, exist_ok=True)

    def measure(self, method: str) -> tuple[NDArray[np.bool_], list[str]]:
        """Which rows `method` gets right, and the cells that describe its concepts."""
        if method in ("plain", "probe"):
            return (self.plain() if method == "plain" else self.probe()) == self.truth, [""] * 4
        model = self.bottleneck(method)
        activations, predicted = read_concepts(model, self.texts)
        named = np.mean([each.named for each in cbt.explain(model, self.texts)])
        cells = [
            f"{named:.2f}",
            f"{model.bottleneck.head.weight.count_nonzero(1).float().mean():.1f} of {model.config.num_concepts}",
        ]
        if self.concept_labels is None:
            return predicted == self.truth, [*cells, "", ""]
        return predicted == self.truth, cells + auc_cells(activations, self.concept_labels, self.truth)

    @cached_property
    def concept_labels(self) -> NDArray[np.float64] | None:
        if self.name == "cebab":
            return human_labels(self.held_out, self.concepts.names)
        if self.name in JUDGED_SETS and not self.options.no_judge:
            return judged_labels(self.held_out, self.concepts.descriptions, DEFAULT_MAX_LENGTH)
        return None

    def plain(self) -> NDArray[np.int64]:
        options = self.options
        schedule = our_schedule(len(self.train), options.epochs)
        settings = schedule | {"learning_rate": options.learning_rate, "seed": options.seed}
        folder = plain_classifier(
            options.cache, options.backbone, self.train, DEFAULT_MAX_LENGTH, self.labels, **settings
        )
        model = AutoModelForSequenceClassification.from_pretrained(folder)
        return classify(model, AutoTokenizer.from_pretrained(folder), self.texts, DEFAULT_MAX_LENGTH)

    def probe(self) -> NDArray[np.int64]:
        """Logistic regression on frozen sentence embeddings, with its penalty chosen by cross-validation."""
        embedder = cbt.CosineScorer(self.options.backbone)
        probe = make_pipeline(StandardScaler(), logistic_regression(np.logspace(-3, 0, 4)))
        probe.fit(
            embedder.embed(list(self.train["text"])), [self.labels.index(label) for label in self.train["label"]]
        )
        return probe.predict(embedder.embed(self.texts))

    @cached_property
    def concepts(self) -> cbt.ConceptSet:
        """Those of our default run, which the other recipes share."""
        if self.name == "cebab":
            return cbt.ConceptSet.load(CEBAB_CONCEPTS)
        return cbt.ConceptSet(self.bottleneck("ours").config.concepts)

    def bottleneck(self, method: str) -> Any:
        if method == "five":
            model = self.bottleneck("ours")
            cbt.fit_head(model, self.train, concepts_per_class=5)
            return model
        if not (self.folder / method / "model.safetensors").exists():
            self.run_command(self.folder / method, **self.flags(method))
        return AutoModel.from_pretrained(self.folder / method)

    def flags(self, method: str) -> dict[str, Any]:
        if method == "ours":
            return {"concepts": CEBAB_CONCEPTS} if self.name == "cebab" else {}
        return {"concepts": self.concepts, "recipe": "published", "budget": None}

    def run_command(self, out: Path, **flags: Any) -> None:
        # A few validation rows are given only so that none of the training rows is held out.
        self.train.to_json(rows := self.folder / "train.jsonl")
        load_set(self.options.data, self.name, "validation", 100).to_json(
            validation := self.folder / "validation.jsonl"
        )
        shared = {name: getattr(self.options, name) for name in SHARED_FLAGS}
        with redirect_stdout(sys.stderr):
            cbt.train(str(rows), out, on_summary=print, eval=str(validation), device="cpu", **shared | flags)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder per data set, with train, validation and test.jsonl")
    parser.add_argument("--sets", nargs="+", default=[*STANDARD_SETS, "cebab"])
    parser.add_argument("--methods", nargs="+", choices=METHODS[1:], default=METHODS[1:], help="beside plain")
    parser.add_argument("--split", choices=["test", "validation"], default="test", help="tune on validation only")
    parser.add_argument("--rows", type=int, default=3000, help="the most training rows")
    parser.add_argument("--backbone", default=ENGLISH.embedder)
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--budget", type=int, help="the pairs to score; not for the published recipe")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-judge", action="store_true", help="skip the slow check of proposed concepts")
    parser.add_argument("--reuse", action="store_true", help="measure the models of ours that the last run trained")
    parser.add_argument("--cache", type=Path, default=CACHE)
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    gaps: dict[str, list[NDArray[np.float64]]] = {method: [] for method in options.methods}
    for name in options.sets:
        comparison = Comparison(options, name)
        plain = 100.0 * comparison.measure("plain")[0]
        table = [["plain", f"{plain.mean():.2f}", *[""] * 5]]
        for method in options.methods:
            correct, cells = comparison.measure(method)
            gap = interval(100.0 * correct, plain, statistic=operator.sub, digits=2)
            table.append([method, f"{100 * correct.mean():.2f}", gap, *cells])
            if name in STANDARD_SETS:
                gaps[method].append(100.0 * correct - plain)
        print(f"\n{name}: {len(comparison.train)} training rows, {len(plain)} {options.split} rows")
        print_table(
            ["method", "accuracy, %", "less plain", "named", "concepts per class", "concept AUC", "within a class"],
            table,
        )
    means = [[method, str(len(each)), mean_gap(each)] for method, each in gaps.items() if len(each) > 1]
    if means:
        print_table(["method", "sets", "mean less plain"], means)


if __name__ == "__main__":
    main()
