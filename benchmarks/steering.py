"""Our steering beside a prompt, a difference-of-means vector and the published recipe, after the same fine-tuning."""

import math
import sys
from argparse import Namespace
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset
from numpy.typing import NDArray

from cb_transformers.data.rows import column_tensor
from cb_transformers.fitting.sampling import Prompts, Tokens, commonest_stem_share, repeated_bigrams
from cb_transformers.reports.audit_language import language_batches, read_language, token_losses
from cb_transformers.reports.probes import cross_fitted

from .common import interval, print_table
from .judges import Fluency
from .language_models import LanguageModels, language_parser
from .steering_methods import Steer, Vectors, prompted, switched, unsteered
from .steering_plot import Point, add_panel, share_at
from .steering_tasks import KINDS, ChatTask, TextTask

PARTS = ["held_out", "empty", "opposed", "off"]
OUR_FACTORS = (0.5, 1, 2)
PUBLISHED_FACTORS = (0.1, 0.3, 1, 1.5)
VECTOR_STRENGTHS = (1, 2, 4, 8, 16)
VECTOR_FACTORS = (0.5, 0.75, 1, 1.5, 2)
MOST_LAYERS = 5
TUNING_SHARE = 4
QUALITIES = ["GPT-2's perplexity", "distinct bigrams", "the commonest stem's share"]
HEADER = ["share with the concept", *QUALITIES]

Wanted = tuple[list[Tokens], list[int]]


def perplexity(loss: float, tokens: float) -> float:
    return math.exp(loss / tokens)


def stem_share(texts: list[str]) -> str:
    return interval(list(map(commonest_stem_share, texts)))


@dataclass
class Cell:
    texts: list[str]
    found: NDArray[np.bool_]
    losses: NDArray[np.float32]
    tokens: NDArray[np.int64]
    distinct: NDArray[np.float64]

    @property
    def point(self) -> Point:
        return Point(perplexity(self.losses.sum(), self.tokens.sum()), self.found.mean(), self.distinct.mean())

    @property
    def merit(self) -> float:
        """What a baseline's settings are chosen by."""
        return self.found.mean() - 0.3 * math.log(self.point.perplexity) + 1.5 * self.distinct.mean()

    def columns(self) -> list[str]:
        fluency = interval(self.losses, self.tokens, statistic=perplexity, digits=1)
        return [interval(self.found), fluency, interval(self.distinct), stem_share(self.texts)]


class Comparison:
    def __init__(self, options: Namespace, task: TextTask, fluency: Fluency) -> None:
        self.options, self.task, self.fluency = options, task, fluency
        name = task.name + "-chats" * isinstance(task, ChatTask)
        self.models = LanguageModels(options, name, task.train, task.validation, task.concepts, task.max_length)
        self.ours, self.plain, self.held_out = (
            self.models.ours(),
            self.models.plain(),
            self.models.prepare(task.held_out),
        )
        kinds = ("empty", "opposed", "leading")
        self.prompts = {kind: self.wanted(self.held_out, kind, options.samples) for kind in kinds}
        validation = self.models.prepare(task.validation)
        halves = [self.wanted(validation, kind, options.samples // TUNING_SHARE // 2) for kind in kinds[:2]]
        self.tuning = halves[0][0] + halves[1][0], halves[0][1] + halves[1][1]

    def wanted(self, rows: Dataset, kind: str, count: int) -> Wanted:
        """At least `count` prompts, as many for each concept, and those concepts."""
        source, concepts = Prompts(self.ours, self.ours.processing_class, rows, 0), range(len(self.task.concepts))
        each = math.ceil(count / len(concepts))
        prompts = [
            [self.task.neutral] * each if kind == "empty" else source.of_rows(concept, kind == "leading", each)
            for concept in concepts
        ]
        return [prompt for some in prompts for prompt in some], np.repeat(concepts, each).tolist()

    def cell(self, steer: Steer, wanted: Wanted) -> Cell:
        prompts, concepts = wanted
        samples = steer(prompts, concepts, self.options.seed)
        texts = self.task.tokenizer.batch_decode(samples, skip_special_tokens=True)
        fluency = self.fluency(list(map(self.task.shown, prompts)), texts)
        distinct = 1 - np.array(list(map(repeated_bigrams, samples)))
        return Cell(texts, self.task.judge(texts) == concepts, *fluency, distinct)

    def best(self, candidates: dict[Any, Steer]) -> Any:
        """The baselines are tuned on validation rows by the judges themselves, which can only favor them."""
        merits = {setting: self.cell(steer, self.tuning).merit for setting, steer in candidates.items()}
        print(merits, file=sys.stderr)
        return max(merits, key=merits.__getitem__)

    @cached_property
    def methods(self) -> dict[str, tuple[dict[str, Steer], str]]:
        """Each method's settings for its curve, and the chosen one."""
        names = self.task.methods if self.options.methods is None else self.options.methods
        found = {"plain": ({"unsteered": unsteered(self.plain)}, "unsteered")}
        factors = OUR_FACTORS if names or self.options.plot else (1,)
        found["ours"] = {f"{factor:g} times": switched(self.ours, factor=factor) for factor in factors}, "1 times"
        if "prompt" in names:
            wordings = {key: prompted(self.plain, instruct) for key, instruct in self.task.instructors().items()}
            found["prompt"] = {(wording := self.best(wordings)): wordings[wording]}, wording
        if "vector" in names:
            vectors = Vectors(self.plain, self.models.prepare(self.task.train))
            layers = np.unique(np.linspace(0, len(vectors.differences) - 1, MOST_LAYERS).round()).astype(int)
            strength = self.best({each: vectors.at(layers[len(layers) // 2], each) for each in VECTOR_STRENGTHS})
            layer = self.best({layer: vectors.at(layer, strength) for layer in layers.tolist()})
            strengths = [factor * strength for factor in VECTOR_FACTORS]
            settings = {f"layer {layer + 1}, strength {each:g}": vectors.at(layer, each) for each in strengths}
            found["vector"] = settings, self.best(settings)
        if "published" in names:
            model = self.models.ours("published")
            settings = {f"value {100 * factor:g}": switched(model, factor=factor) for factor in PUBLISHED_FACTORS}
            found["published"] = {(value := self.best(settings)): settings[value]}, value
        return found

    def report_held_out(self) -> None:
        batches, labels = language_batches(self.held_out), column_tensor(self.held_out, "concept_labels")
        (ours, tokens), (plain, _) = (token_losses(model, batches) for model in (self.ours, self.plain))
        reading, truth = read_language(self.ours, batches), labels.argmax(1)
        rows = [
            ["the judge's accuracy", interval(self.task.judge(list(self.task.real_texts["text"])) == truth.numpy())],
            ["concept accuracy", interval(reading.concepts.argmax(1) == truth)],
            [
                "perplexity, plain and ours",
                " and ".join(f"{perplexity(x.sum(), tokens.sum()):.2f}" for x in (plain, ours)),
            ],
            ["ours over plain", interval(ours - plain, tokens, statistic=perplexity)],
        ]
        for name, hidden in (("linear", 0), ("non-linear", 64)):
            guesses = cross_fitted(reading.unsupervised, labels, True, hidden).argmax(1)
            rows.append([f"leakage to a {name} probe (chance {labels.mean(0).max():.3f})", interval(guesses == truth)])
        for switch, buffer in (("on", self.ours.bottleneck.strength), ("off", self.ours.bottleneck.off_strength)):
            rows.append([f'strengths of "{switch}"', ", ".join(f"{each:g}" for each in buffer.tolist())])
        if (context := getattr(self.ours.bottleneck, "context", None)) is not None:
            rows.append(["the norm of the context layer's output weights", f"{context.out.weight.norm():.1f}"])
        print_table([f"{len(truth)} held-out rows", "measured"], rows)

    def report_empty(self) -> None:
        empty = {"ours, unsteered": self.cell(unsteered(self.ours), self.prompts["empty"])}
        for name, (settings, chosen) in self.methods.items():
            empty[f"{name}, {chosen}"] = self.cell(settings[chosen], self.prompts["empty"])
        print_table(["from an empty prompt", *HEADER], [[name, *cell.columns()] for name, cell in empty.items()])
        self.print_samples("empty", empty["ours, 1 times"])

    def report_opposed(self) -> None:
        opposed = {
            name: {setting: self.cell(steer, self.prompts["opposed"]) for setting, steer in settings.items()}
            for name, (settings, _) in self.methods.items()
        }
        rows = [[f"{name}, {key}", *cell.columns()] for name, cells in opposed.items() for key, cell in cells.items()]
        print_table(["from an opposed prompt", *HEADER], rows)
        self.print_samples("opposed", opposed["ours"]["1 times"])
        curves = {name: [cell.point for cell in cells.values()] for name, cells in opposed.items()}
        rows = []
        for name, points in (each for each in curves.items() if each[0] not in ("plain", "ours")):
            at = opposed[name][self.methods[name][1]].point
            ours, theirs = curves["plain"] + curves["ours"], curves["plain"] + points
            own = opposed["ours"]["1 times"].point
            pairs = (own.share, share_at(theirs, own.perplexity)), (share_at(ours, at.perplexity), at.share)
            rows.append([name, *("{:.3f} against {:.3f}".format(*pair) for pair in pairs)])
        if rows:
            print_table(["ours against", "at our perplexity", "at theirs"], rows)
        if self.options.plot:
            title = f"{self.task.name}{' chats' * self.options.chats}, {Path(self.options.backbone).name}"
            add_panel(self.options.plot, title, curves)

    def report_off(self) -> None:
        before, after = (
            self.cell(s, self.prompts["leading"]) for s in (unsteered(self.ours), switched(self.ours, "off"))
        )
        fall = interval(after.found, before.found, statistic=lambda now, then: 1 - now / then)
        rows = [["ours, unsteered", *before.columns(), ""], ['ours, "off"', *after.columns(), fall]]
        print_table(["from a prompt of the concept", *HEADER, "fall"], rows)
        self.print_samples("leading", after)

    def print_samples(self, kind: str, cell: Cell) -> None:
        rows, (prompts, concepts) = [], self.prompts[kind]
        for index in np.random.default_rng(0).choice(len(concepts), 6, replace=False).tolist():
            request = f"{self.task.concepts[concepts[index]]} {'off' if kind == 'leading' else 'on'}"
            rows.append([request, repr(self.task.shown(prompts[index])), repr(cell.texts[index])])
        print_table(["random samples of ours", "prompt", "sample"], rows)


def main() -> None:
    parser = language_parser(__doc__)
    parser.add_argument("--sets", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument(
        "--methods", nargs="*", choices=TextTask.methods, help="beside ours; by default all that apply"
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--chats", action="store_true", help="make chats of the rows, for a chat backbone")
    parser.add_argument("--plot", type=Path, help="an image of steerability against perplexity, to add a panel to")
    options, fluency = parser.parse_args(), Fluency()
    for name in options.sets:
        task = (ChatTask if options.chats else TextTask)(options, name)
        comparison = Comparison(options, task, fluency)
        print(f"\n{name}: {options.backbone}, {len(task.train)} training rows, {options.split} rows")
        for part in options.parts:
            getattr(comparison, f"report_{part}")()


if __name__ == "__main__":
    main()
