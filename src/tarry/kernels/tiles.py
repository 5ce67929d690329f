"""The innermost loops: a few sums at once, held in vector registers.

They are written as LLVM instructions because the automatic vectoriser keeps only one sum in a register.
Each tile is emitted in all its shapes, and chooses among them when it is called.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tarry.kernels.instructions import Storage
from tarry.kernels.memory import INT32, INT64, LINE, call, emit_prefetch

LANES = 8
ROWS, COLUMNS = 3, 4  # 12 sums, 3 rows and 1 column fill the 16 vector registers of AVX2
MAX_TILE_TOKENS = 6  # A tile of 2 rows takes this many, so each weight is converted once for more tokens.
SPAN = 64  # Attention takes this many keys at a time.
PREFETCH_BYTES = 2048  # The prefetch starts this far past the current rows.

FLOAT = ir.FloatType()
ELEMENTS = {Storage.FLOAT32: FLOAT, Storage.BFLOAT16: ir.IntType(16), Storage.INT8: ir.IntType(8)}
ADDRESSES = types.UniTuple(types.int64, MAX_TILE_TOKENS)


@intrinsic
def multiply_tile(typing_context: Any, storage: Any, count: Any, outs: Any, tokens: Any, block: Any) -> Any:
    """For the first `count` tokens, stores or adds to out [rows] a block of weights times the token.

    `block` is its address, its scales' or 0, its rows and columns, the bytes from row to row, and whether to add.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        storage, count = arguments[:2]
        outs, tokens, block = (cgutils.unpack_tuple(builder, values) for values in arguments[2:])
        for kind in _cases(builder, storage, Storage):
            for used in _cases(builder, count, range(1, MAX_TILE_TOKENS + 1)):
                _call_outlined(builder, _multiply, (Storage(kind), used), [*block, *outs[:used], *tokens[:used]])

    return types.void(types.int64, types.int64, ADDRESSES, ADDRESSES, types.UniTuple(types.int64, 6)), emit


def _multiply(builder: Any, kind: Storage, count: int, *arguments: Any) -> None:
    (weights, scales, rows, size, row_bytes, adds), outs, tokens = (
        arguments[:6],
        arguments[6:-count],
        arguments[-count:],
    )
    prefetches = kind != Storage.FLOAT32 or count < 3  # Wider rows would push the tokens out of the L1 cache.
    for _, band, top in _strides(builder, rows, (1, ROWS if count <= COLUMNS else 2), (1, 1)):
        starts = [builder.add(weights, builder.mul(builder.add(top, INT64(row)), row_bytes)) for row in range(band + 1)]
        ahead = [(builder.add(starts[band], INT64(PREFETCH_BYTES)), band * kind.value)] * prefetches
        sums = _dots(builder, kind, starts[:band], tokens, size, ahead)
        scale = cgutils.alloca_once_value(builder, ir.VectorType(FLOAT, band)(1))
        with builder.if_then(builder.icmp_signed("!=", scales, INT64(0))):
            builder.store(_load(builder, scales, top, band), scale)
        totals, together = [], 4 // band
        for first in range(0, count, together):
            accumulators = [row[token] for token in range(first, min(count, first + together)) for row in sums]
            added = _sum_lanes(builder, accumulators)
            parts = (_shuffle(builder, added, added, range(at, at + band)) for at in range(0, len(accumulators), band))
            totals += [builder.fmul(part, builder.load(scale)) for part in parts]
        for adding in _cases(builder, adds, (0, 1)):
            for out, total in zip(outs, totals, strict=True):
                result = builder.fadd(total, _load(builder, out, top, band)) if adding else total
                builder.store(result, _pointer(builder, out, top, FLOAT, band), align=4)


def _over_entries(body: Callable[..., None]) -> Any:
    """Makes `f(count, prefetches, (out, left, base, offsets, entries, size))`, for up to ROWS heads.

    The entries lie at `offsets` from `base`. With `prefetches`, SPAN more offsets say what to prefetch.
    """

    @intrinsic
    def tile(typing_context: Any, count: Any, prefetches_next: Any, operands: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            operands = cgutils.unpack_tuple(builder, arguments[2])
            for used in _cases(builder, arguments[0], range(1, ROWS + 1)):
                for prefetches in _cases(builder, arguments[1], (0, 1)):
                    _call_outlined(builder, body, (used, prefetches), operands)

        return types.void(types.int64, types.int64, types.UniTuple(types.int64, 6)), emit

    return tile


def _score(builder: Any, count: int, prefetches_next: int, *operands: Any) -> None:
    """scores [count, SPAN] = queries [count, size] times the keys, up to a whole multiple of COLUMNS."""
    scores, queries, keys, offsets, entries, size = operands
    rows = [_offset(builder, queries, size, 4 * row) for row in range(count)]
    with _loop(builder, INT64(0), entries, INT64(COLUMNS)) as first:
        columns = [_entry(builder, keys, offsets, first, column) for column in range(COLUMNS)]
        ahead = [
            (_entry(builder, keys, offsets, first, SPAN + column), 4) for column in range(COLUMNS * prefetches_next)
        ]
        for row, sums in enumerate(_dots(builder, Storage.FLOAT32, rows, columns, size, ahead)):
            cell = _pointer(builder, scores, builder.add(first, INT64(row * SPAN)), FLOAT, COLUMNS)
            builder.store(_sum_lanes(builder, sums), cell, align=4)


def _add(builder: Any, count: int, prefetches_next: int, *operands: Any) -> None:
    """out [count, size] += weights [count, SPAN] times the values."""
    out, weights, values, offsets, entries, size = operands
    rows = [_offset(builder, out, size, 4 * row) for row in range(count)]
    for lanes, vectors, start in _strides(builder, size, (LANES, COLUMNS), (LANES, 1), (1, 1)):
        places = [builder.add(start, INT64(lanes * vector)) for vector in range(vectors)]
        sums = [[cgutils.alloca_once_value(builder, _load(builder, row, at, lanes)) for at in places] for row in rows]
        with _loop(builder, INT64(0), entries, INT64(1)) as entry:
            if prefetches_next and lanes > 1:
                _prefetch(builder, _entry(builder, values, offsets, entry, SPAN), 4, start, lanes * vectors)
            shares = [_load(builder, weights, builder.add(entry, INT64(SPAN * row)), 1) for row in range(count)]
            shares = [_shuffle(builder, share, share, [0] * lanes) for share in shares]
            address = _entry(builder, values, offsets, entry, 0)
            for vector, at in enumerate(places):
                value = _load(builder, address, at, lanes)
                for accumulators, share in zip(sums, shares, strict=True):
                    _accumulate(builder, accumulators[vector], share, value)
        for row, accumulators in zip(rows, sums, strict=True):
            for at, total in zip(places, accumulators, strict=True):
                builder.store(builder.load(total), _pointer(builder, row, at, FLOAT, lanes), align=4)


score_keys, add_values = _over_entries(_score), _over_entries(_add)


@intrinsic
def largest(typing_context: Any, scores: Any) -> Any:
    """The largest of SPAN floats. It may overlook a NaN."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        top = _load(builder, arguments[0], INT64(0), SPAN)
        while (half := top.type.count // 2) > 0:
            low, high = (_shuffle(builder, top, top, range(start, start + half)) for start in (0, half))
            top = builder.select(builder.fcmp_ordered(">", low, high), low, high)
        return builder.extract_element(top, INT32(0))

    return types.float32(types.int64), emit


def _dots(builder: Any, kind: Storage, rows: Any, columns: Any, size: Any, ahead: Any) -> list[list[Any]]:
    """[row][column]: a vector whose lanes add up to their dot product.

    On the way it prefetches from each (address, bytes for each value of a row) in `ahead`.
    """
    copies = 2 if 2 * len(rows) * len(columns) <= ROWS * COLUMNS else 1  # More sums in flight hide the latency.
    zeros = ir.VectorType(FLOAT, LANES)(None)
    sums = [[[cgutils.alloca_once_value(builder, zeros) for _ in range(copies)] for _ in columns] for _ in rows]
    for lanes, vectors, start in _strides(builder, size, (LANES, 2), (1, 1)):
        for address, element_bytes in ahead if lanes > 1 else ():
            _prefetch(builder, address, element_bytes, start, lanes * vectors)
        for vector in range(vectors):
            at = builder.add(start, INT64(lanes * vector))
            left = [_filled(builder, _load(builder, row, at, lanes, kind)) for row in rows]
            for column, address in enumerate(columns):
                right = _filled(builder, _load(builder, address, at, lanes))
                for accumulators, weights in zip(sums, left, strict=True):
                    _accumulate(builder, accumulators[column][vector % copies], weights, right)
    return [[reduce(builder.fadd, map(builder.load, parts)) for parts in accumulators] for accumulators in sums]


def _call_outlined(builder: Any, body: Callable[..., None], shape: tuple[int, ...], arguments: Sequence[Any]) -> None:
    """Emits `body` as a function of its own, so that the caller's values do not crowd it out of the registers."""
    name = ".".join([f"tarry.{body.__name__}", *(str(int(number)) for number in shape)])
    if (function := builder.module.globals.get(name)) is None:
        function = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [INT64] * len(arguments)), name)
        function.linkage = "internal"
        function.attributes.add("noinline")
        inner = ir.IRBuilder(function.append_basic_block())
        body(inner, *shape, *function.args)
        inner.ret_void()
    builder.call(function, arguments)


@contextmanager
def _loop(builder: Any, start: Any, stop: Any, stride: Any) -> Iterator[Any]:
    """A loop that the compiler does not unroll."""
    with cgutils.for_range_slice(builder, start, stop, stride) as (index, _):
        yield index
        body = builder.block
    no_unrolling = builder.module.add_metadata(["llvm.loop.unroll.disable"])
    hints = ir.MDValue(builder.module, [], name=str(len(builder.module.metadata)))
    hints.operands = (hints, no_unrolling)  # LLVM wants a loop's metadata to start with itself.
    body.terminator.set_metadata("llvm.loop", hints)


def _entry(builder: Any, base: Any, offsets: Any, index: Any, further: int) -> Any:
    cell = builder.gep(builder.inttoptr(offsets, INT64.as_pointer()), [builder.add(index, INT64(further))])
    return builder.add(base, builder.load(cell))


def _prefetch(builder: Any, address: Any, element_bytes: int, start: Any, values: int) -> None:
    for line in range(0, element_bytes * values, LINE):
        emit_prefetch(builder, _offset(builder, builder.add(address, INT64(line)), start, element_bytes))


def _cases(builder: Any, chooser: Any, cases: Iterable[int]) -> Iterator[int]:
    """What the caller emits for each case runs only where `chooser` equals it."""
    for case in cases:
        with builder.if_then(builder.icmp_signed("==", chooser, INT64(int(case)))):
            yield case


def _strides(builder: Any, size: Any, *shapes: tuple[int, int]) -> Iterator[tuple[int, int, Any]]:
    """Loops that cover `size` values: for each (lanes, vectors), as many whole strides as are left."""
    done = INT64(0)
    for lanes, vectors in shapes:
        stride = INT64(lanes * vectors)
        stop = builder.sub(size, builder.urem(size, stride))
        with _loop(builder, done, stop, stride) as start:
            yield lanes, vectors, start
        done = stop


def _offset(builder: Any, address: Any, index: Any, stride: int) -> Any:
    return builder.add(address, builder.mul(index, INT64(stride)))


def _pointer(builder: Any, address: Any, index: Any, element: Any, lanes: int) -> Any:
    first = builder.gep(builder.inttoptr(address, element.as_pointer()), [index])
    return builder.bitcast(first, ir.VectorType(element, lanes).as_pointer())


def _load(builder: Any, address: Any, index: Any, lanes: int, kind: Storage = Storage.FLOAT32) -> Any:
    """Loads a vector, converted to float32."""
    stored = builder.load(_pointer(builder, address, index, ELEMENTS[kind], lanes), align=kind.value)
    if kind == Storage.INT8:
        return builder.sitofp(stored, ir.VectorType(FLOAT, lanes))
    if kind == Storage.BFLOAT16:  # the upper half of a float32
        words = ir.VectorType(INT32, lanes)
        return builder.bitcast(builder.shl(builder.zext(stored, words), words(16)), ir.VectorType(FLOAT, lanes))
    return stored


def _shuffle(builder: Any, first: Any, second: Any, lanes: Iterable[int]) -> Any:
    chosen = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, len(chosen))(chosen))


def _filled(builder: Any, vector: Any) -> Any:
    """Pads a single value with zeros, up to LANES."""
    count = vector.type.count
    return vector if count == LANES else _shuffle(builder, vector, vector.type(None), [0] + [1] * (LANES - 1))


def _accumulate(builder: Any, total: Any, a: Any, b: Any) -> None:
    builder.store(call(builder, f"llvm.fmuladd.v{a.type.count}f32", a.type, [a, b, builder.load(total)]), total)


def _sum_lanes(builder: Any, vectors: list[Any]) -> Any:
    """Up to four vectors -> one vector of their sums, in far fewer steps than each would take alone."""

    def fold(a: Any, b: Any, first: list[int], second: list[int]) -> Any:
        return builder.fadd(_shuffle(builder, a, b, first), _shuffle(builder, a, b, second))

    low, high = [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]
    a, b, c, d = (vectors * 4)[:4]
    halves = fold(
        fold(a, b, low, high), fold(c, d, low, high), [0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]
    )
    return fold(halves, halves, [0, 1, 2, 3][: len(vectors)], [4, 5, 6, 7][: len(vectors)])
