"""Preparing a streamed data set a chunk at a time."""

from collections.abc import Callable
from typing import Any

from datasets import Dataset, IterableDataset

CHUNK_ROWS = 1000
FIT_ROWS = 10_000


def first_rows(data: IterableDataset) -> Dataset:
    """Those that the fits read."""
    for chunk in data.with_format(None).iter(FIT_ROWS):
        return Dataset.from_dict(chunk, features=data.features)
    raise ValueError("The data set has no rows.")


def prepare_stream(data: IterableDataset, prepare: Callable[[Dataset], Dataset]) -> IterableDataset:
    def prepare_chunk(chunk: dict[str, list[Any]], numbers: list[int]) -> dict[str, list[Any]]:
        try:
            return prepare(Dataset.from_dict(dict(chunk), features=data.features)).to_dict()
        except ValueError as error:
            raise ValueError(f"Counting from row {numbers[0]} of the stream: {error}") from error

    columns = data.column_names or list(next(iter(data)))
    settings = {"batched": True, "batch_size": CHUNK_ROWS, "with_indices": True, "remove_columns": columns}
    return data.with_format(None).map(prepare_chunk, **settings).with_format("numpy")
