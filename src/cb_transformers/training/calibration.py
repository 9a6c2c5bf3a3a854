"""Choosing how hard "on" pushes each concept."""

from itertools import pairwise

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import GenerationConfig, PreTrainedModel
from transformers.utils import logging

from ..models.backbone import evaluating
from ..models.causal_lm_bottleneck import DEFAULT_STRENGTH
from ..models.intervention import build_rule
from ..models.losses import masked_mean

logger = logging.get_logger(f"transformers.{__name__}")

STRENGTHS = (2.0, 3.0, 4.0, 6.0)
# What each unit away from the default strength has to earn. More costs fluency, and less gives way to a real prompt.
STRENGTH_COST = 0.02
SAMPLE_TOKENS = 28
BATCH_SIZE = 64


def calibrate(model: PreTrainedModel, samples: int, seed: int, progress: bool) -> None:
    """Store each concept's strength: the last of `STRENGTHS` before its score stops rising.

    A strength's score is the mean, over `samples` texts steered from the empty prompt, of the model's own reading of
    the concept along the text, less the share of repeated bigrams, less the strength's cost.
    """
    names, bottleneck = model.config.concept_names, model.bottleneck
    if model.processing_class.bos_token_id is None:
        logger.warning('The tokenizer has no token with which to start a text, so "on" was not calibrated.')
        return
    climbing = bottleneck.kept.nonzero().flatten().tolist()
    best_score, best_reading = dict.fromkeys(climbing, -torch.inf), dict.fromkeys(climbing, 0.0)
    with evaluating(model), torch.random.fork_rng(range(torch.cuda.device_count())):
        for strength in tqdm(STRENGTHS, desc='Calibrating "on"', disable=not progress):
            torch.manual_seed(seed)
            concepts = torch.tensor(climbing).repeat_interleave(samples)
            measured = torch.cat([measure_samples(model, part, strength) for part in concepts.split(BATCH_SIZE)])
            means = measured.view(len(climbing), samples, 2).mean(1).tolist()
            for concept, (reading, repetition) in zip(list(climbing), means, strict=True):
                score = reading - repetition - STRENGTH_COST * abs(strength - DEFAULT_STRENGTH)
                if score > best_score[concept]:
                    best_score[concept], best_reading[concept] = score, reading
                    bottleneck.strength[concept] = strength
                else:
                    climbing.remove(concept)
            if not climbing:
                break
    if weak := [names[concept] for concept, reading in best_reading.items() if reading < 0.5]:
        logger.warning(f"Turning on {weak} steers poorly: the model reads less than 0.5 of them in its own samples.")


def measure_samples(model: PreTrainedModel, concepts: Tensor, strength: float) -> Tensor:
    """Sample a text towards each of `concepts`, and return a row of (reading, repetition) for each."""
    config, tokenizer, kept = model.config, model.processing_class, model.bottleneck.kept
    rule = build_rule(
        [{config.concept_names[concept]: "on"} for concept in concepts],
        len(concepts),
        names=config.concept_names,
        exclusive=config.exclusive,
        strength=torch.full_like(kept, strength),
        kept=kept,
    )
    # Everything is spelt out, or the backbone's own generation config would fill the gaps.
    settings = GenerationConfig(
        do_sample=True,
        temperature=1.0,
        top_k=50,
        top_p=1.0,
        repetition_penalty=1.0,
        no_repeat_ngram_size=0,
        num_beams=1,
        num_return_sequences=1,
        return_dict_in_generate=False,
        min_new_tokens=1,
        max_new_tokens=min(SAMPLE_TOKENS, config.max_seq_length or SAMPLE_TOKENS),
    )
    start = torch.full((len(concepts), 1), tokenizer.bos_token_id, device=model.device)
    tokens = model.generate(start, settings, attention_mask=torch.ones_like(start), intervention_rule=rule)
    tokens = tokens[:, : config.max_seq_length]

    # The text runs from after the start token to before the first end token.
    ends = torch.tensor(tokenizer.eos_token_id if tokenizer.eos_token_id is not None else [], device=tokens.device)
    in_text = torch.isin(tokens[:, 1:], ends).cumsum(1) == 0
    read = model.model(tokens, attention_mask=torch.ones_like(tokens), use_cache=False).predicted_concepts[:, 1:]
    reading = masked_mean(read, in_text).cpu()[torch.arange(len(concepts)), concepts]
    repetition = [repeated_bigrams(row[mask].tolist()) for row, mask in zip(tokens[:, 1:], in_text, strict=True)]
    return torch.stack([reading, torch.tensor(repetition)], dim=1)


def repeated_bigrams(tokens: list[int]) -> float:
    """The share of a text's bigrams that repeat an earlier one."""
    bigrams = list(pairwise(tokens))
    return 1 - len(set(bigrams)) / len(bigrams) if bigrams else 0.0
