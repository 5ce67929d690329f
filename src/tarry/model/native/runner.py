"""Decides whether a call runs natively, in compiled CPU kernels, and keeps a decoder's recordings up to date."""

import logging
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from tarry.model.core.cache import Cache
from tarry.model.core.context import Seed
from tarry.model.core.dispatch import is_plain, kernels_allowed
from tarry.model.core.policy import Policy
from tarry.model.core.trace import Trace
from tarry.model.native.program import NativeStep, Program, Recordable
from tarry.model.native.tape import UnsupportedError

logger = logging.getLogger(__name__)

# Without a cache, a longer call goes to PyTorch, which holds one layer's keys at a time and not all layers'.
MAX_UNCACHED = 4096


class Snapshot:
    """Which modules and tensors a decoder is made of, and the tensors' addresses.

    A program reads weights in place, so it goes stale only when one is replaced or moved.
    """

    def __init__(self, decoder: Recordable) -> None:
        modules = list(decoder.modules())
        self.tables: list[Any] = [t for m in modules for t in (m._modules, m._parameters, m._buffers) if t]
        self.members = [member for table in self.tables for member in table.values()]
        self.tensors = [member for member in self.members if type(member) in (Tensor, nn.Parameter)]
        self.addresses = [tensor.data_ptr() for tensor in self.tensors]
        self.hooks = [hooks for m in modules[1:] for hooks in (m._forward_hooks, m._forward_pre_hooks)]
        self.hooks += [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]
        self.programs: dict[tuple[bool, str], Program | None] = {}

    def is_current(self) -> bool:
        members = list(chain.from_iterable(map(dict.values, self.tables)))
        return (
            len(members) == len(self.members)
            and all(map(is_, members, self.members))
            and list(map(Tensor.data_ptr, self.tensors)) == self.addresses
        )


class NativeRunner:
    def __init__(self) -> None:
        self._snapshot: Snapshot | None = None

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
        if not (kernels_allowed() and input_ids.is_cpu and decoder.norm.weight.dtype == torch.float32):
            return None
        tokens = input_ids.numel() if mask is None else int(mask.sum())
        if tokens == 0 or (cache is None and tokens > MAX_UNCACHED):
            return None
        if (program := self._program(decoder, policy)) is None:
            return None
        if cache is None:
            cache = decoder.new_cache()
            cache.add_rows(len(input_ids))
        return program.run(input_ids, mask, policy, cache, seed)

    def step_function(self, policy: Policy, cache: Cache, seed: Seed) -> NativeStep | None:
        """Call this straight after a native call with the same arguments. The steps do not check the decoder."""
        program = self._snapshot and self._snapshot.programs.get(_flags(policy))
        return program.step_function(policy, cache, seed) if program else None

    def preview(self, decoder: Recordable, hidden: Tensor) -> Tensor | None:
        """The previewed logits of hidden [tokens, width], or None if PyTorch should compute them."""
        if not (kernels_allowed() and is_plain(hidden) and hidden.shape[1:] == decoder.norm.weight.shape):
            return None
        program = self._program(decoder, decoder.depth.policy(decoder.depth.lowest_budget))
        return program.logits(hidden) if program else None

    def _program(self, decoder: Recordable, policy: Policy) -> Program | None:
        snapshot = self._snapshot
        if snapshot is None or not snapshot.is_current():
            snapshot = self._snapshot = Snapshot(decoder)
        if any(snapshot.hooks):  # The executor would not call them.
            return None
        if _flags(policy) not in snapshot.programs:
            snapshot.programs[_flags(policy)] = _record(decoder, policy)
        return snapshot.programs[_flags(policy)]


def _flags(policy: Policy) -> tuple[bool, str]:
    """These change the instructions. The thresholds themselves are inputs of a program."""
    return policy.holds, policy.unrouted_rows


def _record(decoder: Recordable, policy: Policy) -> Program | None:
    try:
        return Program(decoder, policy)
    except UnsupportedError as error:
        logger.info("%s runs in PyTorch, because it uses %s", decoder.config.method, error)
        return None
