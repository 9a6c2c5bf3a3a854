"""Turning a user's data set into the rows that a model reads: tokens, classes and their weights."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from datasets import Dataset
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedTokenizerBase
from transformers.utils import logging

from ..modeling.configuration_concepts import ClassifierConfig, closest_names
from .batches import row_lengths
from .columns import declared_names, read_labels, read_texts, require_dataset
from .tokens import encode_texts

logger = logging.get_logger(f"transformers.{__name__}")


TOKEN_COLUMNS = ("input_ids", "attention_mask", "token_type_ids")

ClassWeights: TypeAlias = Mapping[str, float] | str | None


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
    if (empty := row_lengths(rows) == 0).any():
        raise ValueError(f"Row {empty.argmax()} of the column {text_column!r} has no tokens.")
    if cut := pc.sum(rows.with_format("arrow")["cut"]).as_py():
        logger.warning(f"{cut} of {len(rows)} texts were cut after {max_length} tokens. The rest of them is not read.")
    return rows.remove_columns("cut")


def token_inputs(batch: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: batch[name] for name in TOKEN_COLUMNS if name in batch}


def with_array(rows: Dataset, column: str, values: NDArray[Any]) -> Dataset:
    array = (
        pa.array(values) if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
    )
    return rows.add_column(column, array)


def column_tensor(rows: Dataset, column: str) -> Tensor:
    """The inverse of `with_array`."""
    return torch.tensor(rows.with_format("numpy", columns=[column])[:][column])


def sample_rows(rows: Dataset, limit: int) -> Dataset:
    """At most `limit` rows, the same ones each time."""
    if len(rows) <= limit:
        return rows
    return rows.select(np.random.default_rng(0).permutation(len(rows))[:limit], keep_in_memory=True)


def class_labels(data: Dataset, config: ClassifierConfig, label_column: str, encoded: bool) -> NDArray[Any]:
    """The classes as the model takes them: an index each, or zeros and ones for a multi-label model.

    Rows that are `encoded` already may have them so, as `labels`.
    """
    if encoded and label_column not in data.column_names and "labels" in data.column_names:
        label_column = "labels"
        if declared_names(data, "labels") is None:
            return data.with_format("numpy", columns=["labels"])[:]["labels"]
    table = read_labels(data, label_column, config.class_names, ordered=bool(config.ordered_labels))
    if (empty := np.isnan(table[:, 0])).any():
        raise ValueError(f"Row {empty.argmax()} of the column {label_column!r} has no label.")
    if config.multi_label:
        return table
    if (wrong := table.sum(1) != 1).any():
        row = wrong.argmax()
        raise ValueError(
            f"Row {row} of the column {label_column!r} has {int(table[row].sum())} labels. For other than one label "
            "per row, build the model with `problem_type='multi_label_classification'`."
        )
    return table.argmax(1)


def class_members(rows: Dataset, config: ClassifierConfig) -> Tensor:
    """`(rows, classes)`: which of the prepared `rows` are in which class."""
    labels = column_tensor(rows, "labels")
    return labels > 0.5 if labels.ndim == 2 else labels[:, None] == torch.arange(config.num_labels)


def with_loss_weights(rows: Dataset, config: ClassifierConfig, class_weights: ClassWeights) -> Dataset:
    """Give `rows` a weight for each entry of their `labels`. They average 1, so the other losses keep their say.

    In a multi-label model, a class's weight is that of its positives against its negatives.
    """
    if class_weights is None:
        return rows
    names, labels = config.class_names, column_tensor(rows, "labels").numpy()
    if class_weights == "balanced":
        counts = labels.sum(0) if config.multi_label else np.bincount(labels, minlength=len(names))
        against = (len(labels) - counts).clip(min=1) if config.multi_label else 1
        by_class = against / counts.clip(min=1)
    elif isinstance(class_weights, Mapping):
        for name, weight in class_weights.items():
            if name not in names:
                raise ValueError(f"`class_weights` names the unknown class {name!r}. {closest_names(name, names)}")
            if not 0 < weight < math.inf:
                raise ValueError(f"The weight of the class {name!r} must be finite and above 0, got {weight}.")
        by_class = np.array([class_weights.get(name, 1) for name in names], dtype=float)
    else:
        raise ValueError(
            f"`class_weights` must be 'balanced' or a mapping from class to weight, got {class_weights!r}."
        )
    weights = np.where(labels > 0.5, by_class, 1) if config.multi_label else by_class[labels]
    return with_array(rows, "loss_weights", (weights / weights.mean()).astype(np.float32))


def require_all(members: Tensor, names: Sequence[str], kind: str) -> None:
    """`members` says which of `names` each row has."""
    if missing := [name for name, found in zip(names, members.any(0).tolist(), strict=True) if not found]:
        others = f" or {len(missing) - 1:,} others" if len(missing) > 1 else ""
        raise ValueError(
            f"None of the {len(members):,} rows to fit on has the {kind} {missing[0]!r}{others}, so the model would "
            "not know it afterwards. Add rows that have it."
        )


def covering_sample(rows: Dataset, members: Tensor, limit: int) -> Dataset:
    """`limit` rows, the same ones each time, and one more for each class that those lack."""
    if len(rows) <= limit:
        return rows
    chosen = np.random.default_rng(0).permutation(len(rows))[:limit]
    missed = members.any(0) & ~members[chosen].any(0)
    return rows.select([*chosen, *members[:, missed].byte().argmax(0).unique().tolist()], keep_in_memory=True)
