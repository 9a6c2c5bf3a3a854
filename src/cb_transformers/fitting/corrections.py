"""Moving the concepts' reader to agree with people's answers, on tokens' states that stay as they are.

The rows that nobody answered for keep their present readings as labels. Those came from the scorer, so an answer
outweighs at least ten of them.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..modeling.bottleneck import UNREAD

# In answers: what all other rows count for, and the most that one of them does.
OTHERS_WEIGHT, MOST_ROW_WEIGHT = 250.0, 0.1
# How far each of the reader's weights, and its threshold, are expected to move.
WEIGHT_SPREAD, THRESHOLD_SPREAD = 0.7, 2.0
STEPS = 60
# An answer that a fit goes against counts this many times as much in the next.
TRIES, INSISTENCE = 3, 4.0
# A concept is wrong throughout a class if so many of its readings there were answered, and this share with no.
FEWEST_REFUSALS, REFUSED_SHARE = 15, 0.9
# Unless those were its weaker readings: a fair draw has a mean rank of 0.5 among them, and seldom less than this.
TYPICAL_RANK = 1 / 3


class Tokens(NamedTuple):
    """The standardized `states` of so many `texts`, and the number of each one's text in `rows`."""

    states: Tensor
    rows: Tensor
    texts: int

    def highest(self, weight: Tensor, bias: Tensor) -> Tensor:
        """`(texts, concepts)` logits."""
        logits = F.linear(self.states, weight, bias)
        lowest = logits.new_full((self.texts, len(bias)), UNREAD)
        return lowest.scatter_reduce(0, self.rows[:, None].expand_as(logits), logits, "amax")


def correct_reader(reader: nn.Linear, tokens: Tokens, labels: Tensor, members: Tensor) -> list[tuple[int, int]]:
    """Change, in place, the concepts that have any of the `(texts, concepts)` labels, which are NaN where unknown.

    Return the pairs of a class and a concept that were `overruled`. `members` says which texts are in which class.
    """
    concepts = (~labels.isnan()).any(0).nonzero()[:, 0]
    weight, bias = (each.detach().cpu().float()[concepts] for each in (reader.weight, reader.bias))
    logits, labels = tokens.highest(weight, bias), labels[:, concepts]
    is_answered, refused = ~labels.isnan(), overruled(logits, labels, members)
    is_refused = members.float() @ refused.float() > 0
    targets = torch.where(is_answered, labels, logits.sigmoid() * ~is_refused)
    says = torch.where(is_answered, 1.0, min(MOST_ROW_WEIGHT, OTHERS_WEIGHT / len(labels)))

    moved, is_due = [weight.clone(), bias.clone()], torch.ones(len(concepts), dtype=torch.bool)
    for _ in range(TRIES):
        fitted = _fit(tokens, weight[is_due], bias[is_due], targets[:, is_due], says[:, is_due])
        moved[0][is_due], moved[1][is_due] = fitted
        is_unheard = is_answered & ((tokens.highest(*moved) > 0) != (labels > 0.5))
        if not (is_due := is_unheard.any(0)).any():
            break
        says[is_unheard] *= INSISTENCE
    with torch.no_grad():
        for parameter, values in zip((reader.weight, reader.bias), moved, strict=True):
            parameter[concepts] = values.to(parameter)
    return [(group, int(concepts[column])) for group, column in refused.nonzero().tolist()]


def _fit(tokens: Tokens, weight: Tensor, bias: Tensor, targets: Tensor, says: Tensor) -> tuple[Tensor, Tensor]:
    turn, shift = (torch.zeros_like(each, requires_grad=True) for each in (weight, bias))

    def moved() -> tuple[Tensor, Tensor]:
        return weight + WEIGHT_SPREAD * turn, bias + THRESHOLD_SPREAD * shift

    def loss() -> Tensor:
        turn.grad = shift.grad = None
        total = F.binary_cross_entropy_with_logits(tokens.highest(*moved()), targets, says, reduction="sum")
        (total := total + (turn.square().sum() + shift.square().sum()) / 2).backward()
        return total.detach()

    torch.optim.LBFGS([turn, shift], max_iter=STEPS, line_search_fn="strong_wolfe").step(loss)
    with torch.no_grad():
        return moved()


def overruled(logits: Tensor, labels: Tensor, members: Tensor) -> Tensor:
    """`(classes, concepts)`: where the answers show that a concept is wrong throughout a class."""
    found, refused = logits > 0, torch.zeros(members.shape[1], logits.shape[1], dtype=torch.bool)
    no, answered = (members.T.float() @ (found & each).float() for each in (labels <= 0.5, ~labels.isnan()))
    for group, concept in ((no >= FEWEST_REFUSALS) & (no >= REFUSED_SHARE * answered)).nonzero().tolist():
        rows = members[:, group] & found[:, concept]
        ranks = (logits[rows, concept].argsort().argsort() + 0.5) / rows.sum()
        refused[group, concept] = ranks[labels[rows, concept] <= 0.5].mean() >= TYPICAL_RANK
    return refused
