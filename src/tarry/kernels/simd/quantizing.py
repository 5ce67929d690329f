"""Quantizes one token's inputs to a product."""

from operator import add

from tarry.kernels.formats import INPUT_GROUP, SMALLEST_PEAK
from tarry.kernels.simd.builder import FLOAT, INT8, INT16, INT32, Builder, Value, vector

ROUNDER = 1.5 * 2**23  # Adding this rounds a float to the nearest integer, and leaves that in its low bits.


def quantize_group(b: Builder, x: Value) -> tuple[Value, Value]:
    """The integers of the group at this address, as int32, and their scale."""
    values = b.load(vector(FLOAT, INPUT_GROUP), x)
    peak = (values.view(INT32) & 0x7FFFFFFF).reduce(Value.maximum).view(FLOAT)  # As an integer, NaN is the largest.
    peak = peak.like(SMALLEST_PEAK).maximum(peak)
    rounded = values * (peak.like(127) / peak).broadcast(INPUT_GROUP) + ROUNDER
    return rounded.view(INT32) - rounded.like(ROUNDER).view(INT32), peak * (1 / 127)


def quantize_int8(b: Builder, out: Value, x: Value, size: Value) -> None:
    """Writes each group's integers, its scale, and the int32 that cancels the 128 that is added to every weight."""
    integer_type, integers_bytes = INT8 if b.isa.integer_bytes == 1 else INT16, 4 * b.isa.steps_per_group
    with b.loop(0, size // INPUT_GROUP) as group:
        (integers, scale), target = quantize_group(b, x + 4 * INPUT_GROUP * group), out + group * b.isa.group_bytes
        b.store(integers.convert("trunc", vector(integer_type, INPUT_GROUP)), target)
        b.store(scale, target, integers_bytes)
        b.store(integers.reduce(add) * (0 if b.isa.integer_dot == "sdot" else -128), target, integers_bytes + 4)


def quantize_bfloat16(b: Builder, out: Value, x: Value, size: Value) -> None:
    """Rounds to the nearest, with ties to even. It writes whole vectors."""
    for index, load in b.vectors(size):
        bits = load(x).view(INT32)
        is_nan, rounded = (bits & 0x7FFFFFFF) > 0x7F800000, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        b.store(is_nan.select(bits.like(0x7FC0), rounded).convert("trunc", vector(INT16, b.isa.lanes)), out, 2 * index)
