"""Runs a program of instructions on a few tokens, without returning to Python."""

from typing import Any

import numpy as np

from tarry.kernels.attention import attend, remember
from tarry.kernels.formulas import uniform_hash
from tarry.kernels.history import look_back, pace
from tarry.kernels.instructions import EVERY_TOKEN, ONCE, Op
from tarry.kernels.jit import kernel
from tarry.kernels.linear import linear
from tarry.kernels.memory import floats
from tarry.kernels.pointwise import binary, over_runs, unary

_hash = kernel()(uniform_hash)


@kernel()
def execute(program: Any, groups: int, slots: Any, ids: Any, row: Any, position: Any, seed: int, threads: int) -> None:
    """ids, row and position are [tokens], row after row in position order. The slots must have room."""
    members, sizes = np.empty((groups, len(ids)), np.int64), np.empty(groups, np.int64)
    for group in range(groups):
        sizes[group] = 0
    for token in range(len(ids)):
        members[EVERY_TOKEN, token] = token
    members[ONCE, 0], sizes[ONCE], sizes[EVERY_TOKEN] = 0, 1, len(ids)

    for at in range(len(program)):
        step = program[at]
        if sizes[step.group] == 0:  # every token skips this step
            continue
        op, tokens = step.op, members[step.group, : sizes[step.group]]
        if op == Op.LINEAR:
            linear(program, at, tokens, threads)
        elif op == Op.REMEMBER:
            remember(step, slots[step.target], tokens, row, position)
        elif op == Op.ATTEND:
            attend(program, at, slots, tokens, row, position, threads)
        elif op in (Op.PREVIOUS.value, Op.MOVING_MEAN.value):
            look_back(step, slots[step.target], tokens, row)
        elif op == Op.PACE:
            pace(step, slots[step.target], tokens, row)
        elif op == Op.NOISE:
            for token in tokens:
                floats(step.out + token * step.out_stride)[0] = _hash(position[token], seed, step.target) / 2**24
        else:
            for token in tokens:
                out = step.out + token * step.out_stride
                a, b = step.a + token * step.a_stride, step.b + token * step.b_stride
                if op < Op.ADD:
                    unary(op, out, a, step.width)
                elif op < Op.REPEAT:
                    binary(op, out, a, b, step.width)
                elif op < Op.EMBED:
                    over_runs(op, out, a, b, step.width, step.size, step.number)
                elif op == Op.EMBED:
                    unary(np.int64(Op.COPY.value), out, b + 4 * ids[token] * step.width, step.width)
                elif floats(a)[0] != 0:
                    members[step.target, sizes[step.target]] = token
                    sizes[step.target] += 1
