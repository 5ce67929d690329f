"""Linear layers and embeddings. A weight is read from memory once for each TOKENS_PER_TASK tokens.

Consecutive linear layers with the same input, such as those of queries, keys and values, run as one.
"""

from typing import Any

import numpy as np

from tarry.kernels import formats
from tarry.kernels.channels import multiply_listed, multiply_masked
from tarry.kernels.formats import COLUMNS, INPUT_GROUP, LINE, PANEL, TILE_TOKENS, WEIGHT_GROUP, Storage
from tarry.kernels.instructions import CHUNK, INSTRUCTION_BYTES
from tarry.kernels.jit import kernel
from tarry.kernels.memory import bfloat16_at, floats, instruction_at, int8s, int64s, library_at, run, uint8s

FEW_TOKENS = 24  # Up to here, a product waits for memory.
TOKENS_PER_TASK = 256
TASK_BYTES = 1 << 17  # With few tokens, a task reads about this much.
PREFETCH_BYTES = 4096
IDLE_PREFETCH_BYTES = 1 << 17  # A waiting thread reads up to twice this much of its next weights.

ROW_BLOCK_BYTES = 3072  # A tile's inputs are taken in blocks of this size for each token, which stay in the L1 cache.
ROWS_AT_ONCE = 64  # A block of this many rows stays in the L2 cache.
PACKED_DEPTH = 2048
STREAM_PASSES = 4  # With AVX-512, unpacking a panel this many times in registers is still faster than packing it.
PLAIN_ROWS = 16  # This many int8 rows that are not blocked are dequantized at a time.

INPUTS, OUTS, BUFFER = 0, 8 * CHUNK, 16 * CHUNK  # offsets in a thread's workspace

blocked_rows, place_in_panel = kernel(inline=True)(formats.blocked_rows), kernel(inline=True)(formats.place_in_panel)


def linear_workspace(inputs: int) -> int:
    """The bytes that a thread needs for an int8 layer with this many inputs. Others need less."""
    packed = (2 * INPUT_GROUP + 4) * COLUMNS * PACKED_DEPTH // INPUT_GROUP
    return BUFFER + max(packed, 4 * PLAIN_ROWS * inputs)


@kernel()
def plan_linear(frame: Any, at: int, count: int) -> tuple[int, int, int]:
    """Returns the end of the layers that run together from `at`, their multiply-adds and the number of tasks."""
    first, end, outputs = instruction_at(frame.program + at * INSTRUCTION_BYTES), at, 0
    while end < frame.length:
        step = instruction_at(frame.program + end * INSTRUCTION_BYTES)
        if step.op != first.op or step.a != first.a or step.group != first.group:
            break
        end, outputs = end + 1, outputs + step.width
    tasks = -(-outputs // PANEL)
    if count <= FEW_TOKENS:
        tasks = min(tasks, frame.threads * -(-outputs * first.size * first.storage // (TASK_BYTES * frame.threads)))
    return end, outputs * first.size * count, tasks * -(-count // TOKENS_PER_TASK)


@kernel(inline=True)
def _outputs(frame: Any, at: int, end: int) -> int:
    outputs = 0
    for index in range(at, end):
        outputs += instruction_at(frame.program + index * INSTRUCTION_BYTES).width
    return outputs


@kernel()
def first_weights(frame: Any, at: int, count: int, thread: int) -> tuple[int, int, int]:
    """Where a thread will start to read the layers from `at`: two addresses, and the bytes that follow each."""
    end, _, tasks = plan_linear(frame, at, count)
    row = _outputs(frame, at, end) * (tasks * thread // frame.threads) // tasks
    for index in range(at, end):
        step = instruction_at(frame.program + index * INSTRUCTION_BYTES)
        first, blocked = _nearest_cut(step, row), blocked_rows(step.width, step.size)
        if step.storage == Storage.INT8 and first < blocked:
            high = step.b + first * step.size // 2
            size = (blocked - first) * step.size // 2
            # A routed product reads most high halves, and few low ones.
            return high, high if step.reads else high + blocked * step.size // 2, size
        if first < step.width:
            start, size = step.b + first * step.size * step.storage, (step.width - first) * step.size * step.storage
            return start, start + min(size // 2, IDLE_PREFETCH_BYTES), size // 2
        row -= step.width
    return 0, 0, 0


@kernel()
def linear(frame: Any, at: int, end: int, tokens: Any, count: int, task: int, tasks: int, workspace: int) -> None:
    """Computes one task's share of the outputs, for its share of the tokens."""
    library, parts, outputs = library_at(frame.library), -(-count // TOKENS_PER_TASK), _outputs(frame, at, end)
    shares = tasks // parts
    share, part = task % shares, task // shares
    low, high = outputs * share // shares, outputs * (share + 1) // shares
    start = count * part // parts
    count = count * (part + 1) // parts - start
    for index in range(at, end):
        step = instruction_at(frame.program + index * INSTRUCTION_BYTES)
        first, last = _nearest_cut(step, low), _nearest_cut(step, high)
        low, high = low - step.width, high - step.width
        if first == last:
            continue
        blocked = blocked_rows(step.width, step.size) if step.storage == Storage.INT8 else 0
        if step.reads:
            for panel in range(first, min(last, blocked), PANEL):
                multiply_listed(library, step, panel, blocked, tokens, start, start + count)
            for row in range(max(first, blocked), last):
                read_row(workspace + BUFFER, step, row, step.width, step.size)
                multiply_masked(step, row, workspace + BUFFER, tokens, start, start + count)
            continue
        inputs, stride = (step.d, step.d_stride) if step.d else (step.a, step.a_stride)
        for nth in range(count):
            int64s(workspace + INPUTS)[nth] = inputs + tokens[start + nth] * stride
            int64s(workspace + OUTS)[nth] = step.out + tokens[start + nth] * step.out_stride
        if step.storage != Storage.INT8:
            weights = step.b + first * step.size * step.storage
            _multiply_rows(library, step, weights, first, last, count, workspace)
            continue
        for panel in range(first, min(last, blocked), PANEL):
            _multiply_panel(library, step, panel, blocked, count, workspace)
        for nth in range(count if last > blocked else 0):
            int64s(workspace + INPUTS)[nth] = step.a + tokens[start + nth] * step.a_stride
        for top in range(max(first, blocked), last, PLAIN_ROWS):
            bottom = min(last, top + PLAIN_ROWS)
            for row in range(top, bottom):
                read_row(workspace + BUFFER + 4 * step.size * (row - top), step, row, step.width, step.size)
            _multiply_rows(library, step, workspace + BUFFER, top, bottom, count, workspace)


@kernel(inline=True)
def _nearest_cut(step: Any, row: int) -> int:
    """Tasks divide a layer between its panels, or at its end."""
    unit = PANEL if step.storage == Storage.INT8 else LINE // 4
    return step.width if row >= step.width else min(step.width, max(0, (row + unit // 2) // unit * unit))


@kernel()
def _multiply_rows(library: Any, step: Any, weights: int, first: int, last: int, count: int, workspace: int) -> None:
    """`weights` is the address of the row `first`. Those of int8 have been dequantized."""
    function, storage, input_bytes = library.multiply_float32, 4, 4
    if step.storage == Storage.BFLOAT16:
        function, storage, input_bytes = (
            (library.multiply_bfloat16_inputs, 2, 2) if step.d else (library.multiply_bfloat16, 2, 4)
        )
    size, stride = step.size, step.size * storage
    block = 64 * -(-size // (64 * -(-size * input_bytes // ROW_BLOCK_BYTES)))
    # A single tile runs along whole rows, since a sequential read is fastest.
    tiles = -(-count // TILE_TOKENS)
    rows, depth = (last - first, size) if tiles == 1 else (8, size) if count <= FEW_TOKENS else (ROWS_AT_ONCE, block)
    for top in range(first, last, rows):
        band = weights + (top - first) * stride
        ahead = band + (rows if tiles > 1 else 0 if library.lanes == 16 else 4) * stride + PREFETCH_BYTES
        for done in range(0, size, depth):
            matrix = band + done * storage, stride, min(rows, last - top), min(depth, size - done), block, done
            tokens = count, workspace + INPUTS, done * input_bytes, workspace + OUTS, 4 * top
            run(function, (*matrix, *tokens, ahead + rows * done * storage, -(-LINE // tiles)))


@kernel()
def _multiply_panel(library: Any, step: Any, panel: int, blocked: int, count: int, workspace: int) -> None:
    size, columns = step.size, min(PANEL, blocked - panel)
    high, stride, half = step.b + panel * size // 2, columns // 2, blocked * size // 2
    scales, inputs, outs = step.c + 2 * panel * size // WEIGHT_GROUP, workspace + INPUTS, workspace + OUTS
    passes = -(-count // library.stream_tokens)
    if passes <= (STREAM_PASSES if library.lanes == 16 else 1):
        ahead = high + PREFETCH_BYTES, LINE, high + half + PREFETCH_BYTES, LINE
        for nth in range(passes):
            first, end = count * nth // passes, count * (nth + 1) // passes
            some_tokens = end - first, inputs + 8 * first, 0, outs + 8 * first, 4 * panel
            run(library.stream_int8, (high, high + half, columns, scales, size, *some_tokens, *ahead))
        return
    # With few tokens, small blocks let the reading of one overlap the product of another.
    depth = WEIGHT_GROUP * (1 if count <= FEW_TOKENS else -(-size // (WEIGHT_GROUP * -(-size // PACKED_DEPTH))))
    pace = min(LINE, 2 * LINE // (library.integer_bytes * -(-count // TILE_TOKENS)))
    for done in range(0, size, depth):
        channels = min(depth, size - done)
        start = high + done * stride
        halves = start, start + half, columns, scales + 2 * COLUMNS * done // WEIGHT_GROUP
        for column in range(0, columns, COLUMNS):
            ahead = high + (done + channels) * stride + column * channels // 2
            run(library.pack_int8, (workspace + BUFFER, *halves, size, column, channels, ahead, LINE))
            tokens = count, inputs, done // INPUT_GROUP * library.group_bytes, outs, 4 * (panel + column)
            run(library.multiply_int8, (workspace + BUFFER, channels, done, *tokens, ahead + half, pace))


@kernel()
def read_row(out_address: int, step: Any, row: int, rows: int, size: int) -> None:
    """Writes one row of the step's weights [rows, size] as float32."""
    out, weights, blocked = floats(out_address), step.b + row * size * step.storage, blocked_rows(rows, size)
    groups = -(-size // WEIGHT_GROUP)
    if step.storage == Storage.FLOAT32:
        for i in range(size):
            out[i] = floats(weights)[i]
    elif step.storage == Storage.BFLOAT16:
        for i in range(size):
            out[i] = bfloat16_at(weights, i)
    elif row >= blocked:
        for group in range(groups):
            scale = bfloat16_at(step.c, row * groups + group)
            for i in range(group * WEIGHT_GROUP, min(size, (group + 1) * WEIGHT_GROUP)):
                out[i] = np.float32(int8s(weights)[i]) * scale
    else:
        panel, column = row - row % PANEL, row % COLUMNS
        place, stride = place_in_panel(row), min(PANEL, blocked - panel) // 2
        high, shift = step.b + panel * size // 2 + place % stride, place // stride * 4
        low, scales = high + blocked * size // 2, step.c + 2 * ((row - column) * groups + column)
        for i in range(size):
            halves = np.int64(uint8s(high)[i * stride]) >> shift & 15, np.int64(uint8s(low)[i * stride]) >> shift & 15
            out[i] = np.float32(16 * halves[0] + halves[1] - 128) * bfloat16_at(scales, i // WEIGHT_GROUP * COLUMNS)
