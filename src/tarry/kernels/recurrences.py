"""The step forms of the mixers that go through their tokens in order. A task takes some heads, of all tokens.

Where only some of the tokens that write also ask, the last of a token's inputs in b tells whether it does.
"""

from typing import Any

import numpy as np

from tarry.kernels.attention import count_up_to
from tarry.kernels.formulas import STICK_SPENT
from tarry.kernels.jit import kernel
from tarry.kernels.memory import floats, int32s
from tarry.kernels.pointwise import ONE, ZERO, fast_exp


@kernel(reorder=True)
def _dot(a_address: int, b_address: int, size: int) -> Any:
    a, b, total = floats(a_address), floats(b_address), ZERO
    for i in range(size):
        total += a[i] * b[i]
    return total


@kernel(inline=True)
def _update(out_address: int, keep: Any, scale: Any, a_address: int, size: int) -> None:
    out, a = floats(out_address), floats(a_address)
    for i in range(size):
        out[i] = keep * out[i] + scale * a[i]


@kernel(inline=True)
def _clear(address: int, size: int) -> None:
    for i in range(size):
        floats(address)[i] = 0


@kernel()
def break_sticks(step: Any, slot: Any, token: int, row: int, position: int, head: int) -> None:
    """Queries a. b receives each head's remainder, and then the number of entries before the token."""
    size, heads, entries = step.size, step.width // step.size, int32s(slot.entries + 4 * row * slot.columns)
    query, out = step.a + token * step.a_stride + 4 * head * size, step.out + token * step.out_stride + 4 * head * size
    shared, before = 4 * size * (head // (step.width // slot.width)), count_up_to(slot, row, position - 1)
    scale, left, nth = ONE / np.sqrt(np.float32(size)), ONE, before - 1
    _clear(out, size)
    while nth >= 0 and left > np.exp(-STICK_SPENT):
        at = 4 * slot.width * entries[nth] + shared
        odds = fast_exp(scale * _dot(query, slot.keys + at, size))
        _update(out, ONE, left * (odds / (ONE + odds)), slot.values + at, size)
        left, nth = left / (ONE + odds), nth - 1
    extras = floats(step.b + token * step.b_stride)
    extras[head], extras[heads] = left, before


@kernel()
def attend_along_path(step: Any, slot: Any, token: int, row: int, position: int, kv_head: int) -> None:
    """Queries a. b holds w and then b; it receives the number of entries seen. The token's own key is in the slot."""
    size, kv_heads, group = step.size, slot.width // step.size, step.width // slot.width
    entries, seen = int32s(slot.entries + 4 * row * slot.columns), count_up_to(slot, row, position)
    inputs, shared = step.b + token * step.b_stride, 4 * size * kv_head
    strength, scale = floats(inputs)[slot.width + kv_head], ONE / np.sqrt(np.float32(size))
    for nth in range(seen - 1):
        key = slot.keys + 4 * slot.width * entries[nth] + shared
        _update(key, ONE, -strength * _dot(key, inputs + shared, size), inputs + shared, size)
    floats(inputs)[slot.width + kv_heads] = seen
    for head in range(kv_head * group, (kv_head + 1) * group if floats(inputs)[slot.width + kv_heads + 1] else 0):
        query, out = (
            step.a + token * step.a_stride + 4 * head * size,
            step.out + token * step.out_stride + 4 * head * size,
        )
        top, total = np.float32(-np.inf), ZERO
        _clear(out, size)
        for nth in range(seen):
            at = 4 * slot.width * entries[nth] + shared
            logit = scale * _dot(query, slot.keys + at, size)
            lower = fast_exp(-abs(logit - top))
            keep, weight = (lower, ONE) if logit > top else (ONE, lower)
            _update(out, keep, weight, slot.values + at, size)
            top, total = max(top, logit), keep * total + weight
        _update(out, ONE / total, ZERO, out, size)


@kernel()
def correct_state(step: Any, slot: Any, token: int, row: int, head: int) -> None:
    """Queries a. b holds k and v, each `number` wide, then b and exp(g); it ends in room for every head's e."""
    size, heads, shared_width = step.size, step.width // step.size, int(step.number)
    inputs, out = step.b + token * step.b_stride, step.out + token * step.out_stride + 4 * head * size
    key = inputs + 4 * size * (head // (step.width // shared_width))
    gates, state = floats(inputs + 8 * shared_width), slot.values + 4 * size * size * (row * heads + head)
    strength, decay, asks = gates[head], gates[heads + head], gates[2 * heads]
    correction = inputs + 4 * (2 * shared_width + 2 * heads + 1 + head * size)
    query = floats(step.a + token * step.a_stride + 4 * head * size)
    _clear(correction, size)
    _clear(out, size)
    for i in range(size):
        _update(correction, ONE, floats(key)[i], state + 4 * size * i, size)
    _update(correction, -strength * decay, strength, key + 4 * shared_width, size)
    for i in range(size):
        _update(state + 4 * size * i, decay, floats(key)[i], correction, size)
        if asks:
            _update(out, ONE, query[i], state + 4 * size * i, size)
