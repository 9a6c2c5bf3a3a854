"""Telling the texts that a model can read from those in other languages, by their mean states."""

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

# However alike the two kinds are, this share of the model's own texts stays legible, with room to spare in logits.
LEGIBLE_SHARE, SPARE = 0.99, 1.0


def fit_legibility(own: Tensor, foreign: Tensor) -> Tensor:
    """The weights of a linear probe, and last its bias. It is negative for states like the `foreign` ones."""
    states = torch.cat([own, foreign]).cpu().double().numpy()
    if not np.isfinite(states).all():
        raise ValueError("The model's states are not finite. Did training diverge?")
    probe = LogisticRegression(class_weight="balanced", max_iter=1000).fit(states, np.arange(len(states)) < len(own))
    lowest = np.quantile(probe.decision_function(states[: len(own)]), 1 - LEGIBLE_SHARE)
    return torch.tensor([*probe.coef_[0], probe.intercept_[0] + max(0, SPARE - lowest)], dtype=torch.float32)
