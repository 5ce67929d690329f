"""Writing to a key/value slot, and softmax attention over it."""

from typing import Any

import numpy as np

from tarry.kernels.instructions import MOST_HEADS, SLOT_BYTES, SPARE_BYTES
from tarry.kernels.jit import kernel
from tarry.kernels.memory import LINE, floats, int32s, int64s, prefetch, slot_at, stack
from tarry.kernels.pointwise import fast_exp
from tarry.kernels.tiles import ROWS, SPAN, add_values, largest, score_keys

TASKS_PER_THREAD = 16  # in prefill, where tasks differ in size
LEAST_PART = 48  # entries
SCORES_BYTES, OFFSETS_BYTES, RUNNING_BYTES = 4 * ROWS * SPAN, 16 * SPAN, 8 * MOST_HEADS


@kernel()
def write_kv(step: Any, slot: Any, tokens: Any, count: int, row: Any, position: Any) -> bool:
    """Returns False, and writes nothing, if the slot lacks room."""
    lengths, in_row = int64s(slot.lengths), 0
    for nth in range(count):
        in_row = in_row + 1 if nth and row[tokens[nth]] == row[tokens[nth - 1]] else 1
        if lengths[row[tokens[nth]]] + in_row > slot.columns or slot.stored + count > slot.capacity:
            return False
    width = slot.width
    for nth in range(count):
        token, entry = tokens[nth], slot.stored
        keys, values = floats(slot.keys + 4 * entry * width), floats(slot.values + 4 * entry * width)
        new_keys, new_values = floats(step.a + token * step.a_stride), floats(step.b + token * step.b_stride)
        for i in range(width):
            keys[i] = new_keys[i]
            values[i] = new_values[i]
        int32s(slot.positions)[entry] = position[token]
        int32s(slot.entries)[row[token] * slot.columns + lengths[row[token]]] = entry
        lengths[row[token]] += 1
        slot.stored += 1
    return True


@kernel()
def count_up_to(slot: Any, row: int, position: int) -> int:
    """How many of a row's entries are at or before `position`."""
    entries, positions = int32s(slot.entries + 4 * row * slot.columns), int32s(slot.positions)
    low, high = 0, int64s(slot.lengths)[row]
    if high and positions[entries[high - 1]] <= position:  # as in every decoding step
        return high
    while low < high:
        middle = (low + high) // 2
        if positions[entries[middle]] <= position:
            low = middle + 1
        else:
            high = middle
    return low


@kernel(inline=True)
def _is_prefill(tokens: Any, count: int, row: Any) -> bool:
    """A guess, which decides only the speed."""
    return count > 1 and (row[tokens[0]] == row[tokens[1]] or row[tokens[count - 2]] == row[tokens[count - 1]])


@kernel(inline=True)
def _bands(step: Any, slot: Any) -> int:
    """A band is up to ROWS query heads that share a key/value head."""
    return slot.width // step.size * -(-step.width // slot.width // ROWS)


@kernel()
def attention_tasks(step: Any, slot: Any, tokens: Any, count: int, row: Any, threads: int) -> int:
    if _is_prefill(tokens, count, row):
        return min(count * _bands(step, slot), TASKS_PER_THREAD * threads)
    return count * max(1, min(threads // count, slot.stored // (count * LEAST_PART)))


@kernel(reorder=True)
def _weigh_scores(scores: int, seen: int, running: Any, out: Any, size: int) -> None:
    """Turn one head's scores into weights, against the highest so far. `running` is that, and the weights' sum."""
    own, scale, total = floats(scores), np.float32(1) / np.sqrt(np.float32(size)), np.float32(0)
    for j in range(seen, SPAN):
        own[j] = -np.inf
    top = max(largest(scores), running[0])
    if top > running[0]:
        fading = fast_exp((running[0] - top) * scale)
        running[0], running[1] = top, running[1] * fading
        for i in range(size):
            out[i] *= fading
    for j in range(SPAN):
        own[j] = fast_exp((own[j] - top) * scale)
        total += own[j]
    running[1] += total


@kernel(inline=True)
def _plan_prefetch(
    offsets: Any, entries: Any, start: int, count: int, shared: int, head_bytes: int, entry_bytes: int
) -> None:
    """Each key/value head fetches a stretch of the next span's whole entries: memory is fastest in its own order."""
    nth, within = divmod(SPAN * shared, entry_bytes)
    for j in range(SPAN):
        offsets[j] = entry_bytes * entries[min(start + nth, count - 1)] + within - shared
        nth, within = (nth + 1, 0) if within + head_bytes == entry_bytes else (nth, within + head_bytes)


@kernel()
def _absorb(
    step: Any, slot: Any, entries: Any, count: int, low: int, high: int, queries: int, out: int, running: int
) -> None:
    """Let bands `low` to `high` read `count` entries, a span at a time."""
    size, heads, bands = step.size, step.width // step.size, _bands(step, slot)
    scores, offsets, streams = stack(SCORES_BYTES), stack(OFFSETS_BYTES), int(high - low == bands)
    for nth in range(min(count, SPAN) if streams else 0):
        for line in range(0, 4 * slot.width, LINE):
            prefetch(slot.keys + 4 * slot.width * entries[nth] + line)
            prefetch(slot.values + 4 * slot.width * entries[nth] + line)
    for start in range(0, count, SPAN):
        seen = min(SPAN, count - start)
        for j in range(SPAN):
            int64s(offsets)[j] = 4 * slot.width * entries[min(start + j, count - 1)]
        for band in range(low, high):
            head, together = heads * band // bands, heads * (band + 1) // bands - heads * band // bands
            at, shared = 4 * head * size, 4 * size * (head // (step.width // slot.width))
            if streams:
                _plan_prefetch(
                    int64s(offsets + 8 * SPAN), entries, start + SPAN, count, shared, 4 * size, 4 * slot.width
                )
            score_keys(together, streams, (scores, queries + at, slot.keys + shared, offsets, seen, size))
            for h in range(together):
                own_running, own_out = floats(running + 8 * (head + h)), floats(out + at + 4 * h * size)
                _weigh_scores(scores + 4 * SPAN * h, seen, own_running, own_out, size)
            add_values(together, streams, (out + at, scores, slot.values + shared, offsets, seen, size))


@kernel()
def attend(
    step: Any, slots: int, tokens: Any, count: int, row: Any, position: Any, task: int, tasks: int, spare: int
) -> None:
    """One task. In prefill it keeps to one band, whose keys stay at hand. In decoding it streams whole entries.

    With threads to spare, a long row is read in parts. They go to `spare`, for `join_parts`.
    """
    slot = slot_at(slots + SLOT_BYTES * step.target)
    size, heads, bands = step.size, step.width // step.size, _bands(step, slot)
    prefill, own_running = _is_prefill(tokens, count, row), stack(RUNNING_BYTES)
    parts = 1 if prefill else max(1, tasks // count)
    units = count * (bands if prefill else parts)
    for unit in range(units * task // tasks, units * (task + 1) // tasks):
        token, piece = tokens[unit % count], unit // count
        low, high, part = (piece, piece + 1, 0) if prefill else (0, bands, piece)
        out = spare + SPARE_BYTES * step.width * unit if parts > 1 else step.out + token * step.out_stride
        running = out + 4 * step.width if parts > 1 else own_running
        for head in range(heads * low // bands, heads * high // bands):
            floats(running)[2 * head], floats(running)[2 * head + 1] = -np.inf, 0
            for i in range(size):
                floats(out + 4 * head * size)[i] = 0

        seen = 0
        for listed in range(int(step.number)):
            own = slot_at(slots + SLOT_BYTES * int(floats(step.c)[listed]))
            first = count_up_to(own, row[token], position[token] - step.window) if step.window else 0
            visible = count_up_to(own, row[token], position[token]) - first
            start, end = first + visible * part // parts, first + visible * (part + 1) // parts
            entries = int32s(own.entries + 4 * (row[token] * own.columns + start))
            _absorb(step, own, entries, end - start, low, high, step.a + token * step.a_stride, out, running)
            seen += visible

        if piece == 0:
            floats(step.b + token * step.b_stride)[0] = seen
        for head in range(heads * low // bands, heads * high // bands if parts == 1 and seen else 0):
            share = np.float32(1) / floats(running)[2 * head + 1]
            for i in range(size):
                floats(out + 4 * head * size)[i] *= share


@kernel()
def join_parts(step: Any, tokens: Any, count: int, row: Any, tasks: int, spare: int) -> None:
    if tasks <= count or _is_prefill(tokens, count, row):
        return
    size, stride = step.size, SPARE_BYTES * step.width
    for nth in range(count):
        for head in range(step.width // size):
            out = floats(step.out + tokens[nth] * step.out_stride + 4 * head * size)
            running, top, total = spare + 4 * step.width + 8 * head, np.float32(-3e38), np.float32(1e-30)
            for unit in range(nth, tasks, count):
                top = max(top, floats(running + stride * unit)[0])
            for i in range(size):
                out[i] = 0
            for unit in range(nth, tasks, count):
                own, part = floats(running + stride * unit), floats(spare + stride * unit + 4 * head * size)
                fading = fast_exp((own[0] - top) / np.sqrt(np.float32(size)))
                total += fading * own[1]
                for i in range(size):
                    out[i] += fading * part[i]
            for i in range(size):
                out[i] /= total
