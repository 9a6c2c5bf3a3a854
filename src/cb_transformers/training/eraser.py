"""Fitting the language model's eraser: least-squares concept erasure (LEACE; Belrose et al., 2023)."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..models.backbone import evaluating
from ..models.losses import known_targets
from ..models.modeling_cbllm_causal_lm import supervised_positions
from .statistics import Moments, fix_standardisation, floored_std

# Added to the correlation matrix, which a final layer norm makes singular. The erasure stays exact.
RIDGE = 1e-3


def solve_eraser(covariance: Tensor, cross_covariance: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Return the `(rank, width)` probes and directions of the least edit that leaves no covariance with concepts.

    If the concepts span more than `rank` directions, the strongest are erased.

    Args:
        covariance: `(width, width)`, of the states.
        cross_covariance: `(width, concepts)`, between the states and the concept labels.
    """
    root = torch.linalg.cholesky(covariance + RIDGE * floored_std(covariance.diag()).square().diag())
    whitened = torch.linalg.solve_triangular(root, cross_covariance, upper=False)
    vectors, values, _ = torch.linalg.svd(whitened, full_matrices=False)
    spanned = min(rank, int((values > 1e-5).sum()))
    basis = root.new_zeros(len(root), rank)
    basis[:, :spanned] = vectors[:, :spanned]
    return torch.linalg.solve_triangular(root.T, basis, upper=True).T, (root @ basis).T


def fit_standardisation(model: PreTrainedModel, batches: Iterable[dict[str, Tensor]]) -> None:
    """For a model without an eraser, whose first fit would do this."""
    with evaluating(model):
        moments = Moments(model.config.state_size, model.bottleneck.kept.device)
        for _, states, mask in _token_states(model, batches):
            moments.add(states[mask])
        _check_moments(moments)
        fix_standardisation(model.bottleneck, moments.mean, moments.covariance.diag())


def fit_eraser(model: PreTrainedModel, batches: Iterable[dict[str, Tensor]], prior: Tensor) -> Moments:
    """Fit the eraser on the token states of `batches`, and return the moments that it was fitted from.

    The first fit also fixes the standardisation, and starts `up` so that the true concepts put back what is erased.

    Args:
        prior: Each concept's mean label, which stands in for an unknown one and so adds no covariance.
    """
    bottleneck, width = model.bottleneck, model.config.state_size
    with evaluating(model):
        moments = _token_moments(model, batches, prior)
        state_mean, concept_mean = moments.mean[:width], moments.mean[width:]
        joint = moments.covariance
        covariance, cross_covariance = joint[:width, :width], joint[:width, width:]

        is_first = not bottleneck.fitted
        if is_first:
            fix_standardisation(bottleneck, state_mean, covariance.diag())
        probes, directions = solve_eraser(covariance, cross_covariance, model.config.eraser_rank)
        bottleneck.eraser.mean.copy_(state_mean.float())
        bottleneck.eraser.probes.copy_(probes.float())
        bottleneck.eraser.directions.copy_(directions.float())
        if is_first:
            # Regressing the states on the labels gives the concepts' mean differences.
            differences = cross_covariance @ torch.linalg.pinv(joint[width:, width:], atol=1e-6, hermitian=True)
            weight = directions.T @ probes @ differences / moments.beside(bottleneck.state_std[:, None])
            bottleneck.up.weight.copy_(weight.float())
            bottleneck.up.bias.copy_((-weight @ concept_mean).float())
    return moments


def _token_moments(model: PreTrainedModel, batches: Iterable[dict[str, Tensor]], prior: Tensor) -> Moments:
    """The joint moments of the eraser's input and the concept labels."""
    bottleneck = model.bottleneck
    moments = Moments(model.config.state_size + model.config.num_concepts, bottleneck.kept.device)
    for batch, states, mask in _token_states(model, batches):
        targets, known = known_targets(batch["concept_labels"].to(states), model.config.exclusive)
        labels = torch.where(known, targets, prior.to(states))[:, None].expand(-1, states.shape[1], -1)
        with bottleneck.full_precision():
            moments.add(torch.cat([bottleneck.with_low_rank(states[mask]), labels[mask]], dim=1))
    _check_moments(moments)
    return moments


def _token_states(
    model: PreTrainedModel, batches: Iterable[dict[str, Tensor]]
) -> Iterator[tuple[dict[str, Tensor], Tensor, Tensor]]:
    """Each batch, the backbone's states, and the mask of those that count."""
    for batch in batches:
        outputs = model.model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False)
        states = outputs.backbone_state.to(model.bottleneck.state_mean)
        # The first token's state is an outlier in most models, and says nothing about the text.
        is_later = batch["attention_mask"].cumsum(1).to(states.device) > 1
        yield batch, states, supervised_positions(states, batch["attention_mask"], batch.get("labels")) & is_later


def _check_moments(moments: Moments) -> None:
    if not moments.count:
        raise ValueError("The texts are too short to fit the eraser: none has a token between its first and its last.")
    if not moments.mean.isfinite().all():
        raise ValueError("The model's states are not finite, so its eraser cannot be fitted. Did training diverge?")
