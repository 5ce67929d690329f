"""Calling the executor from Python."""

import threading
from functools import cache

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tarry.kernels.executor import execute
from tarry.kernels.instructions import EVERY_TOKEN, INSTRUCTION, SLOT, Op

Indices = NDArray[np.int64]

# One launch at a time: Numba's fallback threading layer aborts the process if two threads enter it, and a
# program's scratch memory is shared. A launch uses all cores anyway.
LOCK = threading.RLock()

_NO_SLOTS = np.zeros(0, SLOT)
_thread = threading.local()


@cache
def _start_thread_pool() -> None:
    threads = torch.get_num_threads()
    numba.get_num_threads()
    torch.set_num_threads(threads)  # where both use one OpenMP runtime, starting Numba's pool resets this


def _threads() -> int:
    """As many as PyTorch uses, so that one setting governs both."""
    threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    if getattr(_thread, "count", None) != threads:
        _start_thread_pool()
        numba.set_num_threads(threads)
        _thread.count = threads
    return threads


def launch(
    program: NDArray[np.void],
    groups: int,
    slots: NDArray[np.void],
    ids: Indices,
    row: Indices,
    position: Indices,
    seed: int = 0,
) -> None:
    with LOCK:
        execute(program, groups, slots, ids, row, position, seed, _threads())


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """The twin of `F.linear(x, weight)`, for float32 tensors on the CPU and a contiguous weight."""
    x, (outputs, inputs) = x.contiguous(), weight.shape
    out = x.new_empty((*x.shape[:-1], outputs))
    program = np.zeros(1, INSTRUCTION)
    step = program[0]
    step["op"], step["group"], step["width"], step["size"] = Op.LINEAR, EVERY_TOKEN, outputs, inputs
    step["out"], step["out_stride"] = out.data_ptr(), 4 * outputs
    step["a"], step["a_stride"], step["b"] = x.data_ptr(), 4 * inputs, weight.data_ptr()
    unused = np.zeros(x.numel() // inputs, np.int64)
    launch(program, EVERY_TOKEN + 1, _NO_SLOTS, unused, unused, unused)
    return out
