"""The language model's fits from its states' moments: its eraser (LEACE; Belrose et al., 2023) and concept layer."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ..modeling.bottleneck import STANDARD_NORM
from ..modeling.language_bottlenecks import CausalLMBottleneck
from ..modeling.losses import known_targets
from ..modeling.modeling_cbllm_causal_lm import supervised_positions
from ..pretrained import CBLLMForCausalLM
from ..pretrained.backbones import evaluating
from .statistics import Moments, fix_standardization, floored_std

# Added to the correlation matrix, which a final layer norm makes singular. The erasure stays exact.
RIDGE = 1e-3

# Added to the standardized covariance. Less makes the discriminant overconfident, since a text's tokens are alike.
DISCRIMINANT_RIDGE = 1.0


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


def fit_standardization(model: CBLLMForCausalLM, batches: Iterable[dict[str, Tensor]]) -> None:
    """For a model without an eraser, whose first fit would do this."""
    with evaluating(model):
        moments = Moments(len(model.bottleneck.state_mean), model.bottleneck.kept.device)
        for _, states, mask in _token_states(model, batches):
            moments.add(states[mask])
        _check_moments(moments)
        fix_standardization(model.bottleneck, moments.mean, moments.covariance.diag())


def fit_eraser(model: CBLLMForCausalLM, batches: Iterable[dict[str, Tensor]], prior: Tensor) -> Moments:
    """Fit the eraser on the token states of `batches`, and return the moments that it was fitted from.

    The first fit also fixes the standardization, and starts `up` so that the true concepts put back what is erased.

    Args:
        prior: Each concept's mean label, which stands in for an unknown one and so adds no covariance.
    """
    bottleneck, width = model.bottleneck, len(model.bottleneck.state_mean)
    with evaluating(model):
        moments = _token_moments(model, batches, prior)
        state_mean, concept_mean = moments.mean[:width], moments.mean[width:]
        joint = moments.covariance
        covariance, cross_covariance = joint[:width, :width], joint[:width, width:]

        is_first = not bottleneck.fitted
        if is_first:
            fix_standardization(bottleneck, state_mean, covariance.diag())
        probes, directions = solve_eraser(covariance, cross_covariance, len(bottleneck.eraser.probes))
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


def _token_moments(model: CBLLMForCausalLM, batches: Iterable[dict[str, Tensor]], prior: Tensor) -> Moments:
    """The joint moments of the eraser's input and the concept labels."""
    bottleneck = model.bottleneck
    moments = Moments(len(model.bottleneck.state_mean) + model.config.num_concepts, bottleneck.kept.device)
    for batch, states, mask in _token_states(model, batches):
        targets, known = known_targets(batch["concept_labels"].to(states), model.config.exclusive)
        labels = torch.where(known, targets, prior.to(states))[:, None].expand(-1, states.shape[1], -1)
        with bottleneck.full_precision():
            moments.add(torch.cat([bottleneck.with_low_rank(states[mask]), labels[mask]], dim=1))
    _check_moments(moments)
    return moments


def _token_states(
    model: CBLLMForCausalLM, batches: Iterable[dict[str, Tensor]]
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


@torch.no_grad()
def blend_in_discriminant(bottleneck: CausalLMBottleneck, moments: Moments, first_state: Tensor) -> None:
    """Average a softmax concept layer with the linear discriminant of the same states.

    A short run leaves the layer noisy. The discriminant has seen every row at once, and costs no pass of its own.

    Args:
        moments: The joint moments of the eraser's input and the concept labels, as `fit_eraser` returns them.
        first_state: The backbone's state at the start token, where the reading is kept as it is.
    """
    width, joint = bottleneck.reader.in_features, moments.covariance
    prior, beside = moments.mean[width:], moments.beside
    if not (prior > 0).all():
        return
    std = beside(bottleneck.state_std)
    center = (moments.mean[:width] - beside(bottleneck.state_mean)) / std
    covariance, cross_covariance = joint[:width, :width] / std.outer(std), joint[:width, width:] / std[:, None]

    means = cross_covariance @ torch.linalg.pinv(joint[width:, width:], atol=1e-6, hermitian=True)
    within = covariance - means @ cross_covariance.T
    means = means - (means @ prior)[:, None]
    shrunk = within + DISCRIMINANT_RIDGE * beside(torch.eye(width))
    weight = torch.linalg.solve(shrunk, means).T
    bias = prior.log() - (weight * means.T).sum(1) / 2

    # The moments leave out the start token, and a false reading there would tilt every unsteered text. So the old
    # reading is put back, along the direction that disturbs the other tokens least.
    first_state = first_state.to(bottleneck.state_mean)
    first = (beside(bottleneck.with_low_rank(first_state)) - moments.mean[:width]) / std
    error = beside(bottleneck.reader(bottleneck.standardize(first_state))) - (weight @ first + bias)
    direction = torch.linalg.solve(shrunk, first)
    weight = weight + error.outer(direction) / (direction @ first)
    bias = bias - weight @ center

    # The concept layer reads the state scaled to `STANDARD_NORM`, and before the low-rank correction.
    correction = weight @ beside(bottleneck.low_rank_out.weight) @ beside(bottleneck.low_rank_in.weight)
    weight = weight * math.sqrt(width) / STANDARD_NORM + correction
    bottleneck.reader.weight.lerp_(weight.float().to(bottleneck.reader.weight), 0.5)
    bottleneck.reader.bias.lerp_(bias.float().to(bottleneck.reader.bias), 0.5)
