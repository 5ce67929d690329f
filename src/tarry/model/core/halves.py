"""Products that read, for each token, only some halves of each input channel's weights.

An int8 weight s q is the sum of a high half s ((q & -16) + 8), which is a 4-bit weight, and a low half. `reads` is
[tokens, 2, inputs], and is 1 where a token reads a channel's high half and where it reads its low half.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from tarry.model.core.dispatch import primitive
from tarry.model.core.weights import INT8, dequantize_plain, format_of, quantize_plain


@primitive
def choose_halves(x: Tensor, worth: Tensor, price: Tensor) -> tuple[Tensor, Tensor]:
    """x [tokens, inputs], worth [2, inputs] and price [tokens] -> `reads`, and the halves that each token skips."""
    reads = x.detach().float().square()[:, None] * worth > price[:, None, None]
    return reads.to(x.dtype), (~reads).sum((1, 2), dtype=torch.float32)


@primitive
def halves_linear(x: Tensor, reads: Tensor, weight: Tensor, scales: Tensor | None) -> Tensor:
    """The PyTorch version of the kernels' product. It reads every weight, and masks the inputs."""
    (whole, low), (reads_high, reads_low) = whole_and_low(weight, scales, x.dtype), reads.unbind(1)

    def product(inputs: Tensor, rows: slice) -> Tensor:
        return F.linear(inputs * reads_high, whole[rows]) + F.linear(inputs * (reads_low - reads_high), low[rows])

    return product(x, slice(None)) if scales is None else INT8.with_quantized_inputs(product, x, weight)


def whole_and_low(weight: Tensor, scales: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A matrix and its low halves. A floating-point matrix has the high halves of the int8 one that it would become."""
    if format_of(weight).is_quantized:
        assert scales is not None
        integers, plain_scales = INT8.unpack(weight, scales)
        return dequantize_plain(integers, plain_scales, dtype), dequantize_plain(
            (integers & 15) - 8, plain_scales, dtype
        )
    integers, plain_scales = quantize_plain(weight.detach().float())
    high = dequantize_plain((integers & -16) + 8, plain_scales, torch.float32)
    return weight.to(dtype), (weight.detach().float() - high).to(dtype)
