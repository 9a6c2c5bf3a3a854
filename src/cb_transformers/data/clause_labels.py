"""The `clause_labels` column: for each row, a list of clauses, each with its `text` and its `labels` by name."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from ..clauses import Span
from .batches import row_lengths
from .rows import column_tensor
from .tokens import placed_tokens

COLUMN = "clause_labels"

Floats = NDArray[np.float32]


def with_clause_labels(data: Dataset, by_row: list[list[str]], labels: Floats, names: Sequence[str]) -> Dataset:
    """`labels` has a row for each clause in `by_row`, in order."""
    texts = pa.array(by_row, pa.list_(pa.string()))
    named = pa.StructArray.from_arrays(list(np.ascontiguousarray(labels.T)), names=list(names))
    clauses = pa.StructArray.from_arrays([texts.flatten(), named], names=["text", "labels"])
    data = data.remove_columns(COLUMN) if COLUMN in data.column_names else data
    return data.add_column(COLUMN, pa.ListArray.from_arrays(texts.offsets, clauses))


def clause_names(data: Dataset) -> list[str]:
    """The concepts that `data` has clause labels for."""
    if COLUMN not in data.column_names:
        return []
    try:
        clause = data.features[COLUMN].feature
        return [] if getattr(clause, "dtype", None) == "null" else list(clause["labels"])
    except (AttributeError, KeyError, TypeError):
        raise ValueError(
            f"The column {COLUMN!r} must hold lists of clauses, as `score_clauses` writes them. JSON and Parquet keep "
            "those, and CSV does not."
        ) from None


def read_clause_labels(data: Dataset, names: Sequence[str]) -> list[tuple[list[str], Floats]]:
    """Each row's clauses, and their `(clauses, names)` labels, with NaN for a name that the column lacks."""
    column = data.with_format("arrow", columns=[COLUMN])[:][COLUMN].combine_chunks()
    ends, clauses = pc.list_value_length(column).fill_null(0).to_numpy().cumsum(), column.flatten()
    texts, labels = [], np.full((len(clauses), len(names)), np.nan, dtype=np.float32)
    if len(clauses):
        texts, stored = clauses.field("text").to_pylist(), clauses.field("labels")
        for index, name in enumerate(names):
            if stored.type.get_field_index(name) >= 0:
                labels[:, index] = stored.field(name).cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)
    return [(texts[start:end], labels[start:end]) for start, end in zip([0, *ends], ends, strict=False)]


def highest_labels(labels: Floats) -> Floats:
    """A text has a concept if any of its clauses has, and lacks it only if all are known to."""
    highest = np.nan_to_num(labels).max(0, initial=0)
    return np.where(np.isnan(labels).any(0) & (highest <= 0.5), np.nan, highest)


def with_clause_inputs(
    rows: Dataset, texts: Sequence[str], labeled: list[tuple[list[str], Floats]], tokenizer: PreTrainedTokenizerBase
) -> Dataset:
    """Give the prepared `rows` of these `texts` the model's `clause_ids` and `clause_scores`."""
    all_ids, all_scores = [], []
    for text, (clauses, labels), whole, length in zip(
        texts, labeled, column_tensor(rows, "concept_labels").numpy(), row_lengths(rows), strict=True
    ):
        # A label for the whole text may be a person's, so it overrules those of the clauses.
        labels = np.where(whole <= 0.5, np.fmin(labels, whole), labels)
        labels[:, (whole > 0.5) & ~(labels > 0.5).any(0)] = np.nan
        spans, ids, scores = _located(clauses, text), np.zeros(length, dtype=np.int64), []
        for clause, tokens in zip(spans, placed_tokens(tokenizer, text, list(spans.values()), length), strict=True):
            if tokens:
                scores.append(labels[clause])
                ids[tokens.start : tokens.stop] = len(scores)
        all_ids.append(ids)
        all_scores.append(scores or [np.full_like(whole, np.nan)])
    return rows.add_column("clause_ids", pa.array(all_ids)).add_column("clause_scores", pa.array(all_scores))


def _located(clauses: Sequence[str], text: str) -> dict[int, Span]:
    """By their number. A text that was changed after it was scored may have lost some."""
    spans, end = {}, 0
    for number, clause in enumerate(clauses):
        if (start := text.find(clause, end)) >= 0:
            spans[number] = start, (end := start + len(clause))
    return spans
