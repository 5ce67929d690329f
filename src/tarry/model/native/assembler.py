"""Allocates a tape's registers, and builds the executor's table of instructions."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tarry.kernels.formats import LINE
from tarry.kernels.instructions import CHUNK, INSTRUCTION, KINDS, Op
from tarry.model.native.tape import Instruction, Register, Value

FLOATS_PER_LINE = LINE // 4


def group_linear_layers(instructions: Sequence[Instruction]) -> list[Instruction]:
    """Moves each linear layer up to the last one with the same input, and quantizes that input once."""
    runs: list[list[Instruction]] = []
    readers: dict[Value, list[Instruction]] = {}  # for each input that has not changed since, the run that read it
    quantized: dict[tuple[Value, float, Value | None], Value] = {}
    same: dict[Value, Value] = {}
    computed = {step.operands["out"].register for step in instructions if "out" in step.operands}
    for step in instructions:
        source, out = step.operands.get("a"), step.operands.get("out")
        if step.op == Op.LINEAR and "d" in step.operands:
            step.operands["d"] = same[step.operands["d"]]
        if step.op == Op.QUANTIZE:
            assert source is not None
            assert out is not None
            same[out] = quantized.setdefault((source, step.options["storage"], step.operands.get("reads")), out)
            if same[out] is out:  # A layer that takes it cannot move up past it.
                readers.pop(source, None)
                runs.append([step])
        elif step.op == Op.CHOOSE_HALVES:
            assert source is not None
            readers.pop(source, None)
            runs.append([step])
        elif step.op == Op.LINEAR and source in readers and step.operands["b"].register not in computed:
            readers[source].append(step)
        else:
            runs.append([step])
            if step.op == Op.LINEAR:
                assert source is not None
                readers[source] = runs[-1]
        if out is not None:
            readers = {value: run for value, run in readers.items() if value.register is not out.register}
            quantized = {key: value for key, value in quantized.items() if key[0].register is not out.register}
    return [step for run in runs for step in run]


def assemble(
    instructions: Sequence[Instruction], pinned: Sequence[Register]
) -> tuple[NDArray[np.void], NDArray[np.float32]]:
    """Returns the table, and the scratch memory [tokens, floats], which starts with the pinned registers."""
    offsets, floats = _allocate(instructions, pinned)
    floats |= FLOATS_PER_LINE  # With an even number of lines, tokens would compete for the same cache sets.
    storage = np.zeros(CHUNK * floats + FLOATS_PER_LINE, np.float32)
    start = -storage.ctypes.data // 4 % FLOATS_PER_LINE
    scratch = storage[start : start + CHUNK * floats].reshape(CHUNK, floats)

    table = np.zeros(len(instructions), INSTRUCTION)
    for step, instruction in zip(table, instructions, strict=True):
        step["op"], step["group"], step["width"] = instruction.op, instruction.group, instruction.width
        step["kind"] = KINDS[instruction.op]
        for name, option in instruction.options.items():
            step[name] = option
        for name, value in instruction.operands.items():
            if value.register.shared is None:
                step[name] = scratch.ctypes.data + 4 * (offsets[value.register] + value.offset)
                step[f"{name}_stride"] = 4 * floats
            else:
                step[name] = value.register.shared.data_ptr() + value.register.element_size * value.offset
    return table, scratch


def _allocate(instructions: Sequence[Instruction], pinned: Sequence[Register]) -> tuple[dict[Register, int], int]:
    """A register's memory is reused after its last use, so the scratch stays in the processor's cache."""
    offsets, end = {}, 0
    for register in pinned:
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
