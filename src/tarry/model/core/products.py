"""Float32 matrix products with gradients, through oneDNN where that is faster than PyTorch's default."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from tarry.kernels.dispatch import is_plain
from tarry.kernels.isa import is_zen_with_avx512

MIN_MACS = 1 << 25  # oneDNN compiles a kernel for each new shape, which a smaller product would not repay.


@cache
def onednn_pays() -> bool:
    """The default is MKL, which uses AVX-512 only on Intel's processors.

    This depends on the processor and not on a timing, so that a resumed run computes the same bits.
    """
    return torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available() and is_zen_with_avx512()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes `F.linear`, through oneDNN where that is faster."""
    if (
        torch.compiler.is_compiling()
        or not (is_plain(x) and is_plain(weight) and x.shape[-1] == weight.shape[1])
        or x.numel() * len(weight) < MIN_MACS
        or torch.is_autocast_enabled("cpu")
        or is_in_torch_dispatch_mode()
        or torch._C._are_functorch_transforms_active()
        or torch.overrides.has_torch_function((x, weight))
        or not (torch.backends.mkldnn.enabled and onednn_pays())
    ):
        return F.linear(x, weight, bias)
    output = _Product.apply(x.reshape(-1, x.shape[-1]), weight).view(*x.shape[:-1], -1)
    return output if bias is None else output + bias


def grouped_linear(x: Tensor, weights: Sequence[Tensor], ends: Tensor) -> Tensor:
    """Each of the weights [outputs, inputs] takes the rows of x up to its end. Autocast does not know this product."""
    dtype = torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype
    output = torch._grouped_mm(x.to(dtype).contiguous(), torch.stack(list(weights)).to(dtype).mT, offs=ends)
    if output.requires_grad:
        output.register_hook(Tensor.contiguous)  # Its backward pass takes no broadcast gradient.
    return output


class _Product(torch.autograd.Function):
    """a [m, k] times the transpose of b [n, k]."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        ctx.save_for_forward(a, b)
        # oneDNN reads b by rows or by columns, and has no fast kernel for other strides.
        return torch.ops.mkldnn._linear_pointwise(a, b if b.T.is_contiguous() else b.contiguous(), None, "none", [], "")

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        a, b = ctx.saved_tensors
        return F.linear(tangents[0], b) + F.linear(a, tangents[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (a, b), (needs_a, needs_b) = ctx.saved_tensors, ctx.needs_input_grad
        a_gradient = _Product.apply(gradient, b.T) if needs_a else None
        if not needs_b:
            return a_gradient, None
        # The first operand is copied if it is transposed, so it should be the smaller.
        is_smaller = gradient.numel() <= a.numel()
        return a_gradient, _Product.apply(gradient.T, a.T) if is_smaller else _Product.apply(a.T, gradient.T).T
