"""A linear map on a group of tokens. Each weight is read from memory once, whatever the group's size."""

from typing import Any

from numba import prange

from tarry.kernels.jit import kernel
from tarry.kernels.memory import floats
from tarry.kernels.tiles import dot_tile

ROWS, TOKENS = 3, 4  # 12 sums, 3 weights and 1 input fill the 16 vector registers of AVX2
WORTH_THREADS = 32_768  # multiply-adds; below this, waking a thread costs more than it saves

_tile = dot_tile(ROWS, TOKENS, unroll=1)
_single = dot_tile(1, 1, unroll=4)


@kernel()
def _rows(step: Any, tokens: Any, first: int, last: int) -> None:
    columns, x, x_stride = step.size, step.a, step.a_stride
    for top in range(first, last, ROWS):
        weights = step.b + 4 * top * columns
        tiled = len(tokens) // TOKENS * TOKENS if top + ROWS <= last else 0
        for t in range(0, tiled, TOKENS):
            inputs = (
                x + tokens[t] * x_stride,
                x + tokens[t + 1] * x_stride,
                x + tokens[t + 2] * x_stride,
                x + tokens[t + 3] * x_stride,
            )
            sums = _tile(weights, columns, inputs)
            for token in range(TOKENS):
                out = floats(step.out + tokens[t + token] * step.out_stride)
                for row in range(ROWS):
                    out[top + row] = sums[row * TOKENS + token]
        for t in range(tiled, len(tokens)):
            out = floats(step.out + tokens[t] * step.out_stride)
            for row in range(min(ROWS, last - top)):
                out[top + row] = _single(weights + 4 * row * columns, columns, (x + tokens[t] * x_stride,))[0]


@kernel(parallel=True)
def _shared_out(program: Any, at: int, tokens: Any, threads: int) -> None:
    share = ROWS * -(-program[at].width // (ROWS * threads))
    for thread in prange(threads):
        _rows(program[at], tokens, thread * share, min(program[at].width, (thread + 1) * share))


@kernel()
def linear(program: Any, at: int, tokens: Any, threads: int) -> None:
    step = program[at]
    if threads > 1 and step.width * step.size * len(tokens) >= WORTH_THREADS:
        _shared_out(program, at, tokens, threads)
    else:
        _rows(step, tokens, 0, step.width)
