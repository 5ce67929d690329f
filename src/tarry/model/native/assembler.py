"""Allocates a tape's registers, and builds the executor's table of instructions."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tarry.kernels.instructions import CHUNK, INSTRUCTION, KINDS, Op
from tarry.kernels.isa import InstructionSet
from tarry.kernels.layout import LINE
from tarry.model.native.tape import Instruction, Register, Tape, Value

FLOATS_PER_LINE = LINE // 4


def group_linear_layers(tape: Tape) -> list[Instruction]:
    """Moves each linear layer up to the last one with the same input, and prepares that input once.

    A prepared input also serves any subset of its tokens, such as an expert's.
    """
    runs: list[list[Instruction]] = []
    written: dict[Register, int] = {}  # the last run that wrote to each register
    first: dict[object, int] = {}  # the run that a later instruction may share, by what it computes or reads
    same: dict[Value, Value] = {}
    for step in tape.instructions:
        step.operands.update({name: same[value] for name, value in step.operands.items() if value in same})
        inputs = [value for name, value in step.operands.items() if name != "out"]
        key: object = step.operands["a"] if step.op == Op.LINEAR else None
        if step.op == Op.PREPARE:
            key = step.kernel, *(value.within(0) for value in inputs)
        index = first.get(key, -1)
        if (
            key is None
            or index < 0
            or not tape.contains(runs[index][0].group, step.group)
            or any(written.get(value.register, -1) >= index for value in inputs)
        ):
            first[key] = index = len(runs)
            runs.append([step])
        elif step.op == Op.LINEAR:
            runs[index].append(step)
        else:
            same[step.operands["out"]] = runs[index][0].operands["out"].within(step.group)
        if out := step.operands.get("out"):
            written[out.register] = max(index, written.get(out.register, -1))
    return [step for run in runs for step in run]


def assemble(
    instructions: Sequence[Instruction], kept: Sequence[Register], isa: InstructionSet
) -> tuple[NDArray[np.void], NDArray[np.float32]]:
    """Returns the table, and the scratch memory [tokens, floats], which starts with the kept registers."""
    from tarry.kernels.launch import addresses  # Importing Numba is slow, so it waits until now.

    offsets, floats = _allocate(instructions, kept)
    floats |= FLOATS_PER_LINE  # With an even number of lines, tokens would compete for the same cache sets.
    storage = np.zeros(CHUNK * floats + FLOATS_PER_LINE, np.float32)
    start = -storage.ctypes.data // 4 % FLOATS_PER_LINE
    scratch = storage[start : start + CHUNK * floats].reshape(CHUNK, floats)

    table = np.zeros(len(instructions), INSTRUCTION)
    for step, instruction in zip(table, instructions, strict=True):
        step["op"], step["group"], step["width"] = instruction.op, instruction.group, instruction.width
        step["kind"] = KINDS[instruction.op]
        if instruction.kernel:
            step["kernel"], step["loops"] = addresses(instruction.kernel, isa)
        for name, option in instruction.options.items():
            step[name] = option
        for name, value in instruction.operands.items():
            if value.register.shared is None:
                step[name] = scratch.ctypes.data + 4 * (offsets[value.register] + value.offset)
                step[f"{name}_stride"] = 4 * floats
            else:
                step[name] = value.register.shared.data_ptr() + value.register.element_size * value.offset
    return table, scratch


def _allocate(instructions: Sequence[Instruction], kept: Sequence[Register]) -> tuple[dict[Register, int], int]:
    """A register's memory is reused after its last use, so the scratch stays in the processor's cache."""
    offsets, end = {}, 0
    for register in kept:
        offsets[register], end = end, end + register.width
    end = _whole_lines(end)

    used = [
        dict.fromkeys(v.register for v in step.operands.values() if v.register.shared is None) for step in instructions
    ]
    last_use = {
        register: index for index, registers in enumerate(used) for register in registers if register not in offsets
    }
    free: defaultdict[int, list[int]] = defaultdict(list)  # by width
    unused: list[Register] = []
    for index, registers in enumerate(used):
        if _is_whole_copy(instructions[index]):  # If the source is not needed again, the copy can take its place.
            out, source = (instructions[index].operands[name].register for name in ("out", "a"))
            if out not in offsets and last_use.get(source) == index:
                offsets[out], last_use[source] = offsets[source], -1
        for register in registers:
            if register in offsets:
                continue
            if free[register.width]:
                offsets[register] = free[register.width].pop()
            else:
                offsets[register], end = end, end + _whole_lines(register.width)
        unused += [register for register in registers if last_use.get(register) == index]
        if [step.op for step in instructions[index : index + 2]] != [Op.LINEAR] * 2:  # These two may run at once.
            while unused:
                free[unused[-1].width].append(offsets[unused.pop()])
    return offsets, end


def _is_whole_copy(step: Instruction) -> bool:
    return step.op == Op.COPY and all(
        v.register.width == step.width and v.register.shared is None for v in step.operands.values()
    )


def _whole_lines(floats: int) -> int:
    return -(-floats // FLOATS_PER_LINE) * FLOATS_PER_LINE
