"""What a call cost, in multiply-adds and bytes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

from torch import nn

Kind = Literal["block_macs", "routing_macs", "attention_macs", "kv_bytes"]
KINDS: tuple[Kind, ...] = get_args(Kind)


@dataclass(frozen=True)
class Cost:
    """Totals over real tokens. Costs add up."""

    tokens: int = 0
    block_macs: int = 0  # the blocks' linear maps
    routing_macs: int = 0  # routers, predictors and stand-ins
    attention_macs: int = 0  # scores and weighted sums, over the entries that a query may see
    kv_bytes: int = 0  # keys and values that these tokens leave in a cache
    head_macs: int = 0
    full_macs: int = 0  # what block_macs would be with nothing skipped

    @property
    def budget(self) -> float:
        """The realised budget."""
        return (self.block_macs + self.routing_macs) / self.full_macs if self.full_macs else 0.0

    @property
    def flops(self) -> int:
        """Everything, attention and the head included, at two operations per multiply-add."""
        return 2 * (self.block_macs + self.routing_macs + self.attention_macs + self.head_macs)

    def __add__(self, other: Cost) -> Cost:
        return Cost(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))


def linear_macs(*modules: nn.Module | None) -> int:
    """Multiply-adds of passing one token through each linear map in `modules` once."""
    return sum(
        part.in_features * part.out_features
        for module in modules
        if module is not None
        for part in module.modules()
        if isinstance(part, nn.Linear)
    )
