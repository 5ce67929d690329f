"""What happened in a forward pass: the work done, the decisions made and the auxiliary losses."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn

from tarry.model.core.cache import Site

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


class CostEntry(NamedTuple):
    site: Site
    kind: Kind
    origin: Tensor  # [tokens]: who pays, as indices into the flattened input
    amount: int  # per token
    times: Tensor | None  # [tokens]: a multiplier, where tokens pay differently

    @property
    def total(self) -> int:
        return self.amount * (len(self.origin) if self.times is None else int(self.times.long().sum()))


class Signal(NamedTuple):
    site: Site
    name: str
    origin: Tensor  # [tokens]
    values: Tensor  # [tokens, ...]


class AuxLoss(NamedTuple):
    name: str
    weight: float
    values: Tensor  # [rows], with their graph
    present: Tensor  # [rows]: whether the row has a token here


class Pool(NamedTuple):
    """One pass's part of a loss that is taken over all passes through a layer."""

    name: str
    weight: float
    layer: int
    sums: Tensor  # [rows, n]
    mass: Tensor  # [rows]: what turns them into means
    loss: Callable[[Tensor], Tensor]  # means [rows, n] -> [rows]


class Measure(NamedTuple):
    """A statistic that a part wants back after the optimiser's step."""

    part: nn.Module
    name: str
    total: Tensor  # [n]: summed over tokens
    tokens: int


def means_by_part(measures: Iterable[Measure]) -> dict[nn.Module, dict[str, Tensor]]:
    grouped = defaultdict(list)
    for measure in measures:
        grouped[measure.part, measure.name].append(measure)
    means: dict[nn.Module, dict[str, Tensor]] = {}
    for (part, name), own in grouped.items():
        means.setdefault(part, {})[name] = torch.stack([x.total for x in own]).sum(0) / sum(x.tokens for x in own)
    return means


class Trace:
    positions_per_token = 1  # that each token of the input took in the sequence; `shape` and origins count places

    def __init__(self, shape: tuple[int, int]) -> None:
        self.shape = shape  # (batch, time) of the input
        self.rows: int | Tensor = shape[0]  # those that are not all padding
        self.costs: list[CostEntry] = []
        self.signals: list[Signal] = []
        self.aux_losses: list[AuxLoss] = []
        self.pools: list[Pool] = []
        self.measures: list[Measure] = []

    def extend(self, other: Trace) -> None:
        self.costs += other.costs
        self.signals += other.signals
        self.aux_losses += other.aux_losses
        self.pools += other.pools
        self.measures += other.measures

    def totals(self, layer: int | None = None) -> dict[Kind, int]:
        """The sum of each kind of charge, in one layer or in all."""
        totals = dict.fromkeys(KINDS, 0)
        for charge in self.costs:
            if layer in (None, charge.site.layer):
                totals[charge.kind] += charge.total
        return totals

    def signal(self, name: str) -> dict[Site, Tensor]:
        """For each site that recorded `name`, its values as [batch, time, ...]; NaN where a token was absent."""
        grids = {}
        for signal in self.signals:
            if signal.name == name:
                values = signal.values.float()
                grid = values.new_full((math.prod(self.shape), *values.shape[1:]), math.nan)
                grid = grid.index_copy(0, signal.origin, values).unflatten(0, self.shape)
                grids[signal.site] = grid[:, self.positions_per_token - 1 :: self.positions_per_token]
        return grids

    def losses(self) -> dict[str, Tensor]:
        """Each auxiliary loss, unweighted: a row's mean over the sites that it reached, and then the mean of the rows.

        So no row's part depends on the rows beside it.
        """
        terms = defaultdict(list)
        for penalty in [*self.aux_losses, *self._pooled()]:
            terms[penalty.name].append(penalty)
        losses = {}
        for name, own in terms.items():
            values, present = torch.stack([x.values for x in own]), torch.stack([x.present for x in own])
            losses[name] = ((values * present).sum(0) / present.sum(0).clamp(min=1)).sum() / self.rows
        return losses

    def auxiliary_loss(self) -> Tensor:
        """The weighted sum to add to the language-model loss."""
        weights = {own.name: own.weight for own in self.aux_losses} | {own.name: own.weight for own in self.pools}
        return sum((weights[name] * value for name, value in self.losses().items()), torch.zeros(()))

    def _pooled(self) -> Iterator[AuxLoss]:
        passes = defaultdict(list)
        for pool in self.pools:
            passes[pool.name, pool.layer].append(pool)
        for own in passes.values():
            sums, mass = (
                torch.stack([pool.sums for pool in own]).sum(0),
                torch.stack([pool.mass for pool in own]).sum(0),
            )
            yield AuxLoss(own[0].name, own[0].weight, own[0].loss(sums / mass.clamp(min=1e-9)[:, None]), mass > 0)
