"""Watches the decoder run on a small example, and writes down what it does."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tarry.kernels.instructions import MOST_HEADS, Op
from tarry.model.core import attention, context, history, layers
from tarry.model.core import tokens as layout
from tarry.model.core.cache import Cache, SlotKey
from tarry.model.core.tokens import Layout
from tarry.model.feedforward import moe
from tarry.model.native.lowering import RULES, lower_linear
from tarry.model.native.mixing import MIXING
from tarry.model.native.tape import Tape, UnsupportedError, require
from tarry.model.pathways import base

# These tell something about a tensor but nothing about its values, so code may branch on them.
METADATA = {"__get__", "__len__", "dim", "element_size", "is_contiguous", "numel", "size"}
# Registers are float32, so integers and booleans may only be compared and moved about.
NOT_ARITHMETIC = {"__getitem__", "__invert__", "__or__", "detach", "ge", "gt", "le", "lt", "squeeze", "unsqueeze"}
WIDENING = {"embedding"}  # a row of rounded weights fits a register exactly


class Recorder(TorchFunctionMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        if func in PRIMITIVES:
            return PRIMITIVES[func](self.tape, *args, **kwargs)
        # Refused before it runs: an unknown operation might change the model.
        require(name in RULES or name in METADATA, f"the operation {name}")
        result = func(*args, **kwargs)
        if name in METADATA:
            require(not isinstance(result, Tensor), "a tensor attribute")
            return result
        try:
            inspect.signature(RULES[name]).bind(self.tape, result, *args, **kwargs)
        except TypeError:
            raise UnsupportedError(f"this form of {name}") from None
        if isinstance(result, tuple):
            for piece, value in zip(result, RULES[name](self.tape, result, *args, **kwargs), strict=True):
                self.tape.define(piece, value)
            return result
        require(result.dtype == torch.float32 or name in NOT_ARITHMETIC | WIDENING, f"arithmetic in {result.dtype}")
        self.tape.define(result, RULES[name](self.tape, result, *args, **kwargs))
        return result


def _select(tape: Tape, mask: Tensor, among: Layout) -> Layout:
    chosen = layout.select(torch.ones_like(mask), among)  # the example takes every branch
    tape.define_group(chosen, tape.new_group(tape.value(mask), tape.meaning(among)), tape.value(among.position))
    return chosen


def _gather(tape: Tape, values: Tensor, chosen: Layout) -> Tensor:
    result = layout.gather(values, chosen)
    tape.define(result, tape.value(values).within(tape.meaning(chosen)))
    return result


def _scatter(tape: Tape, values: Tensor, chosen: Layout, replacements: Tensor) -> Tensor:
    result, before = layout.scatter(values, chosen, replacements), tape.value(values)
    out = tape.new(before.width, before.group)
    tape.copy(before, out)
    tape.copy(tape.value(replacements), out.within(tape.meaning(chosen)))
    tape.define(result, out)
    return result


def _rounded_linear(tape: Tape, x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None) -> Tensor:
    result = x.new_zeros(*x.shape[:-1], len(weight))  # the real product would widen the whole matrix
    tape.define(result, lower_linear(tape, result, x, weight, bias, scales=scales))
    return result


def _ranks(tape: Tape, values: Tensor) -> Tensor:
    result, value = moe.ranks(values), tape.value(values)
    tape.define(result, tape.compute(Op.RANK, value.width, value, size=values.shape[-1]))
    return result


def _rotate(tape: Tape, heads: Tensor, rotation: Tensor) -> Tensor:
    result, value = attention.rotate(heads, rotation), tape.value(heads)
    tape.define(result, tape.compute(Op.ROTATE, value.width, value, tape.value(rotation), size=heads.shape[-1]))
    return result


def _remember(tape: Tape, keys: Tensor, values: Tensor, tokens: Layout, cache: Cache, key: SlotKey) -> Any:
    memory = attention.write_kv(keys, values, tokens, None, key)
    slot = tape.new_slot(key, partial(attention.KVSlot, like=keys))
    operands = {"a": tape.value(keys), "b": tape.value(values)}
    tape.emit(Op.REMEMBER, tape.meaning(tokens), operands["a"].width, operands, target=slot)
    tape.define(memory, slot)
    return memory


def _attend(tape: Tape, queries: Tensor, tokens: Layout, memories: attention.KVViews, window: int) -> Any:
    mixed, seen = attention.attend(queries, tokens, memories, window)
    require(queries.shape[1] <= MOST_HEADS, f"more than {MOST_HEADS} heads")
    asking = tape.value(queries)
    out, count = tape.new(asking.width, asking.group), tape.new(1, asking.group)
    slots = [tape.meaning(memory) for memory in memories]
    options = {"size": queries.shape[-1], "target": slots[0], "number": len(slots), "window": window}
    operands = {"out": out, "a": asking, "b": count, "c": tape.constant(slots)}
    tape.emit(Op.ATTEND, asking.group, asking.width, operands, **options)
    tape.define(mixed, out)
    tape.define(seen, count)
    return mixed, seen


def _look_back(tape: Tape, op: Op, values: Tensor, length: int, key: SlotKey) -> Tensor:
    require(values.dtype == torch.float32, f"a history of {values.dtype}")
    result, value = values.clone(), tape.value(values)
    slot = tape.new_slot(key, partial(history.HistorySlot, length=length, like=values.reshape(len(values), -1)))
    tape.define(result, tape.compute(op, value.width, value, target=slot))
    return result


def _previous(tape: Tape, values: Tensor, tokens: Layout, cache: Cache, key: SlotKey) -> Tensor:
    return _look_back(tape, Op.PREVIOUS, values, 1, key)


def _moving_mean(tape: Tape, values: Tensor, window: int, tokens: Layout, cache: Cache, key: SlotKey) -> Tensor:
    return _look_back(tape, Op.MOVING_MEAN, values, window - 1, key)


def _paced(tape: Tape, score: Tensor, pace: Tensor, tokens: Layout, cache: Cache, key: SlotKey) -> Tensor:
    result = history.paced(score, pace, tokens, None, key)
    slot = tape.new_slot(key, partial(history.HistorySlot, length=1, like=score[:, None]))
    operands = tape.value(score), tape.value(pace)
    tape.define(result, tape.compute(Op.PACE, 1, *operands, target=slot))
    return result


def _noise(tape: Tape, position: Tensor, seed: int, stream: int) -> Tensor:
    result = context.noise(position, seed, stream)
    tape.define(result, tape.compute(Op.NOISE, 1, tape.value(position), target=stream))
    return result


def _channel_noise(tape: Tape, position: Tensor, seed: int, stream: int, width: int) -> Tensor:
    result = context.channel_noise(position, seed, stream, width)
    tape.define(result, tape.compute(Op.CHANNEL_NOISE, width, tape.value(position), target=stream))
    return result


def _fading_mean(tape: Tape, values: Tensor, keep: Tensor, tokens: Layout, cache: Cache, key: SlotKey) -> Tensor:
    result, value = values.clone(), tape.value(values)
    slot = tape.new_slot(key, partial(history.HistorySlot, length=1, like=values))
    tape.define(result, tape.compute(Op.FADING_MEAN, value.width, value, tape.value(keep), target=slot))
    return result


def _weighted_sums(tape: Tape, weights: Tensor, states: Sequence[Tensor]) -> Tensor:
    result, shares = base.weighted_sums(weights, states), tape.value(weights)
    _, outputs, width = result.shape
    inputs = [tape.value(run).part(nth * width, width) for run in states for nth in range(run.shape[1])]
    out = tape.new(outputs * width, shares.group)
    for column in range(outputs):
        total = out.part(column * width, width)
        for row, state in enumerate(inputs):
            operands = {"out": total, "a": state, "b": shares.part(row * outputs + column, 1)}
            tape.emit(Op.ADD_SCALED, out.group, width, operands, number=row > 0)
    tape.define(result, out)
    return result


PRIMITIVES: dict[Any, Callable[..., Any]] = {
    layout.select: _select,
    layout.gather: _gather,
    layout.scatter: _scatter,
    layers.rounded_linear: _rounded_linear,
    moe.ranks: _ranks,
    attention.rotate: _rotate,
    attention.write_kv: _remember,
    attention.attend: _attend,
    history.previous: _previous,
    history.moving_mean: _moving_mean,
    history.paced: _paced,
    context.noise: _noise,
    **MIXING,
    context.channel_noise: _channel_noise,
    history.ema: _fading_mean,
    base.weighted_sums: _weighted_sums,
}
