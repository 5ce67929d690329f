"""Runs a program of instructions on some tokens, without returning to Python.

The threads start once for the whole program. The first to arrive leads: it walks the instructions, does the small
ones itself, and offers the large ones as tasks. It never waits for a thread that has taken no task, so a busy
machine slows it no more than it must.
"""

from typing import Any

import numpy as np
from numba import prange

from tarry.kernels import atomics
from tarry.kernels.attention import attend, attention_tasks, join_parts, write_kv
from tarry.kernels.formulas import channel_hash, uniform_hash
from tarry.kernels.history import fade, look_back, pace
from tarry.kernels.instructions import CHUNK, FRAME, INSTRUCTION_BYTES, SLOT_BYTES, Op
from tarry.kernels.jit import entry_point, kernel
from tarry.kernels.linear import linear, linear_tasks
from tarry.kernels.memory import floats, frame_at, instruction_at, int64s, slot_at
from tarry.kernels.pointwise import within_token
from tarry.kernels.recurrences import attend_along_path, break_sticks, correct_state

WORTH_THREADS = 16_384  # multiply-adds, or values; less is done sooner than it is shared out
SPINS = 256  # before a waiting thread offers its core to others

ARRIVED, OFFER, DONE = (dict(FRAME.fields or {})[name][1] for name in ("arrived", "offer", "done"))
TASKS_LEFT = (1 << 32) - 1  # the low half of an offer; the high half is its instruction, so no offer recurs
FINISHED = -1 << 32

_hash, _channel_hash = kernel()(uniform_hash), kernel()(channel_hash)


@kernel(inline=True)
def _instruction(frame: Any, at: int) -> Any:
    return instruction_at(frame.program + at * INSTRUCTION_BYTES)


@kernel(inline=True)
def _slot(frame: Any, step: Any) -> Any:
    return slot_at(frame.slots + step.target * SLOT_BYTES)


@kernel(inline=True)
def _members(frame: Any, group: int) -> Any:
    return int64s(frame.members + 8 * CHUNK * group)


@kernel(inline=True)
def _mix_in_order(frame: Any, step: Any, token: int, head: int) -> None:
    slot, row, position = _slot(frame, step), int64s(frame.row)[token], int64s(frame.position)[token]
    if step.op == Op.BREAK_STICKS:
        break_sticks(step, slot, token, row, position, head)
    elif step.op == Op.PATH:
        attend_along_path(step, slot, token, row, position, head)
    else:
        correct_state(step, slot, token, row, head)


@kernel()
def _perform(frame: Any, at: int, end: int, task: int, tasks: int) -> None:
    step = _instruction(frame, at)
    tokens, count = _members(frame, step.group), int64s(frame.sizes)[step.group]
    if step.op == Op.LINEAR:
        linear(step, tokens, count, task, tasks)
    elif step.op == Op.ATTEND:
        row, position = int64s(frame.row), int64s(frame.position)
        attend(step, frame.slots, tokens, count, row, position, task, tasks, frame.spare)
    elif step.op > Op.LINEAR:
        for head in range(step.heads * task // tasks, step.heads * (task + 1) // tasks):
            for nth in range(count):
                _mix_in_order(frame, step, tokens[nth], head)
    else:
        for nth in range(count * task // tasks, count * (task + 1) // tasks):
            for index in range(at, end):
                within_token(_instruction(frame, index), tokens[nth], int64s(frame.ids)[tokens[nth]])


@kernel()
def _in_order(frame: Any, step: Any, count: int) -> bool:
    """An instruction in which each token depends on those before. Returns False if its slot lacks room."""
    tokens, row, position = _members(frame, step.group), int64s(frame.row), int64s(frame.position)
    if step.op == Op.REMEMBER:
        return write_kv(step, _slot(frame, step), tokens, count, row, position)
    if step.op == Op.SELECT:
        chosen, sizes = _members(frame, step.target), int64s(frame.sizes)
        for nth in range(count):
            if floats(step.a + tokens[nth] * step.a_stride)[0] != 0:
                floats(step.out + tokens[nth] * step.out_stride)[0] = 1
                chosen[sizes[step.target]] = tokens[nth]
                sizes[step.target] += 1
    elif step.op == Op.NOISE:
        for nth in range(count):
            bits = _hash(position[tokens[nth]], frame.seed, step.target)
            floats(step.out + tokens[nth] * step.out_stride)[0] = bits / 2**24
    elif step.op == Op.CHANNEL_NOISE:
        for nth in range(count):
            bits = _hash(position[tokens[nth]], frame.seed, step.target)
            out = floats(step.out + tokens[nth] * step.out_stride)
            for channel in range(step.width):
                out[channel] = _channel_hash(bits, channel) / 2**24
    elif step.op == Op.FADING_MEAN:
        fade(step, _slot(frame, step), tokens, count, row)
    elif step.op == Op.PACE:
        pace(step, _slot(frame, step), tokens, count, row)
    else:
        look_back(step, _slot(frame, step), tokens, count, row)
    return True


@kernel()
def _plan(frame: Any, at: int, count: int) -> tuple[int, int]:
    """Where the stretch of instructions that starts here ends, and how many tasks it makes."""
    step, end = _instruction(frame, at), at + 1
    if step.op == Op.LINEAR:
        work, tasks = step.width * step.size * count, linear_tasks(step, count, frame.threads)
    elif step.op == Op.ATTEND:
        slot, tokens = _slot(frame, step), _members(frame, step.group)
        work, tasks = (
            step.width * slot.stored,
            attention_tasks(step, slot, tokens, count, int64s(frame.row), frame.threads),
        )
    elif step.op > Op.LINEAR:
        work, tasks = step.width * step.size * count, min(step.heads, frame.threads)
    else:  # a token goes through all of these while its values are at hand
        work, tasks = step.width * count, min(count, frame.threads)
        while end < frame.length and _instruction(frame, end).op < Op.LINEAR:
            if _instruction(frame, end).group != step.group:
                break
            work, end = work + _instruction(frame, end).width * count, end + 1
    return end, tasks if work >= WORTH_THREADS else 1


@kernel()
def _work_until(address: int, cell: int, goal: int) -> None:
    """Take tasks as they are offered, until the value at `cell` is `goal`."""
    frame, spins = frame_at(address), 0
    while atomics.load(cell) != goal:
        offer = atomics.load(address + OFFER)
        if offer & TASKS_LEFT and atomics.replace_if(address + OFFER, offer, offer - 1):
            _perform(frame, offer >> 32, frame.end, frame.tasks - (offer & TASKS_LEFT), frame.tasks)
            atomics.increment(address + DONE)
            spins = 0
        elif spins < SPINS:
            atomics.pause()
            spins += 1
        else:
            atomics.yield_core()


@kernel()
def _take_part(address: int) -> None:
    frame = frame_at(address)
    if atomics.increment(address + ARRIVED):
        _work_until(address, address + OFFER, np.int64(FINISHED))
        return
    at, offered = frame.at, np.int64(0)
    while at < frame.length:
        step, end = _instruction(frame, at), at + 1
        count = int64s(frame.sizes)[step.group]
        if count and step.op > Op.ATTEND:
            if not _in_order(frame, step, count):
                break
        elif count:  # a step that every token skips costs nothing
            end, tasks = _plan(frame, at, count)
            if tasks == 1:
                _perform(frame, at, end, np.int64(0), tasks)
            else:
                frame.end, frame.tasks, offered = end, tasks, offered + tasks
                atomics.store(address + OFFER, at << 32 | tasks)
                _work_until(address, address + DONE, offered)
                if step.op == Op.ATTEND:
                    join_parts(step, _members(frame, step.group), count, int64s(frame.row), tasks, frame.spare)
        at = end
    frame.at = at
    atomics.store(address + OFFER, FINISHED)


@entry_point
def execute(address: int, threads: int) -> None:
    """Run the frame at `address` from its instruction `at`: to the end, or to the first slot that lacks room."""
    for _ in prange(threads):
        _take_part(address)
