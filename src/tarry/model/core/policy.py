"""A policy turns a router's scores into causal decisions: a token runs if its score reaches its row's threshold."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from tarry.kernels.dispatch import primitive
from tarry.model.core.cache import Cache, Site
from tarry.model.core.history import hold_rate
from tarry.model.core.tokens import Layout

THRESHOLD, RATE, SPREAD = range(3)
NOT_HELD = -1.0  # This is the rate of a row whose threshold is fixed, in a batch where other rows hold their budget.


@primitive
def row_values(values: Tensor, router: int, layout: Layout) -> Tensor:
    """[rows, routers, 3] -> [tokens, 3]: one router's values for each token's row. A single row serves all."""
    return values[:, router].expand(layout.size, -1) if len(values) == 1 else values[layout.row, router]


@dataclass(frozen=True, eq=False)
class Policy:
    values: Tensor  # [rows or 1, routers, (threshold, rate of selection, spread of the scores)]
    holds: bool = False  # whether any row steers its thresholds to stay at those rates
    unrouted_rows: Literal["none", "some", "all"] = "none"  # the rows at budget 1, which skip nothing

    @staticmethod
    def from_thresholds(thresholds: Tensor) -> Policy:
        """Every row gets these fixed thresholds [routers]."""
        return Policy(F.pad(thresholds[None, :, None], (0, 2)))

    @staticmethod
    def stack(policies: Sequence[Policy]) -> Policy:
        """One policy for a batch, from one for each row."""
        routed = [policy for policy in policies if policy.unrouted_rows == "none"]
        if not routed:
            return SKIP_NOTHING
        values = routed[0].values.new_zeros(len(policies), *routed[0].values.shape[1:])
        for row, policy in zip(values, policies, strict=True):
            if policy.unrouted_rows == "none":
                row.copy_(policy.values[0])
            else:
                row[:, THRESHOLD] = -math.inf
            if not policy.holds:
                row[:, RATE] = NOT_HELD
        return Policy(values, any(policy.holds for policy in routed), "none" if routed == list(policies) else "some")

    def selects(self, router: int, score: Tensor, layout: Layout, cache: Cache | None, site: Site) -> Tensor:
        """score [tokens] -> [tokens] of bool, for the router with this number."""
        if self.unrouted_rows == "all":
            return layout.position >= 0
        values = row_values(self.values, router, layout)
        if self.holds:
            return hold_rate(score, values, layout, cache, (site, "surplus"))
        return score >= values[:, THRESHOLD]

    def is_routed(self, layout: Layout) -> Tensor:
        """[tokens] of bool: whether the token's row is below budget 1."""
        return row_values(self.values, 0, layout)[:, THRESHOLD] > -math.inf

    def routed_rows(self) -> Tensor:
        """[rows] of bool: whether the row is below budget 1."""
        return self.values[:, 0, THRESHOLD] > -math.inf


SKIP_NOTHING = Policy(torch.zeros(1, 0, 3), unrouted_rows="all")
