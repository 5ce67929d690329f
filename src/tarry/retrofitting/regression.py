"""Weighted ridge regression, with a bias that is not penalised.

With token weights wₜ that sum to 1, it minimises  Σₜ wₜ ‖W xₜ + b - yₜ‖² + λ Σⱼ var(xⱼ) ‖W[:, j]‖².
"""

import torch
from torch import Tensor

RIDGE_PENALTY = 0.05  # λ


class Ridge:
    """Factors the normal equations of features [tokens, inputs] once, and then solves them for any targets."""

    def __init__(self, features: Tensor, token_weights: Tensor | None = None) -> None:
        if token_weights is None:
            token_weights = torch.ones_like(features[:, 0])
        self._token_weights = token_weights / token_weights.sum()
        self._sqrt_weights = self._token_weights.sqrt()[:, None]
        self._feature_mean = self._token_weights @ features
        self._weighted_features = (features - self._feature_mean).mul_(self._sqrt_weights)
        covariance = (self._weighted_features.T @ self._weighted_features).cpu().double()  # Some GPUs lack float64.
        variances = covariance.diagonal()
        # The two small terms keep the matrix invertible when features are constant.
        penalty = RIDGE_PENALTY * variances + 1e-6 * variances.mean() + 1e-20
        self._cholesky = torch.linalg.cholesky(covariance + torch.diag(penalty))

    def solve(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the weight [outputs, inputs] and bias [outputs] that best predict targets [tokens, outputs]."""
        target_mean = self._token_weights @ targets
        cross_covariance = self._weighted_features.T @ (targets - target_mean).mul_(self._sqrt_weights)
        weight = torch.cholesky_solve(cross_covariance.cpu().double(), self._cholesky).T.to(targets)
        return weight, target_mean - weight @ self._feature_mean
