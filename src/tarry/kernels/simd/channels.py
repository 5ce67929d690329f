"""One token's product with some halves of some input channels of an int8 matrix.

`list_channels` quantizes the token's inputs, and lists the channels whose high halves are read and those whose low
halves are. `multiply_channels` goes through the lists two channels at a time. With h and l a weight's nibbles,

    weight = 16 (h - 7.5) + (l - 8)

A group's sum of either bracket fits in int16. So the products are added up in int16, which may wrap on the way, from a
start that subtracts the constant. With every half listed, the result has the bits of the dense product.
"""

from operator import add
from typing import NamedTuple

from tarry.kernels.formats import CHANNELS_AHEAD, COLUMNS, INPUT_GROUP, LIST_HEADER, PANEL, WEIGHT_GROUP, list_capacity
from tarry.kernels.simd.builder import BOOL, FLOAT, INT8, INT16, INT32, INT64, Builder, Value, Variable, vector
from tarry.kernels.simd.packing import SCALES_AHEAD, Panel, widen_scales, zip_lanes
from tarry.kernels.simd.quantizing import quantize_group
from tarry.kernels.simd.tiles import dot_bytes, dot_words

END, START, SCALE = 0, 8, 16  # offsets in a group's header; the first two have an int32 for each half
AHEAD = (CHANNELS_AHEAD, CHANNELS_AHEAD // 3)  # Low halves are read less often.


class List(NamedTuple):
    """The addresses of a list's two arrays."""

    channels: Value  # uint16
    inputs: Value  # int8


def _lists(record: Value, size: Value) -> list[List]:
    capacity, first = list_capacity(size), record + size // INPUT_GROUP * LIST_HEADER
    return [List(start, start + 2 * capacity) for start in (first, first + 3 * capacity)]


def list_channels(b: Builder, record: Value, x: Value, reads: Value, size: Value) -> None:
    """`reads` is float32 [2, size], and is positive for each high half and then each low half that is to be read."""
    lists, lengths = _lists(record, size), [Variable(size.like(0)) for _ in range(2)]
    spare = lists[1].inputs + list_capacity(size) - INPUT_GROUP
    with b.loop(0, size // INPUT_GROUP) as group:
        header, first, sums = record + group * LIST_HEADER, group * INPUT_GROUP, []
        integers, scale = quantize_group(b, x + 4 * first)
        b.store(integers.convert("trunc", vector(INT8, INPUT_GROUP)), spare)
        for half, (listed, length) in enumerate(zip(lists, lengths, strict=True)):
            is_read = b.load(vector(FLOAT, INPUT_GROUP), reads, 4 * (half * size + first)) > 0
            _append(b, listed, length, is_read.convert("bitcast", INT32).convert("zext", INT64), first, spare)
            b.store(length.get().convert("trunc", INT32), header, END + 4 * half)
            sums.append(is_read.select(integers, 0).reduce(add))
        high, low = sums
        # Half of an odd sum is not whole, so the low halves' start makes up for what the high halves' start lacks.
        for half, start in enumerate([(high >> 1) - 8 * high, 8 * ((high & 1) - low)]):
            b.store(start & 0xFFFF | start << 16, header, START + 4 * half)
        b.store(scale, header, SCALE)
    # Each list goes on into the next panel, so that prefetching needs no branch.
    for listed, length, ahead in zip(lists, lengths, AHEAD, strict=True):
        with b.loop(0, 2 * ahead, 2) as offset:
            channel = b.load(INT16, listed.channels, offset) + size.convert("trunc", INT16)
            b.store(channel, listed.channels + 2 * length.get(), offset)


def _append(b: Builder, listed: List, length: Variable, bits: Value, first: Value, integers: Value) -> None:
    """Appends a group's channel for each set bit. To make their number even, it repeats the last with an input of 0."""
    end, left, last = length.get() + b.call("llvm.ctpop.i64", INT64, bits), Variable(bits), Variable(first)
    with b.loop(length.get(), end) as index:
        lowest = b.call("llvm.cttz.i64", INT64, left.get(), b.constant(BOOL, 1))
        left.set(left.get() & (left.get() - 1))
        last.set(first + lowest)
        b.store(last.get().convert("trunc", INT16), listed.channels, 2 * index)
        b.store(b.load(INT8, integers, lowest), listed.inputs, index)
    b.store(last.get().convert("trunc", INT16), listed.channels, 2 * end)
    b.store(b.constant(INT8, 0), listed.inputs, end)
    length.set(end + (end & 1))


def multiply_channels(b: Builder, panel: Panel, record: Value, out: Value) -> None:
    """Adds the product to the panel's outputs."""
    lists = _lists(record, panel.inputs)
    for columns in b.cases(panel.columns, (COLUMNS, PANEL)):
        positions = [Variable(record.like(0)) for _ in lists]
        with b.loop(0, panel.inputs // INPUT_GROUP) as group:
            header = record + group * LIST_HEADER
            high, low = (
                _sum_half(b, weights, columns // 2, lists[half], positions[half], header + 4 * half, AHEAD[half])
                for half, weights in enumerate((panel.high, panel.low))
            )
            scales = [
                panel.scales + 2 * column * (panel.inputs // WEIGHT_GROUP) for column in range(0, columns, COLUMNS)
            ]
            for start in scales:
                b.prefetch(start + SCALES_AHEAD, group * (2 * COLUMNS * INPUT_GROUP // WEIGHT_GROUP), level=1)
            row, input_scale = group // (WEIGHT_GROUP // INPUT_GROUP) * (2 * COLUMNS), b.load(FLOAT, header, SCALE)
            for (place, side), high_sums in high.items():
                for part, pairs in enumerate(zip_lanes(high_sums, low[place, side])):
                    totals = dot_words(b, pairs, pairs.like([16, 1] * (pairs.lanes // 2)))
                    block, column = place // COLUMNS, 32 * side + 16 * part + place % COLUMNS // 4
                    floats, target = vector(FLOAT, totals.lanes), out + 4 * (COLUMNS * block + column)
                    scale = widen_scales(b.load(vector(INT16, totals.lanes), scales[block] + row, 2 * column))
                    scaled = totals.convert("sitofp", floats) * input_scale.broadcast(totals.lanes)
                    b.store(b.multiply_add(scaled, scale, b.load(floats, target)), target)


def _sum_half(
    b: Builder, weights: Value, stride: int, listed: List, position: Variable, header: Value, ahead: int
) -> dict[tuple[int, int], Value]:
    """One group's int16 sums. A key is the place of a vector's first nibble, and the side that it was zipped to."""
    size = min(stride, 4 * b.isa.lanes)  # the bytes of a vector
    start = b.load(INT32, header, START).broadcast(size // 4).view(INT16)
    sums = {(place, side): Variable(start) for place in range(0, 2 * stride, size) for side in (0, 1)}
    end = b.load(INT32, header, END).convert("zext", INT64)

    def line(index: Value) -> Value:
        return weights + b.load(INT16, listed.channels, 2 * index).convert("zext", INT64) * stride

    with b.loop(position.get(), end, 2) as index:
        for offset in (0, 1):
            b.prefetch(line(index + (ahead + offset)), level=1)
        x = b.load(INT16, listed.inputs, index).broadcast(size // 2)
        for offset in range(0, stride, size):
            first, second = (b.load(vector(INT8, size), line(index + nth), offset) for nth in (0, 1))
            for side, pairs in enumerate(zip_lanes(first, second)):
                for place, shift in ((offset, 0), (offset + stride, 4)):
                    total = sums[place, side]
                    total.set(total.get() + dot_bytes(b, pairs.view(INT16) >> shift & 0x0F0F, x))
    position.set(end)
    return {key: total.get() for key, total in sums.items()}
