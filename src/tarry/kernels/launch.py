"""Calls the executor from Python."""

import threading
from collections.abc import Callable
from functools import cache

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tarry.kernels.executor import execute
from tarry.kernels.instructions import CHUNK, EVERY_TOKEN, FRAME, INSTRUCTION, ONCE, PARTIAL_BYTES, Kind, Op, Storage

Indices = NDArray[np.int64]

WORD = {name: field[1] // 8 for name, field in (FRAME.fields or {}).items()}  # each field's index in the frame

# One launch at a time: Numba's fallback threading layer aborts the process if two threads enter it, and a
# program's scratch memory is shared. A launch uses all cores anyway.
LOCK = threading.RLock()

_thread = threading.local()


@cache
def _start_thread_pool() -> None:
    threads = torch.get_num_threads()
    numba.get_num_threads()
    torch.set_num_threads(threads)  # If both use one OpenMP runtime, starting Numba's pool resets this.


def _threads() -> int:
    """The executor uses as many threads as PyTorch, so that one setting governs both."""
    threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    if getattr(_thread, "count", None) != threads:
        _start_thread_pool()
        numba.set_num_threads(threads)
        _thread.count = threads
    return threads


class Launcher:
    """A program with the executor's working memory. Hold LOCK from filling in the tokens to reading the results."""

    def __init__(self, program: NDArray[np.void], groups: int) -> None:
        self.program = program
        self.ids, self.row, self.position = np.zeros((3, CHUNK), np.int64)  # Tokens are packed row after row.
        self._members, self._sizes = np.zeros((groups, CHUNK), np.int64), np.zeros(groups, np.int64)
        self._members[EVERY_TOKEN], self._sizes[ONCE] = np.arange(CHUNK), 1
        widest = program["width"][program["op"] == Op.ATTEND].max(initial=0)
        self._partials = np.zeros((numba.config.NUMBA_NUM_THREADS, PARTIAL_BYTES * widest), np.uint8)
        self._frame = np.zeros(1, FRAME)
        self._address = self._frame.ctypes.data
        arrays = {"program": program, "members": self._members, "sizes": self._sizes, "partials": self._partials}
        for name, array in (arrays | {"ids": self.ids, "row": self.row, "position": self.position}).items():
            self._frame[name] = array.ctypes.data
        self._words = self._frame.view(np.int64).data  # Setting a word is much quicker than setting a field.
        self._policy: object = None
        self._seeds: object = None

    def set_rows(self, slots: int, policy: NDArray[np.float32], seeds: Indices) -> None:
        """`slots` is the address of the rows' tables. The arrays have one entry for each row, or one for all."""
        frame = self._words
        frame[WORD["slots"]] = slots
        if policy is not self._policy or seeds is not self._seeds:  # A decoding loop passes the same ones each time.
            self._policy = None
            for name, stride, array in (("policy", "policy_stride", policy), ("seeds", "seed_stride", seeds)):
                frame[WORD[name]], frame[WORD[stride]] = array.ctypes.data, array.strides[0] * (len(array) > 1)
            self._policy, self._seeds = policy, seeds

    def run(self, tokens: int, length: int, make_room: Callable[[int, Indices], None] | None = None) -> None:
        """Runs the first `length` instructions. `make_room` gets a full slot, and the row of each token to add."""
        frame, threads = self._words, _threads()
        self._sizes[EVERY_TOKEN], self._sizes[EVERY_TOKEN + 1 :] = tokens, 0
        frame[WORD["threads"]], frame[WORD["at"]], frame[WORD["length"]] = threads, 0, length
        while True:
            frame[WORD["arrived"]] = frame[WORD["offer"]] = frame[WORD["done"]] = 0
            execute(self._address, threads)
            if frame[WORD["at"]] == length:
                return
            assert make_room is not None
            group, slot = self.program[frame[WORD["at"]]][["group", "target"]].item()
            make_room(slot, self.row[self._members[group, : self._sizes[group]]])


_single = Launcher(np.zeros(1, INSTRUCTION), EVERY_TOKEN + 1)
_single.program[["op", "kind", "group"]] = Op.LINEAR, Kind.LINEAR, EVERY_TOKEN


def linear(x: Tensor, weight: Tensor, scales: Tensor | None = None, storage: int | None = Storage.FLOAT32) -> Tensor:
    """Computes `F.linear` for float32 inputs on the CPU, and a contiguous weight that is stored as `storage`."""
    x, (outputs, inputs) = x.contiguous(), weight.shape
    out, tokens, step = x.new_empty((*x.shape[:-1], outputs)), x.numel() // inputs, _single.program[0]
    with LOCK:
        step["width"], step["size"], step["out_stride"], step["a_stride"] = outputs, inputs, 4 * outputs, 4 * inputs
        step["b"], step["storage"] = weight.data_ptr(), storage
        step["c"] = 0 if scales is None else scales.data_ptr()
        for start in range(0, tokens, CHUNK):
            step["out"], step["a"] = out.data_ptr() + 4 * outputs * start, x.data_ptr() + 4 * inputs * start
            _single.run(min(CHUNK, tokens - start), 1)
    return out
