"""Writing decisions as JSON lines or as CSV."""

import csv
import json
import sys
from collections.abc import Iterable
from typing import Any

from ..analysis.decisions import Explanation
from .output import cell

# A row's key, and its decision if it has anything to decide on.
Result = tuple[str, Explanation | None]


def write_json(results: Iterable[Result], name: str) -> None:
    """The keys are written under `name`, unless that is empty."""
    nothing: dict[str, Any] = dict.fromkeys(["label", "score", "logit", "bias", "remainder"]) | {"concepts": []}
    for key, decision in results:
        print(json.dumps(({name: key} if name else {}) | (decision.to_dict() if decision else nothing)))


def write_csv(results: Iterable[Result], name: str) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow([name, "label", "score", "concepts", "truncated"])
    for key, decision in results:
        cells = ["", "", "", ""]
        if decision:
            label = decision.label if decision.labels is None else "; ".join(decision.labels)
            reasons = "; ".join(f"{each.name} ({each.contribution:+.2f})" for each in decision.concepts)
            cells = [label, f"{decision.score:.4f}", reasons, "yes" if decision.truncated else "no"]
        writer.writerow(map(cell, [key, *cells]))
