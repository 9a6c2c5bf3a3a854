"""Whether the text classifier's reasons are true, and how many decisions have any, with written concepts."""

import argparse
import operator
import sys
from contextlib import redirect_stdout
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import cb_transformers as cbt
from cb_transformers.data.tokens import DEFAULT_MAX_LENGTH
from cb_transformers.labeling.languages import ENGLISH

from .common import data_parser, interval, mean_gap, print_table, read_rows, run_folder, time_ratio
from .concept_truth import JUDGE, read_concepts
from .plain import classify, our_schedule, plain_classifier
from .reason_sets import SETS, WRITTEN, load_rows, opinions_for, peoples_labels, written_concepts

PARTS = ["accuracy", "reasons", "concepts", "evidence", "domains", "time", "sample", "wordings", "nonsense"]
OTHER_DOMAINS, OTHER_TEXTS = ["sst2", "ag_news", "banking77", "cebab"], 200
JOINED, SAMPLE = 3, 50


class Trial:
    """The parts for one data set. Each prints its table."""

    def __init__(self, options: argparse.Namespace, name: str) -> None:
        self.options, self.name, self.folder = options, name, run_folder(options, "reasons", name, options.seed)
        self.train = load_rows(options.data, name, "train").select_columns(["text", "label"])
        self.held_out = load_rows(options.data, name, options.split)
        self.texts, self.truth = list(self.held_out["text"]), np.array(self.held_out["label"])
        self.has_people = name != "banking77"

    def model(self, key: str | int = 0) -> Any:
        """With that wording of the written concepts, or with "nonsense"."""
        if not (out := self.folder / str(key)).joinpath("model.safetensors").exists():
            concepts = WRITTEN[key] if isinstance(key, str) else written_concepts(self.name, key)
            validation = load_rows(self.options.data, self.name, "validation").select_columns(["text", "label"])
            with redirect_stdout(sys.stderr):
                cbt.train(
                    self.train, out, concepts=concepts, eval=validation, seed=self.options.seed, on_summary=print
                )
        return cbt.load_model(out)

    @cached_property
    def plain(self) -> tuple[Any, Any]:
        settings = our_schedule(len(self.train)) | {"seed": self.options.seed}
        labels = sorted(self.train.unique("label"))
        folder = plain_classifier(
            self.options.cache, ENGLISH.embedder, self.train, DEFAULT_MAX_LENGTH, labels, **settings
        )
        return AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)

    @cached_property
    def hits(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Ours and plain fine-tuning's, in percent."""
        ours = np.array([each.label for each in cbt.explain(self.model(), self.texts)])
        plain = np.unique(self.train["label"])[classify(*self.plain, self.texts, DEFAULT_MAX_LENGTH)]
        return 100.0 * (ours == self.truth), 100.0 * (plain == self.truth)

    def accuracy(self) -> None:
        gap = interval(*self.hits, statistic=operator.sub, digits=2)
        print_table(["ours, %", "plain, %", "difference"], [[*(f"{each.mean():.2f}" for each in self.hits), gap]])

    def reasons(self, wordings: range = range(1)) -> None:
        table = []
        for wording in wordings:
            model = self.model(wording)
            found, names = cbt.explain(model, self.texts, top=None), model.config.concept_names
            shown = np.array([[name in [c.name for c in each.concepts] for name in names] for each in found])
            top = np.array([[name in [c.name for c in each.concepts[:1]] for name in names] for each in found])
            if self.has_people:
                labels = peoples_labels(self.held_out, names)
            else:
                labels = cbt.EntailmentScorer(JUDGE).score(self.texts, names, shown).round()
            cells = [interval(labels[each & ~np.isnan(labels)]) for each in (top, shown)]
            judged = f"{(top & ~np.isnan(labels)).sum()} of {top.sum()}"
            accuracy = np.mean(np.array([each.label for each in found]) == self.truth)
            table.append(
                [str(wording + 1), interval([each.named for each in found]), *cells, judged, f"{accuracy:.2%}"]
            )
        print_table(["wording", "named", "top reason true", "all shown true", "top reasons judged", "accuracy"], table)

    def wordings(self) -> None:
        if self.has_people:
            self.reasons(range(1, 3))

    def concepts(self) -> None:
        if not self.has_people:
            return
        names = (model := self.model()).config.concept_names
        labels = peoples_labels(self.held_out, names)
        found, there = (read_concepts(model, self.texts)[0] > 0) & ~np.isnan(labels), labels == 1
        f1 = (2 * (found & there).sum(0) / (found.sum(0) + there.sum(0)).clip(min=1))[there.any(0)].mean()
        against = there & (np.array([name.split()[1] for name in names]) != self.truth[:, None])
        print_table(["concept F1", "recall against the class"], [[f"{f1:.3f}", interval(found[against])]])

    def evidence(self) -> None:
        """On sentences joined in threes, for each concept shown whose opinion words people marked."""
        if "opinions" not in self.held_out.column_names:
            return
        rows, holds, lengths = self.held_out.to_list(), [], []
        groups = np.random.default_rng(0).permutation(len(rows))[: len(rows) // JOINED * JOINED].reshape(-1, JOINED)
        texts = [" ".join(rows[row]["text"] for row in group) for group in groups]
        for group, text, found in zip(groups, texts, cbt.explain(self.model(), texts, top=None), strict=True):
            starts = np.cumsum([0, *(len(rows[row]["text"]) + 1 for row in group[:-1])])
            for concept in found.concepts:
                spans = [
                    start + np.array(each["opinion"])
                    for start, row in zip(starts, group, strict=True)
                    for each in opinions_for(concept.name, rows[row]["opinions"])
                    if each["opinion"]
                ]
                lengths.append(len(concept.evidence.text) / len(text))
                if spans:
                    holds.append(any(concept.evidence.start <= a and b <= concept.evidence.end for a, b in spans))
        print_table(["holds the opinion words", "share of the text"], [[interval(holds), interval(lengths)]])

    def domains(self) -> None:
        model, table = self.model(), []
        for other in OTHER_DOMAINS:
            if other != ("cebab" if self.has_people else self.name):
                texts = [row["text"] for row in read_rows(self.options.data / other, self.options.split)[:OTHER_TEXTS]]
                table.append([other, interval([each.named for each in cbt.explain(model, texts)])])
        print_table(["texts from", "named"], table)

    def nonsense(self) -> None:
        found = cbt.explain(self.model("nonsense"), self.texts)
        accuracy = np.mean(np.array([each.label for each in found]) == self.truth)
        print_table(
            ["named with nonsense", "accuracy"], [[interval([each.named for each in found]), f"{accuracy:.2%}"]]
        )

    def time(self) -> None:
        model, texts = self.model(), self.texts[:500]
        calls = {
            "forward": lambda: classify(model, model.processing_class, texts, DEFAULT_MAX_LENGTH),
            "explain": lambda: cbt.explain(model, texts).to_dict(),
        }
        table = [
            [name, *time_ratio(call, lambda: classify(*self.plain, texts, DEFAULT_MAX_LENGTH), rounds=5)]
            for name, call in calls.items()
        ]
        print_table(["call", "ours, s", "stock, s", "ratio"], table)

    def sample(self) -> None:
        named = [each for each in cbt.explain(self.model(), self.texts) if each.named]
        for index in np.random.default_rng(0).permutation(len(named))[:SAMPLE]:
            top = (each := named[index]).concepts[0]
            before, after = each.subject[: top.evidence.start], each.subject[top.evidence.end :]
            print(f"{each.label} | {top.name} | {before}[{top.evidence.text}]{after}")


def cebab(options: argparse.Namespace, data: Path) -> Trial:
    """For the other benchmarks: the models on CEBaB, trained now or by an earlier run."""
    return Trial(argparse.Namespace(**vars(options) | {"data": data, "seed": 0, "reuse": True}), "cebab")


def main() -> None:
    parser = data_parser(__doc__)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--reuse", action="store_true", help="measure the models of ours that the last run trained")
    options, gaps = parser.parse_args(), []
    for name in options.sets:
        trial = Trial(options, name)
        print(f"\n{name}: {len(trial.train)} training rows, {len(trial.texts)} {options.split} rows")
        for part in options.parts:
            getattr(trial, part)()
        if "accuracy" in options.parts:
            gaps.append(operator.sub(*trial.hits))
    if len(gaps) > 1:
        print(f"\nMean accuracy less plain: {mean_gap(gaps)}")


if __name__ == "__main__":
    main()
