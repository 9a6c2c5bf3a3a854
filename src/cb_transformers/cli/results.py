"""Writing decisions as JSON lines, as CSV or for a person."""

import csv
import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from ..analysis.decisions import Decision
from .output import cell, printable


def write_json(decisions: Iterable[Decision | None], name: str, keys: Sequence[str] | None) -> None:
    nothing: dict[str, Any] = dict.fromkeys(["label", "score", "logit", "bias", "remainder"]) | {"concepts": []}
    for row, decision in enumerate(decisions):
        print(json.dumps(({name: keys[row]} if keys else {}) | (decision.to_dict() if decision else nothing)))


def write_csv(decisions: Iterable[Decision | None], name: str, keys: Sequence[str]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow([name, "label", "score", "concepts"])
    for key, decision in zip(keys, decisions, strict=True):
        cells = ["", "", ""]
        if decision:
            label = decision.label if decision.labels is None else "; ".join(decision.labels)
            reasons = "; ".join(f"{each.name} ({each.contribution:+.2f})" for each in decision.concepts)
            cells = [label, f"{decision.score:.4f}", reasons]
        writer.writerow(map(cell, [key, *cells]))


def write_explanation(decision: Decision) -> None:
    if decision.labels is not None:
        print(printable(f"Labels: {'; '.join(decision.labels) or 'none'}. The likeliest:"))
    print(f"{printable(decision.label)} ({decision.score:.1%})")
    for each in decision.concepts:
        print(f"  {each.contribution:+6.2f}  {printable(each.name)} (activation {each.activation:.2f})")
    print(f"  {decision.remainder:+6.2f}  the other concepts\n  {decision.bias:+6.2f}  bias")
