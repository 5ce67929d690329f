"""Dot products of a few weight rows with a few tokens, held in vector registers.

These loops are written as LLVM instructions because the automatic vectoriser keeps only one of the sums
in a register.
"""

from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 8
FLOAT, INDEX = ir.FloatType(), ir.IntType(64)
VECTOR = ir.VectorType(FLOAT, LANES)


def dot_tile(rows: int, tokens: int, unroll: int) -> Any:
    """Make `f(weights, columns, inputs)`, which returns the rows × tokens dot products, row by row.

    `weights` is the address of `rows` consecutive rows, and `inputs` a tuple of `tokens` addresses.
    """

    @intrinsic
    def tile(typing_context: Any, weights: Any, columns: Any, inputs: Any) -> Any:
        result = types.UniTuple(types.float32, rows * tokens)
        return result(types.int64, types.int64, types.UniTuple(types.int64, tokens)), emit

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        weights, columns, inputs = arguments
        first_row = builder.inttoptr(weights, FLOAT.as_pointer())
        row_starts = [builder.gep(first_row, [builder.mul(columns, INDEX(row))]) for row in range(rows)]
        token_starts = [builder.inttoptr(x, FLOAT.as_pointer()) for x in cgutils.unpack_tuple(builder, inputs)]
        pairs = list(product(range(rows), range(tokens)))

        def accumulate(kind: Any, lanes: int, copies: int, start: Any) -> tuple[list[Any], Any]:
            """Sum whole strides from `start`. Returns each pair's sum, and where the loop stopped."""
            stride = INDEX(lanes * copies)
            stop = builder.sub(columns, builder.urem(builder.sub(columns, start), stride))
            sums = [[cgutils.alloca_once_value(builder, kind(None)) for _ in pairs] for _ in range(copies)]
            with cgutils.for_range_slice(builder, start, stop, stride) as (column, _):
                for copy in range(copies):
                    at = builder.add(column, INDEX(copy * lanes))
                    w = [_load(builder, pointer, at, kind) for pointer in row_starts]
                    for token, pointer in enumerate(token_starts):
                        x = _load(builder, pointer, at, kind)
                        for row in range(rows):
                            total = sums[copy][row * tokens + token]
                            term = builder.fmul(w[row], x, flags=["contract"])
                            builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
            return [_add_up(builder, [builder.load(s) for s in own]) for own in zip(*sums, strict=True)], stop

        bulk, stop = accumulate(VECTOR, LANES, unroll, INDEX(0))
        rest, _ = accumulate(FLOAT, 1, 1, stop)
        results = [builder.fadd(_sum_lanes(builder, a), b) for a, b in zip(bulk, rest, strict=True)]
        return context.make_tuple(builder, signature.return_type, results)

    return tile


def _load(builder: Any, start: Any, index: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(builder.gep(start, [index]), kind.as_pointer()), align=4)


def _add_up(builder: Any, terms: list[Any]) -> Any:
    half = len(terms) // 2
    return builder.fadd(_add_up(builder, terms[:half]), _add_up(builder, terms[half:])) if half else terms[0]


def _sum_lanes(builder: Any, vector: Any) -> Any:
    reduce = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(FLOAT, [FLOAT, VECTOR]), f"llvm.vector.reduce.fadd.v{LANES}f32"
    )
    return builder.call(reduce, [FLOAT(-0.0), vector], fastmath=["reassoc"])
