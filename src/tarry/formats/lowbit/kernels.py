"""The kernels of low-bit weights.

An instruction has the blocks in b, the constants of `Inputs` in c, the prepared inputs in d, and any residual in e.
Its matrix is `rows` by `size`, and keeps `target` of its inputs.
"""

from typing import Any

import numpy as np

from tarry.formats.lowbit import layout, loops
from tarry.formats.lowbit.layout import BLOCK, CHUNK, REFINED_GAP, RESIDUAL_BITS, STEP_BYTES
from tarry.formats.lowbit.loops import VECTORS
from tarry.kernels.instructions import FREE_WORKSPACE, INPUTS, OUTS
from tarry.kernels.jit import exported, kernel
from tarry.kernels.layout import LINE
from tarry.kernels.memory import (
    bfloat16_at,
    float_from_bits,
    floats,
    in_float_order,
    instruction_at,
    int32s,
    int64s,
    prefetch,
    run,
    uint8s,
)
from tarry.kernels.simd.library import Loops

LOOPS = Loops(__name__, loops.hadamard, loops.hartley, loops.round_inputs, loops.multiply_block, loops.dot_residual)
loops_at = LOOPS.table_at

f32, i32 = np.float32, np.int32
# The distance of prefetches, without and with a dot product of bytes. Twice the first is a tenth slower on Zen 3, and
# half the second is a tenth slower for five tokens on Zen 5.
NEAR, FAR = 2048, 8192
ROWS_AHEAD = 4  # The rows of a residual are scattered, so they are prefetched.
SUMS, LAST_BLOCK = FREE_WORKSPACE, FREE_WORKSPACE + layout.TILE_BYTES

padded, odd_factor = kernel(inline=True)(layout.padded), kernel(inline=True)(layout.odd_factor)
tile_tokens = kernel(inline=True)(loops.tile_tokens)


@kernel()
def _rotate(step: Any, x: int) -> int:
    """Takes the padded inputs at x, with as much room after them. Returns the address of the result."""
    size = padded(step.size)
    runs = odd_factor(size)
    run(loops_at(step.loops).hadamard, (x, size, size // runs))
    if runs == 1:
        return x
    run(loops_at(step.loops).hartley, (x + 4 * size, x, step.c + 4 * size, runs, size // runs))
    return x + 4 * size


@kernel(inline=True)
def _kept_inputs(step: Any) -> Any:
    size = padded(step.size)
    return int32s(step.c + 4 * (size + odd_factor(size)))


@kernel(inline=True)
def _bits(step: Any, block: int) -> int:
    starts = int64s(step.starts)
    return (starts[block + 1] - starts[block] - 2 * BLOCK * (1 + step.target)) // (padded(step.size) * BLOCK // 8)


@exported
def prepare_inputs(address: int, token: int, token_id: int, workspace: int) -> None:
    step = instruction_at(address)
    x, out, size = floats(step.a + token * step.a_stride), step.out + token * step.out_stride, padded(step.size)
    scaled, scales, kept = floats(workspace + FREE_WORKSPACE), floats(step.c), _kept_inputs(step)
    for i in range(step.size):
        scaled[i] = x[i] * scales[i]
    for i in range(step.size, size):
        scaled[i] = 0
    run(loops_at(step.loops).round_inputs, (out, _rotate(step, workspace + FREE_WORKSPACE), size))
    for nth in range(step.target):
        floats(out + size + 8)[nth] = x[kept[nth]]


@exported
def multiply(address: int, tokens: int, count: int, first: int, last: int, workspace: int) -> None:
    step = instruction_at(address)
    table, starts, outs = loops_at(step.loops), int64s(step.starts), int64s(workspace + OUTS)
    tiles, has_dot = -(-count // tile_tokens(table)), table.integer_bytes == 1
    distance, has_sweeps = FAR if has_dot else NEAR, tiles > 1 or (has_dot and table.lanes * VECTORS < BLOCK)
    for top in range(first, last, BLOCK):
        number, is_whole = top // BLOCK, top + BLOCK <= last
        weights, size = step.b + starts[number], starts[number + 1] - starts[number]
        block = weights, _bits(step, number), padded(step.size), step.target
        # If a block is read in several sweeps, they share out the prefetching of the next.
        ahead, pace = weights + distance + (size if has_sweeps else 0), -(-LINE // tiles)
        for tile in range(tiles):
            start, end = count * tile // tiles, count * (tile + 1) // tiles
            targets, offset = workspace + OUTS + 8 * start, 4 * top
            if not is_whole:  # The loop writes a whole block, which these outputs have no room for.
                targets, offset = workspace + LAST_BLOCK, 0
                for nth in range(end - start):
                    int64s(targets)[nth] = targets + 4 * BLOCK * (1 + nth)
            tile_of_tokens = end - start, workspace + INPUTS + 8 * start, 0, targets, offset
            run(table.multiply_block, (*block, *tile_of_tokens, workspace + SUMS, ahead + size * tile // tiles, pace))
            for nth in range(0 if is_whole else end - start):
                for row in range(top, last):
                    floats(outs[start + nth])[row] = floats(int64s(workspace + LAST_BLOCK)[nth])[row - top]


@exported
def refine(address: int, token: int, token_id: int, workspace: int) -> None:
    """Adds the residual's product to the logits that are near the highest."""
    step = instruction_at(address)
    logits, x, half = step.out + token * step.out_stride, step.d + token * step.d_stride, padded(step.size) // 2
    floor, rows, count = _highest(logits, step.rows) - f32(REFINED_GAP), int32s(workspace + FREE_WORKSPACE), 0
    for row in range(step.rows):
        rows[count] = row
        count += floats(logits)[row] > floor
    for nth in range(-ROWS_AHEAD, count):
        for offset in range(0, half if nth + ROWS_AHEAD < count else 0, LINE):
            prefetch(step.e + rows[nth + ROWS_AHEAD] * half + offset)
        if nth >= 0:
            row = rows[nth]
            run(loops_at(step.loops).dot_residual, (workspace, step.e + row * half, x, half))
            doubled = 2 * int32s(workspace)[0] - (2**RESIDUAL_BITS - 1) * int32s(x + 2 * half)[1]
            scale = floats(x + 2 * half)[0] * f32(0.5) * bfloat16_at(step.e + step.rows * half, row)
            floats(logits)[row] += min(f32(1), floats(logits)[row] - floor) * f32(doubled) * scale


@kernel()
def _highest(address: int, size: int) -> Any:
    peak = i32(-(2**31))
    for i in range(size):
        peak = max(peak, in_float_order(int32s(address)[i]))
    return float_from_bits(in_float_order(peak))


@exported
def look_up(address: int, token: int, token_id: int, workspace: int) -> None:
    step = instruction_at(address)
    size, column, bits = padded(step.size), token_id % BLOCK, _bits(step, token_id // BLOCK)
    block, row = step.b + int64s(step.starts)[token_id // BLOCK], floats(workspace + FREE_WORKSPACE)
    scale, middle = bfloat16_at(block, column), f32(((1 << bits) - 1) / 2)
    for chunk in range(size // CHUNK):
        lines = uint8s(block + 2 * BLOCK * (1 + step.target) + chunk * bits * STEP_BYTES + 4 * column)
        for channel in range(4):
            fields = np.int64(0)
            for line in range(bits):
                fields |= np.int64(lines[line * STEP_BYTES + channel]) << 8 * line
            for i in range(chunk * CHUNK + channel, (chunk + 1) * CHUNK, 4):
                row[i], fields = (f32(fields & (1 << bits) - 1) - middle) * scale, fields >> bits
    if step.e:
        half, middle = size // 2, f32((2**RESIDUAL_BITS - 1) / 2)
        nibbles, scale = uint8s(step.e + token_id * half), bfloat16_at(step.e + step.rows * half, token_id)
        for i in range(half):
            row[i] += (f32(nibbles[i] & 15) - middle) * scale
            row[half + i] += (f32(nibbles[i] >> 4) - middle) * scale
    row, out = floats(_rotate(step, workspace + FREE_WORKSPACE)), floats(step.out + token * step.out_stride)
    norm = f32(1 / np.sqrt(size))
    for i in range(step.size):
        out[i] = row[i] * norm * floats(step.c)[i]
    for nth in range(step.target):
        out[_kept_inputs(step)[nth]] = bfloat16_at(block, BLOCK * (1 + nth) + column)
