"""The previous token's values, moving means, a convolution, and admission at a steady pace."""

from typing import Any

from tarry.kernels.formulas import threshold_shift
from tarry.kernels.instructions import Op
from tarry.kernels.jit import kernel
from tarry.kernels.memory import floats, int32s

_shift = kernel()(threshold_shift)


@kernel()
def look_back(step: Any, slot: Any, tokens: Any, count: int, row: Any) -> None:
    width, length, started = step.width, slot.columns, int32s(slot.lengths)
    for nth in range(count):
        token = tokens[nth]
        out, new = floats(step.out + token * step.out_stride), floats(step.a + token * step.a_stride)
        recent = floats(slot.values + 4 * row[token] * length * width)
        if step.op == Op.PREVIOUS:
            for i in range(width):
                out[i] = recent[i]
        elif step.op == Op.CONVOLVE:
            taps = floats(step.b)
            for i in range(width):
                out[i] = taps[length * width + i] * new[i]
            for j in range(length):
                for i in range(width):
                    out[i] += taps[j * width + i] * recent[j * width + i]
        else:
            if not started[row[token]]:
                for i in range(length * width):
                    recent[i] = new[i % width]
            for i in range(width):
                total = 0.0
                for j in range(length):
                    total += recent[j * width + i]
                out[i] = (total + new[i]) / (length + 1)
        started[row[token]] = 1
        if length:
            kept = (length - 1) * width
            for i in range(kept):
                recent[i] = recent[i + width]
            for i in range(width):
                recent[kept + i] = new[i]


@kernel()
def fade(step: Any, slot: Any, tokens: Any, count: int, row: Any) -> None:
    keep = floats(step.b)
    for nth in range(count):
        token = tokens[nth]
        out, new = floats(step.out + token * step.out_stride), floats(step.a + token * step.a_stride)
        mean = floats(slot.values + 4 * row[token] * step.width)
        for i in range(step.width):
            out[i], mean[i] = mean[i], keep[i] * mean[i] + (1 - keep[i]) * new[i]


@kernel()
def pace(step: Any, slot: Any, tokens: Any, count: int, row: Any) -> None:
    threshold, rate, spread, surplus = floats(step.b)[0], floats(step.b)[1], floats(step.b)[2], floats(slot.values)
    for nth in range(count):
        token = tokens[nth]
        admitted = floats(step.a + token * step.a_stride)[0] >= threshold + spread * _shift(surplus[row[token]])
        floats(step.out + token * step.out_stride)[0] = admitted
        surplus[row[token]] += admitted - rate
