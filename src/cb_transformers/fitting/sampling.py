"""Sampling short texts from a language model, to measure how it steers."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from datasets import Dataset
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList, PreTrainedModel

from ..data.chats import encode_prompt
from ..data.language_rows import IGNORED
from ..data.rows import column_tensor, sample_rows
from ..modeling.bottleneck import RowIntervention
from ..modeling.losses import known_targets
from ..pretrained import CBLLMForCausalLM
from ..pretrained.backbones import evaluating
from ..text import letter_words

Tokens = list[int]

SAMPLE_TOKENS = 28
OPENING_TOKENS = 10
TOP_K = 50
SAMPLING_BATCH_SIZE = 64
SCORED_TOKENS = 512
STEM_LETTERS = 5
MOST_REPEATED_BIGRAMS, MOST_STEM_SHARE = 0.2, 0.12
# Latin letters alone, since many other scripts have no spaces.
RUN_TOGETHER = re.compile(r"[a-zA-Z',.\xa0]{32}")


class Prompts:
    """Prompts from prepared rows: a text's first tokens, or a conversation up to its first reply.

    Attributes:
        neutral: The prompt that leads nowhere: the start token, or a user's empty message.
        tokens: How many tokens a sample may have.
    """

    def __init__(self, model: CBLLMForCausalLM, tokenizer: Any, rows: Dataset, seed: int) -> None:
        self.tokenizer, self.rows, self.seed = tokenizer, sample_rows(rows, 10_000), seed
        self.targets, self.known = known_targets(column_tensor(self.rows, "concept_labels"), model.config.exclusive)
        self.neutral = [tokenizer.bos_token_id]
        if model.config.trained_on_chats:
            self.neutral = encode_prompt(tokenizer, [{"role": "user", "content": ""}])
        length = model.config.max_seq_length or 2 * SAMPLE_TOKENS
        self.tokens = min(SAMPLE_TOKENS, length - 1)
        positions = getattr(model.config.text_config, "max_position_embeddings", None) or np.inf
        self.longest = int(max(1, min(length, positions - self.tokens)))

    def of_rows(self, concept: int, present: bool, count: int) -> list[Tokens]:
        """`count` prompts from rows that have the concept, or that lack it. None if no row is known to."""
        rows = np.flatnonzero(self.known[:, concept] & ((self.targets[:, concept] > 0.5) == present))
        if not len(rows):
            return []
        chosen = np.resize(np.random.default_rng([self.seed, concept]).permutation(rows), count)
        return [self._opening(self.rows[row]) for row in chosen.tolist()]

    def _opening(self, row: dict[str, Any]) -> Tokens:
        ids = row["input_ids"]
        first_reply = next((place for place, label in enumerate(row.get("labels", ())) if label != IGNORED), 0)
        end = first_reply if first_reply > 1 else max(1, min(1 + OPENING_TOKENS, len(ids) - 2))
        return ids[:end][-self.longest :]


def sample(
    model: PreTrainedModel,
    prompts: Sequence[Tokens],
    intervene: Sequence[RowIntervention | None] | Tensor | None = None,
    *,
    seed: int = 0,
    tokens: int = SAMPLE_TOKENS,
    fewest_tokens: int = 1,
    batch_size: int = SAMPLING_BATCH_SIZE,
    greedy: bool = False,
) -> list[Tokens]:
    """Continue each prompt greedily or at temperature 1 and top-k 50, and return the new tokens before any end.

    Under one seed, a row meets the same random numbers whatever its intervention, which steadies comparisons.
    """
    # Everything is spelled out, or the backbone's own generation config would fill the gaps.
    settings = GenerationConfig(
        do_sample=False,
        repetition_penalty=1.0,
        no_repeat_ngram_size=0,
        num_beams=1,
        num_return_sequences=1,
        return_dict_in_generate=False,
        min_new_tokens=min(fewest_tokens, tokens),
        max_new_tokens=tokens,
        pad_token_id=model.generation_config.pad_token_id or 0,
    )
    ends, samples = np.ravel(model.generation_config.eos_token_id).tolist(), []
    draws = torch.rand(len(prompts), tokens, generator=torch.Generator().manual_seed(seed)).to(model.device)
    if intervene is not None:  # as a rule, which may also try a concept that was never trained
        intervene = model.bottleneck.rule(intervene, len(prompts), model.config.concept_names)
    with evaluating(model):
        for start in range(0, len(prompts), batch_size):
            rows = slice(start, start + batch_size)
            ids = _padded(prompts[rows], "left").to(model.device)
            generated = model.generate(
                ids.clamp(min=0),
                settings,
                attention_mask=(ids >= 0).long(),
                logits_processor=LogitsProcessorList([] if greedy else [_Draw(draws[rows], ids.shape[1])]),
                **({} if intervene is None else {"intervene": intervene[rows]}),
            )
            new = generated[:, ids.shape[1] :].tolist()
            samples += [list(takewhile(lambda token: token not in ends, row)) for row in new]
    return samples


class _Draw(LogitsProcessor):
    """Top-k sampling from given uniform numbers. It leaves greedy decoding one token to choose."""

    def __init__(self, draws: Tensor, prompt_length: int) -> None:
        self.draws, self.prompt_length = draws, prompt_length

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        best, tokens = scores.topk(min(TOP_K, scores.shape[1]))
        reached = best.softmax(-1).cumsum(-1)
        draw = self.draws[:, input_ids.shape[1] - self.prompt_length, None] * reached[:, -1:]
        chosen = tokens.gather(1, (reached < draw).sum(1, keepdim=True))
        return torch.full_like(scores, -torch.inf).scatter_(1, chosen, 0.0)


class Rereading(NamedTuple):
    """
    Args:
        surprise: Each sample's summed negative log-likelihood.
        concepts: `(samples, concepts)`, what a concept bottleneck model reads in each.
    """

    surprise: Tensor
    concepts: Tensor


def reread(model: PreTrainedModel, opening: Tokens, samples: Sequence[Tokens]) -> Rereading:
    """Have any language model read the samples after `opening`, with no steering."""
    surprise, concepts = [], []
    size = max(1, SCORED_TOKENS // (len(opening) + max(map(len, samples))))
    with evaluating(model):
        for start in range(0, len(samples), size):
            ids = _padded([opening + tokens for tokens in samples[start : start + size]], "right").to(model.device)
            targets = ids[:, len(opening) :]
            kept = {"logits_to_keep": targets.shape[1] + 1, "use_cache": False}
            out = model(ids.clamp(min=0), attention_mask=(ids >= 0).long(), **kept)
            logits = out.logits[:, -targets.shape[1] - 1 : -1].float()
            losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=-1, reduction="none")
            surprise.append(losses.view_as(targets).sum(1).cpu())
            if "concept_logits" in out:
                concepts.append(model.bottleneck.read_text(out.concept_logits[:, len(opening) :], targets >= 0).cpu())
    return Rereading(torch.cat(surprise), torch.cat(concepts) if concepts else torch.empty(len(samples), 0))


def _padded(rows: Sequence[Tokens], side: str) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=-1, padding_side=side)


def repeated_bigrams(tokens: Sequence[object]) -> float:
    """The share of a text's bigrams that repeat an earlier one."""
    bigrams = list(pairwise(tokens))
    return 1 - len(set(bigrams)) / len(bigrams) if bigrams else 0.0


def commonest_stem_share(text: str) -> float:
    """The share of a text's words that repeat its commonest stem, as "Films Films Film" does with no bigram twice."""
    words = letter_words(text.casefold())
    stems = Counter(word.removesuffix("s")[:STEM_LETTERS] for word in words if word not in ENGLISH_STOP_WORDS)
    return (max(stems.values()) - 1) / len(words) if stems else 0.0


def harps(text: str) -> bool:
    """Whether it loops, dwells on a word, or runs its words together."""
    loops = max(map(repeated_bigrams, (text.split(), letter_words(text)))) > MOST_REPEATED_BIGRAMS
    return loops or commonest_stem_share(text) > MOST_STEM_SHARE or RUN_TOGETHER.search(text) is not None
