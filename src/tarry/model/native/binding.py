"""A cache's slots as the executor sees them: a table of addresses, with room made in advance."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray

from tarry.kernels.instructions import SLOT
from tarry.model.core.cache import Cache, Slot, SlotKey
from tarry.model.core.history import HistorySlot
from tarry.model.core.key_values import KeyValueSlot

Makers = Mapping[SlotKey, Callable[[int], Slot]]

STEPS_AHEAD = 16  # decoding steps between two bindings


@dataclass
class Binding:
    makers: Makers
    table: NDArray[np.void]
    room: int  # tokens that every row can still take


def bind(cache: Cache, makers: Makers, per_row: int) -> NDArray[np.void] | None:
    """The table for a call that adds up to `per_row` tokens to a row; None if the executor cannot read the cache."""
    binding = cache.binding
    if binding is None or binding.makers is not makers or binding.room < per_row:
        binding = Binding(makers, np.zeros(len(makers), SLOT), max(per_row, STEPS_AHEAD))
        for entry, (key, make) in zip(binding.table, makers.items(), strict=True):
            slot = cast(KeyValueSlot | HistorySlot, cache.slot(key, make))
            stored = slot.keys if isinstance(slot, KeyValueSlot) else slot.recent
            if not stored.is_cpu or stored.dtype != torch.float32:
                return None
            if isinstance(slot, KeyValueSlot):
                slot.reserve(binding.room * cache.rows, binding.room)
                _describe_key_values(entry, slot)
            else:
                _describe_history(entry, slot)
        cache.binding = binding
    binding.room -= per_row
    return binding.table


def _describe_key_values(entry: np.void, slot: KeyValueSlot) -> None:
    entry["keys"], entry["values"] = slot.keys.data_ptr(), slot.values.data_ptr()
    entry["positions"], entry["lengths"] = slot.positions.data_ptr(), slot.lengths.ctypes.data
    entry["entries"], entry["columns"] = slot.entries.data_ptr(), slot.entries.shape[1]
    entry["stored"], entry["width"] = slot.stored, slot.keys.shape[1:].numel()


def _describe_history(entry: np.void, slot: HistorySlot) -> None:
    entry["values"], entry["columns"] = slot.recent.data_ptr(), slot.recent.shape[1]
    entry["lengths"] = slot.started.data_ptr()
