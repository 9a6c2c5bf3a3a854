"""VIRAL's accuracy table and consistency plot, with agreement and controls beside them, and a sweep."""

import argparse
import operator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from torch import Tensor

import cb_transformers as cbt
from cb_transformers.labeling.embeddings import DEFAULT_ENCODER, DualEncoder

from .common import interval, mean_gap, print_table
from .image_baselines import Answer
from .image_methods import METHODS, UNLABELED, Methods
from .image_sets import SUBSETS, load_image_set

SWEEP = {
    "alignment_loss_weight": [0.0, 0.25, 0.75, 2.0, 5.0],
    "gate_temperature": [0.1, 0.5, 2.0],
    "concepts_per_image": [1, 3, 10, 30],
}
SWEPT_SHARES = [0.1, 0.3, 1.0]
HEADER = ["concepts per image", "accuracy, %", "less the probe", "named", "consistency", "agreement", "its gain"]


@dataclass
class Result:
    correct: NDArray[np.float64]
    per_image: float | None = None
    consistency: float = np.nan
    agreements: NDArray[np.float64] | None = None
    gains: NDArray[np.float64] | None = None
    named: float | None = None

    def cells(self, probe: "Result") -> list[str]:
        return [
            "" if self.per_image is None else f"{self.per_image:.1f}".removesuffix(".0"),
            f"{self.correct.mean():.1f}",
            "" if self is probe else interval(self.correct, probe.correct, statistic=operator.sub, digits=1),
            "" if self.named is None else f"{self.named:.3f}",
            "" if self.per_image is None else f"{self.consistency:.3f}",
            *(known_interval(each) for each in (self.agreements, self.gains)),
        ]


def known_interval(values: NDArray[np.float64] | None) -> str:
    return "" if values is None or np.isnan(values).all() else interval(values[~np.isnan(values)])


def agreements(shown: Tensor, human_labels: NDArray[np.float32]) -> tuple[NDArray[np.float64], ...]:
    """By image: the mean label of its concepts, and that less their mean label in any image."""
    by_image = (
        [cbt.concept_agreement(*pair) for pair in zip(shown[:, None], labels[:, None], strict=True)]
        for labels in (human_labels, human_labels - np.nanmean(human_labels, 0))
    )
    return tuple(map(np.array, by_image))


def score(methods: Methods, answer: Answer, human_labels: NDArray[np.float32] | None) -> Result:
    result = Result(100.0 * (answer.classes == methods.truth).numpy())
    result.named = None if answer.named is None else float(answer.named.float().mean())
    if answer.shown is not None and answer.shown.any():
        result.per_image = answer.read or float(answer.shown.sum() / answer.shown.any(1).sum())
        result.consistency = cbt.concept_consistency(answer.shown, methods.embeds[1])
        if human_labels is not None:
            result.agreements, result.gains = agreements(answer.shown, human_labels)
    return result


def compare(methods: Methods, names: list[str]) -> dict[str, Result]:
    labels = methods.data.human_labels
    results = {
        name: score(methods, methods.run(METHODS[name]), None if name in UNLABELED else labels)
        for name in dict.fromkeys(["probe", *names])
    }
    print_table(["method", *HEADER], [[name, *each.cells(results["probe"])] for name, each in results.items()])
    if {"ours", "sparse cdm", "most similar"} <= results.keys():
        ours, similar = results["ours"], results["most similar"]
        known = ~np.isnan(ours.agreements + similar.agreements)
        gaps = [
            interval(ours.correct, results["sparse cdm"].correct, statistic=operator.sub, digits=1),
            interval(ours.agreements[known], similar.agreements[known], statistic=operator.sub),
        ]
        print_table(["our accuracy less sparse CDM's", "our agreement less that of the most similar"], [gaps])
    return results


def sweep(methods: Methods, probe: Result) -> None:
    table, labels, attributes = [], methods.data.human_labels, methods.data.attributes
    for name, values in SWEEP.items():
        for value in values:
            answer = methods.run(partial(Methods.viral, **{name: value}))
            table.append([f"`{name}`", f"{value:g}", *score(methods, answer, labels).cells(probe)])
    order = np.random.default_rng(methods.seed).permutation(len(attributes))
    for share in SWEPT_SHARES:
        kept = np.sort(order[: max(1, round(share * len(order)))])
        answer = methods.run(partial(Methods.viral, concepts=cbt.ConceptSet([attributes[i] for i in kept])))
        table.append(["concepts listed", str(len(kept)), *score(methods, answer, labels[:, kept]).cells(probe)])
    print_table(["setting", "value", *HEADER], table)


def plot(results: dict[str, dict[str, Result]], file: Path) -> None:
    """Consistency above agreement, since the first alone rewards concepts that mean nothing."""
    figure = Figure(figsize=(3 * len(results) + 1, 5.5), layout="constrained")
    panels = figure.subplots(2, len(results), sharex="row", sharey=True, squeeze=False)
    for (name, by_method), (upper, lower) in zip(results.items(), panels.T, strict=True):
        shown = {method: each for method, each in reversed(by_method.items()) if each.per_image is not None}
        agreements = [np.nan if each.agreements is None else np.nanmean(each.agreements) for each in shown.values()]
        upper.plot([each.consistency for each in shown.values()], list(shown), "o")
        lower.barh(list(shown), agreements)
        upper.grid(axis="y")
        upper.set(title=name, xlabel="concept consistency")
        lower.set(xlabel="agreement with human labels")
    figure.savefig(file, dpi=80)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the subsets, or of the archives")
    parser.add_argument("--sets", nargs="+", default=SUBSETS, help="names in that folder, such as CUB_200_2011.tgz")
    parser.add_argument("--methods", nargs="*", choices=list(METHODS), default=list(METHODS))
    parser.add_argument("--split", choices=["test", "validation"], default="test", help="tune on validation only")
    parser.add_argument("--no-sweep", action="store_true", help="skip the sweep, which runs on the first set")
    parser.add_argument("--encoder", default=DEFAULT_ENCODER)
    parser.add_argument("--image-model", default="microsoft/resnet-50")
    parser.add_argument("--plot", type=Path, default=Path("consistency.png"))
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    encoder, results = DualEncoder(options.encoder), {}
    for name in options.sets:
        data = load_image_set(options.data / name, options.split)
        methods = Methods(data, encoder, options.image_model, options.seed)
        print(f"\n{name}: {len(data.train)} training images, {len(data.held_out)} {options.split} images")
        results[name] = compare(methods, options.methods)
        if name == options.sets[0] and not options.no_sweep:
            sweep(methods, results[name]["probe"])
    gaps = {
        method: [each[method].correct - each["probe"].correct for each in results.values()]
        for method in options.methods
        if method not in ("probe", "fixed list")
    }
    print_table(["method", "mean less the probe"], [[method, mean_gap(each)] for method, each in gaps.items()])
    plot(results, options.plot)


if __name__ == "__main__":
    main()
