"""A cache's slots as the executor sees them: a table of addresses."""

from collections.abc import Callable, Mapping
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray

from tarry.kernels.instructions import SLOT
from tarry.model.core.attention import KVSlot
from tarry.model.core.cache import Cache, Slot, SlotKey
from tarry.model.core.history import HistorySlot

Makers = Mapping[SlotKey, Callable[[int], Slot]]


class Binding:
    def __init__(self, makers: Makers, slots: list[Slot]) -> None:
        self.makers, self._slots, self._table = makers, slots, np.zeros(len(slots), SLOT)
        self.address: int = self._table.ctypes.data
        for entry, slot in zip(self._table, slots, strict=True):
            if isinstance(slot, KVSlot):
                _describe_key_values(entry, slot)
            else:
                _describe_history(entry, cast(HistorySlot, slot))

    def make_room(self, number: int, rows: NDArray[np.int64]) -> None:
        """In one key/value slot, for tokens of these rows."""
        slot = cast(KVSlot, self._slots[number])
        slot.reserve(len(rows), int(np.bincount(rows).max()))
        _describe_key_values(self._table[number], slot)


def bind(cache: Cache, makers: Makers) -> Binding | None:
    """None if the executor cannot read the cache."""
    if cache.binding is None or cache.binding.makers is not makers:
        slots = [cache.slot(key, make) for key, make in makers.items()]
        stored = (slot.keys if isinstance(slot, KVSlot) else cast(HistorySlot, slot).recent for slot in slots)
        if not all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in stored):
            return None
        cache.binding = Binding(makers, slots)
    return cache.binding


def _describe_key_values(entry: np.void, slot: KVSlot) -> None:
    entry["keys"], entry["values"] = slot.keys.data_ptr(), slot.values.data_ptr()
    entry["positions"], entry["lengths"] = slot.positions.data_ptr(), slot.lengths.ctypes.data
    entry["entries"], entry["columns"] = slot.entries.data_ptr(), slot.entries.shape[1]
    entry["stored"], entry["capacity"], entry["width"] = slot.stored, len(slot.keys), slot.keys.shape[1:].numel()


def _describe_history(entry: np.void, slot: HistorySlot) -> None:
    entry["values"], entry["columns"] = slot.recent.data_ptr(), slot.recent.shape[1]
    entry["lengths"] = slot.started.data_ptr()
