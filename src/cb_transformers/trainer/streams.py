"""Preparing a streamed data set a chunk at a time."""

from collections.abc import Callable
from itertools import groupby
from typing import Any

from datasets import Dataset, IterableDataset

from ..data.columns import read_column

PREPARED_AT_ONCE = 1000
FIT_ROWS = 10_000


def first_rows(data: IterableDataset) -> Dataset:
    """Those that the fits read."""
    for chunk in data.with_format(None).iter(FIT_ROWS):
        return Dataset.from_dict(chunk, features=data.features)
    raise ValueError("The data set has no rows.")


def rows_to_fit(data: IterableDataset, prepare_and_check: Callable[[Dataset], Dataset], label_column: str) -> Dataset:
    """The stream's first rows, prepared. They stand for all of it, which those of a sorted stream cannot."""
    first = first_rows(data)
    if len(first) < FIT_ROWS:
        return prepare_and_check(first)
    advice = (
        f"The fits read a stream's first {FIT_ROWS:,} rows. If it is sorted, shuffle all of it, or interleave a "
        "stream per class."
    )
    if label_column in first.column_names:
        runs = [label for label, _ in groupby(map(str, read_column(first, label_column)))]
        if len(runs) == len(set(runs)):
            raise ValueError(f"The stream comes class by class, and starts with {runs[0]!r:.80}. {advice}")
    try:
        return prepare_and_check(first)
    except ValueError as error:
        raise ValueError(f"{error} {advice}") from error


def prepare_stream(data: IterableDataset, prepare: Callable[[Dataset], Dataset]) -> IterableDataset:
    def prepare_chunk(chunk: dict[str, list[Any]], numbers: list[int]) -> dict[str, list[Any]]:
        try:
            return prepare(Dataset.from_dict(dict(chunk), features=data.features)).to_dict()
        except ValueError as error:
            raise ValueError(f"Counting from row {numbers[0]} of the stream: {error}") from error

    columns = data.column_names or list(next(iter(data)))
    settings = {"batched": True, "batch_size": PREPARED_AT_ONCE, "with_indices": True, "remove_columns": columns}
    return data.with_format(None).map(prepare_chunk, **settings).with_format("numpy")
