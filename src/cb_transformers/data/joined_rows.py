"""Extra training rows that join clauses of different texts, and have no class.

Real texts tend to agree with themselves, so a model learns to find bad food next to a rude waiter. In these rows a
clause's neighbors say nothing about it.
"""

from collections.abc import Sequence

import numpy as np
from datasets import Dataset, concatenate_datasets

from .clause_labels import highest_labels
from .rows import column_tensor

NO_CLASS = -100
CLAUSES = 2
# Half as many as there are labeled rows, within these bounds, but never more than twice as many.
FEWEST_ROWS, MOST_ROWS = 200, 1000


def with_joined_rows(rows: Dataset, frame: Sequence[int], max_length: int, seed: int) -> Dataset:
    """`rows` have `clause_ids` and `clause_scores`, and as many special tokens as `frame` says."""
    has_clauses = [any(ids) for ids in rows["clause_ids"]]
    labeled = rows.select(np.flatnonzero(has_clauses)).to_list()
    clauses = [
        (np.array(row["input_ids"])[np.array(row["clause_ids"]) == number].tolist(), scores)
        for row in labeled
        for number, scores in enumerate(row["clause_scores"], 1)
    ]
    clauses = [each for each in clauses if CLAUSES * len(each[0]) + sum(frame) <= max_length]
    if len(clauses) < CLAUSES:
        return rows
    first, (before, after) = labeled[0], frame
    opening, closing = first["input_ids"][:before], first["input_ids"][len(first["input_ids"]) - after :]
    generator, joined = np.random.default_rng(seed), []
    for _ in range(min(max(len(labeled) // 2, FEWEST_ROWS), 2 * len(labeled), MOST_ROWS)):
        tokens, scores = zip(
            *(clauses[i] for i in generator.choice(len(clauses), CLAUSES, replace=False)), strict=True
        )
        numbers = [number for number, each in enumerate(tokens, 1) for _ in each]
        own = {
            "input_ids": [*opening, *(token for each in tokens for token in each), *closing],
            "clause_ids": [0] * before + numbers + [0] * after,
            "clause_scores": list(scores),
            "concept_labels": highest_labels(np.array(scores)).tolist(),
            "labels": np.nan
            if isinstance(first["labels"], float)
            else np.full_like(first["labels"], NO_CLASS).tolist(),
        }
        joined.append(first | own)
    return concatenate_datasets([rows, Dataset.from_list(joined, features=rows.features)])


def without_joined_rows(rows: Dataset) -> Dataset:
    labels = column_tensor(rows, "labels")
    is_number = labels.ndim == 1 and labels.is_floating_point()
    has_class = ~labels.isnan() if is_number else (labels != NO_CLASS).view(len(rows), -1).any(1)
    return rows if has_class.all() else rows.select(has_class.nonzero()[:, 0].tolist())
