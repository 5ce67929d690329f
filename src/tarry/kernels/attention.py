"""Softmax attention over cached keys and values, with the online softmax of FlashAttention.

Keys are read in spans of SPAN entries. A band is up to ROWS query heads that share a key/value head.
"""

from typing import Any

import numpy as np

from tarry.kernels.instructions import MAX_HEADS, PARTIAL_BYTES
from tarry.kernels.jit import kernel
from tarry.kernels.memory import LINE, floats, int64s, prefetch, stack
from tarry.kernels.pointwise import fast_exp
from tarry.kernels.slots import count_up_to, kv_of
from tarry.kernels.tiles import ROWS, SPAN, add_values, largest, score_keys

TASKS_PER_THREAD = 16  # Prefill makes this many, because its tasks differ in size.
MIN_PART = 48  # A row's keys are split among threads only into parts of at least this many.
SCORES_BYTES, OFFSETS_BYTES, RUNNING_BYTES = 4 * ROWS * SPAN, 16 * SPAN, 8 * MAX_HEADS


@kernel(inline=True)
def _is_prefill(tokens: Any, count: int, row: Any) -> bool:
    """This is a guess, and affects only the speed."""
    return count > 1 and (row[tokens[0]] == row[tokens[1]] or row[tokens[count - 2]] == row[tokens[count - 1]])


@kernel(inline=True)
def _bands(step: Any) -> int:
    return step.kv_width // step.size * -(-step.width // step.kv_width // ROWS)


@kernel()
def plan_attention(step: Any, slots: int, tokens: Any, count: int, row: Any, threads: int) -> tuple[int, int]:
    """Returns an estimate of the work, and the number of tasks."""
    stored = 0
    for nth in range(count):
        if nth == 0 or row[tokens[nth]] != row[tokens[nth - 1]]:
            stored += int64s(kv_of(slots, row[tokens[nth]], step.target).length)[0]
    if _is_prefill(tokens, count, row):
        return step.width * stored, min(count * _bands(step), TASKS_PER_THREAD * threads)
    return step.width * stored, count * max(1, min(threads // count, stored // (count * MIN_PART)))


@kernel(reorder=True)
def _online_softmax(scores: int, seen: int, running: Any, out: Any, size: int) -> None:
    """Turns one head's scores into weights. `running` holds the highest score so far, and the sum of the weights."""
    weights, scale, total = floats(scores), np.float32(1) / np.sqrt(np.float32(size)), np.float32(0)
    for j in range(seen, SPAN):
        weights[j] = -np.inf
    top = max(largest(scores), running[0])
    if top > running[0]:
        rescale = fast_exp((running[0] - top) * scale)
        running[0], running[1] = top, running[1] * rescale
        for i in range(size):
            out[i] *= rescale
    for j in range(SPAN):
        weights[j] = fast_exp((weights[j] - top) * scale)
        total += weights[j]
    running[1] += total


@kernel(inline=True)
def _plan_prefetch(offsets: Any, start: int, end: int, head_offset: int, head_bytes: int, entry_bytes: int) -> None:
    """Each key/value head prefetches one contiguous part of the next span, since sequential reads are fastest."""
    first, last = entry_bytes * start + SPAN * head_offset, entry_bytes * end - head_bytes
    for j in range(SPAN):
        offsets[j] = min(first + j * head_bytes, last) - head_offset


@kernel()
def _accumulate(
    step: Any, kv: Any, first: int, end: int, low: int, high: int, queries: int, out: int, running: int
) -> None:
    """Bands `low` to `high` attend to entries `first` to `end`."""
    size, heads, bands, entry_bytes = step.size, step.width // step.size, _bands(step), 4 * step.kv_width
    scores, offsets, prefetches = stack(SCORES_BYTES), stack(OFFSETS_BYTES), int(high - low == bands)
    for line in range(entry_bytes * first, entry_bytes * min(end, first + SPAN) if prefetches else 0, LINE):
        prefetch(kv.keys + line)
        prefetch(kv.values + line)
    for start in range(first, end, SPAN):
        seen = min(SPAN, end - start)
        for j in range(SPAN):
            int64s(offsets)[j] = entry_bytes * min(start + j, end - 1)
        for band in range(low, high):
            head, band_heads = heads * band // bands, heads * (band + 1) // bands - heads * band // bands
            query_offset, kv_offset = 4 * head * size, 4 * size * (head // (step.width // step.kv_width))
            if prefetches:
                _plan_prefetch(int64s(offsets + 8 * SPAN), start + SPAN, end, kv_offset, 4 * size, entry_bytes)
            score_keys(
                band_heads, prefetches, (scores, queries + query_offset, kv.keys + kv_offset, offsets, seen, size)
            )
            for h in range(band_heads):
                head_running, head_out = floats(running + 8 * (head + h)), floats(out + query_offset + 4 * h * size)
                _online_softmax(scores + 4 * SPAN * h, seen, head_running, head_out, size)
            add_values(band_heads, prefetches, (out + query_offset, scores, kv.values + kv_offset, offsets, seen, size))


@kernel()
def attend(
    step: Any, slots: int, tokens: Any, count: int, row: Any, position: Any, task: int, tasks: int, partials: int
) -> None:
    """Runs one task. In prefill a task keeps to one band, so its keys stay cached. In decoding it takes all bands.

    If there are more threads than tokens, a long row is read in parts, which go to `partials` for `join_parts`.
    """
    size, heads, bands = step.size, step.width // step.size, _bands(step)
    prefill, local_running = _is_prefill(tokens, count, row), stack(RUNNING_BYTES)
    parts = 1 if prefill else max(1, tasks // count)
    units = count * (bands if prefill else parts)
    for unit in range(units * task // tasks, units * (task + 1) // tasks):
        token, piece = tokens[unit % count], unit // count
        low, high, part = (piece, piece + 1, 0) if prefill else (0, bands, piece)
        out = partials + PARTIAL_BYTES * step.width * unit if parts > 1 else step.out + token * step.out_stride
        running = out + 4 * step.width if parts > 1 else local_running
        for head in range(heads * low // bands, heads * high // bands):
            floats(running)[2 * head], floats(running)[2 * head + 1] = -np.inf, 0
            for i in range(size):
                floats(out + 4 * head * size)[i] = 0

        seen = 0
        for listed in range(int(step.number)):
            kv = kv_of(slots, row[token], int(floats(step.c)[listed]))
            first = count_up_to(kv, position[token] - step.window) if step.window else 0
            visible = count_up_to(kv, position[token]) - first
            start, end = first + visible * part // parts, first + visible * (part + 1) // parts
            _accumulate(step, kv, start, end, low, high, step.a + token * step.a_stride, out, running)
            seen += visible

        if piece == 0:
            floats(step.b + token * step.b_stride)[0] = seen
        for head in range(heads * low // bands, heads * high // bands if parts == 1 and seen else 0):
            scale = np.float32(1) / floats(running)[2 * head + 1]
            for i in range(size):
                floats(out + 4 * head * size)[i] *= scale


@kernel()
def join_parts(step: Any, tokens: Any, count: int, row: Any, tasks: int, partials: int) -> None:
    if tasks <= count or _is_prefill(tokens, count, row):
        return
    size, stride = step.size, PARTIAL_BYTES * step.width
    for nth in range(count):
        for head in range(step.width // size):
            out = floats(step.out + tokens[nth] * step.out_stride + 4 * head * size)
            running, top, total = partials + 4 * step.width + 8 * head, np.float32(-3e38), np.float32(1e-30)
            for unit in range(nth, tasks, count):
                top = max(top, floats(running + stride * unit)[0])
            for i in range(size):
                out[i] = 0
            for unit in range(nth, tasks, count):
                statistics, part = floats(running + stride * unit), floats(partials + stride * unit + 4 * head * size)
                rescale = fast_exp((statistics[0] - top) / np.sqrt(np.float32(size)))
                total += rescale * statistics[1]
                for i in range(size):
                    out[i] += rescale * part[i]
            for i in range(size):
                out[i] /= total
