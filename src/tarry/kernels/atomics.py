"""Atomic operations on int64 values that are given by address, and the pauses of a spinning thread."""

import os
import platform
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tarry.kernels.memory import INT32, INT64, call


def _cell(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, INT64.as_pointer())


@intrinsic
def load(typing_context: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(_cell(builder, arguments[0]), "acquire", 8)

    return types.int64(types.int64), emit


@intrinsic
def store(typing_context: Any, address: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store_atomic(arguments[1], _cell(builder, arguments[0]), "release", 8)

    return types.void(types.int64, types.int64), emit


@intrinsic
def add(typing_context: Any, address: Any, amount: Any) -> Any:
    """Returns the value before."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", _cell(builder, arguments[0]), arguments[1], "acq_rel")

    return types.int64(types.int64, types.int64), emit


@intrinsic
def replace_if(typing_context: Any, address: Any, expected: Any, value: Any) -> Any:
    """Returns whether the cell still held what was expected."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        outcome = builder.cmpxchg(_cell(builder, arguments[0]), *arguments[1:], "acq_rel", "acquire")
        return builder.extract_value(outcome, 1)

    return types.boolean(types.int64, types.int64, types.int64), emit


@intrinsic
def pause(typing_context: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if platform.machine().lower() in ("x86_64", "amd64"):
            call(builder, "llvm.x86.sse2.pause", ir.VoidType(), [])

    return types.void(), emit


@intrinsic
def yield_core(typing_context: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        call(builder, "SwitchToThread" if os.name == "nt" else "sched_yield", INT32, [])

    return types.void(), emit
