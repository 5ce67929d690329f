"""Runs a program of instructions on a chunk of tokens, without returning to Python.

The threads start once for the whole program. The first to arrive is the leader: it goes through the instructions, runs
the small ones itself, and offers the large ones to all threads as tasks. It never waits for a thread that has taken
no task, so a thread that the system has descheduled does not hold it up.
"""

from typing import Any

import numpy as np
from numba import prange

from tarry.kernels import atomics
from tarry.kernels.attention import attend, join_spans, plan_attention
from tarry.kernels.formats import Storage
from tarry.kernels.formulas import channel_hash, uniform_hash
from tarry.kernels.history import advance_history
from tarry.kernels.instructions import CHUNK, FRAME, INSTRUCTION_BYTES, Kind, Op
from tarry.kernels.jit import entry_point, kernel
from tarry.kernels.linear import linear, plan_linear, read_row
from tarry.kernels.memory import floats, frame_at, instruction_at, int64s, library_at, run
from tarry.kernels.pointwise import pointwise
from tarry.kernels.recurrences import attend_along_path, break_sticks, delta_rule
from tarry.kernels.slots import append, has_room, kv_of, log_of, state_of

MIN_PARALLEL_WORK = 16_384  # Fewer multiply-adds or values than this are not worth sharing out.
SPINS = 256  # A waiting thread spins this many times before it yields its core.

ARRIVED, OFFER, DONE = (dict(FRAME.fields or {})[name][1] for name in ("arrived", "offer", "done"))
# An offer's low half counts its tasks. Its high half is its instruction, so no two offers are equal.
TASKS_LEFT = (1 << 32) - 1
FINISHED = -1 << 32

_hash, _channel_hash = kernel()(uniform_hash), kernel()(channel_hash)


@kernel(inline=True)
def _instruction(frame: Any, at: int) -> Any:
    return instruction_at(frame.program + at * INSTRUCTION_BYTES)


@kernel(inline=True)
def _members(frame: Any, group: int) -> Any:
    return int64s(frame.members + 8 * CHUNK * group)


@kernel(inline=True)
def _is_within_token(step: Any) -> bool:
    kind = step.kind
    return not (kind == Kind.LINEAR or kind == Kind.ATTENTION or kind == Kind.RECURRENCE or kind == Kind.SERIAL)


@kernel(inline=True)
def _run_within_token(frame: Any, step: Any, token: int) -> None:
    out, library = step.out + token * step.out_stride, library_at(frame.library)
    if step.kind == Kind.EMBEDDING:
        read_row(out, step, int64s(frame.ids)[token], step.rows, step.width)
    elif step.kind == Kind.QUANTIZATION:
        quantize = library.quantize_int8 if step.storage == Storage.INT8 else library.quantize_bfloat16
        run(quantize, (out, step.a + token * step.a_stride, step.size))
    else:
        pointwise(step, token)


@kernel(inline=True)
def _run_recurrence(frame: Any, step: Any, token: int, head: int) -> None:
    row, position = int64s(frame.row)[token], int64s(frame.position)[token]
    if step.op == Op.BREAK_STICKS:
        break_sticks(step, kv_of(frame.slots, row, step.target), token, position, head)
    elif step.op == Op.PATH:
        attend_along_path(step, kv_of(frame.slots, row, step.target), token, position, head)
    else:
        delta_rule(step, state_of(frame.slots, row, step.target), token, head)


@kernel()
def _run_task(frame: Any, at: int, end: int, task: int, tasks: int, workspace: int) -> None:
    """Runs one task's share of the instructions from `at` to `end`."""
    step = _instruction(frame, at)
    tokens, count = _members(frame, step.group), int64s(frame.sizes)[step.group]
    if step.kind == Kind.LINEAR:
        linear(frame, at, end, tokens, count, task, tasks, workspace)
    elif step.kind == Kind.ATTENTION:
        attend(frame, step, tokens, task, workspace)
    elif step.kind == Kind.RECURRENCE:
        for head in range(step.heads * task // tasks, step.heads * (task + 1) // tasks):
            for nth in range(count):
                _run_recurrence(frame, step, tokens[nth], head)
    else:
        for nth in range(count * task // tasks, count * (task + 1) // tasks):
            for index in range(at, end):
                _run_within_token(frame, _instruction(frame, index), tokens[nth])


@kernel()
def _run_serial(frame: Any, step: Any, count: int) -> bool:
    """Returns False, and changes nothing, if the instruction's slot lacks room."""
    tokens, rows, positions = _members(frame, step.group), int64s(frame.row), int64s(frame.position)
    op = step.op
    has_slot = op != Op.SELECT and op != Op.ROW_VALUES and op != Op.NOISE and op != Op.CHANNEL_NOISE
    if has_slot and not has_room(frame.slots, step.target, op != Op.APPEND_KV, tokens, count, rows):
        return False
    for nth in range(count):
        token = tokens[nth]
        row, position = rows[token], positions[token]
        a, out = step.a + token * step.a_stride, floats(step.out + token * step.out_stride)
        if op == Op.APPEND_KV:
            append(kv_of(frame.slots, row, step.target), position, a, step.b + token * step.b_stride, step.width)
        elif op == Op.APPEND_LOG:
            append(log_of(frame.slots, row, step.target), position, a, np.int64(0), step.width)
        elif has_slot:
            advance_history(step, frame.slots, token, row, position)
        elif op == Op.SELECT:
            if floats(a)[0] != 0:
                sizes, out[0] = int64s(frame.sizes), 1
                _members(frame, step.target)[sizes[step.target]] = token
                sizes[step.target] += 1
        elif op == Op.ROW_VALUES:
            for i in range(step.width):
                out[i] = floats(frame.policy + row * frame.policy_stride)[step.target + i]
        else:
            bits = _hash(position, int64s(frame.seeds + row * frame.seed_stride)[0], step.target)
            if op == Op.NOISE:
                out[0] = bits / 2**24
            else:
                for channel in range(step.width):
                    out[channel] = _channel_hash(bits, channel) / 2**24
    return True


@kernel()
def _plan(frame: Any, at: int, count: int) -> tuple[int, int, int]:
    """Returns the end of the instructions that run together from `at`, their work, and the number of their tasks."""
    step, end = _instruction(frame, at), at + 1
    if step.kind == Kind.LINEAR:
        end, work, tasks = plan_linear(frame, at, count)
    elif step.kind == Kind.ATTENTION:
        work, tasks = plan_attention(frame, step, _members(frame, step.group), count)
    elif step.kind == Kind.RECURRENCE:
        work, tasks = step.width * step.size * count, min(step.heads, frame.threads)
    else:  # These are fused, so that a token goes through them all while its values are in the processor's cache.
        work, tasks = step.width * count, min(count, frame.threads)
        while end < frame.length and _is_within_token(_instruction(frame, end)):
            if _instruction(frame, end).group != step.group:
                break
            work, end = work + _instruction(frame, end).width * count, end + 1
    return end, work, tasks


@kernel()
def _work_until(address: int, cell: int, goal: int, workspace: int) -> None:
    """Takes tasks as they are offered, until the value at `cell` is `goal`."""
    frame, spins = frame_at(address), 0
    while atomics.load(cell) != goal:
        offer = atomics.load(address + OFFER)
        if offer & TASKS_LEFT and atomics.replace_if(address + OFFER, offer, offer - 1):
            _run_task(frame, offer >> 32, frame.end, frame.tasks - (offer & TASKS_LEFT), frame.tasks, workspace)
            atomics.increment(address + DONE)
            spins = 0
        elif spins < SPINS:
            atomics.pause()
            spins += 1
        else:
            atomics.yield_core()


@kernel()
def _run_thread(address: int) -> None:
    frame = frame_at(address)
    arrival = atomics.increment(address + ARRIVED)
    workspace = frame.workspace + arrival * frame.workspace_bytes
    if arrival:
        _work_until(address, address + OFFER, np.int64(FINISHED), workspace)
        return
    at, offered = frame.at, np.int64(0)
    while at < frame.length:
        step, end = _instruction(frame, at), at + 1
        count = int64s(frame.sizes)[step.group]
        if count and step.kind == Kind.SERIAL:
            if not _run_serial(frame, step, count):
                break
        elif count:  # An instruction that every token skips costs nothing.
            end, work, tasks = _plan(frame, at, count)
            if tasks == 1 or work < MIN_PARALLEL_WORK:
                for task in range(tasks):
                    _run_task(frame, at, end, task, tasks, workspace)
            else:
                frame.end, frame.tasks, offered = end, tasks, offered + tasks
                atomics.store(address + OFFER, at << 32 | tasks)
                _work_until(address, address + DONE, offered, workspace)
            if step.kind == Kind.ATTENTION:
                join_spans(frame, step, _members(frame, step.group))
        at = end
    frame.at = at
    atomics.store(address + OFFER, FINISHED)


@entry_point
def execute(address: int, threads: int) -> None:
    """Runs the frame at `address` from its instruction `at`: to the end, or to the first slot that lacks room."""
    for _ in prange(threads):
        _run_thread(address)
