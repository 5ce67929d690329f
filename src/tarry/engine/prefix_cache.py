"""Keeps the caches of finished sequences, so that a prompt that begins like one is not read again."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import nn

from tarry.engine.draft_cache import DraftCache
from tarry.errors import TarryError
from tarry.model.native.snapshot import Snapshot
from tarry.model.runner import RowOptions

MAX_ENTRIES = 256
SHORTEST_COPY = 8  # Fewer tokens are read again as quickly as they are copied.


class Scope(NamedTuple):
    """Whom an entry serves."""

    version: object  # of the model that filled the cache
    salt: str  # Reuse shows in the timing, so it would tell a client what another had sent.


class Prefix(NamedTuple):
    cache: Any
    length: int
    uses_seed: bool
    draft_cache: DraftCache | None


@dataclass(eq=False)
class Entry:
    scope: Scope
    rows: list[RowOptions]
    uses_seed: bool
    ids: NDArray[np.int64]  # the tokens in the cache
    prompt_length: int
    allocated_length: int  # the tokens that the cache once held
    cache: Any
    draft_cache: DraftCache | None
    size: int

    def shared_tokens(self, scope: Scope, rows: list[RowOptions], ids: NDArray[np.int64]) -> int:
        """How many of the first ids this entry can stand for."""
        if not self.uses_seed and len(rows) == len(self.rows):
            rows = [row._replace(seed=cached.seed) for row, cached in zip(rows, self.rows, strict=True)]
        if scope.version is not self.scope.version or scope.salt != self.scope.salt or rows != self.rows:
            return 0
        length = min(len(ids), len(self.ids))
        differences = np.flatnonzero(ids[:length] != self.ids[:length])
        shared = int(differences[0]) if len(differences) else length
        return 0 if self.cache.is_recurrent and shared < len(self.ids) else shared


class PrefixCache:
    """Holds up to `max_bytes`, and drops the least recently used first.

    An entry serves only the same, unchanged model, budget, `hold` and `cache_salt`, and
    the same seed if the model drew noise.
    """

    def __init__(self, max_bytes: int = 1 << 30) -> None:
        if isinstance(max_bytes, bool) or not isinstance(max_bytes, int | float) or not max_bytes >= 0:
            raise TarryError(f"max_bytes cannot be {max_bytes!r}; give a number from 0")
        self.max_bytes, self.allocated_bytes = max_bytes, 0
        self._entries: list[Entry] = []  # The most recently used is last.
        self._versions: dict[nn.Module, tuple[Snapshot, list[object]]] = {}
        self._lock = threading.Lock()

    def version_of(self, model: nn.Module) -> object:
        """An object that stays the same until the model changes. Entries of earlier versions are dropped."""
        with self._lock:
            known = self._versions.pop(model, None)
            if known is None or not (known[0].matches() and known[0].sample_values() == known[1]):
                known = (snapshot := Snapshot(model)), snapshot.sample_values()
            used = {id(entry.scope.version) for entry in self._entries}
            self._versions = {other: version for other, version in self._versions.items() if id(version) in used}
            self._versions[model] = known
            current = set(map(id, self._versions.values()))
            for entry in [entry for entry in self._entries if id(entry.scope.version) not in current]:
                self._remove(entry)
            return known

    def put(self, entry: Entry) -> None:
        if entry.size > self.max_bytes:
            return
        with self._lock:
            for other in list(self._entries):
                is_covered = other.shared_tokens(entry.scope, entry.rows, entry.ids) == len(other.ids)
                if is_covered and (not entry.cache.is_recurrent or len(other.ids) == len(entry.ids)):
                    self._remove(other)
            self._entries.append(entry)
            self.allocated_bytes += entry.size
            while self.allocated_bytes > self.max_bytes or len(self._entries) > MAX_ENTRIES:
                self._remove(self._entries[0])

    def take(self, scope: Scope, rows: list[RowOptions], ids: Sequence[int]) -> Prefix | None:
        """The longest known prefix of the ids."""
        with self._lock:
            wanted = np.array(ids, np.int64)
            lengths = {entry: entry.shared_tokens(scope, rows, wanted) for entry in self._entries}
            if (entry := max(lengths, key=lengths.__getitem__, default=None)) is None or not (length := lengths[entry]):
                return None
            # A conversation's next turn takes its cache over. Another prompt leaves the entry to its owner.
            is_next_turn = length >= entry.prompt_length - 1
            if not is_next_turn and length < SHORTEST_COPY:
                return None
            self._remove(entry)
            if not is_next_turn:
                self._entries.append(entry)
                self.allocated_bytes += entry.size
            in_place = is_next_turn and entry.allocated_length <= 1.25 * length  # A copy frees the unused memory.
            cache = entry.cache if entry.cache.is_recurrent else entry.cache.prefix(length, in_place)
            drafted = entry.draft_cache.for_prefix(length) if entry.draft_cache and is_next_turn else None
            return Prefix(cache, length, entry.uses_seed, drafted)

    def _remove(self, entry: Entry) -> None:
        self._entries.remove(entry)
        self.allocated_bytes -= entry.size
