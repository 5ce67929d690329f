"""What a recording writes: instructions over registers that have no addresses yet."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from tarry.kernels.instructions import EVERY_TOKEN, ONCE, Op
from tarry.model.core.cache import Slot, SlotKey
from tarry.model.core.dispatch import WEIGHT_TYPES, is_plain
from tarry.model.core.tokens import Layout


class UnsupportedError(Exception):
    """The code did something that the executor has no instruction for."""


def require(condition: object, what: str) -> None:
    if not condition:
        raise UnsupportedError(what)


@dataclass(eq=False)
class Register:
    width: int
    group: int  # the tokens that it is made for
    shared: Tensor | None = None  # storage that all tokens read; otherwise each token has its own scratch

    @property
    def element_size(self) -> int:
        return 4 if self.shared is None else self.shared.element_size()


@dataclass(frozen=True)
class Value:
    """A stretch of a register, which holds something for the tokens of one group."""

    register: Register
    offset: int
    width: int
    group: int

    def part(self, start: int, width: int) -> Value:
        return replace(self, offset=self.offset + start, width=width)

    def within(self, group: int) -> Value:
        """Registers are indexed by token, so gathering a subgroup moves nothing."""
        return replace(self, group=group)


@dataclass(frozen=True)
class Instruction:
    op: Op
    group: int
    width: int
    operands: dict[str, Value]
    options: dict[str, float]


@dataclass
class Tape:
    instructions: list[Instruction] = field(default_factory=list)
    slots: dict[SlotKey, Callable[[int], Slot]] = field(default_factory=dict)
    memberships: dict[int, Value] = field(default_factory=dict)  # of each selected group: 1 for its tokens
    # By id, with the object kept alive so that its id is not given out again.
    _meanings: dict[int, tuple[object, Any]] = field(default_factory=dict)

    def define(self, thing: object, meaning: Any) -> None:
        self._meanings[id(thing)] = (thing, meaning)

    def meaning(self, thing: object) -> Any:
        require(id(thing) in self._meanings, "a tensor that is neither a parameter nor a buffer")
        return self._meanings[id(thing)][1]

    def share(self, tensor: Tensor) -> None:
        """Let the program read a weight where it lies."""
        if is_plain(tensor, WEIGHT_TYPES) and tensor.is_contiguous():
            self.define(tensor, Value(Register(tensor.numel(), ONCE, tensor), 0, tensor.numel(), ONCE))

    def define_group(self, layout: Layout, group: int, position: Value) -> None:
        self.define(layout, group)
        self.define(layout.origin, group)
        self.define(layout.position, position.within(group))

    def value(self, operand: Tensor | float) -> Value:
        if isinstance(operand, Tensor):
            value = self.meaning(operand)
            require(isinstance(value, Value), "a token's index in its batch")
            return value
        return self.constant([operand])

    def constant(self, numbers: Sequence[float]) -> Value:
        return Value(Register(len(numbers), ONCE, torch.tensor(numbers, dtype=torch.float32)), 0, len(numbers), ONCE)

    def new(self, width: int, group: int) -> Value:
        storage = torch.zeros(width, dtype=torch.float32) if group == ONCE else None
        return Value(Register(width, group, storage), 0, width, group)

    @property
    def groups(self) -> int:
        return EVERY_TOKEN + 1 + len(self.memberships)

    def new_group(self, mask: Value, among: int) -> int:
        group = self.groups
        self.memberships[group] = self.new(1, among)
        self.emit(Op.SELECT, among, 1, {"out": self.memberships[group], "a": mask}, target=group)
        return group

    def new_slot(self, key: SlotKey, make: Callable[[int], Slot]) -> int:
        require(key not in self.slots, "two uses of one cache slot")
        self.slots[key] = make
        return len(self.slots) - 1

    def emit(self, op: Op, group: int, width: int, operands: dict[str, Value], **options: float) -> None:
        narrow = {name for name, value in operands.items() if value.register.element_size != 4}
        if op in (Op.LINEAR, Op.EMBED):
            narrow, options["storage"] = narrow - {"b"}, operands["b"].register.element_size
        require(not narrow, "arithmetic on a rounded weight")
        self.instructions.append(Instruction(op, group, width, operands, options))

    def compute(self, op: Op, width: int, a: Value, b: Value | None = None, **options: float) -> Value:
        """Emit an instruction that fills a new register."""
        operands = {"a": a} if b is None else {"a": a, "b": b}
        out = self.new(width, common_group(*operands.values()))
        self.emit(op, out.group, width, {"out": out, **operands}, **options)
        return out

    def join(self, values: Sequence[Value], group: int) -> Value:
        out, filled = self.new(sum(value.width for value in values), group), 0
        for value in values:
            self.copy(value, out.part(filled, value.width))
            filled += value.width
        return out

    def copy(self, source: Value, target: Value) -> None:
        self.emit(Op.COPY, target.group, target.width, {"out": target, "a": source})


def common_group(*values: Value) -> int:
    groups = {value.group for value in values} - {ONCE}
    require(len(groups) <= 1, "an operation between different sets of tokens")
    return groups.pop() if groups else ONCE
