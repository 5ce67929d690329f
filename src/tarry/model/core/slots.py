"""A slot is what one part of the model caches for one row. It holds values, and no gradient passes through it.

Keys and values are only ever appended, so they rewind by truncation. A recurrent state is overwritten, so a marked
one keeps a checkpoint and a log of its inputs, and rewinds by replaying part of the log.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from typing import Self

import numpy as np
import torch
from torch import Tensor

DECODING_HEADROOM = 64  # A buffer that grows during decoding gets room for at least this many more tokens.


def _empty(like: Tensor, *shape: int) -> Tensor:
    """A tensor that is made under inference mode could not be written outside it, as a rewind may have to."""
    if not torch.is_inference_mode_enabled():
        return like.new_empty(shape)
    with torch.inference_mode(False):
        return like.new_empty(shape)


class TokenBuffer:
    """Growable tensors with one entry for each token, in position order."""

    def __init__(self, *like: Tensor, by_head: bool = False) -> None:
        """Each of `like` is an example [tokens, ...] of a tensor to store.

        With `by_head`, they are [tokens, heads, size], and each head's entries are contiguous in memory.
        """
        self.by_head, self._has_prompt = by_head, False
        self.tensors = [_empty(example, 0, *example.shape[1:]) for example in like]
        self.positions = _empty(like[0].new_empty(0, dtype=torch.int32), 0)
        self.length = np.zeros(1, np.int64)  # It is an array so that the native executor can advance it in place.

    def __len__(self) -> int:
        return int(self.length[0])

    @property
    def capacity(self) -> int:
        return self.positions.shape[0]

    @property
    def allocated_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.tensors, self.positions))

    def reserve(self, count: int, may_be_step: bool = True) -> bool:
        """Makes room for `count` more tokens, and returns whether that moved the storage."""
        needed = len(self) + count
        if needed <= self.capacity:
            return False
        # After the prompt, a step may check a draft of several tokens.
        is_decoding = may_be_step and len(self) > 0 and (count == 1 or (self._has_prompt and count < DECODING_HEADROOM))
        self._has_prompt = True
        # The headroom amortises growth, and leaves about 6% of a long buffer unused.
        self._reallocate(needed + max(needed // 16, DECODING_HEADROOM if is_decoding else 0))
        return True

    def append(self, positions: Tensor, *entries: Tensor) -> None:
        self.reserve(len(positions))
        new = slice(len(self), len(self) + len(positions))
        for tensor, values in zip((self.positions, *self.tensors), (positions, *entries), strict=True):
            tensor[new] = values.detach()
        self.length[0] = new.stop

    def count_before(self, position: int) -> int:
        if self.positions.is_cpu:  # Every wrong draft comes here for each layer, and NumPy is much quicker.
            return int(self.positions.numpy()[: len(self)].searchsorted(position))
        return int(torch.searchsorted(self.positions[: len(self)], position))

    def truncate(self, position: int) -> None:
        """Drops the entries from this position on."""
        self.length[0] = self.count_before(position)

    def copy(self, position: int | None = None) -> TokenBuffer:
        """Copies all entries, or those before a position."""
        clone = copy.copy(self)
        clone.length, clone._has_prompt = self.length.copy(), False
        if position is not None:
            clone.truncate(position)
        clone._reallocate(len(clone))
        return clone

    def _reallocate(self, capacity: int) -> None:
        length, resized = len(self), []
        for tensor in (*self.tensors, self.positions):
            if self.by_head and tensor is not self.positions:
                resized.append(_empty(tensor, tensor.shape[1], capacity, tensor.shape[2]).transpose(0, 1))
            else:
                resized.append(_empty(tensor, capacity, *tensor.shape[1:]))
            if length:
                resized[-1][:length] = tensor[:length]
        *self.tensors, self.positions = resized


class Slot(ABC):
    kv: TokenBuffer | None = None  # keys and values, each [tokens, kv_heads, head_size]
    log: TokenBuffer | None = None  # what each token since the mark did to the state

    @property
    def allocated_bytes(self) -> int:
        return sum(buffer.allocated_bytes for buffer in self._buffers())

    def reserve(self, count: int) -> bool:
        moved = [buffer.reserve(count) for buffer in self._buffers()]
        return any(moved)

    def truncate(self, position: int) -> None:
        for buffer in self._buffers():
            buffer.truncate(position)

    def copy(self, position: int | None = None) -> Self:
        clone = copy.copy(self)
        clone.kv = None if self.kv is None else self.kv.copy(position)
        clone.log = None if self.log is None else self.log.copy()
        return clone

    @abstractmethod
    def rewind(self, position: int) -> None:
        """Forgets the tokens from this position on. If it is interrupted, it can be repeated."""

    def _buffers(self) -> list[TokenBuffer]:
        return [buffer for buffer in (self.kv, self.log) if buffer is not None]


class KVSlot(Slot):
    kv: TokenBuffer

    def __init__(self, like: Tensor) -> None:
        self.kv = TokenBuffer(like, like, by_head=True)

    def rewind(self, position: int) -> None:
        self.truncate(position)


class StateSlot(Slot):
    """A state that each token overwrites in place. A subclass says how, in `replay`."""

    def __init__(self, state: Tensor, log_width: int) -> None:
        self._state, self.log_width = _empty(state, len(state)).copy_(state), log_width
        self.checkpoint: Tensor | None = None  # the state at the mark

    @property
    def state(self) -> Tensor:
        """A flat view of the state."""
        return self._state

    def write(self, state: Tensor) -> None:
        self._state.copy_(state.detach().flatten())

    @abstractmethod
    def replay(self, state: Tensor, log: Tensor) -> Tensor:
        """The state that follows `state` after the tokens in `log` [tokens, log_width]."""

    def replay_natively(self, log: Tensor) -> None:
        """Advances the state in place, with the bits that the kernels would give. The default suits a mere copy."""
        self.write(self.replay(self.state, log))

    @property
    def allocated_bytes(self) -> int:
        return super().allocated_bytes + self._state.nbytes + (0 if self.checkpoint is None else self.checkpoint.nbytes)

    def mark(self) -> None:
        if self.log is None:
            self.log = TokenBuffer(self._state.new_empty(0, self.log_width))
        self.log.length[0] = 0
        self.checkpoint = self.state.clone()

    def unmark(self) -> None:
        self.log = self.checkpoint = None

    def rewind(self, position: int) -> None:
        assert self.log is not None
        assert self.checkpoint is not None
        kept = self.log.count_before(position)
        if kept < len(self.log):
            log = self.log.tensors[0][:kept]
            self.write(self.checkpoint)
            if kept and log.is_cpu and log.dtype == torch.float32:
                self.replay_natively(log)
            elif kept:
                with torch.autocast(self._state.device.type, enabled=False):
                    self.write(self.replay(self.checkpoint, log))
            self.truncate(position)

    def copy(self, position: int | None = None) -> Self:
        assert position is None, "a state has no prefix"
        clone = super().copy()  # The checkpoint is never changed in place, so copies can share it.
        clone._state = _empty(self._state, len(self._state)).copy_(self._state)
        return clone
