"""Decides whether a call runs natively, in compiled CPU kernels, and keeps a decoder's recordings up to date.

The model owns its weights, and a recording only borrows their addresses. It is valid while the model matches its
`Snapshot`, which is checked under the lock that the launch then holds.
"""

import logging
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from tarry.kernels import process
from tarry.kernels.dispatch import kernels_allowed
from tarry.model.core.cache import Cache
from tarry.model.core.noise import Seed
from tarry.model.core.policy import Policy
from tarry.model.native.program import Program, Recordable, Result
from tarry.model.native.snapshot import Snapshot
from tarry.model.native.tape import UnsupportedError

logger = logging.getLogger(__name__)

# Without a cache, a longer call goes to PyTorch, which holds one layer's keys at a time and not all layers'.
MAX_UNCACHED = 4096


class NativeRunner:
    def __init__(self) -> None:
        self._snapshot: Snapshot | None = None
        self._programs: dict[tuple[bool, str], Program | None] = {}
        self._has_side_effects = False
        self._warnings: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return NativeRunner, ()  # A copy of the model has other addresses.

    def run(
        self,
        decoder: Recordable,
        ids: NDArray[Any],
        mask: NDArray[np.bool_] | None,
        policy: Policy,
        cache: Cache | None,
        seed: Seed,
        logits: bool,
        assume_unchanged: bool = False,
    ) -> Result | None:
        """Runs ids [rows, time] if `may_run`. Returns None if PyTorch should run this call.

        `assume_unchanged` says that none of the caller's code has run since the last call, so less needs checking.
        """
        tokens = ids.size if mask is None else int(mask.sum())
        if tokens == 0 or (cache is None and tokens > MAX_UNCACHED):
            return None
        with process.LOCK:
            if (program := self._program(decoder, policy, assume_unchanged)) is None:
                return None
            if cache is None:
                cache = decoder.new_cache()
                cache.add_rows(len(ids))
            return program.run(ids, mask, policy, cache, seed, logits)

    def reset(self) -> None:
        """Forgets the recordings. Call it after a change that a snapshot cannot see."""
        with process.LOCK:
            self._programs, self._snapshot, self._has_side_effects = {}, None, False

    def drop_if_stale(self) -> None:
        """A stale recording would keep the old weights in memory."""
        with process.LOCK:
            if self._snapshot is not None and not self._snapshot.matches():
                self._programs, self._snapshot = {}, None

    def _program(self, decoder: Recordable, policy: Policy, assume_unchanged: bool) -> Program | None:
        flags = policy.holds, policy.unrouted_rows  # These change the instructions. Thresholds are only inputs.
        if self._has_side_effects:
            return None
        if flags in self._programs and self._snapshot and self._snapshot.seems_unchanged(assume_unchanged):
            return self._programs[flags]
        self.drop_if_stale()
        for _ in range(2):  # A module may set an attribute in its first call.
            self._snapshot = self._snapshot or Snapshot(cast(nn.Module, decoder))
            if self._snapshot.has_hooks:  # The executor would not call them.
                return None
            if flags in self._programs:
                return self._programs[flags]
            program = self._record(decoder, policy)
            self.drop_if_stale()
            if self._snapshot is not None:
                return self._programs.setdefault(flags, program)
        self._has_side_effects = True
        self._warn(decoder, "a variable that changes in each call")
        return None

    @torch.no_grad()
    def _record(self, decoder: Recordable, policy: Policy) -> Program | None:
        try:
            return Program(decoder, policy)
        except UnsupportedError as error:
            self._warn(decoder, str(error))
            return None

    def _warn(self, decoder: Recordable, cause: str) -> None:
        if cause not in self._warnings:
            self._warnings.add(cause)
            message = "%s runs in PyTorch, which decodes several times more slowly, because it uses %s"
            logger.warning(message, decoder.config.method, cause)


def may_run(decoder: Recordable) -> bool:
    weight = decoder.norm.weight
    return kernels_allowed() and weight.is_cpu and weight.dtype == torch.float32
