"""What `train` makes of a table with no concept list: truth by an independent judge, named share and accuracy."""

import argparse
import operator
import sys
from contextlib import redirect_stdout
from functools import cached_property
from typing import Any

import numpy as np
from datasets import Dataset
from numpy.typing import NDArray
from sklearn.metrics import f1_score, roc_auc_score
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import cb_transformers as cbt
from cb_transformers.data.tokens import DEFAULT_MAX_LENGTH
from cb_transformers.labeling.languages import models_for
from cb_transformers.tasks import task_of

from .common import data_parser, interval, mean_gap, print_table, run_folder
from .concept_truth import JUDGE, human_labels
from .plain import classify, our_schedule, plain_classifier
from .reason_sets import load_rows, peoples_labels, written_concepts
from .text_sets import load_set

MAIN_SETS = ["cebab", "yelp_polarity", "ag_news", "banking77"]
FOREIGN_SETS = ["mabsa_de", "mabsa_zh"]
PARTS = ["accuracy", "reasons", "one_round", "matches", "judge", "written", "sample"]
TRAIN_ROWS, HELD_OUT_ROWS, JUDGED, SAMPLE = 1600, 1000, 200, 50
ASPECTS = [
    f"{aspect} {side}" for aspect in ("food", "service", "ambiance", "noise") for side in ("negative", "positive")
]
TOPICS = {"Sports": "The text is about sports.", "Business": "The text is about business."}
MATCH_AUC = 0.85


class Trial:
    """The parts for one data set. Each prints its table. "all_intents" is Banking77 whole."""

    def __init__(self, options: argparse.Namespace, name: str) -> None:
        self.options, self.name = options, name
        self.folder = run_folder(options, "proposed", name, options.writer, options.seed)
        self.train, self.validation = (
            self.rows(each).select_columns(["text", "label"]) for each in ("train", "validation")
        )
        self.held_out = self.rows(options.split)
        self.texts, self.truth = list(self.held_out["text"]), np.array(self.held_out["label"])

    def rows(self, split: str) -> Dataset:
        if self.name in ("cebab", "banking77"):
            return load_rows(self.options.data, self.name, split)
        if self.name == "all_intents":
            return load_set(self.options.data, "banking77", split)
        return load_set(self.options.data, self.name, split, TRAIN_ROWS if split == "train" else HELD_OUT_ROWS)

    def model(self, key: str = "rounds", **settings: Any) -> Any:
        if not (out := self.folder / key).joinpath("model.safetensors").exists():
            settings |= {} if "concepts" in settings else {"writer": self.options.writer}
            with redirect_stdout(sys.stderr):
                cbt.train(self.train, out, eval=self.validation, seed=self.options.seed, on_summary=print, **settings)
        return cbt.load_model(out)

    @cached_property
    def found(self) -> Any:
        return cbt.explain(self.model(), self.texts)

    @cached_property
    def plain_answers(self) -> NDArray[np.str_]:
        settings = our_schedule(len(self.train)) | {"seed": self.options.seed}
        labels, backbone = sorted(self.train.unique("label")), models_for(self.texts).embedder
        folder = plain_classifier(self.options.cache, backbone, self.train, DEFAULT_MAX_LENGTH, labels, **settings)
        plain = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
        return np.array(labels)[classify(*plain, self.texts, DEFAULT_MAX_LENGTH)]

    @property
    def hits(self) -> list[NDArray[np.float64]]:
        """Ours and plain fine-tuning's, in percent."""
        return [100.0 * (each == self.truth) for each in (np.array([e.label for e in self.found]), self.plain_answers)]

    def accuracy(self) -> None:
        f1 = [
            f1_score(self.truth, each, average="macro") for each in ([e.label for e in self.found], self.plain_answers)
        ]
        cells = [*(f"{each.mean():.2f}" for each in self.hits), interval(*self.hits, statistic=operator.sub, digits=2)]
        print_table(
            ["ours, %", "plain, %", "difference", "macro F1", "plain's"], [[*cells, *(f"{x:.3f}" for x in f1)]]
        )

    def reasons(self, model: Any = None) -> None:
        """The judge reads English alone."""
        found, model = cbt.explain(model, self.texts) if model else self.found, model or self.model()
        true = "" if self.name in FOREIGN_SETS else true_share(model, found)
        cells = [str(model.config.num_concepts), interval([each.named for each in found]), true]
        print_table(["concepts", "named", "top reason true"], [cells])

    def one_round(self) -> None:
        if self.name in MAIN_SETS:
            print("\nAfter one round:")
            self.reasons(self.model("one_round", rounds=1))

    def matches(self) -> None:
        """For each of people's concepts, the proposed one that ranks the rows best."""
        if self.name != "cebab":
            return
        model, table = self.model(), []
        logits = task_of(model, "matches").read_data(self.held_out, "text").concept_logits.numpy()
        for name, labels in zip(ASPECTS, human_labels(self.held_out, ASPECTS).T, strict=True):
            aucs = [roc_auc_score(labels[labels == labels], each[labels == labels]) for each in logits.T]
            table.append([name, model.config.concept_names[np.argmax(aucs)], f"{max(aucs):.3f}"])
        print_table(["people's", "the best match", "AUC"], table)
        print(f"\nMatched at {MATCH_AUC}: {sum(float(row[2]) >= MATCH_AUC for row in table)} of {len(table)}")

    def judge(self) -> None:
        """How often the judge confirms a topic that people's labels say is there."""
        if self.name == "ag_news":
            rows = self.held_out.filter(lambda row: row["label"] in TOPICS).select(range(JUDGED // 2))
            wanted = np.array(rows["label"])[:, None] == np.array(list(TOPICS))
            verdicts = load_judge().score(list(rows["text"]), list(TOPICS.values()), wanted)[wanted]
            print_table(["a text's own class, confirmed as its topic"], [[interval(verdicts.round())]])

    def written(self) -> None:
        """In other languages, with the English concepts for restaurants, and by people's labels."""
        if self.name not in FOREIGN_SETS:
            return
        model = self.model("written", concepts=written_concepts(self.name))
        found, names = cbt.explain(model, self.texts), model.config.concept_names
        top = np.array([[name in [c.name for c in each.concepts[:1]] for name in names] for each in found])
        labels = peoples_labels(self.held_out, names)
        f1 = f1_score(self.truth, [each.label for each in found], average="macro")
        cells = [interval([each.named for each in found]), interval(labels[top & ~np.isnan(labels)]), f"{f1:.3f}"]
        print_table(["named with written concepts", "top reason true", "macro F1"], [cells])

    def sample(self) -> None:
        print_sample(self.found)


def some_named(found: Any, count: int) -> list[Any]:
    named = [each for each in found if each.named]
    return [named[index] for index in np.random.default_rng(0).permutation(len(named))[:count]]


def true_share(model: Any, found: Any) -> str:
    """Of the top reasons, by a judge that reads the whole text."""
    if not (named := some_named(found, JUDGED)):
        return ""
    names = model.config.concept_names
    top = np.array([[name == each.concepts[0].name for name in names] for each in named])
    return interval(load_judge().score([each.subject for each in named], names, top)[top].round())


def load_judge() -> cbt.EntailmentScorer:
    return cbt.EntailmentScorer(JUDGE, max_length=DEFAULT_MAX_LENGTH, max_windows=4, batch_size=8)


def print_sample(found: Any) -> None:
    print()
    for each in some_named(found, SAMPLE):
        answer = f"{each.score:.1f}" if each.is_number else each.label
        print(f"{answer} | {each.concepts[0].name} | {each.concepts[0].evidence.text}")


def main() -> None:
    parser = data_parser(__doc__)
    parser.add_argument("--sets", nargs="+", default=[*MAIN_SETS, *FOREIGN_SETS, "all_intents"])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--writer", help="by default that of `train`")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--reuse", action="store_true", help="measure the models of ours that the last run trained")
    options, gaps = parser.parse_args(), []
    for name in options.sets:
        trial = Trial(options, name)
        print(f"\n{name}: {len(trial.train)} training rows, {len(trial.texts)} {options.split} rows")
        for part in options.parts:
            getattr(trial, part)()
        if "accuracy" in options.parts and name in MAIN_SETS:
            gaps.append(operator.sub(*trial.hits))
    if len(gaps) > 1:
        print(f"\nMean accuracy less plain: {mean_gap(gaps)}")


if __name__ == "__main__":
    main()
