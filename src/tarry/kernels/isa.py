"""The instruction sets that the kernels are generated for, and which of them this processor has."""

import os
import platform
from dataclasses import dataclass
from functools import cache
from typing import Literal

from tarry.errors import TarryError

VARIABLE = "TARRY_ISA"


@dataclass(frozen=True)
class InstructionSet:
    name: str
    architecture: str  # This is empty if any will do.
    features: tuple[str, ...]  # as LLVM names them
    lanes: int  # float32 values in a vector register
    registers: int
    integer_dot: Literal["vpdpbusd", "sdot", "pmaddwd", "generic"]

    @property
    def integer_bytes(self) -> int:
        """Without a dot product of bytes, int8 values are multiplied as int16. The sums are the same."""
        return 1 if self.integer_dot in ("vpdpbusd", "sdot") else 2

    @property
    def has_bfloat16(self) -> bool:
        return "avx512bf16" in self.features


_AVX2 = ("avx2", "fma", "popcnt", "lzcnt")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

# The fastest comes first.
INSTRUCTION_SETS = {
    isa.name: isa
    for isa in (
        InstructionSet("avx512-bf16", "x86_64", (*_AVX512, "avx512vnni", "avx512bf16"), 16, 32, "vpdpbusd"),
        InstructionSet("avx512-vnni", "x86_64", (*_AVX512, "avx512vnni"), 16, 32, "vpdpbusd"),
        InstructionSet("avx512", "x86_64", _AVX512, 16, 32, "pmaddwd"),
        InstructionSet("avx-vnni", "x86_64", (*_AVX2, "avxvnni"), 8, 16, "vpdpbusd"),
        InstructionSet("avx2", "x86_64", _AVX2, 8, 16, "pmaddwd"),
        InstructionSet("neon-dot", "aarch64", ("dotprod",), 4, 32, "sdot"),
        InstructionSet("generic", "", (), 4, 16, "generic"),
    )
}


@cache
def supported() -> list[str]:
    import llvmlite.binding as llvm  # This loads all of LLVM, so it waits until a kernel is needed.

    machine = platform.machine().lower()
    architecture = {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)
    features = llvm.get_host_cpu_features()
    if platform.system() == "Darwin" and architecture == "aarch64":  # LLVM may list no features here.
        features["dotprod"] = True
    return [
        isa.name
        for isa in INSTRUCTION_SETS.values()
        if isa.architecture in ("", architecture) and all(map(features.get, isa.features))
    ]


def cpu_has_bfloat16() -> bool:
    return instruction_set().has_bfloat16


def is_zen_with_avx512() -> bool:
    import llvmlite.binding as llvm

    return "avx512" in supported() and llvm.get_host_cpu_name().startswith("znver")


def instruction_set() -> InstructionSet:
    """The fastest that this processor has, unless TARRY_ISA names another."""
    name = os.environ.get(VARIABLE) or supported()[0]
    if name not in supported():
        raise TarryError(
            f"{VARIABLE} is {name!r}, which this processor cannot run; choose from {', '.join(supported())}"
        )
    return INSTRUCTION_SETS[name]
