"""Muon: An optimizer for hidden layers in neural networks (Jordan et al., 2024).

For a weight W [rows, columns] with gradient G, momentum μ, learning rate η and weight decay λ:

    V ← μ V + (1 - μ) G                     momentum
    X = (1 - μ) G + μ V,  X ← X / ‖X‖       Nesterov update, scaled to a Frobenius norm of 1
    X ← a X + (b A + c A²) X,  A = X Xᵀ     five Newton-Schulz iterations
    W ← (1 - η λ) W - η √max(1, rows / columns) X

`torch.optim.Muon` always iterates in bfloat16, one matrix at a time, which is several times slower on most CPUs.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from tarry.devices import prefers_bfloat16
from tarry.training.shards import full_tensor, is_sharded, shard_like

MOMENTUM = 0.95
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_ITERATIONS = 5


def orthogonalise(matrices: Tensor, in_bfloat16: bool = False) -> Tensor:
    """Bring every singular value of matrices [count, rows, columns] near 1."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices  # A wide matrix has the smaller X Xᵀ.
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    x = x.bfloat16() if in_bfloat16 or prefers_bfloat16(x.device) else x
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a)
    return x.mT if is_tall else x


class Muon(torch.optim.Optimizer):
    def __init__(self, groups: Iterable[dict[str, Any]], in_bfloat16: bool = False) -> None:
        """A GPU that has bfloat16 always iterates in it. `in_bfloat16` makes a CPU do so too."""
        super().__init__(groups, {"in_bfloat16": in_bfloat16})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights_by_shape = defaultdict(list)  # Matrices of one shape are orthogonalised as one batch.
            for index, weight in enumerate(group["params"]):
                if weight.grad is not None:  # Sharded matrices go one by one, since each is gathered in full.
                    weights_by_shape[*weight.shape, index * is_sharded(weight)].append(weight)
            for (rows, columns, _), weights in weights_by_shape.items():
                updates = torch.stack([full_tensor(self._nesterov(weight)) for weight in weights])
                updates = orthogonalise(updates, group["in_bfloat16"])
                for weight, update in zip(weights, updates, strict=True):
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.sub_(shard_like(weight, update), alpha=group["lr"] * max(1, rows / columns) ** 0.5)

    def _nesterov(self, weight: Any) -> Tensor:
        """Advance the weight's momentum, and return its Nesterov update."""
        state = self.state[weight]
        if not state:
            state["velocity"] = torch.zeros_like(weight)
        state["velocity"].lerp_(weight.grad, 1 - MOMENTUM)
        return weight.grad.lerp(state["velocity"], MOMENTUM)
