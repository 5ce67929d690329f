"""Compiles the innermost loops for an instruction set, and loads them."""

import hashlib
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from tarry.errors import TarryError
from tarry.files import write_bytes
from tarry.kernels.instructions import LIBRARY
from tarry.kernels.isa import InstructionSet
from tarry.kernels.jit import cache_folder
from tarry.kernels.simd import blocks, channels, packing, quantizing, rows, softmax
from tarry.kernels.simd.builder import Builder, Prefetcher, Value

FUNCTIONS: list[Callable[..., None]] = [
    *(rows.multiply_float32, rows.multiply_bfloat16, rows.multiply_bfloat16_inputs),
    *(blocks.multiply_int8, blocks.stream_int8, blocks.multiply_packed, packing.pack_int8, packing.pack_keys),
    *(quantizing.quantize_int8, quantizing.quantize_bfloat16, softmax.softmax, softmax.merge),
    *(channels.list_channels, channels.multiply_channels),
]

_engines: list[Any] = []  # An engine owns the memory of its machine code.


def compile_library(isa: InstructionSet, triple: str) -> bytes:
    """Returns an object file."""
    module = ir.Module()
    for function in FUNCTIONS:
        _emit(module, isa, function)
    machine = _target_machine(isa, triple)
    module.triple, module.data_layout = triple, str(machine.target_data)
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return machine.emit_object(parsed)


def _emit(module: Any, isa: InstructionSet, function: Callable[..., None]) -> None:
    """Each parameter is one int64, or one for each field of a named tuple, or two for a prefetcher."""
    kinds = [parameter.annotation for parameter in inspect.signature(function).parameters.values()][1:]
    sizes = [1 if kind is Value else 2 if kind is Prefetcher else len(kind._fields) for kind in kinds]
    b = Builder(module, isa, function.__name__, sum(sizes))
    given, arguments = iter(b.arguments), []
    for kind, size in zip(kinds, sizes, strict=True):
        values = list(islice(given, size))
        arguments.append(
            values[0] if kind is Value else Prefetcher(b, *values) if kind is Prefetcher else kind(*values)
        )
    function(b, *arguments)
    b.ir.ret_void()


def _target_machine(isa: InstructionSet, triple: str) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join(f"+{feature}" for feature in isa.features)
    return llvm.Target.from_triple(triple).create_target_machine(features=features, opt=3, jit=True)


@cache
def load_library(isa: InstructionSet) -> NDArray[np.void]:
    """Returns a LIBRARY record, which has the address of each function."""
    triple = llvm.get_process_triple()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine(isa, triple))
    engine.add_object_file(llvm.ObjectFileRef.from_data(_object_file(isa, triple)))
    engine.finalize_object()
    _engines.append(engine)
    table = np.zeros(1, LIBRARY)
    for name in ("lanes", "integer_bytes", "group_bytes", "stream_tokens"):
        table[name] = getattr(isa, name)
    for function in FUNCTIONS:
        table[function.__name__] = engine.get_function_address(function.__name__)
    return table


def _object_file(isa: InstructionSet, triple: str) -> bytes:
    """The cached file starts with its checksum, because LLVM would crash on a damaged one."""
    path = cache_folder("**/*.py") / f"{isa.name}-{triple}-{llvmlite.__version__}.o"
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    code = compile_library(isa, triple)
    with suppress(OSError, TarryError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(path, hashlib.sha256(code).digest() + code)
    return code
