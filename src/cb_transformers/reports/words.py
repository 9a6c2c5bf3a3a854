"""The words that raise a text's concepts, by integrated gradients (Sundararajan, Taly and Yan, 2017)."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from tokenizers import Regex
from tokenizers.pre_tokenizers import Split
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..data.tokens import choose_max_length, covering_tokens, encode_texts, plain_tokens, special_frame
from ..pretrained import CBLLMForSequenceClassification
from ..pretrained.backbones import evaluating
from .decisions import Contribution, Evidence, Word

STEPS = 12
GRADIENT_TOKENS = 1024
SHOWN_WORDS = 5
# Of the heaviest word's score.
SMALLEST_SHARE = 0.2
# A run of letters with any apostrophes inside it, or any other character. In scripts without spaces, only the tokens
# tell which belong together.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
LETTERS = rf"[\w&&[^{UNSPACED}]]+"
WORDS = Split(Regex(rf"{LETTERS}(?:['\x{{2019}}]{LETTERS})*|(?=\S)\X"), "removed", invert=True)


def add_words(
    model: CBLLMForSequenceClassification, tokenizer: PreTrainedTokenizerBase, text: str, reasons: list[Contribution]
) -> None:
    """Of a text that needs windows only a reason's evidence is read, which bounds the time."""
    is_long = len(plain_tokens(tokenizer, text)) > choose_max_length(model, tokenizer)
    by_span = defaultdict(list)
    for each in reasons:
        clause = each.evidence if is_long and isinstance(each.evidence, Evidence) else None
        by_span[(clause.start, clause.end) if clause else (0, None)].append(each)
    for (start, end), alike in by_span.items():
        indices = [model.config.concept_names.index(each.name) for each in alike]
        for each, words in zip(alike, word_scores(model, tokenizer, text[start:end], indices), strict=True):
            each.words = [replace(word, start=start + word.start, end=start + word.end) for word in heaviest(words)]


def word_scores(
    model: CBLLMForSequenceClassification, tokenizer: PreTrainedTokenizerBase, text: str, concepts: Sequence[int]
) -> list[list[Word]]:
    """For each concept, what every word adds to its logit, beside a text of as many mask or unknown tokens."""
    max_length = model.config.tokens_read(choose_max_length(model, tokenizer))
    [ids], _ = encode_texts(tokenizer, [text], max_length)
    before, after = special_frame(tokenizer)
    in_text = torch.zeros(len(ids), dtype=torch.bool)
    in_text[before : len(ids) - after] = True
    by_token = _integrated_gradients(model, tokenizer, torch.tensor(ids), in_text, concepts)[:, in_text]
    words = list(_words(tokenizer, text, by_token.shape[1]))
    return [
        [Word(text[start:end], start, end, scores[tokens].sum().item()) for start, end, tokens in words]
        for scores in by_token
    ]


def _words(tokenizer: PreTrainedTokenizerBase, text: str, read: int) -> Iterator[tuple[int, int, slice]]:
    """Each word's characters, and its places among the tokens that were `read`. Words that share a token are one."""
    skipped = len(plain_tokens(tokenizer, text)) - read if tokenizer.truncation_side == "left" else 0
    spans = [span for _, span in WORDS.pre_tokenize_str(text)]
    word = None
    for (start, end), tokens in zip(spans, covering_tokens(tokenizer, text, spans), strict=True):
        first, last = max(0, tokens.start - skipped), tokens.stop - skipped
        if first >= read:
            break
        if first >= last:
            continue
        if word and first < word[2].stop:
            start, first = word[0], word[2].start
        elif word:
            yield word
        word = start, end, slice(first, last)
    if word:
        yield word


def heaviest(words: Sequence[Word]) -> list[Word]:
    ranked = sorted(words, key=lambda word: -word.score)[:SHOWN_WORDS]
    return [word for word in ranked if word.score > max(0, SMALLEST_SHARE * ranked[0].score)]


def _integrated_gradients(
    model: CBLLMForSequenceClassification,
    tokenizer: PreTrainedTokenizerBase,
    ids: Tensor,
    in_text: Tensor,
    concepts: Sequence[int],
) -> Tensor:
    """`(concepts, tokens)`."""
    blanks = (tokenizer.mask_token_id, tokenizer.unk_token_id, tokenizer.pad_token_id, 0)
    blanked = ids.masked_fill(in_text, next(blank for blank in blanks if blank is not None))
    with evaluating(model):
        start, end = model.get_input_embeddings()(torch.stack([blanked, ids]).to(model.device))
        totals = torch.zeros(len(concepts), len(ids))
        for shares in ((torch.arange(STEPS) + 0.5) / STEPS).split(max(1, GRADIENT_TOKENS // len(ids))):
            with torch.enable_grad():
                path = start.lerp(end, shares.to(start)[:, None, None]).requires_grad_()
                states, mask, _ = model.encode(inputs_embeds=path, attention_mask=path.new_ones(path.shape[:2]))
                logits = model.bottleneck.read(states, mask).concept_logits.sum(0)
                for total, concept in zip(totals, concepts, strict=True):
                    (slope,) = torch.autograd.grad(logits[concept], path, retain_graph=True)
                    total += (slope.float() * (end - start).float()).sum((0, 2)).cpu()
    return totals / STEPS
