"""The budget dial: a table from budgets to thresholds."""

import math
from collections.abc import Callable, Sequence
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from tarry.errors import TarryError
from tarry.model.core.part import FullPrecision
from tarry.model.core.policy import SKIP_NOTHING, Holding, Policy
from tarry.model.depth.calibration import Array, Scores

NOTCHES = 129


class Dial(FullPrecision):
    table: Tensor  # [notches, routers, (threshold, rate, spread)], evenly spaced from the lowest budget to the ceiling
    default: Tensor  # the default budget, or 0 for the method's own rule
    calibrated: Tensor

    def __init__(self, savings: Sequence[float], ceiling: float, own_threshold: float = 0.0) -> None:
        """`savings`: the budget that each router frees by skipping every token. `ceiling`: with none skipped."""
        super().__init__()
        self.savings = np.array(savings)
        self.ceiling = ceiling
        self.lowest = ceiling - sum(savings)
        self.own_threshold = own_threshold
        self.register_buffer("table", torch.zeros(NOTCHES, len(savings), 3))
        self.register_buffer("default", torch.zeros(()))
        self.register_buffer("calibrated", torch.tensor(False))

    @property
    def default_budget(self) -> float | None:
        stored = self.default.item()
        return min(1.0, max(self.lowest, round(stored, 6))) if stored else None

    def policy(self, budget: float | None, hold: bool = False) -> Policy:
        if budget is None:
            if hold:
                raise TarryError("this model has no default budget to hold; give a budget")
            return Policy(torch.full_like(self.table[0], self.own_threshold))
        if budget == 1:
            return SKIP_NOTHING
        self.check(budget)
        if not self.calibrated:
            raise TarryError(f"budget {budget} needs a calibrated model; call tarry.calibrate(model, input_ids)")
        table = self.table.cpu().numpy()  # this runs for every decoded token, and NumPy is the quicker
        place = max(0.0, float(budget) - self.lowest) / (self.ceiling - self.lowest) * (NOTCHES - 1)
        below, above = table[int(place) : int(place) + 2]
        values = torch.from_numpy(below + (above - below) * (place % 1)).to(self.table.device)
        return Holding(values) if hold else Policy(values)

    def check(self, budget: float) -> None:
        if not isinstance(budget, Real) or not min(1, self.lowest - 1e-9) <= budget <= 1:
            lowest = min(1, math.ceil(self.lowest * 1000 - 1e-6) / 1000)
            raise TarryError(f"budget {budget} is out of reach; this model reaches {lowest:g} to 1")

    def forget(self) -> None:
        """Thresholds hold only for the weights that they were set on."""
        self.calibrated.fill_(False)
        self.default.zero_()

    def calibrate(self, table_for: Callable[[Array], Array]) -> None:
        self.table.copy_(torch.from_numpy(table_for(np.linspace(self.lowest, self.ceiling, NOTCHES))).float())
        self.calibrated.fill_(True)

    def equal_rates(self, budgets: Array, scores: Scores) -> Array:
        """Every router admits the same share."""
        return np.outer((budgets - self.lowest) / self.savings.sum(), np.ones(len(scores))).clip(0, 1)

    def equal_thresholds(self, budgets: Array, scores: Scores) -> Array:
        """One threshold for all routers, so that compute goes to the highest scores wherever they are."""
        sizes = np.array([len(own) for own in scores])
        router = np.repeat(np.arange(len(scores)), sizes)[np.argsort(-np.concatenate(scores), kind="stable")]
        affordable = np.searchsorted(np.cumsum((self.savings / sizes)[router]), budgets - self.lowest + 1e-9)
        admitted = [np.searchsorted(np.flatnonzero(router == index), affordable) for index in range(len(scores))]
        return np.stack(admitted, axis=1) / sizes
