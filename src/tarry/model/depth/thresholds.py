"""The budget dial: a table from budgets to thresholds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Real

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tarry.errors import TarryError
from tarry.model.core.block import FullPrecision
from tarry.model.core.context import SKIP_NOTHING, ForwardContext, Holding, Policy
from tarry.model.core.tokens import Layout

Array = NDArray[np.float64]
Scores = list[Array]  # each router's scores, sorted
Allot = Callable[[Array, Scores], Array]  # budgets -> [budgets, routers]: the share of tokens that each admits


def calibration_table(
    run: Callable[[Policy], object], allot: Allot, routers: int, passes: int, budgets: Array
) -> Array:
    """[budgets, routers, 3]: each router's threshold, its rate, and the spread of its scores. Budgets rise.

    Skipping in one layer shifts the scores of the next, so thresholds are set on the routed stream. That
    shift is gradual: a few passes measure it, and each budget blends the two passes nearest to it.
    """
    anchors, rates = np.linspace(budgets[-1], budgets[0], passes), np.ones(routers)
    table = np.zeros((len(budgets), routers, 3))
    for index, anchor in enumerate(anchors):
        run(measured := _Pass(torch.from_numpy(rates)))
        allotted = allot(budgets, measured.scores)
        nearness = (1 - np.abs(budgets - anchor) / (anchors[0] - anchors[1])).clip(0, 1)
        for router, scores in enumerate(measured.scores):
            own, spread = allotted[:, router], _spread(scores)
            table[:, router] += nearness[:, None] * np.stack([_cuts(scores, own), own, np.full_like(own, spread)], 1)
        rates = allot(anchors[index + 1 :][:1], measured.scores).flatten()
    return table


@dataclass(frozen=True, eq=False)
class _Pass(Policy):
    """Admits the shares `values` of the whole batch, and keeps the scores that it saw."""

    scores: Scores = field(default_factory=list)

    def admits(self, router: int, score: Tensor, layout: Layout, ctx: ForwardContext) -> Tensor:
        self.scores.append(np.sort(_checked(score, ctx)))
        return score.float() >= _cuts(self.scores[router], self.values.numpy()[[router]])[0]


def halting_table(run: Callable[[Policy], object], savings: Array, passes: int, budgets: Array) -> Array:
    """The same table for routers in series, which share one threshold. A rate is of the tokens that arrive.

    One pass with no halting shows where each token would stop under any threshold. But a token that stops changes
    what later ones read, so the other passes measure how far the budget then falls from that forecast.
    """
    run(unhalted := _Tally(torch.tensor(-np.inf)))
    scores = np.stack(unhalted.scores)
    (routers, tokens), spreads = scores.shape, [_spread(own) for own in scores]
    lowest_so_far = np.minimum.accumulate(scores)  # a token passes a router if it has passed all before
    order = np.argsort(-lowest_so_far, axis=None, kind="stable")
    spent = budgets[0] + np.concatenate([[0], savings[order // tokens].cumsum()]) / tokens

    def thresholds(forecasts: Array) -> Array:
        return _cuts(np.sort(lowest_so_far, axis=None), np.interp(forecasts, spent, np.linspace(0, 1, len(spent))))

    anchors, realised = np.linspace(budgets[0], budgets[-1], passes + 1), [budgets[0]]
    for threshold in thresholds(anchors[1:-1]):
        run(tally := _Tally(torch.tensor(threshold)))
        realised.append(
            budgets[0] + savings[: len(tally.scores)] @ [(x >= threshold).sum() for x in tally.scores] / tokens
        )
    corrected = thresholds(np.interp(budgets, np.maximum.accumulate([*realised, budgets[-1]]), anchors))
    passing = np.stack([1 - np.searchsorted(np.sort(own), thresholds(budgets)) / tokens for own in lowest_so_far], 1)
    rates = passing / np.column_stack([np.ones(len(budgets)), passing[:, :-1]]).clip(1e-9)
    return np.stack(np.broadcast_arrays(corrected[:, None], rates, np.reshape(spreads, (1, routers))), axis=-1)


@dataclass(frozen=True, eq=False)
class _Tally(Policy):
    """Admits by the one threshold `values`, and keeps the scores that it saw, in the tokens' order."""

    scores: Scores = field(default_factory=list)

    def admits(self, router: int, score: Tensor, layout: Layout, ctx: ForwardContext) -> Tensor:
        self.scores.append(_checked(score, ctx))
        return score.float() >= float(self.values)


def _checked(score: Tensor, ctx: ForwardContext) -> Array:
    if not score.isfinite().all():
        raise TarryError(f"the router of layer {ctx.site.layer} gave a score that is not finite")
    return score.float().cpu().numpy().astype(np.float64)


def _spread(scores: Array) -> float:
    """A standard deviation that ignores outliers."""
    return float(np.diff(np.quantile(scores, [0.16, 0.84]))[0] / 2)


def _cuts(scores: Array, rates: Array) -> Array:
    """Thresholds that admit about these shares of the sorted scores.

    Each lies midway between two distinct scores: on a score, rounding would decide that token's fate.
    """
    margin = scores[-1] - scores[0] + 1e-3 * (1 + np.abs(scores).max())
    edges = np.concatenate([[scores[0] - margin], scores, [scores[-1] + margin]])
    gaps = np.flatnonzero(np.diff(edges) > 1e-5 * np.maximum(np.abs(edges[1:]), 1e-3))
    chosen = gaps[np.interp((1 - rates) * len(scores), gaps, np.arange(len(gaps))).round().astype(int)]
    return (edges[chosen] + edges[chosen + 1]) / 2


NOTCHES = 129


class ThresholdTable(FullPrecision):
    table: Tensor  # [notches, routers, (threshold, rate, spread)], evenly spaced from the lowest budget to the ceiling
    default: Tensor  # the default budget, or 0 for the method's own rule
    calibrated: Tensor

    def __init__(self, savings: Sequence[float], ceiling: float, default_threshold: float = 0.0) -> None:
        """`savings`: the budget that each router frees by skipping every token. `ceiling`: with none skipped."""
        super().__init__()
        self.savings = np.array(savings)
        self.ceiling = ceiling
        self.lowest = ceiling - sum(savings)
        self.default_threshold = default_threshold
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
            return Policy(torch.full_like(self.table[0], self.default_threshold))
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
