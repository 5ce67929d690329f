"""Causal rules that turn a router's scores into decisions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from tarry.model.core.call import Call
    from tarry.model.core.layout import Layout


@dataclass(frozen=True, eq=False)
class Policy:
    """Admits a token when its score reaches its router's threshold."""

    values: Tensor  # [routers, ...]: all that differs between two policies of one type

    def admits(self, router: int, score: Tensor, layout: Layout, call: Call) -> Tensor:
        """score [tokens] -> [tokens] of bool."""
        return score >= self.values[router]


class SkipNothing(Policy):
    """Budget 1. A method whose routers do nothing but skip can leave them out."""

    def admits(self, router: int, score: Tensor, layout: Layout, call: Call) -> Tensor:
        return layout.position >= 0


SKIP_NOTHING = SkipNothing(torch.zeros(0))
