"""A language model's perplexity, detection and leakage."""

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel

from ...data.concept_labels import read_concept_labels
from ...metrics import concept_auc
from ...models.backbone import own_copy
from ...models.losses import known_targets
from ...training.concept_targets import with_named_concepts
from ..language_reading import Batches, LanguageReading, token_losses
from .figures import Audit, Estimate, perplexity, resampled, share
from .origins import backbone_name
from .probes import cross_fitted

HIDDEN_UNITS = 64
FEWEST_PROBED_ROWS = 20
LOWEST_AUC = 0.65


def concept_labels(model: PreTrainedModel, data: Dataset, text_column: str, label_column: str) -> Tensor:
    """`(rows, concepts)`, with NaN where not known."""
    labels = read_concept_labels(data, model.config.concept_names, [text_column, label_column])
    labels = with_named_concepts(model, data, label_column, labels)
    targets, known = known_targets(torch.from_numpy(labels), model.config.exclusive)
    return targets.masked_fill(~known, torch.nan)


def original_backbone(audit: Audit, model: PreTrainedModel, backbone: object) -> PreTrainedModel | None:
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


def measure_perplexity(audit: Audit, model: PreTrainedModel, backbone: PreTrainedModel | None, data: Batches) -> None:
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


def measure_reading(audit: Audit, model: PreTrainedModel, reading: LanguageReading, labels: Tensor) -> None:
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
        return audit.skip(f"A probe needs {FEWEST_PROBED_ROWS} labelled rows.", "linear_leakage", "nonlinear_leakage")
    states, labels = reading.unsupervised[known], labels[known]
    chance = float(np.bincount(labels.argmax(1)).max() / len(labels)) if exclusive else 0.5
    for kind, hidden in (("linear", 0), ("nonlinear", HIDDEN_UNITS)):
        leakage = detection(cross_fitted(states, labels, exclusive, hidden), labels, exclusive)
        sentence = (
            f"A new {kind} probe reads the concepts from the unsupervised part with an "
            f"{'accuracy' if exclusive else 'AUC'} of {leakage[0]:.2f}, where chance is {chance:.2f}."
        )
        audit.add(f"{kind}_leakage", leakage, sentence)
