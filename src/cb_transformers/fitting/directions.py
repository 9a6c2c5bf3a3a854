"""Fitting each image concept's direction to its labels, and confirming it on images that were held out.

The fits are ridge regressions on unit embeddings, which give each image's prediction without that image for free.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..modeling.modeling_viral import ConfirmedBottleneck

FEWEST_LABELS = 10
# In units of the embeddings' mean variance.
RIDGE = 5.0
# In labels for a standard deviation of the cosine to the text, so that a concept without any still ranks images.
LEAST_TEXT_SLOPE = 0.01
# Of the held-out images in which a concept is found: how many must have it, and what share.
FEWEST_HITS, LEAST_PRECISION = 3, 0.5
# Between held-out predictions and labels: as it is, and in standard errors.
LEAST_CORRELATION, LEAST_CERTAINTY = 0.3, 3.0
# Where a concept that is not confirmed would start, in standard deviations from the mean.
UNCONFIRMED_FLOOR = 1.5

# People's answers. The prior puts a label of 0.5 at the floor, and rises so much for a standard deviation.
PRIOR_SLOPE = 0.2
# How far the answers are expected to move the level, the slope and a single image, and how far they may be off.
LEVEL_SPREAD, SLOPE_SPREAD, IMAGE_SPREAD, ANSWER_NOISE = 0.4, 0.05, 0.4, 0.1
ANSWERED_FLOOR, ANSWERED_SCALE = 0.6, 0.25


@torch.no_grad()
def fit_directions(bottleneck: ConfirmedBottleneck, embeds: Tensor, labels: Tensor) -> None:
    """Fit and confirm the concepts that have no direction yet. `labels` are NaN where they are not known."""
    embeds, labels, texts = (each.cpu().double() for each in (embeds, labels, bottleneck.concept_embeddings))
    if not (is_due := ~bottleneck.directions.any(1).cpu()).any():
        return
    # What all the texts share says nothing of any.
    texts = torch.where((apart := texts - texts.mean(0)).norm(dim=1, keepdim=True) > 1e-3, apart, texts)
    directions = LEAST_TEXT_SLOPE * texts / _spread(embeds @ texts.T)[:, None]
    held_out, known = torch.full_like(labels, torch.nan), ~labels.isnan()
    is_labeled = is_due & (known.sum(0) >= FEWEST_LABELS)
    for rows in known.T[is_labeled].unique(dim=0) if is_labeled.any() else ():
        columns = is_labeled & (known == rows[:, None]).all(0)
        directions[columns], scores = _ridge(embeds[rows], labels[rows][:, columns], texts[columns])
        held_out[rows.nonzero(), columns.nonzero()[:, 0]] = scores
    bottleneck.directions[is_due] = directions[is_due].float().to(bottleneck.directions)
    confirm(bottleneck, embeds, labels, held_out, is_due.nonzero()[:, 0].tolist())


def _ridge(embeds: Tensor, labels: Tensor, texts: Tensor) -> tuple[Tensor, Tensor]:
    """Directions that start from the texts, and each image's score along those that the other images give."""
    mean, labels = embeds.mean(0), labels - labels.mean(0)
    centered = embeds - mean
    spread = _spread(cosines := centered @ texts.T)
    slopes = ((cosines / spread * labels).mean(0)).clamp(min=LEAST_TEXT_SLOPE) / spread
    gram = centered.T @ centered
    gram.diagonal().add_(RIDGE * gram.diagonal().mean() + 1e-9)
    solved = torch.linalg.solve(gram, centered.T).T
    directions = slopes[:, None] * texts + (labels - slopes * cosines).T @ solved
    leverage = (solved * centered).sum(1, keepdim=True) + 1 / len(embeds)
    held_out = labels - (labels - centered @ directions.T) / (1 - leverage).clamp(min=1e-6)
    return directions, held_out + directions @ mean


@torch.no_grad()
def confirm(
    bottleneck: ConfirmedBottleneck, embeds: Tensor, labels: Tensor, held_out: Tensor, concepts: list[int]
) -> None:
    """Set where these concepts count as present, by the `held_out` scores along their directions."""
    for concept in concepts:
        rows = ~(held_out[:, concept] + labels[:, concept]).isnan()
        found = _floor_and_scale(held_out[rows, concept], labels[rows, concept])
        scores = embeds.cpu().float() @ bottleneck.directions[concept].cpu()
        spread = float(_spread(scores))
        floor, scale = found or (float(scores.mean()) + UNCONFIRMED_FLOOR * spread, spread)
        _set(bottleneck, concept, floor, scale, found is not None)


def _floor_and_scale(scores: Tensor, labels: Tensor) -> tuple[float, float] | None:
    """The floor with the best F1 among those that are precise enough, and how far above it the mean score is."""
    if len(scores) < FEWEST_LABELS:
        return None
    correlation = torch.stack([scores, labels]).corrcoef()[0, 1]
    if not correlation >= max(LEAST_CORRELATION, LEAST_CERTAINTY / len(scores) ** 0.5):
        return None
    scores, order = scores.sort(descending=True)
    hits, shown = labels[order].cumsum(0)[:-1], torch.arange(1, len(scores))
    f1 = hits / (shown + labels.sum()) * ((hits >= FEWEST_HITS) & (hits >= LEAST_PRECISION * shown))
    if not f1.any():
        return None
    last = int(f1.argmax())
    floor = float(scores[last : last + 2].mean())
    return floor, max(float(scores[: last + 1].mean()) - floor, 1e-6)


@torch.no_grad()
def learn_answers(bottleneck: ConfirmedBottleneck, embeds: Tensor, answered: Tensor, answers: Tensor) -> None:
    """Move the concepts by people's `answers` for the `answered` embeddings. `embeds` are those of training.

    This is a Gaussian process around what a concept reads now. The answers can confirm a concept, or refute it.
    """
    embeds, answered, answers = (each.cpu().double() for each in (embeds, answered, answers))
    mean = embeds.mean(0)
    radius = (embeds - mean).square().sum(1).mean().sqrt().clamp(min=1e-6)
    for concept in (~answers.isnan()).any(0).nonzero()[:, 0].tolist():
        direction, rows = bottleneck.directions[concept].cpu().double(), ~answers[:, concept].isnan()
        spread, said = _spread(embeds @ direction), answers[rows, concept]
        # Each feature is `weights @ embedding + offset`: a constant, the present reading, and the embedding.
        weights = torch.cat(
            [
                0 * direction[None],
                SLOPE_SPREAD * direction[None] / spread,
                IMAGE_SPREAD / radius * torch.eye(len(mean)),
            ]
        )
        floor = float(bottleneck.similarity_floor[concept]) / spread
        offsets = F.pad(-IMAGE_SPREAD / radius * mean, (2, 0))
        offsets[0], offsets[1] = LEVEL_SPREAD, -SLOPE_SPREAD * floor
        features = answered[rows] @ weights.T + offsets
        prior = ANSWERED_FLOOR + PRIOR_SLOPE * (answered[rows] @ direction / spread - floor)
        # A reading beyond its answer is no error.
        targets = said.lerp(prior, ((prior > 1) & (said == 1) | (prior < 0) & (said == 0)).double())
        inverse = torch.linalg.inv(features @ features.T + ANSWER_NOISE**2 * torch.eye(len(said)))
        pulls = inverse @ (targets - prior)
        is_found = targets - pulls / inverse.diagonal() > ANSWERED_FLOOR

        turn, hits = pulls @ features, float(said[is_found].sum())
        is_confirmed = hits >= max(FEWEST_HITS, LEAST_PRECISION * int(is_found.sum()))
        is_refuted = int(is_found.sum()) >= FEWEST_LABELS and not is_confirmed
        bottleneck.directions[concept] = (
            (PRIOR_SLOPE * direction / spread + turn @ weights).float().to(bottleneck.kept)
        )
        stays = bool(bottleneck.confirmed[concept]) and not is_refuted
        _set(bottleneck, concept, float(PRIOR_SLOPE * floor - turn @ offsets), ANSWERED_SCALE, is_confirmed or stays)


def _set(bottleneck: ConfirmedBottleneck, concept: int, floor: float, scale: float, is_confirmed: bool) -> None:
    bottleneck.similarity_floor[concept], bottleneck.similarity_scale[concept] = floor, scale
    bottleneck.confirmed[concept] = float(is_confirmed)


def _spread(scores: Tensor) -> Tensor:
    return scores.std(0, correction=0).clamp(min=1e-6)
