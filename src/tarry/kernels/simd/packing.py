"""Rearranges a block of COLUMNS outputs into steps, which are what one multiply-add instruction takes.

A step has 32 bits for each output: one float32, two int16 weights or four int8 weights. A packed block is a sequence of
steps. In int8, each group's steps are followed by the outputs' scales, in float32.
"""

from typing import NamedTuple

from tarry.kernels.formats import COLUMNS, INPUT_GROUP, PANEL, STEP_BYTES, WEIGHT_GROUP
from tarry.kernels.simd.builder import FLOAT, INT8, INT16, INT32, Builder, Prefetcher, Value, vector

SCALES_AHEAD = 2048  # bytes


class Matrix(NamedTuple):
    """Rows of float32."""

    address: Value
    stride: Value  # bytes
    rows: Value
    columns: Value


class Panel(NamedTuple):
    """Where a panel of int8 weights starts, or some of its channels. `formats.py` describes the layout."""

    high: Value
    low: Value
    columns: Value
    scales: Value
    inputs: Value  # of the whole matrix


def pack_keys(b: Builder, packed: Value, keys: Matrix, prefetcher: Prefetcher) -> None:
    """Transposes up to COLUMNS keys, so that each is an output. It writes whole vectors, and as many steps."""
    with b.loop(0, keys.rows, b.isa.lanes) as first:
        rows = [keys.address + keys.stride * (first + row).minimum(keys.rows - 1) for row in range(b.isa.lanes)]
        for index, load in b.vectors(keys.columns):
            prefetcher.advance(4 * b.isa.lanes**2)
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


def zip_lanes(a: Value, b: Value) -> list[Value]:
    """Interleaves two vectors within each 128 bits: their first halves, and then their second."""
    half = 64 // a.element_bits
    return [
        a.shuffle((i + side for at in starts for i in range(at, at + half) for side in (0, a.lanes)), b)
        for starts in (range(0, a.lanes, 2 * half), range(half, a.lanes, 2 * half))
    ]


def _interleave(rows: list[Value]) -> list[Value]:
    """Interleaves four vectors element by element within each 128 bits, which takes eight plain shuffles."""
    (low, high), (other_low, other_high) = zip_lanes(rows[0], rows[2]), zip_lanes(rows[1], rows[3])
    return zip_lanes(low, other_low) + zip_lanes(high, other_high)


def pack_int8(b: Builder, packed: Value, panel: Panel, column: Value, depth: Value, prefetcher: Prefetcher) -> None:
    """Packs `depth` channels of the block at `column`. The prefetcher keeps pace with one of their halves."""
    steps = b.isa.steps_per_group
    for columns in b.cases(panel.columns, (COLUMNS, PANEL)):
        for first in b.cases(column, range(0, columns, COLUMNS)):
            with b.loop(0, depth // INPUT_GROUP) as group:
                target = packed + group * ((steps + 1) * STEP_BYTES)
                with b.loop(0, steps) as step:
                    prefetcher.advance(COLUMNS * INPUT_GROUP // (2 * steps))
                    for number, weights in enumerate(int8_step(b, panel, columns, [first], group * steps + step)):
                        b.store(weights, target + step * STEP_BYTES, 4 * b.isa.lanes * number)
                for number, scale in enumerate(group_scales(b, panel, [first], group)):
                    b.store(scale, target + steps * STEP_BYTES, 4 * b.isa.lanes * number)


def int8_step(b: Builder, panel: Panel, columns: int, blocks: list[int], step: Value) -> list[Value]:
    """The vectors of one step, for the blocks that start at these columns."""
    channels, lanes, vectors = 4 // b.isa.integer_bytes, b.isa.lanes, []
    for column in blocks:
        rows = [_join_halves(b, panel, columns, column, step * channels + channel) for channel in range(channels)]
        if channels == 2:
            rows = [rows[0], rows[0].like(0), rows[1], rows[0].like(0)]
        quarters = [quarter.view(INT32) for quarter in _interleave(rows)]
        vectors += [part.shuffle(range(at, at + lanes)) for part in quarters for at in range(0, part.lanes, lanes)]
    return vectors


def _join_halves(b: Builder, panel: Panel, columns: int, column: int, channel: Value) -> Value:
    """One channel's weights plus 128, as COLUMNS bytes. They are signed again for sdot, which takes no others."""
    words = columns // 4  # x86 cannot shift single bytes.
    places = range(column // 2, (column + COLUMNS) // 2)
    shifts = [4 * (place // words) for place in places]
    upper, lower = (
        b.load(vector(INT16, words), half, channel * (2 * words)).shuffle(place % words for place in places)
        for half in (panel.high, panel.low)
    )
    joined = (upper << [4 - shift for shift in shifts] & ~0x0F0F | lower >> shifts & 0x0F0F).view(INT8)
    return joined ^ -128 if b.isa.integer_dot == "sdot" else joined


def group_scales(b: Builder, panel: Panel, blocks: list[int], group: Value) -> list[Value]:
    """The scales of these blocks' outputs, for one group of inputs."""
    lanes, rows = b.isa.lanes, [scales_of_group(b, panel, column, group) for column in blocks]
    return [upcast_scales(b.load(vector(INT16, lanes), row, 2 * at)) for row in rows for at in range(0, COLUMNS, lanes)]


def scales_of_group(b: Builder, panel: Panel, column: int, group: Value) -> Value:
    """The address of the scales of the block at `column`, for one group of inputs. It prefetches later ones."""
    start = panel.scales + 2 * column * (panel.inputs // WEIGHT_GROUP)
    b.prefetch(start + SCALES_AHEAD, group * (2 * COLUMNS * INPUT_GROUP // WEIGHT_GROUP), level=1)
    return start + group // (WEIGHT_GROUP // INPUT_GROUP) * (2 * COLUMNS)


def upcast_scales(stored: Value) -> Value:
    return (stored.convert("zext", vector(INT32, stored.lanes)) << 16).view(FLOAT)
