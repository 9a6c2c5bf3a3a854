"""The lead from which a decision is left to the concepts."""

from torch import Tensor

LEAST_MARGIN = 1.0
# The accuracy that named decisions may cost if the plain head's probabilities are right. They are too sure of
# themselves, so the real cost is smaller.
TOLERATED_LOSS = 0.005
# On top of that, so that no single row of a small set decides.
TOLERATED_ROWS = 1
# For a number: in standard deviations, and as a share of the plain head's mean error and of its root mean square.
LEAST_NUMBER_MARGIN, TOLERATED_ERROR = 0.25, 0.03


def lowest_margin(leads: Tensor, logits: Tensor, plain_logits: Tensor, thresholds: Tensor | None) -> float:
    """The lowest at which overruling the plain head costs no more than is tolerated.

    It reads no label: there are too few errors in a held-out set to go by, and its accuracy stays an honest figure.
    """
    if thresholds is None:
        chances = plain_logits.softmax(-1)
        costs = chances.amax(-1) - chances.gather(1, logits.argmax(-1, keepdim=True))[:, 0]
    else:
        chances = plain_logits.sigmoid()
        differs = (logits.sigmoid() > thresholds) != (chances > thresholds)
        costs = (differs * (2 * chances - 1).abs()).amax(-1)
    return _lowest(leads, costs, TOLERATED_LOSS * len(leads) + TOLERATED_ROWS, LEAST_MARGIN)


def lowest_number_margin(leads: Tensor, values: Tensor, plain_values: Tensor, truth: Tensor) -> float:
    """The same for regression. Every row has an error, so here the labels are enough to go by."""

    def lowest(power: int) -> float:
        errors, plain_errors = ((each - truth).abs() ** power for each in (values, plain_values))
        tolerated = ((1 + TOLERATED_ERROR) ** power - 1) * float(plain_errors.sum())
        return _lowest(leads, errors - plain_errors, tolerated, LEAST_NUMBER_MARGIN)

    return max(lowest(1), lowest(2))


def _lowest(leads: Tensor, costs: Tensor, tolerated: float, least: float) -> float:
    leads, order = leads.sort(descending=True)
    too_costly = leads[costs[order].cumsum(0) > tolerated]
    return max(least, float(too_costly[0]) + 1e-3) if len(too_costly) else least
