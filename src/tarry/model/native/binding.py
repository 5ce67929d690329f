"""Gives the executor the addresses of a cache's slots. Each row has its own table, which moves with the row."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from tarry.kernels.instructions import SLOT
from tarry.model.core.cache import Cache, Row, SlotKey
from tarry.model.core.slots import Slot, StateSlot, TokenBuffer

SlotMakers = Mapping[SlotKey, Callable[[], Slot]]  # the slots of a program, in the order of their numbers


class RowBinding:
    def __init__(self, row: Row, makers: SlotMakers) -> None:
        self.makers = makers
        self.slots = [row.slot(key, make) for key, make in makers.items()]
        self.table = np.array([_describe(slot) for slot in self.slots], SLOT)
        self.address: int = self.table.ctypes.data
        stored = [slot.state for slot in self.slots if isinstance(slot, StateSlot)]
        stored += [slot.kv.tensors[0] for slot in self.slots if slot.kv is not None]
        self.is_readable = all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in stored)


class Binding:
    def __init__(self, rows: list[RowBinding], makers: SlotMakers) -> None:
        self.makers, self._rows = makers, rows
        self._addresses = np.array([row.address for row in rows], np.int64)
        self.address: int = self._addresses.ctypes.data

    def make_room(self, slot: int, rows: NDArray[np.int64]) -> None:
        """Grows one slot for new tokens. `rows` has the row of each token."""
        for row, count in zip(self._rows, np.bincount(rows).tolist(), strict=False):
            if count and row.slots[slot].reserve(count):
                row.table[slot] = _describe(row.slots[slot])


def bind(cache: Cache, makers: SlotMakers) -> Binding | None:
    """Returns None if the executor cannot read the cache."""
    if cache.binding is None or cache.binding.makers is not makers:
        cache.binding = None
        for row in cache.row_list:
            if row.binding is None or row.binding.makers is not makers:
                row.binding = RowBinding(row, makers)
            if not row.binding.is_readable:
                return None
        cache.binding = Binding([row.binding for row in cache.row_list], makers)
    return cache.binding


def _describe(slot: Slot) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    return slot.state.data_ptr() if isinstance(slot, StateSlot) else 0, _addresses(slot.kv), _addresses(slot.log)


def _addresses(buffer: TokenBuffer | None) -> tuple[int, ...]:
    if buffer is None:
        return (0,) * 7
    keys, values = buffer.tensors[0], buffer.tensors[-1]
    addresses = keys.data_ptr(), values.data_ptr(), buffer.positions.data_ptr(), buffer.length.ctypes.data
    return *addresses, buffer.capacity, 4 * keys.stride(0), 4 * keys.stride(1)
