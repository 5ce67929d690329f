"""What the matrix products share: their tokens, and the instructions that multiply and add."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from tarry.kernels.layout import LINE, STEP_BYTES, TILE_TOKENS
from tarry.kernels.simd.builder import INT8, INT16, INT32, INT64, Builder, Value, Variable, vector

Dot = Callable[[Builder, Value, Value, Value], Value]  # sums, weights, inputs -> new sums


class Tokens(NamedTuple):
    """`inputs` and `outs` are arrays with one address for each token, to which the offsets are added."""

    number: Value
    inputs: Value
    input_offset: Value
    outs: Value
    out_offset: Value

    def addresses(self, b: Builder, first: Value | int, size: int) -> tuple[list[Value], list[Value]]:
        """The inputs and the outputs of `size` tokens."""
        indices = [8 * (first + token) for token in range(size)]
        return (
            [b.load(INT64, self.inputs, index) + self.input_offset for index in indices],
            [b.load(INT64, self.outs, index) + self.out_offset for index in indices],
        )

    def tiles(self, b: Builder) -> Iterator[tuple[list[Value], list[Value]]]:
        """Loops over the tokens, up to TILE_TOKENS at a time. The caller emits its code once for each size."""
        start = Variable(self.number.like(0))
        with b.loop(0, (self.number + TILE_TOKENS - 1) // TILE_TOKENS):
            first = start.get()
            left = self.number - first
            size = (left > TILE_TOKENS).select(((left + 1) // 2).minimum(TILE_TOKENS), left)  # 4 + 3 beats 6 + 1.
            start.set(first + size)
            with b.loop(first + size, (first + 2 * size).minimum(self.number)) as upcoming:
                (x,), (out,) = self.addresses(b, upcoming, 1)
                for line in range(0, STEP_BYTES, LINE):
                    b.prefetch(x, line)
                    b.prefetch(out, line)
            for count in b.cases(size, range(1, TILE_TOKENS + 1)):
                yield self.addresses(b, first, count)


def dot_floats(b: Builder, sums: Value, weights: Value, x: Value) -> Value:
    return b.multiply_add(weights, x, sums)


def dot_bfloat16(b: Builder, sums: Value, weights: Value, x: Value) -> Value:
    return b.call("llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, weights.view(INT32), x.view(INT32))


def dot_integers(b: Builder, sums: Value, weights: Value, x: Value) -> Value:
    bits = 32 * b.isa.lanes
    match b.isa.integer_dot:
        case "vpdpbusd":
            return b.call(f"llvm.x86.avx512.vpdpbusd.{bits}", sums.type, sums, weights.view(INT32), x)
        case "sdot":
            return b.call("llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, weights.view(INT8), x.view(INT8))
        case _:
            return sums + dot_words(b, weights.view(INT16), x.view(INT16))


def dot_words(b: Builder, left: Value, right: Value) -> Value:
    """Multiplies int16 lanes, and adds neighbouring products into int32."""
    lanes = left.lanes
    if b.isa.architecture == "x86_64":
        name = "llvm.x86.avx512.pmaddw.d.512" if lanes == 32 else "llvm.x86.avx2.pmadd.wd"
        return b.call(name, vector(INT32, lanes // 2), left, right)
    products = left.convert("sext", vector(INT32, lanes)) * right.convert("sext", vector(INT32, lanes))
    return products.shuffle(range(0, lanes, 2)) + products.shuffle(range(1, lanes, 2))


def dot_bytes(b: Builder, nibbles: Value, x: Value) -> Value:
    """Each int16 lane holds two bytes. Multiplies those of `nibbles` by the signed ones of x, and adds the two."""
    if b.isa.architecture == "x86_64":
        name = "llvm.x86.avx512.pmaddubs.w.512" if x.lanes == 32 else "llvm.x86.avx2.pmadd.ub.sw"
        return b.call(name, x.type, nibbles.view(INT8), x.view(INT8))
    first, second = (x.view(INT8).shuffle(range(nth, 2 * x.lanes, 2)).convert("sext", x.type) for nth in (0, 1))
    return (nibbles & 255) * first + (nibbles >> 8) * second
