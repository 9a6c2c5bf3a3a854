"""Batching rows of similar length together, which saves padding."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch
from datasets import Dataset
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Sampler
from tqdm.auto import tqdm
from transformers.trainer_pt_utils import get_length_grouped_indices


def row_lengths(rows: Dataset) -> NDArray[np.int32]:
    return pc.list_value_length(rows.with_format("arrow")["input_ids"]).to_numpy()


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
        padding = {"input_ids": self.pad_token_id, "labels": -100, "clause_scores": math.nan}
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


def by_length(lengths: ArrayLike, *, most_rows: float = math.inf, most_tokens: float = math.inf) -> list[list[int]]:
    """The rows' indices in batches, the longest first."""
    lengths, batches = np.asarray(lengths), []
    left = np.argsort(-lengths, kind="stable")
    while len(left):
        size = int(max(1, min(most_rows, most_tokens / max(1, lengths[left[0]]))))
        batches.append(left[:size].tolist())
        left = left[size:]
    return batches


class Batches:
    """Rows of tokens in such batches. Unlike a `DataLoader`, this leaves torch's random state alone."""

    def __init__(self, rows: Dataset | list[dict[str, Any]], collator: Collator, **limits: float) -> None:
        self.rows, self.collator = rows, collator
        lengths = row_lengths(rows) if isinstance(rows, Dataset) else [len(row["input_ids"]) for row in rows]
        self.indices = by_length(lengths, **limits)

    def on(self, device: torch.device, progress: str | None = None) -> Iterator[dict[str, Tensor]]:
        rows = self.rows
        for indices in tqdm(self.indices, desc=progress, disable=progress is None, delay=2, leave=False):
            batch = self.collator(
                rows.__getitems__(indices) if isinstance(rows, Dataset) else [rows[i] for i in indices]
            )
            yield {name: values.to(device) for name, values in batch.items()}

    def in_order(self, parts: Sequence[Tensor]) -> Tensor:
        """From a result per batch to a result per row."""
        return torch.cat(list(parts))[np.argsort(np.concatenate(self.indices))]


class LengthGroupedEpochs(Sampler):
    """The Trainer's `group_by_length`, but by the seed and the epoch alone, so that a run resumes in mid-epoch."""

    def __init__(self, rows: Dataset, batch_size: int, seed: int) -> None:
        self.lengths, self.batch_size, self.seed, self.epoch = row_lengths(rows).tolist(), batch_size, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[int]:
        generator = torch.Generator().manual_seed(self.seed + self.epoch)
        return iter(get_length_grouped_indices(self.lengths, self.batch_size, generator=generator))
