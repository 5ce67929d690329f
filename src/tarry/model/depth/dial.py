"""The budget dial: a table from budgets to thresholds, and the calibration that fills it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Real

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tarry.errors import TarryError
from tarry.model.core.call import Call
from tarry.model.core.layout import Layout
from tarry.model.core.part import FullPrecision
from tarry.model.core.policy import SKIP_NOTHING, Policy

Array = NDArray[np.float64]
Scores = list[Array]  # each router's scores, sorted

PASSES = 9  # through the calibration text, evenly spaced over the range of budgets
NOTCHES_PER_PASS = 16


class Dial(FullPrecision):
    thresholds: Tensor  # [notches, routers], evenly spaced from the lowest budget to the ceiling
    default: Tensor  # the default budget, or 0 for the method's own rule
    calibrated: Tensor

    def __init__(self, savings: Sequence[float], ceiling: float, own_threshold: float) -> None:
        """`savings`: the budget that each router frees by skipping every token. `ceiling`: with none skipped."""
        super().__init__()
        self.savings = np.array(savings)
        self.ceiling = ceiling
        self.lowest = ceiling - sum(savings)
        self.own_threshold = own_threshold
        self.register_buffer("thresholds", torch.zeros((PASSES - 1) * NOTCHES_PER_PASS + 1, len(savings)))
        self.register_buffer("default", torch.zeros(()))
        self.register_buffer("calibrated", torch.tensor(False))

    @property
    def default_budget(self) -> float | None:
        stored = self.default.item()
        return min(1.0, max(self.lowest, round(stored, 6))) if stored else None

    def budget_at(self, rates: Array | float) -> float:
        """The budget when each router admits this share of tokens."""
        return self.lowest + float((self.savings * rates).sum())

    def own_rule(self) -> Policy:
        return Policy(self.thresholds.new_full((len(self.savings),), self.own_threshold))

    def policy(self, budget: float | None) -> Policy:
        if budget is None and (budget := self.default_budget) is None:
            return self.own_rule()
        if budget == 1:
            return SKIP_NOTHING
        if not isinstance(budget, Real) or not self.lowest - 1e-9 <= budget < 1:
            lowest = min(1, math.ceil(self.lowest * 1000 - 1e-6) / 1000)
            raise TarryError(f"budget {budget} is out of reach; this model reaches {lowest:g} to 1")
        if not self.calibrated:
            raise TarryError(f"budget {budget} needs a calibrated model; call tarry.calibrate(model, input_ids)")
        table = self.thresholds.cpu().numpy()  # this runs for every decoded token, and NumPy is the quicker
        place = max(0.0, float(budget) - self.lowest) / (self.ceiling - self.lowest) * (len(table) - 1)
        below, above = table[int(place) : int(place) + 2]
        return Policy(torch.from_numpy(below + (above - below) * (place % 1)).to(self.thresholds.device))

    def forget(self) -> None:
        """Thresholds hold only for the weights that they were set on."""
        self.calibrated.fill_(False)
        self.default.zero_()

    def calibrate(self, run: Callable[[Policy], object], allot: Callable[[float, Scores], Array]) -> None:
        """Fill the table. `allot(budget, scores)` shares a budget out as one rate per router.

        Skipping in one layer shifts the scores of the next, so thresholds are set on the routed stream.
        That shift is gradual: a few passes measure it, and the notches between two passes blend them.
        """
        passes = [_measure(run, np.ones(len(self.savings)))]
        for budget in np.linspace(self.ceiling, self.lowest, PASSES)[1:]:
            passes.insert(0, _measure(run, allot(budget, passes[0].scores)))
        table = []
        for notch in range(len(self.thresholds)):
            index = min(notch // NOTCHES_PER_PASS, PASSES - 2)
            lower, upper, share = passes[index], passes[index + 1], notch / NOTCHES_PER_PASS - index
            rates = (1 - share) * lower.rates + share * upper.rates
            table.append((1 - share) * lower.thresholds(rates) + share * upper.thresholds(rates))
        self.thresholds.copy_(torch.tensor(np.array(table), dtype=torch.float32))
        self.calibrated.fill_(True)

    def equal_rates(self, budget: float, scores: Scores) -> Array:
        """Every router admits the same share."""
        return np.full(len(scores), (budget - self.lowest) / self.savings.sum()).clip(0, 1)

    def equal_thresholds(self, budget: float, scores: Scores) -> Array:
        """One threshold for all routers, so that compute goes to the highest scores wherever they are."""
        router = np.concatenate([np.full(len(own), index) for index, own in enumerate(scores)])
        router = router[np.argsort(-np.concatenate(scores), kind="stable")]
        sizes = np.array([len(own) for own in scores])
        affordable = np.cumsum((self.savings / sizes)[router]) <= budget - self.lowest + 1e-9
        return np.bincount(router[affordable], minlength=len(scores)) / sizes


@dataclass(frozen=True, eq=False)
class _CalibrationPass(Policy):
    """Admits a set share of the whole batch at each router, and keeps the scores that it saw."""

    scores: Scores = field(default_factory=list)

    @property
    def rates(self) -> Array:
        return self.values.numpy()

    def admits(self, router: int, score: Tensor, layout: Layout, call: Call) -> Tensor:
        self.scores.append(np.sort(score.float().cpu().numpy()).astype(np.float64))
        if not np.isfinite(self.scores[router]).all():
            raise TarryError(f"the router of layer {call.site.layer} gave a score that is not finite")
        return score.float() >= _cut(self.scores[router], self.rates[router])

    def thresholds(self, rates: Array) -> Array:
        return np.array([_cut(own, rate) for own, rate in zip(self.scores, rates, strict=True)])


def _measure(run: Callable[[Policy], object], rates: Array) -> _CalibrationPass:
    measured = _CalibrationPass(torch.from_numpy(rates))
    run(measured)
    return measured


def _cut(scores: Array, rate: float) -> float:
    """A threshold that admits about `rate` of the sorted scores.

    It lies midway between two distinct scores: on a score, rounding would decide that token's fate.
    """
    spread = scores[-1] - scores[0] + 1e-3
    edges = np.concatenate([[scores[0] - spread], scores, [scores[-1] + spread]])
    gaps = np.flatnonzero(np.diff(edges) > 1e-5 * np.maximum(np.abs(edges[1:]), 1e-3))
    if not len(gaps):
        return float(edges[0])
    gap = gaps[np.abs(gaps - (1 - rate) * len(scores)).argmin()]
    return float(edges[gap] + edges[gap + 1]) / 2
