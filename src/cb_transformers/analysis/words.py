"""The words that raise a text's concepts, by integrated gradients (Sundararajan, Taly and Yan, 2017)."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..data.tokens import TRUNCATING, choose_max_length
from ..models.backbone import evaluating
from .decisions import Word

STEPS = 12
BATCH_TOKENS = 1024
SHOWN_WORDS = 5
# Of the heaviest word's score.
SMALLEST_SHARE = 0.2


def word_scores(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, text: str, concepts: Sequence[int]
) -> list[list[Word]]:
    """For each concept, what every word adds to its logit, beside a text of as many mask or unknown tokens."""
    max_length = model.config.tokens_read(choose_max_length(model, tokenizer))
    with TRUNCATING:
        encoding = tokenizer(text, truncation=True, max_length=max_length)
    owners = torch.tensor([-1 if word is None else word for word in encoding.word_ids()])
    by_token = _integrated_gradients(model, tokenizer, torch.tensor(encoding["input_ids"]), owners >= 0, concepts)
    found: list[list[Word]] = [[] for _ in concepts]
    for word in owners[owners >= 0].unique().tolist():
        start, end = encoding.word_to_chars(word)
        start = end - len(text[start:end].lstrip())
        if start < end:
            for words, score in zip(found, by_token[:, owners == word].sum(1).tolist(), strict=True):
                words.append(Word(text[start:end], start, end, score))
    return found


def heaviest(words: Sequence[Word]) -> list[Word]:
    ranked = sorted(words, key=lambda word: -word.score)[:SHOWN_WORDS]
    return [word for word in ranked if word.score > max(0, SMALLEST_SHARE * ranked[0].score)]


def _integrated_gradients(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, ids: Tensor, in_text: Tensor, concepts: Sequence[int]
) -> Tensor:
    """`(concepts, tokens)`."""
    blanks = (tokenizer.mask_token_id, tokenizer.unk_token_id, tokenizer.pad_token_id, 0)
    blanked = ids.masked_fill(in_text, next(blank for blank in blanks if blank is not None))
    with evaluating(model):
        start, end = model.get_input_embeddings()(torch.stack([blanked, ids]).to(model.device))
        totals = torch.zeros(len(concepts), len(ids))
        for shares in ((torch.arange(STEPS) + 0.5) / STEPS).split(max(1, BATCH_TOKENS // len(ids))):
            with torch.enable_grad():
                path = start.lerp(end, shares.to(start)[:, None, None]).requires_grad_()
                states, window_rows, _ = model.encode(inputs_embeds=path, attention_mask=path.new_ones(path.shape[:2]))
                logits = model.bottleneck.read(states, window_rows).sum(0)
                for total, concept in zip(totals, concepts, strict=True):
                    (slope,) = torch.autograd.grad(logits[concept], path, retain_graph=True)
                    total += (slope.float() * (end - start).float()).sum((0, 2)).cpu()
    return totals / STEPS
