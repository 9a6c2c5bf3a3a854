"""Running a language model over many texts or conversations."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from datasets import Dataset
from torch import Tensor
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from ..data.tokens import choose_max_length
from ..models.backbone import evaluating
from ..models.losses import masked_mean
from ..models.modeling_cbllm_causal_lm import supervised_positions
from ..training.language_rows import language_rows
from ..training.rows import Collator, row_lengths

BATCH_TOKENS = 512


class Batches(NamedTuple):
    """`rows` in batches of similar length. `order` lists the row at each place."""

    rows: Dataset
    order: Any
    batches: Sequence[dict[str, Tensor]]

    def in_order(self, parts: list[Tensor]) -> Tensor:
        return torch.cat(parts).cpu()[np.argsort(self.order)]


class LanguageReading(NamedTuple):
    """A row per text: its concepts, and the mean of its unsupervised part without the first token."""

    concepts: Tensor
    unsupervised: Tensor


def language_batches(model: PreTrainedModel, tokenizer: Any, data: Dataset, text_column: str) -> Batches:
    rows, _ = language_rows(data, tokenizer, text_column, choose_max_length(model, tokenizer), split=False)
    return in_batches(rows, tokenizer.pad_token_id or 0)


def in_batches(rows: Dataset, padding: int = 0) -> Batches:
    lengths, collator, batches = row_lengths(rows), Collator(padding, token_labels=True), []
    left = order = np.argsort(-lengths, kind="stable")
    while len(left):
        size = max(1, BATCH_TOKENS // lengths[left[0]])
        batches.append(collator(rows.__getitems__(left[:size].tolist())))
        left = left[size:]
    return Batches(rows, order, batches)


def read_language(model: PreTrainedModel, data: Batches) -> LanguageReading:
    concepts, unsupervised, bottleneck = [], [], model.bottleneck
    with evaluating(model):
        for batch in tqdm(data.batches, desc="Reading", delay=2, leave=False):
            ids, mask, labels = (batch[name].to(model.device) for name in ("input_ids", "attention_mask", "labels"))
            out = model.model(ids, mask, use_cache=False)
            concepts.append(bottleneck.read_text(out.concept_logits, labels >= 0))
            counted = supervised_positions(out.concept_logits, mask, labels) & (mask.cumsum(1) > 1)
            states = masked_mean(out.backbone_state.to(bottleneck.state_mean), counted)
            unsupervised.append(bottleneck.unsupervised(states))
    return LanguageReading(data.in_order(concepts), data.in_order(unsupervised))


def token_losses(model: PreTrainedModel, data: Batches) -> tuple[Tensor, Tensor]:
    """For any language model: each row's summed negative log-likelihood, and the number of tokens in that sum."""
    losses, counts = [], []
    with evaluating(model):
        for batch in tqdm(data.batches, desc="Measuring perplexity", delay=2, leave=False):
            ids, mask, labels = (batch[name].to(model.device) for name in ("input_ids", "attention_mask", "labels"))
            logits, targets = (
                model(ids, attention_mask=mask, use_cache=False).logits,
                F.pad(labels[:, 1:], (0, 1), value=-100),
            )
            by_token = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
            losses.append(by_token.view_as(ids).sum(1))
            counts.append((targets >= 0).sum(1))
    return data.in_order(losses), data.in_order(counts)
