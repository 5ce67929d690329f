"""How the mixers that go through their tokens in order are recorded.

The executor runs an instruction on all tokens before the next. A write would then be seen by earlier tokens' reads,
so it waits, and runs in one instruction with the read.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from tarry.kernels.instructions import Op
from tarry.model.core import attention, history
from tarry.model.core.cache import Cache, SlotKey
from tarry.model.core.tokens import Layout
from tarry.model.mixers import deltanet, path, stick_breaking
from tarry.model.native.tape import Tape, Value


def _short_convolution(tape: Tape, x: Tensor, taps: Tensor, tokens: Layout, cache: Cache, key: SlotKey) -> Tensor:
    result, value = x.clone(), tape.value(x)
    slot = tape.new_slot(key, partial(history.HistorySlot, length=len(taps) - 1, like=x))
    tape.define(result, tape.compute(Op.CONVOLVE, value.width, value, tape.value(taps), target=slot))
    return result


def _break_sticks(tape: Tape, queries: Tensor, tokens: Layout, memory: attention.KVView) -> Any:
    mixed, left, before = results = stick_breaking.break_sticks(queries, tokens, memory)
    asking, (_, heads, size) = tape.value(queries), queries.shape
    out, extras = tape.new(asking.width, asking.group), tape.new(heads + 1, asking.group)
    operands = {"out": out, "a": asking, "b": extras}
    tape.emit(
        Op.BREAK_STICKS, asking.group, asking.width, operands, size=size, target=tape.meaning(memory), heads=heads
    )
    for tensor, value in ((mixed, out), (left, extras.part(0, heads)), (before, extras.part(heads, 1))):
        tape.define(tensor, value)
    return results


def _reflect_and_remember(
    tape: Tape, keys: Tensor, values: Tensor, w: Tensor, b: Tensor, tokens: Layout, cache: Cache, key: SlotKey
) -> Any:
    memory, group = path.reflect_and_remember(keys, values, w, b, tokens, None, key), tape.meaning(tokens)
    slot = tape.new_slot(key, partial(attention.KVSlot, like=keys))
    tape.emit(Op.REMEMBER, group, tape.value(keys).width, {"a": tape.value(keys), "b": tape.value(values)}, target=slot)
    tape.define(memory, (slot, tape.join([tape.value(w), tape.value(b), tape.constant([0, 0])], group), b.shape[1]))
    return memory


def _attend_along_path(tape: Tape, queries: Tensor, tokens: Layout, memory: path.PathMemory) -> Any:
    (mixed, seen), (slot, inputs, kv_heads) = path.attend_along_path(queries, tokens, memory), tape.meaning(memory)
    tape.define(mixed, _read(tape, Op.PATH, queries, inputs, inputs.width - 1, target=slot, heads=kv_heads))
    tape.define(seen, inputs.part(inputs.width - 2, 1).within(tape.meaning(tokens)))
    return mixed, seen


def _write_state(
    tape: Tape, keys: Tensor, values: Tensor, b: Tensor, g: Tensor, tokens: Layout, cache: Cache, key: SlotKey
) -> Any:
    memory, heads, size = deltanet.write_state(keys, values, b, g, tokens, None, key), b.shape[1], keys.shape[2]
    slot = tape.new_slot(key, partial(history.HistorySlot, length=1, like=keys.new_empty(0, heads * size * size)))
    parts = [*map(tape.value, (keys, values, b)), tape.compute(Op.EXP, heads, tape.value(g))]
    inputs = tape.join([*parts, tape.constant([0] * (1 + heads * size))], tape.meaning(tokens))
    tape.define(memory, (slot, inputs, parts[0].width))
    return memory


def _read_state(tape: Tape, queries: Tensor, tokens: Layout, memory: deltanet.DeltaMemory) -> Tensor:
    result, (slot, inputs, shared_width), heads = queries.clone(), tape.meaning(memory), queries.shape[1]
    options = {"target": slot, "heads": heads, "number": shared_width}
    tape.define(result, _read(tape, Op.DELTA, queries, inputs, 2 * shared_width + 2 * heads, **options))
    return result


def _read(tape: Tape, op: Op, queries: Tensor, inputs: Value, asks_at: int, **options: int) -> Value:
    """On all the tokens that wrote, with a mark on those that ask."""
    asking, out = tape.value(queries), tape.new(queries[0].numel(), inputs.group)
    tape.copy(tape.value(1.0), inputs.part(asks_at, 1).within(asking.group))
    tape.emit(op, out.group, out.width, {"out": out, "a": asking, "b": inputs}, size=queries.shape[2], **options)
    return out.within(asking.group)


MIXING: dict[Any, Callable[..., Any]] = {
    history.short_convolution: _short_convolution,
    stick_breaking.break_sticks: _break_sticks,
    path.reflect_and_remember: _reflect_and_remember,
    path.attend_along_path: _attend_along_path,
    deltanet.write_state: _write_state,
    deltanet.read_state: _read_state,
}
