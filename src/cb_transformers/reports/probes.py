"""Small models that are fitted to see what can be read from a representation."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..fitting.statistics import floored_std
from ..modeling.losses import concept_loss
from ..pretrained.backbones import Model

PENALTIES = (1.0, 0.1, 0.01, 0.001)
PROBE_STEPS = 60


def fit_probe(features: Tensor, labels: Tensor, exclusive: bool, hidden: int = 0) -> Callable[[Tensor], Tensor]:
    """Logistic regression, or with `hidden` units a small network, as a function from features to logits.

    `labels` is `(rows, classes)`, with NaN where not known. A quarter of the rows choose the penalty.
    """
    features, labels = features.detach().cpu().float(), labels.cpu().float()
    mean, std = features.mean(0), floored_std(features.var(0, correction=0))
    features, width = (features - mean) / std, features.shape[1]
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        layers = [nn.Linear(width, hidden), nn.GELU()] if hidden else []
        start = nn.Sequential(*layers, nn.Linear(hidden or width, labels.shape[1]))
        held = torch.randperm(len(features)) < len(features) // 4

    @torch.enable_grad()
    def fit(rows: Tensor | slice, penalty: float) -> nn.Module:
        probe, inputs, targets = copy.deepcopy(start), features[rows], labels[rows]
        optimizer = torch.optim.LBFGS(
            probe.parameters(), max_iter=PROBE_STEPS, history_size=10, line_search_fn="strong_wolfe"
        )
        # The binary loss is a mean over classes.
        penalty /= 1 if exclusive else labels.shape[1]

        def objective() -> Tensor:
            optimizer.zero_grad()
            size = sum(weight.square().sum() for weight in probe.parameters() if weight.ndim == 2)
            (loss := concept_loss(probe(inputs), targets, exclusive) + penalty / 2 * size).backward()
            return loss

        optimizer.step(objective)
        return probe.requires_grad_(False)

    best = min(
        PENALTIES, key=lambda each: concept_loss(fit(~held, each)(features[held]), labels[held], exclusive).item()
    )
    probe = fit(slice(None), best)
    return lambda new: probe((new.detach().cpu().float() - mean) / std)


def cross_fitted(features: Tensor, labels: Tensor, exclusive: bool, hidden: int = 0) -> Tensor:
    """Each row's logits, from a probe that was fitted on the other half of the rows."""
    first = torch.randperm(len(features), generator=torch.Generator().manual_seed(0)) < len(features) // 2
    logits = torch.empty(labels.shape)
    for rows in (first, ~first):
        logits[rows] = fit_probe(features[~rows], labels[~rows], exclusive, hidden)(features[rows])
    return logits


def with_own_bottleneck(model: Model) -> Model:
    """A copy whose bottleneck and config may be changed. It shares all the other weights."""
    shared = [model.base_model.backbone, model.processing_class, getattr(model, "lm_head", None)]
    return copy.deepcopy(model, {id(part): part for part in shared})
