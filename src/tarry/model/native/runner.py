"""Keeps a decoder's recordings, and drops them when the decoder changes under them."""

from __future__ import annotations

import logging
from collections.abc import Callable
from itertools import chain
from operator import is_
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tarry.model.core.cache import Cache
from tarry.model.core.context import Policy
from tarry.model.core.dispatch import FEW_TOKENS, kernels_allowed, kernels_required
from tarry.model.core.trace import Trace

if TYPE_CHECKING:
    from tarry.model.decoder import Decoder
    from tarry.model.native.program import Program

logger = logging.getLogger(__name__)

Stepper = Callable[[list[int]], tuple[NDArray[np.float32], Trace]]  # a token for each row -> logits [rows, vocabulary]

MAX_UNCACHED = 4096  # tokens in a call without a cache: the executor keeps every layer's keys, and PyTorch only one's
MAX_BULK_WIDTH = 1024  # with wider rows or wider registers than the tiles are made for, PyTorch's products are faster


class Snapshot:
    """Which modules and tensors a decoder is made of, and where the tensors lie.

    A program reads weights in place, so it goes stale only when one is replaced or moved.
    """

    def __init__(self, decoder: nn.Module) -> None:
        modules = list(decoder.modules())
        self.tables: list[Any] = [t for m in modules for t in (m._modules, m._parameters, m._buffers) if t]
        self.members = [member for table in self.tables for member in table.values()]
        self.tensors = [member for member in self.members if type(member) in (Tensor, nn.Parameter)]
        self.addresses = [tensor.data_ptr() for tensor in self.tensors]
        self.hooks = [hooks for m in modules[1:] for hooks in (m._forward_hooks, m._forward_pre_hooks)]
        self.hooks += [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]
        self.programs: dict[type[Policy], Program | None] = {}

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
        return NativeRunner, ()  # a copy of the model has other addresses

    def run(
        self, decoder: Decoder, input_ids: Tensor, mask: Tensor | None, policy: Policy, cache: Cache | None, seed: int
    ) -> tuple[Tensor, Trace] | None:
        """The final hidden states [tokens, width] and the trace, or None if this call is for PyTorch."""
        if not (kernels_allowed() and input_ids.is_cpu and decoder.norm.weight.dtype == torch.float32):
            return None
        tokens = input_ids.numel() if mask is None else int(mask.sum())
        if tokens == 0 or (tokens > FEW_TOKENS and not _suits_bulk(decoder, tokens, cache)):
            return None
        snapshot = self._snapshot
        if snapshot is None or not snapshot.is_current():
            snapshot = self._snapshot = Snapshot(decoder)
        if any(snapshot.hooks):  # they expect to be called
            return None
        if type(policy) not in snapshot.programs:
            snapshot.programs[type(policy)] = _record(decoder, policy)
        if (program := snapshot.programs[type(policy)]) is None:
            return None
        if cache is None:
            cache = decoder.new_cache()
            cache.admit(decoder.config, len(input_ids))
        return program.run(input_ids, mask, policy, cache, seed)

    def stepper(self, policy: Policy, cache: Cache, seed: int) -> Stepper | None:
        """Straight after a native call with these: a way to go on that checks nothing."""
        program = self._snapshot and self._snapshot.programs.get(type(policy))
        return program.stepper(policy, cache, seed % 2**32) if program else None


def _suits_bulk(decoder: Decoder, tokens: int, cache: Cache | None) -> bool:
    if cache is None and tokens > MAX_UNCACHED:
        return False
    if kernels_required() or decoder.embedding.weight.dtype != torch.float32:  # PyTorch would widen each matrix
        return True
    return torch.backends.cpu.get_cpu_capability() == "AVX2" and decoder.config.shape.width <= MAX_BULK_WIDTH


def _record(decoder: Decoder, policy: Policy) -> Program | None:
    from tarry.model.native.program import Program  # imports Numba
    from tarry.model.native.tape import UnsupportedError

    try:
        return Program(decoder, policy)
    except UnsupportedError as error:
        logger.info("%s decodes part by part, because it uses %s", decoder.config.method, error)
        return None
