"""Channel routing: choosing the halves that a token reads, the products with them, and the head's best panels."""

from typing import Any

import numpy as np

from tarry.kernels.formats import PANEL, WEIGHT_GROUP, Storage
from tarry.kernels.jit import kernel
from tarry.kernels.memory import bfloat16_at, float_from_bits, floats, int32s, run

f32 = np.float32
SMALLEST_SCALE = np.finfo(f32).tiny


@kernel()
def choose_halves(step: Any, token: int) -> None:
    size, x = step.size, floats(step.a + token * step.a_stride)
    price, skipped = floats(step.b + token * step.b_stride)[0], np.int32(0)
    for half in range(2):
        reads, worth = floats(step.out + token * step.out_stride + 4 * half * size), floats(step.c + 4 * half * size)
        for i in range(size):
            is_read = x[i] * x[i] * worth[i] > price
            reads[i] = f32(is_read)
            skipped = np.int32(skipped + np.int32(not is_read))
    floats(step.d + token * step.d_stride)[0] = skipped


@kernel()
def choose_panels(step: Any, token: int) -> None:
    panels, logits, out = step.width, step.a + token * step.a_stride, step.out + token * step.out_stride
    peaks = int32s(step.d + token * step.d_stride)
    for panel in range(panels):
        bits, peak = int32s(logits + 4 * PANEL * panel), np.int32(-(2**31))
        for i in range(min(PANEL, step.size - PANEL * panel)):
            # These integers are in the order of the floats, and unlike them their maximum vectorises.
            peak = max(peak, np.int32(bits[i] ^ (bits[i] >> 31 & 0x7FFFFFFF)))
        peaks[panel] = peak
    for panel in range(panels):
        better, peak = np.int32(0), peaks[panel]
        for other in range(panels):
            better = np.int32(better + np.int32(peaks[other] > peak))
        floats(out)[panel] = better < step.number


@kernel(inline=True)
def _takes_panel(step: Any, token: int, row: int) -> bool:
    return not step.panels or floats(step.panels + token * step.panels_stride)[row // PANEL] > 0


@kernel(inline=True)
def _start_outputs(step: Any, token: int, first: int, count: int) -> int:
    """Returns the address of these outputs, which start at 0 unless the product is added to them."""
    out = step.out + token * step.out_stride + 4 * first
    if not step.panels:
        for i in range(count):
            floats(out)[i] = 0
    return out


@kernel()
def multiply_listed(library: Any, step: Any, panel: int, blocked: int, tokens: Any, start: int, end: int) -> None:
    """Each token has its own channels, so they take turns on a panel, which the later ones find in the cache."""
    size, columns = step.size, min(PANEL, blocked - panel)
    high, scales = step.b + panel * size // 2, step.c + 2 * panel * size // WEIGHT_GROUP
    for nth in range(start, end):
        token = tokens[nth]
        if _takes_panel(step, token, panel):
            record, out = step.d + token * step.d_stride, _start_outputs(step, token, panel, columns)
            run(library.multiply_channels, (high, high + blocked * size // 2, columns, scales, size, record, out))


@kernel(reorder=True)
def multiply_masked(step: Any, row: int, buffer: int, tokens: Any, start: int, end: int) -> None:
    """The same product with one row that is not blocked, which is in `buffer` as float32. It saves no time."""
    size, weights, low = step.size, floats(buffer), floats(buffer + 4 * step.size)
    _write_low_halves(step, row, buffer)
    for nth in range(start, end):
        token = tokens[nth]
        if _takes_panel(step, token, row):
            x, reads = floats(step.a + token * step.a_stride), floats(step.reads + token * step.reads_stride)
            total = f32(0)
            for i in range(size):
                total += x[i] * (reads[i] * weights[i] + (reads[size + i] - reads[i]) * low[i])
            floats(_start_outputs(step, token, row, np.int64(1)))[0] += total


@kernel()
def _write_low_halves(step: Any, row: int, buffer: int) -> None:
    """The low halves follow the row. A float's high half is that of the int8 weight that it would be quantized to."""
    size, weights, low = step.size, floats(buffer), buffer + 4 * step.size
    groups = -(-size // WEIGHT_GROUP)
    for group in range(groups):
        first, last = group * WEIGHT_GROUP, min(size, (group + 1) * WEIGHT_GROUP)
        if step.storage == Storage.INT8:
            scale = bfloat16_at(step.c, row * groups + group)
        else:
            peak = f32(0)
            for i in range(first, last):
                peak = max(peak, abs(weights[i]))
            floats(low)[first] = peak / f32(127)
            bits = int32s(low)[first]
            scale = max(SMALLEST_SCALE, float_from_bits(np.int32((bits + 0x7FFF + (bits >> 16 & 1)) & -0x10000)))
        for i in range(first, last):
            integer = np.int32(min(f32(127), max(f32(-127), np.rint(weights[i] / scale))))
            floats(low)[i] = weights[i] - scale * f32((integer & -16) + 8)
