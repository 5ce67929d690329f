"""The recurrence of Gated DeltaNet, for one head.

A state's columns do not affect each other. So a slab of them stays in the L1 cache while a row's whole chunk of tokens
passes through it, and a token's result has the same bits in any chunk.

A token's inputs are k, v, β and g for all heads, which is also its entry in the log. A flag that it has a query
follows them.
"""

from typing import Any

import numpy as np

from tarry.kernels.instructions import FREE_WORKSPACE
from tarry.kernels.jit import exported, kernel
from tarry.kernels.memory import floats, frame_at, instruction_at, int64s, run
from tarry.kernels.simd.builder import FLOAT, Builder, Value, Variable, vector
from tarry.kernels.simd.library import Loops
from tarry.kernels.slots import state_of

VECTORS = 4  # A slab has this many vectors of columns, whose sums hide the latency of a multiply-add.
MOST_COLUMNS = 16 * VECTORS


def workspace_bytes(size: int) -> int:
    return 4 * MOST_COLUMNS * (size + 2)


def advance_slab(b: Builder, slab: Value, size: Value, key: Value, query: Value) -> None:
    """After the slab's rows come the values, which the output replaces, and then β and the decay."""
    columns = VECTORS * b.isa.lanes
    row, values = vector(FLOAT, columns), slab + 4 * columns * size
    beta, decay = (b.load(FLOAT, values, 4 * (columns + nth)).broadcast(columns) for nth in (0, 1))
    recalled, output = Variable(b.constant(row, 0)), Variable(b.constant(row, 0))
    with b.loop(0, 4 * size, 4) as at:
        state = b.load(row, slab, columns * at)
        recalled.set(b.multiply_add(state, b.load(FLOAT, key, at).broadcast(columns), recalled.get()))
    correction = beta * (b.load(row, values) - decay * recalled.get())
    with b.loop(0, 4 * size, 4) as at:
        decayed = decay * b.load(row, slab, columns * at)
        b.store(
            state := b.multiply_add(correction, b.load(FLOAT, key, at).broadcast(columns), decayed), slab, columns * at
        )
        output.set(b.multiply_add(state, b.load(FLOAT, query, at).broadcast(columns), output.get()))
    b.store(output.get(), values)


def copy_rows(b: Builder, target: Value, target_stride: Value, source: Value, stride: Value, rows: Value) -> None:
    """Copies a slab's full width."""
    with b.loop(0, rows) as nth:
        b.store(b.load(vector(FLOAT, VECTORS * b.isa.lanes), source, nth * stride), target, nth * target_stride)


LOOPS = Loops(__name__, advance_slab, copy_rows)
loops_at = LOOPS.table_at


@kernel()
def _copy(loops: Any, target: int, target_stride: int, source: int, stride: int, rows: int, width: int) -> None:
    if width == VECTORS * loops.lanes:
        run(loops.copy_rows, (target, target_stride, source, stride, rows))
    else:
        for row in range(rows):
            for i in range(width):
                floats(target + row * target_stride)[i] = floats(source + row * stride)[i]


@kernel()
def _advance(step: Any, states: int, tokens: Any, first: int, end: int, head: int, slab: int) -> None:
    """Takes one row's tokens through its state. If the instruction has no queries, it has no output either."""
    loops, size, heads, kv_width = loops_at(step.loops), step.size, step.heads, step.kv_width
    columns, state = VECTORS * loops.lanes, states + 4 * size * size * head
    values, own = slab + 4 * columns * size, 4 * size * (head // (step.width // kv_width))
    for left in range(0, size, columns):
        width = min(columns, size - left)
        for i in range(columns * (size + 1) if width < columns else 0):
            floats(slab)[i] = 0
        _copy(loops, slab, 4 * columns, state + 4 * left, 4 * size, size, width)
        for nth in range(first, end):
            inputs = step.b + tokens[nth] * step.b_stride
            gates = floats(inputs + 8 * kv_width)
            has_query = step.a != 0 and gates[2 * heads] != 0
            query = step.a + tokens[nth] * step.a_stride + 4 * head * size if has_query else inputs + own
            _copy(loops, values, 0, inputs + 4 * kv_width + own + 4 * left, 0, 1, width)
            floats(values)[columns], floats(values)[columns + 1] = gates[head], np.exp(gates[heads + head])
            run(loops.advance_slab, (slab, size, inputs + own, query))
            if has_query:
                _copy(
                    loops, step.out + tokens[nth] * step.out_stride + 4 * (head * size + left), 0, values, 0, 1, width
                )
        _copy(loops, state + 4 * left, 4 * size, slab, 4 * columns, size, width)


@exported
def delta_rule(address: int, frame_address: int, members: int, count: int, head: int, workspace: int) -> None:
    step, frame, tokens, first = instruction_at(address), frame_at(frame_address), int64s(members), 0
    rows = int64s(frame.row)
    for end in range(1, count + 1):
        if end == count or rows[tokens[end]] != rows[tokens[first]]:
            states = state_of(frame.slots, rows[tokens[first]], step.target)
            _advance(step, states, tokens, first, end, head, workspace + FREE_WORKSPACE)
            first = end


@exported
def replay(address: int, states: int, members: int, count: int, slab: int) -> None:
    """Advances a state by the entries of a log, with the same bits as the call that wrote them."""
    step = instruction_at(address)
    for head in range(step.heads):
        _advance(step, states, int64s(members), np.int64(0), count, head, slab)
