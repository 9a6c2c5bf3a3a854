"""How well a language model steers, by a judge that took no part in its training."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from datasets import Dataset
from numpy.typing import NDArray
from torch import Tensor, from_numpy
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from ..fitting.calibration import STRENGTH_BUFFERS
from ..fitting.sampling import Prompts, Tokens, repeated_bigrams, reread, sample
from ..labeling.scorers import CosineScorer
from ..labeling.scoring import scored_texts
from ..pretrained import CBLLMForCausalLM
from .audit import Audit, AuditSettings, Estimate, perplexity, resampled, share
from .audit_language import FEWEST_PROBED_ROWS, concept_targets, detection
from .pages import Plot
from .probes import cross_fitted, fit_probe, with_own_bottleneck

STEERING_FIGURES = (
    "judge_quality",
    "steerability",
    "opposed_steerability",
    "suppression",
    "steered_perplexity",
    "steered_repetition",
)
FACTORS = (0.5, 1.0, 2.0)
MOST_STEERED = 8
LOWEST_STEERABILITY = 0.5


class Judge:
    """Logistic regression on sentence embeddings, fitted to labeled texts."""

    def __init__(self, embedder: CosineScorer, texts: Sequence[str], labels: Tensor, exclusive: bool) -> None:
        self.embedder, self.exclusive = embedder, exclusive
        embeddings = from_numpy(embedder.embed(texts))
        self.quality = detection(cross_fitted(embeddings, labels, exclusive), labels, exclusive)
        self.probe = fit_probe(embeddings, labels, exclusive)

    def finds(self, texts: Sequence[str], concepts: Sequence[int]) -> NDArray[np.bool_]:
        """Whether each text has its concept."""
        logits = self.probe(from_numpy(self.embedder.embed([text or "." for text in texts]))).numpy()
        return logits.argmax(1) == concepts if self.exclusive else logits[range(len(texts)), concepts] > 0


@dataclass
class Samples:
    """The share of samples that have their concept, their perplexity, and their share of repeated bigrams."""

    found: Estimate
    perplexity: Estimate
    repetition: Estimate


def _measure_steering(
    audit: Audit,
    model: CBLLMForCausalLM,
    tokenizer: Any,
    source: Prompts,
    judge: Judge,
    fluency_judge: Any,
    samples: int,
) -> None:
    measure = "accuracy" if judge.exclusive else "AUC"
    sentence = (
        f"The judge of the samples has an {measure} of {judge.quality[0]:.2f} on real texts that it did not see."
    )
    audit.add("judge_quality", judge.quality, sentence)

    testable = [c for c in model.bottleneck.kept.nonzero().flatten().tolist() if source.of_rows(c, True, 1)]
    concepts = sorted(np.random.default_rng(source.seed).permutation(testable)[:MOST_STEERED].tolist())
    prompts = {
        "neutral": {concept: [source.neutral] * samples for concept in concepts},
        "opposed": {concept: source.of_rows(concept, False, samples) for concept in concepts},
        "leading": {concept: source.of_rows(concept, True, samples) for concept in concepts},
    }
    if not any(prompts["opposed"].values()):
        return audit.skip("No concept is present in one row and absent from another.", *STEERING_FIGURES[1:])
    cells = {}
    for kind, factor in tqdm([(kind, f) for kind in prompts for f in (0.0, *FACTORS)], desc="Steering", leave=False):
        switch = "off" if kind == "leading" else "on"
        cells[kind, factor] = _sampled(model, tokenizer, source, judge, fluency_judge, prompts[kind], switch, factor)

    which = "a concept" if len(concepts) == len(testable) else f"one of {len(concepts)} concepts drawn at random"
    for name, kind, start in (("steerability", "neutral", "no"), ("opposed_steerability", "opposed", "another's")):
        found, before = cells[kind, 1.0].found, cells[kind, 0.0].found[0]
        sentence = f"With {which} on and {start} prompt, {found[0]:.0%} of samples have it; unsteered, {before:.0%}."
        audit.add(name, found, sentence, kind == "neutral" and found[1][1] < max(LOWEST_STEERABILITY, before))
    found, before = cells["leading", 1.0].found, cells["leading", 0.0].found[0]
    sentence = (
        f"With {which} off and a prompt that leads to it, {1 - found[0]:.0%} of samples lack it; unsteered, "
        f"{1 - before:.0%}."
    )
    audit.add("suppression", (1 - found[0], (1 - found[1][1], 1 - found[1][0])), sentence)
    on, plain = cells["neutral", 1.0], cells["neutral", 0.0]
    by = "the unsteered model" if fluency_judge is model else "the original backbone"
    sentence = (
        f"To {by}, steered samples have a perplexity of {on.perplexity[0]:.0f}; unsteered, {plain.perplexity[0]:.0f}."
    )
    audit.add("steered_perplexity", on.perplexity, sentence)
    sentence = (
        f"{on.repetition[0]:.0%} of a steered sample's bigrams are repeats; unsteered, {plain.repetition[0]:.0%}."
    )
    audit.add("steered_repetition", on.repetition, sentence)

    audit.tables["steering_by_strength"] = [
        {"prompt": kind, "strength_factor": factor, "share_with_concept": cell.found[0]}
        | {"perplexity": cell.perplexity[0], "repetition": cell.repetition[0]}
        for (kind, factor), cell in cells.items()
    ]
    for title, attribute in (("share with the concept", "found"), ("perplexity",) * 2, ("repetition",) * 2):
        lines = {
            f'{kind}, "{"off" if kind == "leading" else "on"}"': [
                (factor, getattr(cell, attribute)[0]) for (each, factor), cell in cells.items() if each == kind
            ]
            for kind in prompts
        }
        audit.plots.append(Plot(title.capitalize(), "times the saved strength", title, lines))


def _sampled(
    model: CBLLMForCausalLM,
    tokenizer: Any,
    source: Prompts,
    judge: Judge,
    fluency_judge: PreTrainedModel,
    prompts: dict[int, list[Tokens]],
    switch: str,
    factor: float,
) -> Samples:
    """A `factor` of 0 does not steer."""
    concepts = [concept for concept, each in prompts.items() for _ in each]
    scaled, names = with_own_bottleneck(model), model.config.concept_names
    if hasattr(scaled.bottleneck, STRENGTH_BUFFERS[switch]):  # the published recipe's "off" has no strength
        getattr(scaled.bottleneck, STRENGTH_BUFFERS[switch]).mul_(factor)
    intervene = [{names[concept]: switch} for concept in concepts] if factor else None
    flat = [prompt for each in prompts.values() for prompt in each]
    samples = sample(scaled, flat, intervene, seed=source.seed, tokens=source.tokens, fewest_tokens=source.tokens // 2)
    return Samples(
        share(judge.finds(tokenizer.batch_decode(samples, skip_special_tokens=True), concepts)),
        perplexity(reread(fluency_judge, source.neutral, samples).surprise.numpy(), np.array(list(map(len, samples)))),
        resampled(np.mean, list(map(repeated_bigrams, samples))),
    )


def audit_steering(
    audit: Audit,
    model: CBLLMForCausalLM,
    source: Prompts,
    taught: Dataset,
    fluency_judge: Any,
    settings: AuditSettings,
) -> None:
    """Fit a judge on the rows `taught`, and measure with it."""
    labels, scorer = concept_targets(model, taught, settings.column, settings.label_column), settings.scorer
    if not settings.samples or scorer is None:
        return audit.skip("No samples were to be drawn, or no judge was to be used.", *STEERING_FIGURES)
    if (~labels.isnan()).any(1).sum() < FEWEST_PROBED_ROWS:
        return audit.skip(f"The judge needs {FEWEST_PROBED_ROWS} labeled rows.", *STEERING_FIGURES)
    embedder = (
        CosineScorer() if scorer == "auto" else scorer if isinstance(scorer, CosineScorer) else CosineScorer(scorer)
    )
    try:
        judge = Judge(embedder, scored_texts(taught, settings.column), labels, model.config.exclusive)
    except OSError as error:
        if scorer != "auto":
            raise
        return audit.skip(f"The judge's model did not load: {error}", *STEERING_FIGURES)
    _measure_steering(audit, model, source.tokenizer, source, judge, fluency_judge, settings.samples)
