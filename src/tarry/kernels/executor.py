"""Runs a program of instructions on a chunk of tokens, without returning to Python.

The threads start once for the whole program. The first to arrive is the leader: it goes through the instructions, runs
the small ones itself, and divides the large ones into tasks. Each thread is offered the same share of each, so its
data stays in its own cache, and it can prefetch its next weights while it waits. A thread with no task left takes
another's last, so one that the system has descheduled holds nobody up.
"""

from typing import Any

import numpy as np
from numba import prange

from tarry.kernels import atomics
from tarry.kernels.attention import attend, join_spans, plan_attention
from tarry.kernels.formulas import channel_hash, uniform_hash
from tarry.kernels.history import advance_history
from tarry.kernels.instructions import CHUNK, FRAME, INSTRUCTION_BYTES, QUEUE, Kind, Op
from tarry.kernels.jit import entry_point, kernel
from tarry.kernels.layout import FEW_TOKENS, LINE
from tarry.kernels.linear import IDLE_PREFETCH_BYTES, first_weights, linear, plan_linear
from tarry.kernels.memory import floats, frame_at, instruction_at, int64s, prefetch, queue_at, run
from tarry.kernels.pointwise import pointwise
from tarry.kernels.recurrences import attend_along_path, break_sticks
from tarry.kernels.slots import append, has_room, kv_of, log_of

MIN_PARALLEL_WORK = 16_384  # Fewer multiply-adds or values than this are not worth sharing out.
SPINS = 256  # A waiting thread spins this many times before it yields its core.

ARRIVED, FINISHED, DONE = (dict(FRAME.fields or {})[name][1] for name in ("arrived", "finished", "done"))
QUEUE_BYTES = QUEUE.itemsize
# An offer holds its instruction, so that no two are equal, and then the first and the end of the tasks that are left.
TASK_BITS = 20
TASK_MASK = (1 << TASK_BITS) - 1
LOOKAHEAD = 96  # A waiting thread looks this many instructions ahead for weights to prefetch.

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
def _run_within_token(frame: Any, at: int, token: int, workspace: int) -> None:
    step = _instruction(frame, at)
    if step.kind == Kind.CALL:
        run(step.kernel, (frame.program + at * INSTRUCTION_BYTES, token, int64s(frame.ids)[token], workspace))
    else:
        pointwise(step, token)


@kernel(inline=True)
def _run_recurrence(frame: Any, step: Any, token: int, head: int) -> None:
    row, position = int64s(frame.row)[token], int64s(frame.position)[token]
    if step.op == Op.BREAK_STICKS:
        break_sticks(step, kv_of(frame.slots, row, step.target), token, position, head)
    else:
        attend_along_path(step, kv_of(frame.slots, row, step.target), token, position, head)


@kernel()
def _run_task(frame: Any, at: int, end: int, task: int, tasks: int, workspace: int) -> None:
    """Runs one task's share of the instructions from `at` to `end`."""
    step = _instruction(frame, at)
    tokens, count = _members(frame, step.group), int64s(frame.sizes)[step.group]
    if step.kind == Kind.LINEAR:
        linear(frame, at, end, frame.members + 8 * CHUNK * step.group, count, task, tasks, workspace)
    elif step.kind == Kind.ATTENTION:
        attend(frame, step, tokens, task, workspace)
    elif step.kind == Kind.RECURRENCE:
        for head in range(step.heads * task // tasks, step.heads * (task + 1) // tasks):
            if step.kernel:
                members = frame.members + 8 * CHUNK * step.group
                run(
                    step.kernel,
                    (frame.program + at * INSTRUCTION_BYTES, frame.address, members, count, head, workspace),
                )
            else:
                for nth in range(count):
                    _run_recurrence(frame, step, tokens[nth], head)
    else:
        for nth in range(count * task // tasks, count * (task + 1) // tasks):
            for index in range(at, end):
                _run_within_token(frame, index, tokens[nth], workspace)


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
            append(
                kv_of(frame.slots, row, step.target), position, a, step.b + token * step.b_stride, step.width, step.size
            )
        elif op == Op.APPEND_LOG:
            append(log_of(frame.slots, row, step.target), position, a, np.int64(0), step.width, step.width)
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
def _take_task(frame: Any, thread: int, queues: int) -> tuple[int, int, int]:
    """Looks in this many queues, from the thread's own. Returns a task's instruction, number and queue, or zeros."""
    for distance in range(queues):
        queue = frame.queues + (thread + distance) % frame.threads * QUEUE_BYTES
        while True:
            offer = atomics.load(queue)
            first, end = offer >> TASK_BITS & TASK_MASK, offer & TASK_MASK
            if first == end:
                break
            if atomics.replace_if(queue, offer, offer - 1 if distance else offer + (1 << TASK_BITS)):
                return offer >> 2 * TASK_BITS, end - 1 if distance else first, queue
    return 0, 0, 0


@kernel()
def _next_weights(frame: Any, start: int, thread: int) -> tuple[int, int, int]:
    """`first_weights` of the next product that is known to run on few tokens, if there is one."""
    for at in range(start, min(frame.length, start + LOOKAHEAD)):
        step = _instruction(frame, at)
        count = int64s(frame.sizes)[step.group]
        if step.kind == Kind.LINEAR and count <= FEW_TOKENS and step.width * step.size * count >= MIN_PARALLEL_WORK:
            return first_weights(frame, at, count, thread)
    return 0, 0, 0


@kernel()
def _work_until(address: int, cell: int, goal: int, thread: int) -> None:
    """Takes tasks as they are offered, until the value at `cell` is `goal`."""
    frame, spins, done, end = frame_at(address), 0, 0, 0
    first, second, size, fetched = 0, 0, 0, 0
    while done or atomics.load(cell) != goal:
        may_steal = done > 0 or spins == 0 or spins == SPINS  # Polling another thread's queue would slow it down.
        at, task, queue = _take_task(frame, thread, frame.threads if may_steal else 1)
        if queue:
            end = queue_at(queue).end
            _run_task(frame, at, end, task, queue_at(queue).tasks, frame.workspace + thread * frame.workspace_bytes)
            done += 1
        elif done:
            atomics.add(address + DONE, done)
            upcoming = _next_weights(frame, end, thread)
            if upcoming[0] != first:
                (first, second, size), fetched = upcoming, 0
            spins, done = 1, 0
        elif fetched < min(size, IDLE_PREFETCH_BYTES):
            for line in range(fetched, fetched + 8 * LINE, LINE):
                prefetch(first + line)
                prefetch(second + line)
            fetched += 8 * LINE
        elif spins < SPINS:
            atomics.pause()
            spins += 1
        else:
            atomics.yield_core()


@kernel()
def _run_thread(address: int) -> None:
    frame, thread = frame_at(address), atomics.add(address + ARRIVED, 1)
    if thread:
        _work_until(address, address + FINISHED, np.int64(1), thread)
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
                    _run_task(frame, at, end, task, tasks, frame.workspace)
            else:
                for other in range(frame.threads):
                    queue = frame.queues + other * QUEUE_BYTES
                    queue_at(queue).end, queue_at(queue).tasks = end, tasks
                    low, high = tasks * other // frame.threads, tasks * (other + 1) // frame.threads
                    atomics.store(queue, (at << TASK_BITS | low) << TASK_BITS | high)
                offered += tasks
                _work_until(address, address + DONE, offered, thread)
            if step.kind == Kind.ATTENTION:
                join_spans(frame, step, _members(frame, step.group))
        at = end
    frame.at = at
    atomics.store(address + FINISHED, 1)


@entry_point
def execute(address: int, threads: int) -> None:
    """Runs the frame at `address` from its instruction `at`: to the end, or to the first slot that lacks room."""
    if threads == 1:  # This needs no thread pool, which a forked process has lost.
        _run_thread(address)
    else:
        for _ in prange(threads):
            _run_thread(address)
