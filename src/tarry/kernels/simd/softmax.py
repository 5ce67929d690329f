"""The softmax of attention, one span of keys at a time.

A partial result is a record of RECORD_HEADER bytes and then the weighted sum of the values. The header holds the
highest score, in base 2, and the sum of the weights.
"""

import math
from functools import reduce
from operator import add

from tarry.kernels.layout import NO_SCORE, RECORD_HEADER, SPAN
from tarry.kernels.simd.builder import FLOAT, INT32, INT64, ROUNDER, Builder, Value, vector

CUTOFF = -64  # Smaller weights become 0, because subnormal products are slow.


def softmax(b: Builder, scores: Value, rows: Value, bounds: Value, first: Value, records: Value, size: Value) -> None:
    """Turns scores [rows, SPAN] of the keys from `first` on into weights, and fills the headers of `records`.

    `bounds` [rows, 2] has the first key that a row sees, and the first after that which it does not.
    """
    lanes = b.isa.lanes
    root = b.call("llvm.sqrt.f32", FLOAT, size.convert("sitofp", FLOAT))
    scale = (root.like(math.log2(math.e)) / root).broadcast(lanes)
    with b.loop(0, rows) as row:
        address, record = scores + 4 * SPAN * row, b.load(INT64, records, 8 * row)
        low, high = (
            (b.load(INT64, bounds, 16 * row + at) - first).convert("trunc", INT32).broadcast(lanes) for at in (0, 8)
        )
        visible = []
        for start in range(0, SPAN, lanes):
            keys = low.like(list(range(start, start + lanes)))
            is_seen = (keys > low - 1) & (keys < high)
            visible.append(is_seen.select(b.load(b.floats, address, 4 * start) * scale, -math.inf))
        top = reduce(Value.maximum, visible).reduce(Value.maximum).maximum(NO_SCORE)
        weights = [_exp2(b, score - top.broadcast(lanes)) for score in visible]
        for number, weight in enumerate(weights):
            b.store(weight, address, 4 * lanes * number)
        b.store(top, record)
        b.store(reduce(add, weights).reduce(add), record, 4)


def merge(b: Builder, totals: Value, parts: Value, rows: Value, record_bytes: Value) -> None:
    """Adds each of `rows` partial results to a running one. A part that saw no key changes no bit."""
    lanes = b.isa.lanes
    with b.loop(0, rows) as row:
        total, part = totals + row * record_bytes, parts + row * record_bytes
        tops = [b.load(vector(FLOAT, 1), record) for record in (total, part)]
        top = tops[0].maximum(tops[1])
        factors = _exp2(b, tops[0].shuffle([0, 1, 0, 1], tops[1]) - top.broadcast(4))
        old, new = (factors.shuffle([lane] * lanes) for lane in (0, 1))

        part_sum, total_sum = (b.load(vector(FLOAT, 1), record, 4) for record in (part, total))
        b.store(top.shuffle([0, 1], part_sum * new.shuffle([0]) + total_sum * old.shuffle([0])), total)
        with b.loop(RECORD_HEADER, record_bytes, 4 * lanes) as offset:
            kept = b.load(b.floats, total, offset) * old
            b.store(b.multiply_add(b.load(b.floats, part, offset), new, kept), total, offset)


def _exp2(b: Builder, x: Value) -> Value:
    """2 to the power of x <= 0, within 2e-7."""
    shifted = x + ROUNDER
    fraction, series = x - (shifted - ROUNDER), x.like(math.log(2) ** 6 / 720)
    for power in reversed(range(6)):
        series = b.multiply_add(series, fraction, math.log(2) ** power / math.factorial(power))
    return (x < CUTOFF).select(x.like(0), series * ((shifted.view(INT32) + 127) << 23).view(FLOAT))
