"""Products that read, for each token, only some halves of each input channel's weights.

An int8 weight s q is the sum of a high half s ((q & -16) + 8), which is a 4-bit weight, and a low half. `reads` is
[tokens, 2, inputs], and is 1 where a token reads a channel's high half and where it reads its low half.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tarry.formats.floats.matrix import FloatMatrix
from tarry.formats.int8.layout import blocked_rows
from tarry.formats.int8.matrix import Int8Matrix
from tarry.formats.int8.rounding import dequantize_plain, quantize_plain
from tarry.formats.matrix import Matrix
from tarry.kernels.dispatch import primitive
from tarry.kernels.instructions import Emitter, Kernel, Op
from tarry.model.channels.lists import lists_width
from tarry.model.native.primitives import records
from tarry.model.native.tape import Tape, require

KERNELS = "tarry.model.channels.kernels"
HALF_BITS = 4


@primitive
def choose_halves(x: Tensor, worth: Tensor, price: Tensor) -> tuple[Tensor, Tensor]:
    """x [tokens, inputs], worth [2, inputs] and price [tokens] -> `reads`, and the halves that each token skips."""
    reads = x.detach().float().square()[:, None] * worth > price[:, None, None]
    return reads.to(x.dtype), (~reads).sum((1, 2), dtype=torch.float32)


@records(choose_halves)
def _record_choice(tape: Tape, x: Tensor, worth: Tensor, price: Tensor) -> tuple[Tensor, Tensor]:
    value, (reads, skipped) = tape.value(x), choose_halves(x, worth, price)
    require(worth.shape == (2, value.width), "a channel's worth that does not fit its input")
    out, count = tape.like(value, 2 * value.width), tape.like(value, 1)
    operands = {"out": out, "a": value, "b": tape.value(price), "c": tape.value(worth), "d": count}
    tape.call(Op.CALL, Kernel(KERNELS, "choose_halves"), operands, size=value.width)
    return tape.define(reads, out), tape.define(skipped, count)


@primitive
def halves_linear(x: Tensor, reads: Tensor, matrix: Matrix) -> Tensor:
    """The PyTorch twin of the kernels' product. It reads every weight, and masks the inputs."""
    (whole, low), (reads_high, reads_low) = whole_and_low(matrix, x.dtype), reads.unbind(1)

    def product(inputs: Tensor, rows: slice) -> Tensor:
        return F.linear(inputs * reads_high, whole[rows]) + F.linear(inputs * (reads_low - reads_high), low[rows])

    return matrix.with_rounded_inputs(product, x) if isinstance(matrix, Int8Matrix) else product(x, slice(None))


@records(halves_linear)
def _record_product(tape: Tape, x: Tensor, reads: Tensor, matrix: Matrix) -> Tensor:
    require(has_kernel(matrix) and x.shape[1:] == matrix.shape[1:], "a matrix that cannot be read by halves")
    out = tape.like(tape.value(x), matrix.shape[0])
    emit_halves_linear(tape, matrix, {"out": out, "a": tape.value(x), "e": tape.value(reads)})
    return tape.define(x.new_zeros(len(x), matrix.shape[0]), out)


def has_kernel(matrix: Matrix) -> bool:
    return isinstance(matrix, Int8Matrix | FloatMatrix) and matrix.is_readable()


def emit_halves_linear(emitter: Emitter, matrix: Matrix, operands: dict[str, Any]) -> None:
    """`operands` has the result `out`, the inputs `a`, the halves to read `e`, and any panels `f`."""
    inputs, x = matrix.shape[1], operands["a"]
    workspace = 2 * 4 * inputs  # one row and its low halves, in float32
    if isinstance(matrix, FloatMatrix):
        matrix.emit_product(emitter, Kernel(KERNELS, "multiply_floats"), operands, workspace)
        return
    assert isinstance(matrix, Int8Matrix)
    if blocked_rows(*matrix.shape):
        operands = operands | {"d": emitter.like(x, lists_width(inputs))}
        listing = {"out": operands["d"], "a": x, "e": operands["e"]}
        emitter.call(Op.PREPARE, Kernel(KERNELS, "list_inputs"), listing, size=inputs)
    matrix.emit_product(emitter, Kernel(KERNELS, "multiply_int8"), operands, workspace, reads_low=False)


def whole_and_low(matrix: Matrix, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A matrix and its low halves. One in another format has the high halves of the int8 one that it would become."""
    if isinstance(matrix, Int8Matrix):
        integers, scales = matrix.saved().values()
        return dequantize_plain(integers, scales, dtype), dequantize_plain((integers & 15) - 8, scales, dtype)
    exact = matrix.dense(torch.float32).detach()
    integers, scales = quantize_plain(exact)
    return matrix.dense(dtype), (exact - dequantize_plain((integers & -16) + 8, scales, torch.float32)).to(dtype)
