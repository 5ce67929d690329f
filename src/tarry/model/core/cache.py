"""All that a batch of sequences remembers between calls."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeVar, cast

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tarry.errors import TarryError

Counts = NDArray[np.int64]


class Site(NamedTuple):
    """Where in the decoder something happens."""

    layer: int
    repeat: int = 0  # which pass through this layer
    step: str = ""  # where a layer routes its steps apart

    def place(self) -> dict[str, Any]:
        """For a report: the layer, and whichever else applies."""
        return {name: value for name, value in self._asdict().items() if value or name == "layer"}


SlotKey = tuple[Site, str]


class Slot(ABC):
    """The memory of one part at one site. It holds values, not graphs: no gradient passes through it."""

    @abstractmethod
    def select_rows(self, rows: Counts) -> Self:
        """An independent copy that holds these rows, in this order."""

    @property
    @abstractmethod
    def allocated_bytes(self) -> int: ...


S = TypeVar("S", bound=Slot)


class Cache:
    """Made by `model.new_cache()` and filled in place. Its first call fixes the number of rows."""

    def __init__(self, owner: object) -> None:
        self.owner = owner  # the config of the model whose slots these are
        self.lengths: Counts = np.zeros(0, np.int64)  # real tokens seen by each row
        self.slots: dict[SlotKey, Slot] = {}
        self.binding: Any = None  # the native executor's addresses of the slots, while they are valid

    @property
    def rows(self) -> int:
        return len(self.lengths)

    @property
    def allocated_bytes(self) -> int:
        return sum(slot.allocated_bytes for slot in self.slots.values())

    def admit(self, owner: object, rows: int) -> None:
        """Check that a call fits this cache, before anything in it changes."""
        if owner is not self.owner and owner != self.owner:
            raise TarryError("this cache belongs to a different model; make one with model.new_cache()")
        if not self.rows:
            self.lengths = np.zeros(rows, np.int64)
        elif rows != self.rows:
            raise TarryError(
                f"the cache holds {self.rows} rows but the input has {rows}; use cache.select_rows(...) or a new cache"
            )

    def slot(self, key: SlotKey, make: Callable[[int], S]) -> S:
        """The slot under `key`, made from the number of rows on first use."""
        self.binding = None  # whoever asks may move the slot's storage
        if key not in self.slots:
            self.slots[key] = make(self.rows)
        return cast(S, self.slots[key])

    def select_rows(self, rows: Sequence[int] | Tensor) -> Cache:
        """A new cache with these rows, which may repeat. A mask of booleans chooses the rows where it is true."""
        given = np.array(rows.tolist() if isinstance(rows, Tensor) else list(rows))
        if given.dtype == bool and len(given) != self.rows:
            raise TarryError(f"a mask of {len(given)} cannot select rows of a cache that has {self.rows}")
        chosen = (np.flatnonzero(given) if given.dtype == bool else given).astype(np.int64)
        if not len(chosen) or chosen.min() < 0 or chosen.max() >= self.rows:
            raise TarryError(f"cannot select rows {chosen.tolist()} of a cache that has {self.rows}")
        cache = Cache(self.owner)
        cache.lengths = self.lengths[chosen]
        cache.slots = {key: slot.select_rows(chosen) for key, slot in self.slots.items()}
        return cache

    def clone(self) -> Cache:
        return self.select_rows(range(self.rows)) if self.rows else Cache(self.owner)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "binding": None}  # a deep copy has other addresses
