"""What corrections do to a text classifier's reasons, and how long retraining and the app take."""

import argparse
import json
import operator
import sys
import time
from collections import Counter
from contextlib import redirect_stdout
from functools import cached_property, partial
from typing import Any

import httpx
import numpy as np
from datasets import Dataset
from numpy.typing import NDArray

import cb_transformers as cbt
from cb_transformers.app import Workbench, build_app, launch
from cb_transformers.data.corrections import COLUMNS

from . import proposed
from .common import data_parser, interval, print_table, read_rows, run_folder, time_ratio
from .concept_truth import human_labels, read_concepts
from .reason_sets import load_rows, written_concepts

PARTS = ["time", "review", "wrong", "app"]
ASKED, ANSWERS, DRAWS, MARKED = 160, 100, 3, 20


class Trial:
    """On CEBaB, with the eight written concepts that people labeled. Each part prints its table."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.folder = options, run_folder(options, "corrections")
        self.rows, validation, self.held_out = (
            load_rows(options.data, "cebab", each) for each in ("train", "validation", options.split)
        )
        self.validation = validation.select_columns(["text", "label"])
        self.concepts = cbt.ConceptSet([each for each in written_concepts("cebab") if each.name in proposed.ASPECTS])

    def train(self, key: str, rows: Dataset | None = None, **settings: Any) -> tuple[Any, float]:
        """The model, and the seconds that `train` took."""
        settings = settings if rows else {"concepts": self.concepts, "eval": self.validation} | settings
        start = time.perf_counter()
        with redirect_stdout(sys.stderr):
            model = cbt.train(rows or self.rows, self.folder / key, overwrite=True, on_summary=print, **settings)
        return model, time.perf_counter() - start

    @cached_property
    def first(self) -> tuple[Any, float]:
        """Its time is that of a first run only if no score was cached."""
        if not (timed := self.folder / "seconds.json").exists():
            timed.write_text(json.dumps(self.train("first")[1]))
        return cbt.load_model(self.folder / "first"), json.loads(timed.read_text())

    def answered(self, questions: list[tuple[str, str]]) -> Dataset:
        """The first that people's labels answer. They leave about a fifth open."""
        rows, names = Dataset.from_list(read_rows(self.options.data / "cebab", "train")), self.concepts.names
        labels = dict(zip(rows["text"], human_labels(rows, names), strict=True))
        answers = [(text, name, labels[text][names.index(name)]) for text, name in questions]
        return as_corrections([each for each in answers if not np.isnan(each[2])][:ANSWERS])

    def judged(self, model: Any) -> NDArray[np.float64]:
        """By held-out row: whether it is named, has a false top reason, and is right."""
        found, names = cbt.explain(model, list(self.held_out["text"])), self.concepts.names
        rows = zip(found, human_labels(self.held_out, names), self.held_out["label"], strict=True)
        return np.array(
            [
                [each.named, each.named and labels[names.index(each.concepts[0].name)] == 0, each.label == truth]
                for each, labels, truth in rows
            ],
            dtype=float,
        ).T

    @cached_property
    def chosen(self) -> list[tuple[str, str]]:
        return [(row["text"], row["concept"]) for row in cbt.review(self.first[0], self.rows, count=ASKED)]

    def time(self) -> None:
        ways = {"the same arguments": {}, "`start_from`": {"start_from": self.folder / "first"}}
        seconds = [
            self.train("corrected", corrections=self.answered(self.chosen), **each)[1] for each in ways.values()
        ]
        print_table(list(ways), [[f"{each:.0f} s, {each / self.first[1]:.2f} of the first" for each in seconds]])

    def review(self) -> None:
        first, texts = self.first[0], list(dict.fromkeys(self.rows["text"]))
        pools = {
            "any pairs": [(text, name) for text in texts for name in self.concepts.names],
            "top reasons": [(each.subject, each.concepts[0].name) for each in cbt.explain(first, texts) if each.named],
        }
        asked = {"chosen by `review`": [self.chosen]} | {
            f"random, of {name}": [
                [pool[index] for index in np.random.default_rng(seed).permutation(len(pool))[:ASKED]]
                for seed in range(DRAWS)
            ]
            for name, pool in pools.items()
        }
        before = self.judged(first)
        table = [["none", f"{before[1].sum():.0f}", "", f"{before[0].mean():.3f}", "", f"{before[2].mean():.2%}"]]
        for name, draws in asked.items():
            runs = [self.train("corrected", corrections=self.answered(each)) for each in draws]
            after = np.mean([self.judged(model) for model, _ in runs], axis=0)
            false = [f"{after[1].sum():.0f}", interval(after[1], before[1], statistic=operator.truediv, digits=2)]
            named = [f"{after[0].mean():.3f}", interval(after[0], before[0], statistic=operator.sub)]
            table.append([name, *false, *named, f"{after[2].mean():.2%}"])
        print_table(["corrections", "false top reasons", "ratio", "named", "difference", "accuracy"], table)

    def wrong(self) -> None:
        """On Banking77, the model is the one with proposed concepts."""
        settings = vars(self.options) | {"writer": None, "seed": 0, "reuse": True}
        banking = proposed.Trial(argparse.Namespace(**settings), "banking77")
        table = [
            row
            for model, splits in (
                (self.first[0], (self.rows, self.validation, self.held_out)),
                (banking.model(), (banking.train, banking.validation, banking.held_out)),
            )
            for label in model.config.class_names
            if (row := self.marked_wrong(model, label, *splits))
        ]
        print_table(["class", "marked wrong", "found in its other rows", "held-out ones", "in other classes"], table)

    def marked_wrong(self, model: Any, label: str, rows: Dataset, validation: Dataset, held_out: Dataset) -> list[str]:
        """The class's commonest top reason, if enough of its rows have that."""
        own, new = ([row["text"] for row in each if row["label"] == label] for each in (rows, held_out))
        tops = Counter(each.concepts[0].name for each in cbt.explain(model, own) if each.named)
        if not tops or (is_found := found(model, own, concept := max(tops, key=tops.get))).sum() < MARKED:
            return []
        marked = [own[row] for row in np.random.default_rng(0).permutation(np.flatnonzero(is_found))[:MARKED]]
        marks = as_corrections([(text, concept, 0) for text in marked])
        after = self.train("marked", rows, eval=validation, start_from=model.name_or_path, corrections=marks)[0]
        others = [text for text in own if text not in marked]
        elsewhere = [row["text"] for row in held_out if row["label"] != label]
        shares = [
            [found(each, texts, concept).mean() for each in (model, after)] for texts in (others, new, elsewhere)
        ]
        return [label, concept, *(f"{then:.2f} to {now:.2f}" for then, now in shares)]

    def app(self) -> None:
        """Over HTTP on loopback, as the page asks."""
        model, reviews = self.first[0], list(self.rows["text"])
        long_text, table = " ".join(reviews[:40]), self.folder / "large.csv"
        numbered = [
            {"text": f"{row['text']} ({copy})", "label": row["label"]} for copy in range(12) for row in self.rows
        ]
        Dataset.from_list(numbered).to_csv(table)

        with launch(build_app(model), "127.0.0.1", 0, share=False) as url, httpx.Client(base_url=url) as client:
            ask, rows = partial(post, client), []
            for name, text in {"a review": reviews[0], "forty reviews joined": long_text}.items():
                move = partial(ask, "move", trial=ask("text", text=text)["trial"], changes={0: 0.5})
                rows.append([name, *time_ratio(move, partial(ask, "text", text=text), rounds=5)])
        print_table(["text", "moving, s", "explaining, s", "ratio"], rows)

        start, seconds = time.perf_counter(), {}
        with (
            Workbench(model, str(table), self.folder / "marks.csv") as bench,
            launch(build_app(model, bench), "127.0.0.1", 0, share=False) as url,
            httpx.Client(base_url=url, timeout=60) as client,
        ):
            for path in ("/", "/view/classes", "/view/unnamed", "/view/wrong"):
                client.get(path).raise_for_status()
                seconds[path] = -start + (start := time.perf_counter())
            post(client, "text", text=reviews[0])
            seconds["explaining a text"], done = time.perf_counter() - start, bench.survey.done
        print_table([*seconds, "rows read by then"], [[*(f"{each:.2f} s" for each in seconds.values()), f"{done:,}"]])


def post(client: httpx.Client, path: str, **body: Any) -> Any:
    return client.post(path, json=body, timeout=60).raise_for_status().json()


def as_corrections(rows: list[tuple[str, str, float]]) -> Dataset:
    return Dataset.from_list([dict(zip(COLUMNS, row, strict=True)) for row in rows])


def found(model: Any, texts: list[str], concept: str) -> NDArray[np.bool_]:
    """Only then can it be shown."""
    return read_concepts(model, texts)[0][:, model.config.concept_names.index(concept)] > 0


def main() -> None:
    parser = data_parser(__doc__)
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS)
    parser.add_argument("--reuse", action="store_true", help="start from the model that the last run trained")
    trial = Trial(options := parser.parse_args())
    print(f"The first run took {trial.first[1]:.0f} seconds.")
    for part in options.parts:
        getattr(trial, part)()


if __name__ == "__main__":
    main()
