"""The trace of a native run, rebuilt from the recorded one and a few numbers per token."""

from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tarry.kernels.instructions import EVERY_TOKEN, Op
from tarry.model.core.trace import KINDS, CostEntry, Kind, Signal, Trace
from tarry.model.native.tape import Register, Tape, Value


class Observer:
    """Names the registers that a trace is rebuilt from: each group's members, multipliers and signals."""

    def __init__(self, tape: Tape, recorded: Trace) -> None:
        self.recorded = recorded
        self.registers: dict[Register, int] = {}  # with the column at which each starts, side by side
        self.width = 0
        self._tape = tape
        everyone = tape.new(1, EVERY_TOKEN)
        tape.copy(tape.value(1.0), everyone)
        self._members = {group: self._keep(x) for group, x in {EVERY_TOKEN: everyone, **tape.memberships}.items()}
        self.costs = [(self._group(c.origin), self._keep_tensor(c.times)) for c in recorded.costs]
        self.signals = [(self._group(s.origin), self._keep_tensor(s.values)) for s in recorded.signals]
        rates = np.zeros((self.width, len(KINDS)), np.int64)
        for charge, (members, times) in zip(recorded.costs, self.costs, strict=True):
            rates[(times or members).start, KINDS.index(charge.kind)] += charge.amount
        self.charged = np.flatnonzero(rates.any(1))
        self.rates = rates[self.charged]  # what a unit in each of those columns costs

    def _group(self, origin: Tensor) -> slice:
        return self._members[self._tape.meaning(origin)]

    def _keep_tensor(self, tensor: Tensor | None) -> slice | None:
        if tensor is None:
            return None
        value = self._tape.value(tensor)
        if value.register.width > value.width or value.group != value.register.group:
            value = self._tape.compute(Op.COPY, value.width, value)  # so that it is zero for all other tokens
        return self._keep(value)

    def _keep(self, value: Value) -> slice:
        if value.register not in self.registers:
            self.registers[value.register] = self.width
            self.width += value.width
        return slice(self.registers[value.register], self.registers[value.register] + value.width)


class ReplayedTrace(Trace):
    """Totals are immediate. The entries are built only if asked for, which a decoding loop never does."""

    def __init__(
        self, shape: tuple[int, int], observer: Observer, observed: NDArray[np.float32], origin: NDArray[np.int64]
    ) -> None:
        self.shape, self.aux_losses, self.pools, self.measures = shape, [], [], []
        self._observer, self._observed, self._origin = observer, observed, origin

    def totals(self, layer: int | None = None) -> dict[Kind, int]:
        if layer is not None:
            return super().totals(layer)
        sums = self._observed[:, self._observer.charged].sum(0, dtype=np.int64)
        return dict(zip(KINDS, (sums @ self._observer.rates).tolist(), strict=True))

    @cached_property
    def costs(self) -> list[CostEntry]:  # type: ignore[override]
        costs = []
        for charge, (members, times) in zip(self._observer.recorded.costs, self._observer.costs, strict=True):
            origin, values = self._read(members, times or members)
            if len(origin):
                costs.append(charge._replace(origin=origin, times=values[:, 0].long() if times else None))
        return costs

    @cached_property
    def signals(self) -> list[Signal]:  # type: ignore[override]
        signals = []
        for signal, (members, columns) in zip(self._observer.recorded.signals, self._observer.signals, strict=True):
            origin, values = self._read(members, columns or members)
            if len(origin):
                values = values.reshape(-1, *signal.values.shape[1:]).to(signal.values.dtype)
                signals.append(signal._replace(origin=origin, values=values))
        return signals

    def _read(self, members: slice, columns: slice) -> tuple[Tensor, Tensor]:
        present = self._observed[:, members.start] > 0
        return torch.from_numpy(self._origin[present]), torch.from_numpy(self._observed[present, columns])
