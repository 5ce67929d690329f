"""What happened in a forward pass: the work done, the decisions made and the auxiliary losses."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from tarry.model.core.cache import Site
from tarry.model.core.cost import KINDS, Kind


class Charge(NamedTuple):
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


class Penalty(NamedTuple):
    name: str
    weight: float
    value: Tensor  # a scalar, with its graph


class Trace:
    def __init__(self, shape: tuple[int, int]) -> None:
        self.shape = shape  # (batch, time) of the input
        self.charges: list[Charge] = []
        self.signals: list[Signal] = []
        self.penalties: list[Penalty] = []

    def extend(self, other: Trace) -> None:
        self.charges += other.charges
        self.signals += other.signals
        self.penalties += other.penalties

    def totals(self, layer: int | None = None) -> dict[Kind, int]:
        """The sum of each kind of charge, in one layer or in all."""
        totals = dict.fromkeys(KINDS, 0)
        for charge in self.charges:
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
                grids[signal.site] = grid.index_copy(0, signal.origin, values).unflatten(0, self.shape)
        return grids

    def losses(self) -> dict[str, Tensor]:
        """Each auxiliary loss, unweighted, as the mean over the sites that have it."""
        terms = defaultdict(list)
        for penalty in self.penalties:
            terms[penalty.name].append(penalty.value)
        return {name: torch.stack(values).mean() for name, values in terms.items()}

    def auxiliary_loss(self) -> Tensor:
        """The weighted sum to add to the language-model loss."""
        weights = {penalty.name: penalty.weight for penalty in self.penalties}
        return sum((weights[name] * value for name, value in self.losses().items()), torch.zeros(()))
