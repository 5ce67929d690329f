"""Operations within one token."""

import math
from typing import Any

import numpy as np

from tarry.kernels.instructions import Kind, Op
from tarry.kernels.jit import kernel
from tarry.kernels.memory import float_from_bits, floats

f32 = np.float32
ONE, HALF, ZERO = f32(1), f32(0.5), f32(0)
LN2_HIGH, LN2_LOW = f32(0.693359375), f32(math.log(2) - 0.693359375)  # The high part multiplies exactly.


@kernel(inline=True)
def fast_exp(x: Any) -> Any:
    """exp to float32 accuracy for |x| < 87, and saturating beyond. Unlike the C library's, it vectorises."""
    x = f32(-87) if x < f32(-87) else x
    x = f32(87) if x > f32(87) else x
    twos = np.floor(x * f32(1 / math.log(2)) + HALF)
    r = x - twos * LN2_HIGH - twos * LN2_LOW
    tail = f32(1 / 24) + r * (f32(1 / 120) + r * (f32(1 / 720) + r * f32(1 / 5040)))
    series = ONE + r * (ONE + r * (HALF + r * (f32(1 / 6) + r * tail)))
    return series * float_from_bits(np.int32((np.int32(twos) + 127) << 23))


@kernel(inline=True)
def _gelu(x: Any) -> Any:
    """GELU with the error function of Abramowitz and Stegun (7.1.26), which is within 1.5e-7 and vectorises."""
    t = ONE / (ONE + f32(0.3275911 / math.sqrt(2)) * abs(x))
    series = f32(-0.284496736) + t * (f32(1.421413741) + t * (f32(-1.453152027) + t * f32(1.061405429)))
    tail = HALF * t * (f32(0.254829592) + t * series) * fast_exp(-HALF * x * x)
    return x * (tail if x < ZERO else ONE - tail)


@kernel()
def _unary(op: int, out_address: int, a_address: int, width: int) -> None:
    out, a = floats(out_address), floats(a_address)
    if op == Op.COPY:
        for i in range(width if out_address != a_address else 0):
            out[i] = a[i]
    elif op == Op.SILU:
        for i in range(width):
            out[i] = a[i] / (ONE + fast_exp(-a[i]))
    elif op == Op.SIGMOID:
        for i in range(width):
            out[i] = ONE / (ONE + fast_exp(-a[i]))
    elif op == Op.GELU:
        for i in range(width):
            out[i] = _gelu(a[i])
    else:
        for i in range(width):
            out[i] = _rare_unary(op, a[i])


@kernel(inline=True)
def _rare_unary(op: int, x: Any) -> Any:
    """These functions see few values, so their loop need not vectorise."""
    if op == Op.SOFTPLUS:
        return x if x > f32(20) else np.log1p(np.exp(x))
    if op == Op.RELU:
        return ZERO if x < ZERO else x
    if op == Op.COS:
        return np.cos(x)
    if op == Op.SIN:
        return np.sin(x)
    if op == Op.EXP:
        return np.exp(x)
    if op == Op.LOG:
        return np.log(x)
    if op == Op.SQRT:
        return np.sqrt(x)
    if op == Op.TANH:
        return np.tanh(x)
    return abs(x)


@kernel()
def _binary(op: int, out_address: int, a_address: int, b_address: int, width: int) -> None:
    out, a, b = floats(out_address), floats(a_address), floats(b_address)
    if op == Op.ADD:
        for i in range(width):
            out[i] = a[i] + b[i]
    elif op == Op.SUBTRACT:
        for i in range(width):
            out[i] = a[i] - b[i]
    elif op == Op.MULTIPLY:
        for i in range(width):
            out[i] = a[i] * b[i]
    else:
        for i in range(width):
            out[i] = _rare_binary(op, a[i], b[i])


@kernel(inline=True)
def _rare_binary(op: int, x: Any, y: Any) -> Any:
    if op == Op.DIVIDE:
        return x / y
    if op == Op.REMAINDER:
        return x % y
    if op == Op.MAXIMUM:
        return np.maximum(x, y)
    if op == Op.MINIMUM:
        return np.minimum(x, y)
    if op == Op.GREATER:
        return f32(x > y)
    return f32(x >= y)


@kernel(reorder=True)
def _segmented(step: Any, out_address: int, a_address: int, b_address: int) -> None:
    op, width, size, number = step.op, step.width, step.size, step.number
    b = floats(b_address)
    if op == Op.SUM:
        for segment in range(width):
            a, total = floats(a_address + 4 * segment * size), ZERO
            for i in range(size):
                total += a[i]
            floats(out_address)[segment] = total * f32(number)
        return
    if op == Op.ADD_SCALED:
        out, a, scale = floats(out_address), floats(a_address), b[0]
        for i in range(width):
            out[i] = out[i] + scale * a[i] if number else scale * a[i]
        return
    for segment in range(width // size):
        out, a = floats(out_address + 4 * segment * size), floats(a_address + 4 * segment * size)
        if op == Op.REPEAT:
            value = floats(a_address)[segment]
            for i in range(size):
                out[i] = value
        elif op == Op.RMS_NORM:
            squares = ZERO
            for i in range(size):
                squares += a[i] * a[i]
            scale = ONE / np.sqrt(squares / f32(size) + f32(number))
            for i in range(size):
                out[i] = a[i] * scale * b[i] if b_address else a[i] * scale
        elif op == Op.SOFTMAX:
            top, total = a[0], ZERO
            for i in range(size):
                top = max(top, a[i])
            for i in range(size):
                out[i] = fast_exp(a[i] - top)
                total += out[i]
            for i in range(size):
                out[i] /= total
        elif op == Op.RANK:
            for i in range(size):
                above, own = np.int32(0), a[i]
                for j in range(size):
                    above += np.int32((a[j] > own) | ((a[j] == own) & (j < i)))
                out[i] = above
        else:
            half = step.window // 2
            for i in range(2 * half, size):
                out[i] = a[i]
            for i in range(half):
                out[i] = a[i] * b[i] - a[half + i] * b[half + i]
            for i in range(half):
                out[half + i] = a[half + i] * b[i] + a[i] * b[half + i]


@kernel(inline=True)
def pointwise(step: Any, token: int) -> None:
    out, a, b = step.out + token * step.out_stride, step.a + token * step.a_stride, step.b + token * step.b_stride
    if step.kind == Kind.UNARY:
        _unary(step.op, out, a, step.width)
    elif step.kind == Kind.BINARY:
        _binary(step.op, out, a, b, step.width)
    else:
        _segmented(step, out, a, b)
