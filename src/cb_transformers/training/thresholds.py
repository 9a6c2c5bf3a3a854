"""The probability above which each label of a multi-label classifier applies."""

import torch
from torch import Tensor

# With fewer positives or negatives than this, a fitted threshold is mostly noise.
FEWEST_EXAMPLES = 3


def best_thresholds(probabilities: Tensor, labels: Tensor) -> Tensor:
    """For `(rows, labels)` inputs, each label's threshold of highest F1, half way between two rows; else 0.5."""
    ranked, order = probabilities.double().sort(0, descending=True)
    positives = labels.sum(0)
    f1 = 2 * labels.gather(0, order).cumsum(0) / (torch.arange(1, len(labels) + 1)[:, None] + positives)
    below = torch.cat([ranked[1:], torch.zeros_like(ranked[:1])])
    best = f1.masked_fill(ranked == below, -1).argmax(0, keepdim=True)
    enough = torch.minimum(positives, len(labels) - positives) >= FEWEST_EXAMPLES
    return torch.where(enough, ((ranked + below) / 2).gather(0, best)[0], 0.5)
