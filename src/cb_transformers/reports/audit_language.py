"""A language model's reading of many texts: its perplexity, its detection of concepts, and their leakage."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from datasets import Dataset
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel

from ..data.batches import Batches, Collator
from ..data.concept_labels import read_concept_labels
from ..data.language_rows import with_named_concepts
from ..modeling.losses import known_targets, masked_mean
from ..modeling.modeling_cbllm_causal_lm import supervised_positions
from ..pretrained import CBLLMForCausalLM
from ..pretrained.backbones import backbone_name, evaluating, own_copy
from .audit import Audit, Estimate, perplexity, resampled, share
from .audit_truth import LOWEST_AUC
from .metrics import concept_auc
from .probes import cross_fitted

LANGUAGE_BATCH_TOKENS = 512

HIDDEN_UNITS = 64
FEWEST_PROBED_ROWS = 20


class LanguageReading(NamedTuple):
    """A row per text: its concepts, and the mean of its unsupervised part without the first token."""

    concepts: Tensor
    unsupervised: Tensor


def language_batches(rows: Dataset, padding: int = 0) -> Batches:
    return Batches(rows, Collator(padding, token_labels=True), most_tokens=LANGUAGE_BATCH_TOKENS)


def read_language(model: CBLLMForCausalLM, data: Batches) -> LanguageReading:
    concepts, unsupervised, bottleneck = [], [], model.bottleneck
    with evaluating(model):
        for batch in data.on(model.device, "Reading"):
            ids, mask, labels = batch["input_ids"], batch["attention_mask"], batch["labels"]
            out = model.model(ids, mask, use_cache=False)
            concepts.append(bottleneck.read_text(out.concept_logits, labels >= 0))
            counted = supervised_positions(out.concept_logits, mask, labels) & (mask.cumsum(1) > 1)
            states = masked_mean(out.backbone_state.to(bottleneck.state_mean), counted)
            unsupervised.append(bottleneck.unsupervised(states))
    return LanguageReading(data.in_order(concepts).cpu(), data.in_order(unsupervised).cpu())


def token_losses(model: PreTrainedModel, data: Batches) -> tuple[Tensor, Tensor]:
    """For any language model: each row's summed negative log-likelihood, and the number of tokens in that sum."""
    losses, counts = [], []
    with evaluating(model):
        for batch in data.on(model.device, "Measuring perplexity"):
            ids, mask, labels = batch["input_ids"], batch["attention_mask"], batch["labels"]
            logits, targets = (
                model(ids, attention_mask=mask, use_cache=False).logits,
                F.pad(labels[:, 1:], (0, 1), value=-100),
            )
            by_token = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
            losses.append(by_token.view_as(ids).sum(1))
            counts.append((targets >= 0).sum(1))
    return data.in_order(losses).cpu(), data.in_order(counts).cpu()


def concept_targets(model: CBLLMForCausalLM, data: Dataset, text_column: str, label_column: str) -> Tensor:
    """`(rows, concepts)`, with NaN where not known."""
    labels = read_concept_labels(data, model.config.concept_names, [text_column, label_column])
    labels = with_named_concepts(model.config, data, label_column, labels)
    targets, known = known_targets(torch.from_numpy(labels), model.config.exclusive)
    return targets.masked_fill(~known, torch.nan)


def original_backbone(audit: Audit, model: CBLLMForCausalLM, backbone: object) -> PreTrainedModel | None:
    """The model from before training, as given or by its recorded name."""
    if backbone is None and (name := backbone_name(model)):
        try:
            return original_backbone(audit, model, name)
        except OSError as error:
            audit.skip(f"The backbone did not load: {error}", "backbone_perplexity")
            return None
    if backbone is None:
        audit.skip("The model's backbone was not found. Name it.", "backbone_perplexity")
        return None
    if not isinstance(backbone, PreTrainedModel):
        backbone = AutoModelForCausalLM.from_pretrained(backbone, dtype=model.dtype, trust_remote_code=False)
    assert isinstance(backbone, PreTrainedModel)
    if backbone.get_input_embeddings().num_embeddings < model.get_input_embeddings().num_embeddings:
        audit.skip("The model has tokens that its backbone lacks.", "backbone_perplexity")
        return None
    return own_copy(backbone).to(model.device)


def measure_perplexity(audit: Audit, model: CBLLMForCausalLM, backbone: PreTrainedModel | None, data: Batches) -> None:
    ours = perplexity(*token_losses(model, data))
    audit.add("perplexity", ours, f"Unsteered, the model's perplexity on these rows is {ours[0]:.1f}.")
    if backbone is not None:
        before = perplexity(*token_losses(backbone, data))
        audit.add("backbone_perplexity", before, f"The backbone's, before training, is {before[0]:.1f}.")


def detection(scores: Tensor, labels: Tensor, exclusive: bool) -> Estimate:
    """The accuracy where concepts exclude each other, and else the mean AUC."""
    if exclusive:
        return share((scores.argmax(1) == labels.argmax(1))[~labels.isnan().any(1)].numpy())
    return resampled(concept_auc, scores, labels)


def measure_reading(audit: Audit, model: CBLLMForCausalLM, reading: LanguageReading, labels: Tensor) -> None:
    exclusive, known = model.config.exclusive, ~labels.isnan().all(1)
    auc = resampled(concept_auc, reading.concepts, labels)
    sentence = f"A text that has a concept outranks one that lacks it {auc[0]:.0%} of the time. Chance is 50%."
    audit.add("concept_auc", auc, sentence, auc[0] < LOWEST_AUC)
    if exclusive:
        accuracy = detection(reading.concepts, labels, exclusive)
        audit.add(
            "concept_accuracy", accuracy, f"The model reads the right concept in {accuracy[0]:.1%} of the texts."
        )

    if known.sum() < FEWEST_PROBED_ROWS:
        return audit.skip(f"A probe needs {FEWEST_PROBED_ROWS} labeled rows.", "linear_leakage", "nonlinear_leakage")
    states, labels = reading.unsupervised[known], labels[known]
    chance = float(np.bincount(labels.argmax(1)).max() / len(labels)) if exclusive else 0.5
    for kind, hidden in (("linear", 0), ("nonlinear", HIDDEN_UNITS)):
        leakage = detection(cross_fitted(states, labels, exclusive, hidden), labels, exclusive)
        sentence = (
            f"A new {kind} probe reads the concepts from the unsupervised part with an "
            f"{'accuracy' if exclusive else 'AUC'} of {leakage[0]:.2f}, where chance is {chance:.2f}."
        )
        audit.add(f"{kind}_leakage", leakage, sentence)
