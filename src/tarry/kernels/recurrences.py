"""The recurrent forms of stick-breaking attention, PaTH and Gated DeltaNet. Each call is one head of one token.

Under routing, a token may write to the state and yet have no query. A flag among its inputs in b says whether it has.
"""

from typing import Any

import numpy as np

from tarry.kernels.formulas import STICK_SPENT
from tarry.kernels.jit import kernel
from tarry.kernels.memory import floats
from tarry.kernels.pointwise import ONE, ZERO, fast_exp
from tarry.kernels.slots import count_up_to


@kernel(reorder=True)
def _dot(a_address: int, b_address: int, size: int) -> Any:
    a, b, total = floats(a_address), floats(b_address), ZERO
    for i in range(size):
        total += a[i] * b[i]
    return total


@kernel(inline=True)
def _update(out_address: int, keep: Any, scale: Any, a_address: int, size: int) -> None:
    """out = keep * out + scale * a."""
    out, a = floats(out_address), floats(a_address)
    for i in range(size):
        out[i] = keep * out[i] + scale * a[i]


@kernel(inline=True)
def _clear(address: int, size: int) -> None:
    for i in range(size):
        floats(address)[i] = 0


@kernel()
def break_sticks(step: Any, kv: Any, token: int, position: int, head: int) -> None:
    """a holds the queries. b receives each head's remainder, and then the number of keys before the token."""
    size, heads = step.size, step.width // step.size
    query, out = step.a + token * step.a_stride + 4 * head * size, step.out + token * step.out_stride + 4 * head * size
    kv_offset, before = kv.head_stride * (head // (step.width // step.kv_width)), count_up_to(kv, position - 1)
    scale, remainder, nth = ONE / np.sqrt(np.float32(size)), ONE, before - 1
    _clear(out, size)
    while nth >= 0 and remainder > np.exp(-STICK_SPENT):
        offset = kv.entry_stride * nth + kv_offset
        odds = fast_exp(scale * _dot(query, kv.keys + offset, size))
        _update(out, ONE, remainder * (odds / (ONE + odds)), kv.values + offset, size)
        remainder, nth = remainder / (ONE + odds), nth - 1
    extras = floats(step.b + token * step.b_stride)
    extras[head], extras[heads] = remainder, before


@kernel()
def attend_along_path(step: Any, kv: Any, token: int, position: int, kv_head: int) -> None:
    """a holds the queries. b holds w, β, room for the number of keys, and the flag. `kv` has the token's key."""
    size, kv_heads, group = step.size, step.kv_width // step.size, step.width // step.kv_width
    seen = count_up_to(kv, position)
    inputs, kv_offset = step.b + token * step.b_stride, 4 * size * kv_head
    beta, scale = floats(inputs)[step.kv_width + kv_head], ONE / np.sqrt(np.float32(size))
    for nth in range(seen - 1):
        key = kv.keys + 4 * step.kv_width * nth + kv_offset
        _update(key, ONE, -beta * _dot(key, inputs + kv_offset, size), inputs + kv_offset, size)
    floats(inputs)[step.kv_width + kv_heads] = seen
    for head in range(kv_head * group, (kv_head + 1) * group if floats(inputs)[step.kv_width + kv_heads + 1] else 0):
        query, out = (
            step.a + token * step.a_stride + 4 * head * size,
            step.out + token * step.out_stride + 4 * head * size,
        )
        top, total = np.float32(-np.inf), ZERO
        _clear(out, size)
        for nth in range(seen):
            offset = 4 * step.kv_width * nth + kv_offset
            logit = scale * _dot(query, kv.keys + offset, size)
            lower = fast_exp(-abs(logit - top))
            keep, weight = (lower, ONE) if logit > top else (ONE, lower)
            _update(out, keep, weight, kv.values + offset, size)
            top, total = max(top, logit), keep * total + weight
        _update(out, ONE / total, ZERO, out, size)


@kernel()
def delta_rule(step: Any, states: int, token: int, head: int) -> None:
    """a holds the queries. b holds k, v, β, g, the flag, and room for every head's correction e."""
    size, heads, kv_width = step.size, step.width // step.size, step.kv_width
    inputs, out = step.b + token * step.b_stride, step.out + token * step.out_stride + 4 * head * size
    key = inputs + 4 * size * (head // (step.width // kv_width))
    gates, state = floats(inputs + 8 * kv_width), states + 4 * size * size * head
    beta, decay, has_query = gates[head], np.exp(gates[heads + head]), gates[2 * heads]
    correction = inputs + 4 * (2 * kv_width + 2 * heads + 1 + head * size)
    query = floats(step.a + token * step.a_stride + 4 * head * size)
    _clear(correction, size)
    _clear(out, size)
    for i in range(size):
        _update(correction, ONE, floats(key)[i], state + 4 * size * i, size)
    _update(correction, -beta * decay, beta, key + 4 * kv_width, size)
    for i in range(size):
        _update(state + 4 * size * i, decay, floats(key)[i], correction, size)
        if has_query:
            _update(out, ONE, query[i], state + 4 * size * i, size)
