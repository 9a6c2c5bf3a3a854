"""Choosing how hard "on" and "off" push each concept."""

import math
from statistics import fmean
from typing import NamedTuple

import torch
from datasets import Dataset
from tqdm.auto import tqdm
from transformers.utils import logging

from ..modeling.language_bottlenecks import DEFAULT_STRENGTH
from ..pretrained import CBLLMForCausalLM
from .sampling import Prompts, Tokens, commonest_stem_share, repeated_bigrams, reread, sample

logger = logging.get_logger(f"transformers.{__name__}")


STRENGTHS = (2.0, 3.0, 4.0, 6.0, 9.0, 14.0)
CONTEXT_GAINS = (0.0, 1.0, 2.0)
# The gain is chosen by a mean over the concepts, which needs about this many samples in all.
GAIN_SAMPLES = 128
STRENGTH_BUFFERS = {"on": "strength", "off": "off_strength"}
# As shares of samples that succeed. A loop is no surprise to the model, so repeating must cost more than it saves.
REPETITION_COST = 1.5
SURPRISE_COST = 0.2
# What each doubling away from the default strength has to earn, since a few samples are noisy.
STRENGTH_COST = 0.02
# Below this, a dip in the score is taken for noise. A faint concept, such as a sentiment, gains little at each step.
ENOUGH_SUCCESS = 0.9
# A reading's odds are raised to this power, since a sample that is read as 0.7 mostly obeys in full.
SHARPNESS = 3


class Trial(NamedTuple):
    """Means over one concept's samples.

    Args:
        success: How surely the model reads the concept in a sample if it was turned on, or misses it if off.
        repetition: The share of bigrams that are repeats, plus that of the words that repeat the commonest stem.
        surprise: The unsteered model's negative log-likelihood per token.
    """

    success: float
    repetition: float
    surprise: float

    def score(self, strength: float) -> float:
        costs = REPETITION_COST * self.repetition + SURPRISE_COST * self.surprise
        return self.success - costs - STRENGTH_COST * abs(math.log2(strength / DEFAULT_STRENGTH))


@torch.no_grad()
def calibrate(
    model: CBLLMForCausalLM, rows: Dataset, samples: int, seed: int, progress: bool, concepts: list[int] | None = None
) -> None:
    """Store each concept's two strengths: the best of `STRENGTHS`, tried until it obeys and gains no more.

    "on" is tried from the neutral prompt and from `rows` that lack the concept, and "off" from those that have it.
    """
    if model.processing_class.bos_token_id is None:
        logger.warning("The tokenizer has no token with which to start a text, so steering was not calibrated.")
        return
    source = Prompts(model, model.processing_class, rows, seed)
    if concepts is None:
        concepts = model.bottleneck.kept.nonzero().flatten().tolist()
    opposed = {concept: source.of_rows(concept, False, samples // 2) for concept in concepts}
    prompts = {
        "on": {concept: each + [source.neutral] * (samples - len(each)) for concept, each in opposed.items()},
        "off": {concept: each for concept in concepts if (each := source.of_rows(concept, True, -(-samples // 2)))},
    }
    # Concepts that may be set against each other need the layer, which trials of one at a time would not show.
    if model.config.exclusive and model.bottleneck.context is not None and concepts:
        _scale_context(model, source, prompts["on"], progress)
    for switch, by_concept in prompts.items():
        success = _climb(model, source, switch, by_concept, progress)
        if weak := [model.config.concept_names[concept] for concept, value in success.items() if value < 0.5]:
            logger.warning(
                f"Turning {switch} {weak} steers poorly: by the model's own reading, under half of its samples obey. "
                "More training rows of these concepts may help."
            )


def _scale_context(model: CBLLMForCausalLM, source: Prompts, prompts: dict[int, list[Tokens]], progress: bool) -> None:
    """Scale the context layer by the best of `CONTEXT_GAINS`. A sentiment gains from more of it, and a topic loses."""
    weight = model.bottleneck.context.out.weight
    trained, step = weight.clone(), max(1, sum(map(len, prompts.values())) // GAIN_SAMPLES)
    prompts = {concept: each[::step] for concept, each in prompts.items()}
    model.bottleneck.strength[list(prompts)] = DEFAULT_STRENGTH
    scores = {}
    try:
        for gain in tqdm(CONTEXT_GAINS, desc="Calibrating the context", disable=not progress, leave=False):
            weight.copy_(gain * trained)
            trials = try_strengths(model, source, "on", prompts).values()
            scores[gain] = fmean(trial.score(DEFAULT_STRENGTH) for trial in trials) - STRENGTH_COST * gain
    finally:
        weight.copy_(trained)
    weight.mul_(max(scores, key=scores.__getitem__))


def _climb(
    model: CBLLMForCausalLM, source: Prompts, switch: str, prompts: dict[int, list[Tokens]], progress: bool
) -> dict[int, float]:
    """Set the strengths of one switch, and return the success that each concept reaches."""
    strengths = getattr(model.bottleneck, STRENGTH_BUFFERS[switch])
    best: dict[int, tuple[float, float, float]] = dict.fromkeys(prompts, (-torch.inf, DEFAULT_STRENGTH, 0.0))
    climbing, present = dict(prompts), source.targets > 0.5
    # A gentle push that half works alone is lost beside another concept's.
    has_company = present[present.sum(1) > 1].any(0) & (switch == "on")
    for strength in tqdm(STRENGTHS, desc=f'Calibrating "{switch}"', disable=not progress, leave=False):
        if not climbing:
            break
        strengths[list(climbing)] = strength
        for concept, trial in try_strengths(model, source, switch, climbing).items():
            is_faint = strength < DEFAULT_STRENGTH and has_company[concept] and trial.success < ENOUGH_SUCCESS
            if not is_faint and trial.score(strength) > best[concept][0]:
                best[concept] = trial.score(strength), strength, trial.success
            elif trial.success >= ENOUGH_SUCCESS:
                del climbing[concept]
            strengths[concept] = best[concept][1]
    return {concept: success for concept, (_, _, success) in best.items()}


def try_strengths(
    model: CBLLMForCausalLM, source: Prompts, switch: str, prompts: dict[int, list[Tokens]]
) -> dict[int, Trial]:
    """Sample at the present strengths. Each sample is read without its prompt, which would color the reading."""
    concepts = torch.tensor([concept for concept, each in prompts.items() for _ in each])
    intervene = [{model.config.concept_names[concept]: switch} for concept in concepts]
    flat = [prompt for each in prompts.values() for prompt in each]
    samples = sample(model, flat, intervene, seed=source.seed, tokens=source.tokens, fewest_tokens=source.tokens // 2)
    surprise, read = reread(model, source.neutral, samples)
    odds = read**SHARPNESS
    total = odds.sum(1, keepdim=True) if model.config.exclusive else odds + (1 - read) ** SHARPNESS
    present = (odds / total)[torch.arange(len(concepts)), concepts]
    texts = source.tokenizer.batch_decode(samples, skip_special_tokens=True)
    measures = torch.stack(
        [
            present if switch == "on" else 1 - present,
            torch.tensor([*map(repeated_bigrams, samples)]) + torch.tensor([*map(commonest_stem_share, texts)]),
            surprise / torch.tensor([max(1, len(tokens)) for tokens in samples]),
        ],
        dim=1,
    )
    return {concept: Trial(*measures[concepts == concept].mean(0).tolist()) for concept in prompts}
