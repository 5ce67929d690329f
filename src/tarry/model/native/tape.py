"""The result of a recording: instructions on virtual registers, which have no addresses yet."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from tarry.kernels.dispatch import is_plain
from tarry.kernels.instructions import EVERY_TOKEN, ONCE, Kernel, Op
from tarry.kernels.isa import InstructionSet, instruction_set
from tarry.model.core.cache import SlotKey
from tarry.model.core.slots import Slot
from tarry.model.core.tokens import Layout

T = TypeVar("T")


class UnsupportedError(Exception):
    """The code did something that the executor has no instruction for."""


def require(condition: object, what: str) -> None:
    if not condition:
        raise UnsupportedError(what)


@dataclass(eq=False)
class Register:
    """A group is a set of tokens that is known only at run time, such as those that a router selects."""

    width: int
    group: int  # the tokens that it is made for
    shared: Tensor | None = None  # storage that all tokens read; otherwise each token has its own scratch

    @property
    def element_size(self) -> int:
        return 4 if self.shared is None else self.shared.element_size()


@dataclass(frozen=True)
class Value:
    """A slice of a register, which is valid for the tokens of one group."""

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
    kernel: Kernel | None = None


@dataclass
class Tape:
    isa: InstructionSet = field(default_factory=instruction_set)
    instructions: list[Instruction] = field(default_factory=list)
    slots: dict[SlotKey, Callable[[], Slot]] = field(default_factory=dict)
    memberships: dict[int, Value] = field(default_factory=dict)  # for each selected group, 1 for its tokens
    recorder: Any = None  # A rule enters it again, to record a module within its primitive.
    # The keys are ids. Each object is kept alive here, so that its id is not reused.
    _definitions: dict[int, tuple[object, Any]] = field(default_factory=dict)

    def define(self, key: T, definition: Any) -> T:
        """Says what an object of the example run stands for: a Value, a group or a slot. Returns the object."""
        self._definitions[id(key)] = (key, definition)
        return key

    def lookup(self, key: object) -> Any:
        require(id(key) in self._definitions, "a tensor that is neither a parameter nor a buffer")
        return self._definitions[id(key)][1]

    def share(self, tensor: Tensor) -> None:
        """Lets the program read a weight in place."""
        if is_plain(tensor, [tensor.dtype]) and tensor.is_contiguous():
            self.define(tensor, Value(Register(tensor.numel(), ONCE, tensor), 0, tensor.numel(), ONCE))

    def define_group(self, layout: Layout, group: int, position: Value) -> None:
        self.define(layout, group)
        self.define(layout.origin, group)
        self.define(layout.position, position.within(group))

    def value(self, operand: Tensor | float, start: int = 0) -> Value:
        if isinstance(operand, Tensor):
            value = self.lookup(operand)
            require(isinstance(value, Value), "a token's index in its batch")
            return value.part(start, value.width - start) if start else value
        return self.constant([operand])

    def array(self, array: NDArray[Any]) -> Value:
        if id(array) not in self._definitions:
            self.define(array, Value(Register(array.size, ONCE, torch.from_numpy(array)), 0, array.size, ONCE))
        return self.lookup(array)

    def constant(self, numbers: Sequence[float]) -> Value:
        return Value(Register(len(numbers), ONCE, torch.tensor(numbers, dtype=torch.float32)), 0, len(numbers), ONCE)

    def new(self, width: int, group: int) -> Value:
        storage = torch.zeros(width, dtype=torch.float32) if group == ONCE else None
        return Value(Register(width, group, storage), 0, width, group)

    def like(self, operand: Value, width: int) -> Value:
        return self.new(width, operand.group)

    @property
    def groups(self) -> int:
        return EVERY_TOKEN + 1 + len(self.memberships)

    def new_group(self, mask: Value, parent: int) -> int:
        group = self.groups
        self.memberships[group] = self.new(1, parent)
        self.emit(Op.SELECT, parent, 1, {"out": self.memberships[group], "a": mask}, target=group)
        return group

    def contains(self, outer: int, group: int) -> bool:
        """Whether every token of a group is in the outer one."""
        return group == outer or (group in self.memberships and self.contains(outer, self.memberships[group].group))

    def new_slot(self, key: SlotKey, make: Callable[[], Slot]) -> int:
        require(key not in self.slots, "two uses of one cache slot")
        self.slots[key] = make
        return len(self.slots) - 1

    def emit(
        self,
        op: Op,
        group: int,
        width: int,
        operands: dict[str, Value],
        kernel: Kernel | None = None,
        /,
        **options: float,
    ) -> None:
        shared = (value.register.shared for value in operands.values())
        require(
            all(x is None or x.dtype == torch.float32 for x in shared), "arithmetic on a weight that is not float32"
        )
        self.instructions.append(Instruction(op, group, width, operands, options, kernel))

    def call(self, op: Op, kernel: Kernel, operands: dict[str, Value], **options: int) -> None:
        out = operands["out"]
        require(out.group != ONCE, "a linear layer that is not applied to whole tokens")
        self.instructions.append(Instruction(op, out.group, out.width, dict(operands), dict(options), kernel))

    def compute(self, op: Op, width: int, a: Value, b: Value | None = None, **options: float) -> Value:
        """Emits an instruction that fills a new register."""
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
