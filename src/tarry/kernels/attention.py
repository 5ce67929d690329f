"""Writing to a key/value slot, and softmax attention over it."""

from typing import Any

import numpy as np
from numba import prange

from tarry.kernels.jit import kernel
from tarry.kernels.linear import WORTH_THREADS
from tarry.kernels.memory import floats, int32s, int64s
from tarry.kernels.pointwise import fast_exp
from tarry.kernels.tiles import dot_tile

_dot = dot_tile(1, 1, unroll=2)


@kernel()
def remember(step: Any, slot: Any, tokens: Any, row: Any, position: Any) -> None:
    lengths = int64s(slot.lengths)
    for token in tokens:
        entry = slot.stored
        keys, values = (floats(slot.keys + 4 * entry * slot.width), floats(slot.values + 4 * entry * slot.width))
        new_keys, new_values = floats(step.a + token * step.a_stride), floats(step.b + token * step.b_stride)
        for i in range(slot.width):
            keys[i] = new_keys[i]
            values[i] = new_values[i]
        int32s(slot.positions)[entry] = position[token]
        int32s(slot.entries)[row[token] * slot.columns + lengths[row[token]]] = entry
        lengths[row[token]] += 1
        slot.stored += 1


@kernel()
def _count_up_to(slot: Any, row: int, position: int) -> int:
    """How many of a row's entries are at or before `position`."""
    entries, positions = int32s(slot.entries + 4 * row * slot.columns), int32s(slot.positions)
    low, high = 0, int64s(slot.lengths)[row]
    while low < high:
        middle = (low + high) // 2
        if positions[entries[middle]] <= position:
            low = middle + 1
        else:
            high = middle
    return low


@kernel()
def _exponentiate(scores: Any, count: int) -> None:
    top = scores[0]
    for j in range(count):
        top = max(top, scores[j])
    for j in range(count):
        scores[j] = fast_exp(scores[j] - top)


@kernel(reorder=True)
def _heads(step: Any, slot: Any, tokens: Any, row: Any, position: Any, first: int, last: int) -> None:
    """Tasks `first` to `last`, of which there is one for each token and query head."""
    size = step.size
    heads, scale = step.width // size, np.float32(size**-0.5)
    scores = np.empty(slot.columns, np.float32)
    for task in range(first, last):
        token, head = tokens[task // heads], task % heads
        start = _count_up_to(slot, row[token], position[token] - step.window) if step.window else 0
        count = _count_up_to(slot, row[token], position[token]) - start
        entries = int32s(slot.entries + 4 * (row[token] * slot.columns + start))
        kv_offset = 4 * size * (head // (step.width // slot.width))
        query = step.a + token * step.a_stride + 4 * head * size
        for j in range(count):
            scores[j] = _dot(slot.keys + 4 * entries[j] * slot.width + kv_offset, size, (query,))[0] * scale
        _exponentiate(scores, count)

        out, total = floats(step.out + token * step.out_stride + 4 * head * size), np.float32(0)
        for i in range(size):
            out[i] = 0
        for j in range(count):
            value, weight = floats(slot.values + 4 * entries[j] * slot.width + kv_offset), scores[j]
            total += weight
            for i in range(size):
                out[i] += weight * value[i]
        for i in range(size):
            out[i] /= total
        if head == 0:
            floats(step.b + token * step.b_stride)[0] = count


@kernel(parallel=True)
def _shared_out(program: Any, at: int, slots: Any, tokens: Any, row: Any, position: Any, threads: int) -> None:
    tasks = len(tokens) * (program[at].width // program[at].size)
    for thread in prange(threads):
        first, last = tasks * np.int64(thread) // threads, tasks * (np.int64(thread) + 1) // threads
        _heads(program[at], slots[program[at].target], tokens, row, position, first, last)


@kernel()
def attend(program: Any, at: int, slots: Any, tokens: Any, row: Any, position: Any, threads: int) -> None:
    step = program[at]
    slot = slots[step.target]
    if threads > 1 and 2 * step.width * slot.stored >= WORTH_THREADS:
        _shared_out(program, at, slots, tokens, row, position, threads)
    else:
        _heads(step, slot, tokens, row, position, 0, len(tokens) * (step.width // step.size))
