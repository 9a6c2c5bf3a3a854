"""Running a classifier over many texts or pictures, up to its concepts."""

import os
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from datasets import Dataset
from datasets import Image as ImageFeature
from PIL import Image
from torch import Tensor
from tqdm.auto import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..data.columns import read_texts
from ..data.pictures import Pictures, open_picture
from ..data.tokens import choose_max_length, choose_tokenizer, encode_texts
from ..models import CBLLMCausalLMConfig, CBLLMSequenceClassificationConfig, VIRALConfig
from ..models.backbone import evaluating
from ..training.peft_support import task_model
from ..training.picture_rows import EMBEDS, embeddings
from .pages import Picture

# Texts are sorted by length within runs of this many, so that the first results come soon.
SORTED_RUN = 2048
BATCH_TOKENS = 2048


class Reading(NamedTuple):
    """A row per input.

    Args:
        states: What the bottleneck read the concepts from.
        concept_logits: A text classifier's, before removals.
        cut: Whether the end of a text was not read.
    """

    concepts: Tensor
    states: Tensor
    concept_logits: Tensor | None = None
    cut: list[bool] | None = None


def concept_model(model: Any, caller: str, processing_class: Any = None) -> PreTrainedModel:
    """The model itself, out of any PEFT wrapper."""
    kinds = (CBLLMSequenceClassificationConfig, CBLLMCausalLMConfig, VIRALConfig)
    if getattr(getattr(model, "config", None), "model_type", None) not in [kind.model_type for kind in kinds]:
        raise TypeError(f"`{caller}` needs a concept bottleneck model, got {type(model).__name__}.")
    model = task_model(model)
    model.check_bottleneck()
    if processing_class is not None and reads_pictures(model):
        model.set_processing_class(processing_class)
    return model


def reads_pictures(model: PreTrainedModel) -> bool:
    return model.config.model_type == VIRALConfig.model_type


def writes_text(model: PreTrainedModel) -> bool:
    return model.config.model_type == CBLLMCausalLMConfig.model_type


def read_text_runs(
    model: PreTrainedModel, texts: Sequence[str], tokenizer: PreTrainedTokenizerBase | None = None
) -> Iterator[Reading]:
    """Readings of one run of `texts` after another."""
    tokenizer = choose_tokenizer(model, tokenizer)
    max_length = model.config.tokens_read(choose_max_length(model, tokenizer))
    with tqdm(total=len(texts), desc="Reading", delay=2, leave=False) as bar:
        for start in range(0, len(texts), SORTED_RUN):
            tokens, cut = encode_texts(tokenizer, texts[start : start + SORTED_RUN], max_length)
            for row in (row for row, ids in enumerate(tokens) if not ids):
                raise ValueError(f"Text {start + row} has no tokens.")
            order, parts = np.argsort([-len(ids) for ids in tokens], kind="stable"), []
            with evaluating(model):
                for rows in _batches(order.tolist(), tokens):
                    parts.append(_read_tokens(model, [tokens[row] for row in rows], tokenizer.pad_token_id or 0))
                    bar.update(len(rows))
                logits, states = (torch.cat(part)[np.argsort(order)] for part in zip(*parts, strict=True))
                concepts = model.bottleneck.activate(logits)
            yield Reading(concepts, states, logits, cut)


def _batches(order: Sequence[int], tokens: list[list[int]]) -> Iterator[Sequence[int]]:
    while len(order):
        size = max(1, BATCH_TOKENS // len(tokens[order[0]]))
        yield order[:size]
        order = order[size:]


def _read_tokens(model: PreTrainedModel, tokens: list[list[int]], padding: int) -> tuple[Tensor, Tensor]:
    """The concepts' logits and the states, of rows of which the first is the longest."""
    ids = torch.tensor([row + [-1] * (len(tokens[0]) - len(row)) for row in tokens], device=model.device)
    states, window_rows, _ = model.encode(ids.masked_fill(ids < 0, padding), (ids >= 0).long())
    logits = model.bottleneck.read(states, window_rows)
    if window_rows is not None:
        sums = states.new_zeros(len(ids), states.shape[1]).index_add(0, window_rows, states)
        states = sums / window_rows.bincount()[:, None]
    return logits, states


def read_embeddings(model: PreTrainedModel, embeds: Tensor) -> Reading:
    with evaluating(model.bottleneck):
        return Reading(model.bottleneck(embeds)[1], embeds)


def read_rows(model: PreTrainedModel, data: Dataset, column: str, tokenizer: Any = None) -> Reading:
    """One reading of all the rows. Pictures' embeddings are cached on disk."""
    if reads_pictures(model):
        return read_embeddings(model, embeddings(model, data, column))
    concepts, states, logits, cut = zip(*read_text_runs(model, read_texts(data, column), tokenizer), strict=True)
    return Reading(torch.cat(concepts), torch.cat(states), torch.cat(logits), [each for run in cut for each in run])


def as_pictures(inputs: Collection[Any]) -> Pictures:
    """From paths and Pillow images."""
    for row, each in enumerate(inputs):
        if not isinstance(each, str | os.PathLike | Image.Image):
            raise TypeError(f"Input {row} is a {type(each).__name__}, not a picture or the path of one.")
    # By its pixels, since a Pillow image may have been changed since its file was opened.
    cells = [open_picture(each) if isinstance(each, Image.Image) else os.fspath(each) for each in inputs]
    return Pictures(Dataset.from_dict({"image": list(map(ImageFeature().encode_example, cells))}))


def shown_pictures(pictures: Pictures) -> list[Picture]:
    return [
        Picture(path or f"row {row}", lambda row=row: pictures.open(row))  # type: ignore[misc]
        for row, path in enumerate(pictures.paths())
    ]


def shown_rows(model: PreTrainedModel, data: Dataset, column: str) -> Sequence[str | Picture]:
    if not reads_pictures(model):
        return read_texts(data, column)
    if EMBEDS in data.column_names and column not in data.column_names:
        return [f"row {row}" for row in range(len(data))]
    return shown_pictures(Pictures(data, column))
