"""Causal rules that turn a router's scores into decisions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tarry.model.core.history import paced

if TYPE_CHECKING:
    from tarry.model.core.call import Call
    from tarry.model.core.layout import Layout


@dataclass(frozen=True, eq=False)
class Policy:
    """Admits a token when its score reaches its router's threshold."""

    values: Tensor  # [routers, ...], the threshold first: all that differs between two policies of one type

    def admits(self, router: int, score: Tensor, layout: Layout, call: Call) -> Tensor:
        """score [tokens] -> [tokens] of bool."""
        return score >= self.values[router, 0]


class Holding(Policy):
    """Holds each router at its calibrated rate, whatever the text. `values` is a notch of the dial's table."""

    def admits(self, router: int, score: Tensor, layout: Layout, call: Call) -> Tensor:
        return paced(score, self.values[router], layout, call.cache, (call.site, "surplus"))


class SkipNothing(Policy):
    """Budget 1. A method whose routers do nothing but skip can leave them out."""

    def admits(self, router: int, score: Tensor, layout: Layout, call: Call) -> Tensor:
        return layout.position >= 0


SKIP_NOTHING = SkipNothing(torch.zeros(0))
