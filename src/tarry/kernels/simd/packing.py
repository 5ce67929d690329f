"""Rearranges a block of COLUMNS outputs into steps, which are what one multiply-add instruction takes.

A step has 32 bits for each output: one float32, two int16 weights or four int8 weights. A packed block is a sequence of
steps. In int8, each group's steps are followed by the outputs' scales, in float32.
"""

from typing import NamedTuple

from tarry.kernels.formats import COLUMNS, INPUT_GROUP, LINE, STEP_BYTES, WEIGHT_GROUP
from tarry.kernels.simd.builder import FLOAT, INT8, INT16, INT32, Builder, Prefetcher, Value, vector

SCALES_AHEAD = 1024  # bytes


class Matrix(NamedTuple):
    """Rows of float32."""

    address: Value
    stride: Value  # bytes
    rows: Value
    columns: Value


class Halves(NamedTuple):
    """Where a block of int8 weights starts. `formats.py` describes the layout."""

    high: Value
    low: Value
    stride: Value  # bytes from one channel to the next
    scales: Value
    depth: Value  # the channels to take


def pack_keys(b: Builder, packed: Value, keys: Matrix, prefetcher: Prefetcher) -> None:
    """Transposes up to COLUMNS keys, so that each is an output. It writes whole vectors, and as many steps."""
    with b.loop(0, keys.rows, b.isa.lanes) as first:
        rows = [keys.address + keys.stride * (first + row).minimum(keys.rows - 1) for row in range(b.isa.lanes)]
        for index, load in b.vectors(keys.columns):
            prefetcher.advance(b.isa.lanes**2 * 4 // LINE)
            for number, step in enumerate(_transpose([load(row) for row in rows])):
                b.store(step, packed + 4 * first + index * STEP_BYTES, number * STEP_BYTES)


def _transpose(rows: list[Value]) -> list[Value]:
    """Transposes each 4x4 block, and then swaps ever larger blocks across the diagonal."""
    size, block = len(rows), 4
    rows = [row for first in range(0, size, 4) for row in _interleave(rows[first : first + 4])]
    while block < size:
        for top in (row for row in range(size) if not row & block):
            upper, lower = rows[top], rows[top + block]
            rows[top] = upper.shuffle((size + i - block if i & block else i for i in range(size)), lower)
            rows[top + block] = upper.shuffle((size + i if i & block else i + block for i in range(size)), lower)
        block *= 2
    return rows


def _interleave(rows: list[Value]) -> list[Value]:
    """Interleaves four vectors element by element within each 128 bits, which takes eight plain shuffles."""

    def zipped(a: Value, b: Value) -> list[Value]:
        half = 64 // a.element_bits
        return [
            a.shuffle((i + side for at in starts for i in range(at, at + half) for side in (0, a.lanes)), b)
            for starts in (range(0, a.lanes, 2 * half), range(half, a.lanes, 2 * half))
        ]

    (low, high), (other_low, other_high) = zipped(rows[0], rows[2]), zipped(rows[1], rows[3])
    return zipped(low, other_low) + zipped(high, other_high)


def pack_int8(b: Builder, packed: Value, block: Halves, prefetcher: Prefetcher) -> None:
    """Its prefetcher advances once for every two channels."""
    steps = b.isa.steps_per_group
    with b.loop(0, block.depth // INPUT_GROUP) as group:
        target = packed + group * ((steps + 1) * STEP_BYTES)
        with b.loop(0, steps) as step:
            prefetcher.advance(2 // b.isa.integer_bytes)
            for number, weights in enumerate(int8_step(b, block, group * steps + step)):
                b.store(weights, target + step * STEP_BYTES, 4 * b.isa.lanes * number)
        for number, scale in enumerate(group_scales(b, block, group)):
            b.store(scale, target + steps * STEP_BYTES, 4 * b.isa.lanes * number)


def int8_step(b: Builder, block: Halves, step: Value) -> list[Value]:
    """The vectors of one step."""
    channels, lanes = 4 // b.isa.integer_bytes, b.isa.lanes
    rows = [_join_halves(b, block, step * channels + channel) for channel in range(channels)]
    if channels == 2:
        rows = [rows[0], rows[0].like(0), rows[1], rows[0].like(0)]
    quarters = [quarter.view(INT32) for quarter in _interleave(rows)]
    return [quarter.shuffle(range(at, at + lanes)) for quarter in quarters for at in range(0, quarter.lanes, lanes)]


def _join_halves(b: Builder, block: Halves, channel: Value) -> Value:
    """One channel's weights plus 128, as COLUMNS bytes. They are signed again for sdot, which takes no others."""
    words, offset = COLUMNS // 4, channel * block.stride
    upper, lower = (b.load(vector(INT16, words), half, offset).shuffle([*range(words)] * 2) for half in block[:2])
    upper, lower = upper << [4] * words + [0] * words, lower >> [0] * words + [4] * words
    joined = (upper & ~0x0F0F | lower & 0x0F0F).view(INT8)
    return joined ^ -128 if b.isa.integer_dot == "sdot" else joined


def group_scales(b: Builder, block: Halves, group: Value) -> list[Value]:
    """The scales of COLUMNS outputs, for one group of inputs."""
    lanes, row = b.isa.lanes, block.scales + group // (WEIGHT_GROUP // INPUT_GROUP) * (2 * COLUMNS)
    b.prefetch(block.scales + SCALES_AHEAD, group * (2 * COLUMNS * INPUT_GROUP // WEIGHT_GROUP))
    stored = [b.load(vector(INT16, lanes), row, 2 * at) for at in range(0, COLUMNS, lanes)]
    return [(half.convert("zext", vector(INT32, lanes)) << 16).view(FLOAT) for half in stored]
