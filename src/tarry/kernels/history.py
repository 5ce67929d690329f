"""Kernels for the functions of model/core/history.py. Each advances one row's HistorySlot by one token."""

from typing import Any

import numpy as np

from tarry.kernels.formulas import threshold_shift
from tarry.kernels.instructions import Op
from tarry.kernels.jit import kernel
from tarry.kernels.memory import floats
from tarry.kernels.slots import append, log_of, state_of

_threshold_shift = kernel()(threshold_shift)


@kernel()
def advance_history(step: Any, slots: int, token: int, row: int, position: int) -> None:
    """The slot holds the last `size` values and then a flag. Its newest value also goes to the row's log."""
    state, width, length = state_of(slots, row, step.target), step.width, step.size
    newest = step.a + token * step.a_stride
    out, a, b = floats(step.out + token * step.out_stride), floats(newest), floats(step.b + token * step.b_stride)
    recent = floats(state)
    if step.op == Op.EMA:
        for i in range(width):
            out[i], recent[i] = recent[i], b[i] * recent[i] + (1 - b[i]) * a[i]
        newest = state
    elif step.op == Op.HOLD_RATE:
        threshold, rate, spread = b[0], b[1], b[2]
        selected = a[0] >= threshold + (spread * _threshold_shift(recent[0]) if rate >= 0 else 0)
        out[0] = selected
        if rate >= 0:
            recent[0] += selected - rate
        newest = state
    else:
        _read_window(step.op, out, a, b, recent, length, width)
        for i in range((length - 1) * width):
            recent[i] = recent[i + width]
        for i in range(width if length else 0):
            recent[(length - 1) * width + i] = a[i]
    recent[length * width] = 1
    append(log_of(slots, row, step.target), position, newest, np.int64(0), width, width)


@kernel(inline=True)
def _read_window(op: int, out: Any, new: Any, taps: Any, recent: Any, length: int, width: int) -> None:
    if op == Op.PREVIOUS:
        for i in range(width):
            out[i] = recent[i]
    elif op == Op.CONVOLVE:
        for i in range(width):
            out[i] = taps[length * width + i] * new[i]
        for j in range(length):
            for i in range(width):
                out[i] += taps[j * width + i] * recent[j * width + i]
    else:
        if not recent[length * width]:  # A row's first token stands in for those before it.
            for i in range(length * width):
                recent[i] = new[i % width]
        for i in range(width):
            total = 0.0
            for j in range(length):
                total += recent[j * width + i]
            out[i] = (total + new[i]) / (length + 1)
