"""The trace of a native run, rebuilt from the recorded one and a few numbers per token."""

from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tarry.model.core.cost import KINDS, Kind
from tarry.model.core.trace import Charge, Signal, Trace
from tarry.model.native.tape import Register, Tape, Value


class Observer:
    """Makes a program copy out what its trace needs: each group's members, multipliers and signals."""

    def __init__(self, tape: Tape, recorded: Trace) -> None:
        self.recorded = recorded
        self.register = Register(0)
        self._tape = tape
        self._members = {group: self._keep(tape.value(1.0).within(group)) for group in range(1, tape.groups)}
        self.charges = [(self._group(c.origin), self._keep_tensor(c.times)) for c in recorded.charges]
        self.signals = [(self._group(s.origin), self._keep_tensor(s.values)) for s in recorded.signals]
        self.rates = np.zeros((self.register.width, len(KINDS)), np.int64)  # what a unit in each column costs
        for charge, (members, times) in zip(recorded.charges, self.charges, strict=True):
            self.rates[(times or members).start, KINDS.index(charge.kind)] += charge.amount

    def _group(self, origin: Tensor) -> slice:
        return self._members[self._tape.meaning(origin)]

    def _keep_tensor(self, tensor: Tensor | None) -> slice | None:
        return None if tensor is None else self._keep(self._tape.value(tensor))

    def _keep(self, value: Value) -> slice:
        start = self.register.width
        self.register.width += value.width
        self._tape.copy(value, Value(self.register, start, value.width, value.group))
        return slice(start, self.register.width)


class ReplayedTrace(Trace):
    """Totals are immediate. The entries are built only if asked for, which a decoding loop never does."""

    def __init__(
        self, shape: tuple[int, int], observer: Observer, observed: NDArray[np.float32], origin: NDArray[np.int64]
    ) -> None:
        self.shape, self.penalties = shape, []
        self._observer, self._observed, self._origin = observer, observed, origin

    def totals(self, layer: int | None = None) -> dict[Kind, int]:
        if layer is not None:
            return super().totals(layer)
        rates = self._observer.rates
        charged = np.flatnonzero(rates.any(1))
        sums = self._observed[:, charged].astype(np.int64).sum(0)
        return dict(zip(KINDS, (sums @ rates[charged]).tolist(), strict=True))

    @cached_property
    def charges(self) -> list[Charge]:  # type: ignore[override]
        charges = []
        for charge, (members, times) in zip(self._observer.recorded.charges, self._observer.charges, strict=True):
            origin, values = self._read(members, times or members)
            if len(origin):
                charges.append(charge._replace(origin=origin, times=values[:, 0].long() if times else None))
        return charges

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
