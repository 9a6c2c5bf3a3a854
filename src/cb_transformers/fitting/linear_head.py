"""The sparse head of a model that predicts a number."""

import numpy as np
import torch
from sklearn.linear_model import Lasso
from torch import Tensor, nn


@torch.no_grad()
def fit_linear_head(head: nn.Linear, concepts: Tensor, targets: Tensor, penalty: float, limit: int | None) -> None:
    """Fit `head` in place by the lasso, in the unit of `targets`, with at most `limit` weights.

    A weight has the sign of its concept's own correlation with the target, so that it makes sense alone.
    """
    features, values = concepts.cpu().double().numpy(), targets.double().numpy()
    scale = values.std() or 1.0
    signs = np.sign((values - values.mean()) @ features)
    lasso = Lasso(max(penalty, 1e-8), positive=True, max_iter=20_000).fit(features * signs, values / scale)
    if limit is not None and np.count_nonzero(lasso.coef_) > limit:
        signs[np.argsort(-lasso.coef_ * features.std(0))[limit:]] = 0
        lasso.fit(features * signs, values / scale)
    head.weight.copy_(torch.from_numpy(lasso.coef_ * signs * scale)[None])
    head.bias.fill_(lasso.intercept_ * scale)
