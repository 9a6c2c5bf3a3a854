"""How many of a classifier's decisions have reasons, and how many of those reasons are true."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ..concepts import ConceptSet
from ..data.columns import read_texts
from .audit import Audit, share
from .audit_classifier import NONE_NAMED, Rows
from .audit_truth import choose_judge, own_labels
from .decisions import Explanation

MOST_JUDGED = 300
# The precision is flagged if all of its interval lies under this, and a concept is named if its own does.
LOWEST_PRECISION = 0.7
LOWEST_SHARE = 0.05


def measure_naming(audit: Audit, rows: Rows) -> None:
    named = share(rows.named)
    sentence = f"The concepts make {named[0]:.0%} of the decisions, and only those have reasons."
    audit.add("named_share", named, sentence, flagged=named[1][1] < LOWEST_SHARE)


def measure_reasons(
    audit: Audit, rows: Rows, scorer: Any, explain: Callable[[list[str]], Iterable[Explanation]]
) -> None:
    """Judge the top reason of each named decision, so that a concept counts as often as it is shown."""
    measure_naming(audit, rows)
    labels, texts = own_labels(rows), read_texts(rows.data, rows.column)
    by_people, named = not np.isnan(labels).all(), np.flatnonzero(rows.named)
    if not by_people:
        named = np.random.default_rng(0).permutation(named)[:MOST_JUDGED]
    explained = zip(named, explain([texts[row] for row in named]) if len(named) else (), strict=True)
    reasons = {row: each.concepts[0] for row, each in explained if _has_reason(each)}
    if not reasons:
        return audit.skip(NONE_NAMED, "reason_precision")
    concepts = ConceptSet(rows.model.config.concepts)
    shown = np.array([concepts.names.index(each.name) for each in reasons.values()])
    if by_people:
        verdicts, source = labels[list(reasons), shown], "your labels"
    elif scorer is None:
        return audit.skip(
            "The data has no concept labels of your own, and no scorer was to be used.", "reason_precision"
        )
    else:
        claims = [each.evidence.text if each.evidence else texts[row] for row, each in reasons.items()]
        try:
            judge, source = choose_judge(rows.model.config, scorer)
            verdicts = judge.score(claims, concepts.descriptions, shown[:, None] == np.arange(len(concepts)))
        except OSError as error:
            if scorer != "auto":
                raise
            return audit.skip(f"No scorer loaded: {error}", "reason_precision")
        verdicts = verdicts[range(len(shown)), shown]
    known = ~np.isnan(verdicts)
    _report(audit, [concepts.names[index] for index in shown[known]], verdicts[known] > 0.5, source)


def _has_reason(explanation: Explanation) -> bool:
    return bool(explanation.concepts) and (explanation.is_number or explanation.concepts[0].contribution > 0)


def _report(audit: Audit, shown: list[str], is_true: Any, source: str) -> None:
    precision = share(is_true)
    sentence = f"By {source}, {is_true.sum()} of {len(is_true)} top reasons are true ({precision[0]:.0%})."
    if is_low := precision[1][1] < LOWEST_PRECISION:
        sentence = f"Many reasons are false. {sentence}"
    audit.add("reason_precision", precision, sentence, is_low, "None of the top reasons has a label.")
    records = []
    for name in dict.fromkeys(shown):
        value, (_, highest) = share(verdicts := is_true[[each == name for each in shown]])
        records.append(
            {"concept": name, "shown": len(verdicts), "true": value, "unreliable": highest < LOWEST_PRECISION}
        )
    audit.tables["reasons_by_concept"] = sorted(records, key=lambda record: -record["shown"])
