"""Decides whether a call runs natively, in compiled CPU kernels, and keeps a decoder's recordings up to date.

The model owns its weights, and a recording only borrows their addresses. It is valid while the model matches its
`Snapshot`. That is checked whenever the caller's code may have run, under the lock that the launch then holds.
"""

import logging
from typing import Any, cast

import torch
from torch import Tensor, nn

from tarry.kernels import process
from tarry.model.core.cache import Cache
from tarry.model.core.dispatch import is_plain, kernels_allowed
from tarry.model.core.noise import Seed
from tarry.model.core.policy import Policy
from tarry.model.core.trace import Trace
from tarry.model.native.program import NativeStep, Program, Recordable
from tarry.model.native.snapshot import Snapshot
from tarry.model.native.tape import UnsupportedError

logger = logging.getLogger(__name__)

# Without a cache, a longer call goes to PyTorch, which holds one layer's keys at a time and not all layers'.
MAX_UNCACHED = 4096


class NativeRunner:
    def __init__(self) -> None:
        process.install_hooks()
        self._snapshot: Snapshot | None = None
        self._programs: dict[tuple[bool, str], Program | None] = {}
        self._has_side_effects = False
        self._warnings: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return NativeRunner, ()  # A copy of the model has other addresses.

    def run(
        self,
        decoder: Recordable,
        input_ids: Tensor,
        mask: Tensor | None,
        policy: Policy,
        cache: Cache | None,
        seed: Seed,
    ) -> tuple[Tensor, Trace] | None:
        """Returns the final hidden states [tokens, width] and the trace, or None if PyTorch should run this call."""
        if not _may_run(decoder):
            return None
        tokens = input_ids.numel() if mask is None else int(mask.sum())
        if tokens == 0 or (cache is None and tokens > MAX_UNCACHED):
            return None
        with process.LOCK:
            if (program := self._program(decoder, policy)) is None:
                return None
            if cache is None:
                cache = decoder.new_cache()
                cache.add_rows(len(input_ids))
            return program.run(input_ids, mask, policy, cache, seed)

    def step_function(self, decoder: Recordable, policy: Policy, cache: Cache, seed: Seed) -> NativeStep | None:
        """The steps do not check the decoder, so get a new function once the caller's code has run."""
        if not _may_run(decoder):
            return None
        with process.LOCK:
            program = self._program(decoder, policy)
            return program.step_function(policy, cache, seed) if program else None

    def preview(self, decoder: Recordable, hidden: Tensor) -> Tensor | None:
        """The previewed logits of hidden [tokens, width], or None if PyTorch should compute them."""
        if not (_may_run(decoder) and is_plain(hidden) and hidden.shape[1:] == decoder.norm.weight.shape):
            return None
        with process.LOCK:
            program = self._program(decoder, decoder.depth.policy(decoder.depth.lowest_budget))
            return program.logits(hidden) if program else None

    def drop_if_stale(self) -> None:
        """A stale recording would keep the old weights in memory."""
        with process.LOCK:
            if self._snapshot is not None and not self._snapshot.is_current():
                self._programs, self._snapshot = {}, None

    def _program(self, decoder: Recordable, policy: Policy) -> Program | None:
        flags = policy.holds, policy.unrouted_rows  # These change the instructions. Thresholds are only inputs.
        if self._has_side_effects:
            return None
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


def _may_run(decoder: Recordable) -> bool:
    return kernels_allowed() and decoder.norm.weight.is_cpu and decoder.norm.weight.dtype == torch.float32
