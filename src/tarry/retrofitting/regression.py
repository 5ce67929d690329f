"""Weighted ridge regression."""

import torch
from torch import Tensor

RIDGE = 0.05  # of each feature's own variance


class Ridge:
    """Factors the normal equations of features [tokens, inputs] once, for any number of targets."""

    def __init__(self, features: Tensor, weights: Tensor | None = None) -> None:
        weights = torch.ones_like(features[:, 0]) if weights is None else weights
        self.weights = weights / weights.sum()
        self.mean = self.weights @ features
        self.root = self.weights.sqrt()[:, None]
        self.scaled = (features - self.mean).mul_(self.root)
        gram = (self.scaled.T @ self.scaled).cpu().double()  # not every GPU has float64
        variances = gram.diagonal()
        self.factor = torch.linalg.cholesky(gram + torch.diag(RIDGE * variances + 1e-6 * variances.mean() + 1e-20))

    def solve(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """For targets [tokens, outputs], a linear map's weight [outputs, inputs] and bias [outputs]."""
        mean = self.weights @ targets
        moments = self.scaled.T @ (targets - mean).mul_(self.root)
        weight = torch.cholesky_solve(moments.cpu().double(), self.factor).T.to(targets)
        return weight, mean - weight @ self.mean
