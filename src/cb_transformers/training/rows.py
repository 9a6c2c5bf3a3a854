"""Turning a user's data set into the rows that a model reads, and rows into batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from datasets import Dataset
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase
from transformers.utils import logging

from ..data.columns import read_texts, require_dataset
from ..data.tokens import encode_texts

logger = logging.get_logger(f"transformers.{__name__}")

TOKEN_COLUMNS = ("input_ids", "attention_mask", "token_type_ids")


def tokenize(data: Dataset, tokenizer: PreTrainedTokenizerBase, text_column: str, max_length: int) -> Dataset:
    """Return the token columns alone. Data that has `input_ids` is taken as it is."""
    require_dataset(data)
    if "input_ids" in data.column_names:
        return data.with_format(None).select_columns([name for name in TOKEN_COLUMNS if name in data.column_names])
    read_texts(data, text_column)

    def encode(texts: list[str]) -> dict[str, list[Any]]:
        rows, cut = encode_texts(tokenizer, texts, max_length)
        return {"input_ids": rows, "cut": cut}

    texts = data.with_format(None).select_columns([text_column])
    rows = texts.map(encode, input_columns=text_column, batched=True, remove_columns=text_column, desc="Tokenizing")
    for row in np.flatnonzero(row_lengths(rows) == 0)[:1]:
        raise ValueError(f"Row {row} of the column {text_column!r} has no tokens.")
    if cut := pc.sum(rows.with_format("arrow")["cut"]).as_py():
        logger.warning(f"{cut} of {len(rows)} texts were cut after {max_length} tokens. The rest of them is not read.")
    return rows.remove_columns("cut")


def token_inputs(batch: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: batch[name] for name in TOKEN_COLUMNS if name in batch}


def row_lengths(rows: Dataset) -> NDArray[np.int32]:
    return pc.list_value_length(rows.with_format("arrow")["input_ids"]).to_numpy()


def with_array(rows: Dataset, column: str, values: NDArray[Any]) -> Dataset:
    array = (
        pa.array(values) if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
    )
    return rows.add_column(column, array)


def column_tensor(rows: Dataset, column: str) -> Tensor:
    """The inverse of `with_array`."""
    return torch.tensor(rows.with_format("numpy", columns=[column])[:][column])


@dataclass
class Collator:
    """Pads on the right, whichever side the tokenizer prefers.

    Args:
        token_labels: Whether `labels` has an entry per token. If the rows lack it, it is their `input_ids`.
    """

    pad_token_id: int
    token_labels: bool = False

    def __call__(self, rows: Sequence[dict[str, Any]]) -> dict[str, Tensor]:
        columns = {name: [torch.as_tensor(row[name]) for row in rows] for name in rows[0]}
        columns.setdefault("attention_mask", [torch.ones_like(ids) for ids in columns["input_ids"]])
        padding = {"input_ids": self.pad_token_id, "labels": -100}
        batch = {
            name: pad_sequence(values, batch_first=True, padding_value=padding.get(name, 0))
            if values[0].ndim
            else torch.stack(values)
            for name, values in columns.items()
        }
        if self.token_labels:
            # By the mask and not by the id, since the padding token is often the end token too.
            batch["labels"] = batch.get("labels", batch["input_ids"]).masked_fill(batch["attention_mask"] == 0, -100)
        return batch


def sample_rows(rows: Dataset, limit: int) -> Dataset:
    """At most `limit` rows, the same ones each time."""
    if len(rows) <= limit:
        return rows
    return rows.select(np.random.default_rng(0).permutation(len(rows))[:limit], keep_in_memory=True)


def sorted_batches(
    rows: Dataset, collator: Collator, batch_size: int, device: torch.device, progress: str | None
) -> Iterator[dict[str, Tensor]]:
    """Batch rows of similar length together. Unlike a `DataLoader`, this leaves torch's random state alone."""
    order = np.argsort(-row_lengths(rows), kind="stable")
    for start in tqdm(range(0, len(order), batch_size), desc=progress, disable=progress is None, leave=False):
        batch = collator(rows.__getitems__(order[start : start + batch_size].tolist()))
        yield {name: values.to(device) for name, values in batch.items()}
