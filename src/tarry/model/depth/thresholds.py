"""From a budget to a threshold for each router: the table that a model stores, and the calibration that fills it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from numbers import Real

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tarry.devices import send
from tarry.errors import TarryError
from tarry.model.core.cache import Cache, Site
from tarry.model.core.part import FullPrecision
from tarry.model.core.policy import SKIP_NOTHING, Policy
from tarry.model.core.tokens import Layout

Array = NDArray[np.float64]
Scores = list[Array]  # each router's scores on the calibration text
Run = Callable[[Policy], object]  # runs the calibration text through the model under a policy
AllocateRates = Callable[[Array, Scores], Array]  # budgets -> [budgets, routers]: the share of tokens that each selects

TABLE_ROWS = 129


class ThresholdTable(FullPrecision):
    table: Tensor  # [rows, routers, (threshold, rate, spread)], at evenly spaced budgets from `lowest` to `ceiling`
    default: Tensor  # the default budget, or 0 if there is none
    calibrated: Tensor

    def __init__(self, savings: Sequence[float], ceiling: float, default_threshold: float) -> None:
        """`savings` is the budget that each router frees by skipping every token.

        `ceiling` is the budget with nothing skipped, which is above 1 by the routers' own cost.
        """
        super().__init__()
        self.savings = np.array(savings)
        self.ceiling = ceiling
        self.lowest = ceiling - sum(savings)
        self.default_threshold = default_threshold  # It applies when there is no budget.
        self.register_buffer("table", torch.zeros(TABLE_ROWS, len(savings), 3))
        self.register_buffer("default", torch.zeros(()))
        self.register_buffer("calibrated", torch.tensor(False))

    @property
    def budgets(self) -> Array:
        """The budget of each row of the table."""
        return np.linspace(self.lowest, self.ceiling, TABLE_ROWS)

    def budget_at_rates(self, rates: Array) -> float:
        """The budget when the routers select these shares of their tokens."""
        return float(self.lowest + (rates * self.savings).sum())

    @property
    def default_budget(self) -> float | None:
        stored = self.default.item()
        return min(1.0, max(self.lowest, round(stored, 6))) if stored else None

    def policy(self, budget: float | None, hold: bool = False) -> Policy:
        """Interpolates between the two nearest rows."""
        if budget is None:
            if hold:
                raise TarryError("this model has no default budget to hold; give a budget")
            return Policy.from_thresholds(self.table.new_full((len(self.savings),), self.default_threshold))
        if budget == 1:
            return SKIP_NOTHING
        self.check(budget)
        if not self.calibrated:
            raise TarryError(f"budget {budget} needs a calibrated model; call tarry.calibrate(model, input_ids)")
        table = self.table.cpu().numpy()  # This runs in every call, and NumPy has less overhead.
        row = max(0.0, float(budget) - self.lowest) / (self.ceiling - self.lowest) * (TABLE_ROWS - 1)
        return _between(table[int(row) : int(row) + 2].tobytes(), row % 1, bool(hold), self.table.device)

    def check(self, budget: float) -> None:
        if not isinstance(budget, Real) or not min(1, self.lowest - 1e-9) <= budget <= 1:
            lowest = min(1, math.ceil(self.lowest * 1000 - 1e-6) / 1000)
            raise TarryError(f"budget {budget} is out of reach; this model reaches {lowest:g} to 1")

    def fill(self, table: Array) -> None:
        self.table.copy_(torch.from_numpy(table).float())
        self.calibrated.fill_(True)

    def invalidate(self) -> None:
        """Thresholds are valid only for the weights that they were calibrated on."""
        self.calibrated.fill_(False)
        self.default.zero_()

    def equal_rates(self, budgets: Array, scores: Scores) -> Array:
        """Every router selects the same share of tokens."""
        return np.outer((budgets - self.lowest) / self.savings.sum(), np.ones(len(scores))).clip(0, 1)

    def equal_thresholds(self, budgets: Array, scores: Scores) -> Array:
        """All routers share one threshold, so compute goes to the highest scores in whichever layer they are."""
        sizes = np.array([len(router_scores) for router_scores in scores])
        router = np.repeat(np.arange(len(scores)), sizes)[np.argsort(-np.concatenate(scores), kind="stable")]
        affordable = np.searchsorted(np.cumsum((self.savings / sizes)[router]), budgets - self.lowest + 1e-9)
        selected = [np.searchsorted(np.flatnonzero(router == index), affordable) for index in range(len(scores))]
        return np.stack(selected, axis=1) / sizes


@lru_cache(maxsize=64)  # A decoding loop asks for the same one at each token.
@torch.inference_mode(False)
def _between(two_rows: bytes, fraction: float, hold: bool, device: torch.device) -> Policy:
    below, above = np.frombuffer(two_rows, np.float32).reshape(2, 1, -1, 3)
    return Policy(send(torch.from_numpy(below + (above - below) * fraction), device), hold)


def calibrate_independent(run: Run, allocate: AllocateRates, routers: int, passes: int, budgets: Array) -> Array:
    """The table for routers that each see every token.

    Skipping in one layer shifts the scores of the next, so scores are measured with routing on. The shift is gradual,
    so a few passes at evenly spaced budgets measure it, and each row blends the two passes nearest to it.
    """
    anchors, rates = np.linspace(budgets[-1], budgets[0], passes), np.ones(routers)
    table = np.zeros((len(budgets), routers, 3))
    for index, anchor in enumerate(anchors):
        run(measured := _AtRates(torch.from_numpy(rates)))
        allocated = allocate(budgets, measured.scores)
        weights = (1 - np.abs(budgets - anchor) / (anchors[0] - anchors[1])).clip(0, 1)
        for router, scores in enumerate(measured.scores):
            rate = allocated[:, router]
            columns = [_thresholds_for(scores, rate), rate, np.full_like(rate, _spread(scores))]
            table[:, router] += weights[:, None] * np.stack(columns, 1)
        rates = allocate(anchors[index + 1 :][:1], measured.scores).flatten()
    return table


def calibrate_halting(run: Run, savings: Array, passes: int, budgets: Array) -> Array:
    """The table for routers in series, which share one threshold. A rate is a share of the tokens that arrive.

    One pass with no halting predicts where each token would stop under any threshold. But a token that stops changes
    what later tokens attend to, so the other passes measure how far the realised budget is from that prediction.
    """
    run(unhalted := _AtThreshold(torch.tensor(-np.inf)))
    scores = np.stack(unhalted.scores)
    routers, tokens = scores.shape
    spreads = [_spread(router_scores) for router_scores in scores]
    running_min = np.minimum.accumulate(scores)  # A token passes a router only if it has passed all before it.
    order = np.argsort(-running_min, axis=None, kind="stable")
    spent = budgets[0] + np.concatenate([[0], savings[order // tokens].cumsum()]) / tokens

    def thresholds(predicted_budgets: Array) -> Array:
        rates = np.interp(predicted_budgets, spent, np.linspace(0, 1, len(spent)))
        return _thresholds_for(np.sort(running_min, axis=None), rates)

    anchors, realised = np.linspace(budgets[0], budgets[-1], passes + 1), [budgets[0]]
    for threshold in thresholds(anchors[1:-1]):
        run(measured := _AtThreshold(torch.tensor(threshold)))
        passed = [(router_scores >= threshold).sum() for router_scores in measured.scores]
        realised.append(budgets[0] + savings[: len(passed)] @ passed / tokens)
    corrected = thresholds(np.interp(budgets, np.maximum.accumulate([*realised, budgets[-1]]), anchors))
    passing = np.stack([1 - np.searchsorted(np.sort(x), thresholds(budgets)) / tokens for x in running_min], 1)
    rates = passing / np.column_stack([np.ones(len(budgets)), passing[:, :-1]]).clip(1e-9)
    return np.stack(np.broadcast_arrays(corrected[:, None], rates, np.reshape(spreads, (1, routers))), axis=-1)


@dataclass(frozen=True, eq=False)
class _AtRates(Policy):
    """Each router selects its share in `values` of the whole batch. The scores are kept, sorted."""

    scores: Scores = field(default_factory=list)

    def selects(self, router: int, score: Tensor, layout: Layout, cache: Cache | None, site: Site) -> Tensor:
        self.scores.append(np.sort(_finite(score, site)))
        return score.float() >= _thresholds_for(self.scores[router], self.values.numpy()[[router]])[0]


@dataclass(frozen=True, eq=False)
class _AtThreshold(Policy):
    """Every router uses the one threshold in `values`. The scores are kept, in the tokens' order."""

    scores: Scores = field(default_factory=list)

    def selects(self, router: int, score: Tensor, layout: Layout, cache: Cache | None, site: Site) -> Tensor:
        self.scores.append(_finite(score, site))
        return score.float() >= float(self.values)


def _finite(score: Tensor, site: Site) -> Array:
    if not score.isfinite().all():
        raise TarryError(f"the router of layer {site.layer} gave a score that is not finite")
    return score.float().cpu().numpy().astype(np.float64)


def _spread(scores: Array) -> float:
    """An estimate of the standard deviation that ignores outliers."""
    return float(np.diff(np.quantile(scores, [0.16, 0.84]))[0] / 2)


def _thresholds_for(sorted_scores: Array, rates: Array) -> Array:
    """Thresholds that select about these shares of the scores.

    Each lies midway between two distinct scores. If it lay on a score, rounding would decide for that token.
    """
    margin = sorted_scores[-1] - sorted_scores[0] + 1e-3 * (1 + np.abs(sorted_scores).max())
    edges = np.concatenate([[sorted_scores[0] - margin], sorted_scores, [sorted_scores[-1] + margin]])
    gaps = np.flatnonzero(np.diff(edges) > 1e-5 * np.maximum(np.abs(edges[1:]), 1e-3))
    nearest = gaps[np.interp((1 - rates) * len(sorted_scores), gaps, np.arange(len(gaps))).round().astype(int)]
    return (edges[nearest] + edges[nearest + 1]) / 2
