"""A linear layer on a group of tokens. Each weight is read from memory once, whatever the group's size."""

from typing import Any

from tarry.kernels.jit import kernel
from tarry.kernels.tiles import MAX_TILE_TOKENS, multiply_tile

TASK_BYTES = 1 << 17  # A task's weights are this large, so they stay in the L2 cache for all the tokens.
DEPTH = 896  # With many tokens, inputs are taken this many at a time, so that a tile of them stays in the L1 cache.
MANY_TOKENS = 48
BAND = 6  # Tasks get multiples of this many rows, which tiles of 2 or 3 rows fill exactly.


@kernel(inline=True)
def _depth(step: Any, count: int) -> int:
    parts = -(-step.size // DEPTH) if count >= MANY_TOKENS else 1
    return min(step.size, 64 * -(-step.size // (64 * parts)))


@kernel(inline=True)
def linear_tasks(step: Any, count: int, threads: int) -> int:
    wanted = threads * -(-step.width * _depth(step, count) * step.storage // (TASK_BYTES * threads))
    return min(wanted, -(-step.width // BAND))


@kernel(inline=True)
def _addresses(base: int, stride: int, tokens: Any, start: int, last: int) -> tuple[int, ...]:
    """Returns MAX_TILE_TOKENS addresses, padded with copies of the last."""
    return (
        base + stride * tokens[start],
        base + stride * tokens[min(start + 1, last)],
        base + stride * tokens[min(start + 2, last)],
        base + stride * tokens[min(start + 3, last)],
        base + stride * tokens[min(start + 4, last)],
        base + stride * tokens[last],
    )


@kernel()
def linear(step: Any, tokens: Any, count: int, task: int, tasks: int) -> None:
    """Computes one task's share of the outputs."""
    bands, tiles = -(-step.width // BAND), -(-count // MAX_TILE_TOKENS)
    first, last = BAND * (bands * task // tasks), min(step.width, BAND * (bands * (task + 1) // tasks))
    row_bytes, scales, depth = step.size * step.storage, step.c + 4 * first if step.c else 0, _depth(step, count)
    for done in range(0, step.size, depth):
        weights, columns = step.b + first * row_bytes + done * step.storage, min(depth, step.size - done)
        block = (weights, scales, last - first, columns, row_bytes, min(done, 1))
        for tile in range(tiles):
            start, end = count * tile // tiles, count * (tile + 1) // tiles  # 3 + 4 is faster than 6 + 1.
            outs = _addresses(step.out + 4 * first, step.out_stride, tokens, start, end - 1)
            inputs = _addresses(step.a + 4 * done, step.a_stride, tokens, start, end - 1)
            multiply_tile(step.storage, end - start, outs, inputs, block)
