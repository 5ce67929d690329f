"""Measuring the scores that routers give on the routed stream, and the thresholds that follow."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tarry.errors import TarryError
from tarry.model.core.call import Call
from tarry.model.core.layout import Layout
from tarry.model.core.policy import Policy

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

    def admits(self, router: int, score: Tensor, layout: Layout, call: Call) -> Tensor:
        self.scores.append(np.sort(_checked(score, call)))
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

    def admits(self, router: int, score: Tensor, layout: Layout, call: Call) -> Tensor:
        self.scores.append(_checked(score, call))
        return score.float() >= float(self.values)


def _checked(score: Tensor, call: Call) -> Array:
    if not score.isfinite().all():
        raise TarryError(f"the router of layer {call.site.layer} gave a score that is not finite")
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
