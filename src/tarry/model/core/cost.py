"""What a call cost, in arithmetic and in bytes read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import add
from typing import Any, NamedTuple

from torch import Tensor

from tarry.model.core.trace import Trace


@dataclass(frozen=True)
class Cost:
    """Multiply-adds (MACs) and bytes, summed over all tokens but padding. Two costs can be added."""

    tokens: int = 0
    block_macs: int = 0  # in the blocks' linear layers
    routing_macs: int = 0  # in routers, predictors and stand-ins
    attention_macs: int = 0  # in attention's scores and weighted sums
    head_macs: int = 0
    kv_bytes: int = 0  # the keys and values that these tokens leave in a cache
    weight_bytes: float = 0  # the weights that they needed, head included
    skipped_bits: int = 0  # of the blocks' weights, left unread by products that ran
    full_macs: int = 0  # what block_macs would be with nothing skipped
    full_bits: int = 0  # what skipped_bits is a share of

    @property
    def budget(self) -> float:
        """The realised budget."""
        spent = (self.block_macs + self.routing_macs) / self.full_macs if self.full_macs else 0.0
        return spent - self.skipped_bits / self.full_bits if self.skipped_bits else spent

    @property
    def flops(self) -> int:
        """Everything, attention and the head included, at two operations for each multiply-add."""
        return 2 * (self.block_macs + self.routing_macs + self.attention_macs + self.head_macs)

    def __add__(self, other: Cost) -> Cost:
        return Cost(*map(add, vars(self).values(), vars(other).values()))


class Rates(NamedTuple):
    """What one token costs apart from its trace."""

    full_macs: int
    bytes_per_weight: float
    head_macs: int
    head_bytes: Sequence[float]  # for each row, or one for all
    full_bits: int = 0
    bytes_per_skipped_bit: float = 0  # It is 0 if the format can only be read whole.

    def head_cost(self, tokens: int, row: int = 0) -> Cost:
        return Cost(
            head_macs=tokens * self.head_macs, weight_bytes=tokens * self.head_bytes[row % len(self.head_bytes)]
        )

    def block_cost(self, tokens: int, totals: Mapping[Any, Any]) -> Cost:
        macs, skipped = totals["block_macs"] + totals["routing_macs"], totals["skipped_bits"]
        needed = macs * self.bytes_per_weight - skipped * self.bytes_per_skipped_bit
        full = {"full_macs": tokens * self.full_macs, "full_bits": tokens * self.full_bits}
        return Cost(tokens, weight_bytes=needed, **full, **totals)


@dataclass(frozen=True, eq=False)
class Call:
    """The record of one call of a model. Summing its costs takes time, so that waits until they are read."""

    trace: Trace
    path: str  # "native" or "pytorch"
    rates: Rates
    counts: Sequence[int] | Tensor  # the tokens of each row
    head_runs: int | None  # the tokens of each row that the head ran for; None is all

    @property
    def cost(self) -> Cost:
        """The realised cost of this call's tokens."""
        return sum(self._head_costs(), self.rates.block_cost(sum(self._counts), self.trace.totals()))

    @cached_property
    def row_costs(self) -> list[Cost]:
        """The realised cost of each row. They add up to `cost`."""
        blocks = map(self.rates.block_cost, self._counts, self.trace.row_totals())
        return list(map(add, blocks, self._head_costs()))

    @property
    def _counts(self) -> Sequence[int]:
        return self.counts.tolist() if isinstance(self.counts, Tensor) else self.counts

    def _head_costs(self) -> list[Cost]:
        runs = self._counts if self.head_runs is None else [self.head_runs] * len(self.counts)
        return [self.rates.head_cost(tokens, row) for row, tokens in enumerate(runs)]
