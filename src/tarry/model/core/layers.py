"""Linear maps and embeddings that cost nothing to construct, may hold rounded weights, and use the native kernel."""

from collections.abc import Container

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tarry.model.core.dispatch import FEW_TOKENS, WEIGHT_TYPES, is_plain, kernels_allowed, primitive

INIT_STD = 0.02


@primitive
def rounded_linear(x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None) -> Tensor:
    """A linear map in the type of x, whose weight is stored in a narrower one."""
    return F.linear(x, dequantize(weight, scales, x.dtype), bias)


def dequantize(weight: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype) if scales is None else weight.to(dtype).mul_(scales[:, None])


def dense_weight(linear: nn.Linear, dtype: torch.dtype) -> Tensor:
    """Its weight, fit to multiply inputs of this type."""
    weight = linear.weight
    return dequantize(weight, getattr(linear, "scales", None), dtype) if _is_rounded(weight, dtype) else weight


def _is_rounded(weight: Tensor, dtype: torch.dtype) -> bool:
    return weight.dtype == torch.int8 or (weight.dtype == torch.bfloat16 and dtype == torch.float32)


class Linear(nn.Linear):
    scales: nn.Parameter | None  # [outputs]: what each row of an int8 weight counts in

    def __init__(self, inputs: int, outputs: int, bias: bool = False, std: float = INIT_STD) -> None:
        super().__init__(inputs, outputs, bias)
        self.std = std  # of the initial weights
        self.register_parameter("scales", None)

    def reset_parameters(self) -> None:
        """Left to `initialise`: a model that is about to be loaded should not draw its weights first."""

    def forward(self, input: Tensor) -> Tensor:
        weight, scales = self.weight, self.scales
        rounded = _is_rounded(weight, input.dtype)
        if (
            kernels_allowed()
            and (rounded or input.numel() <= FEW_TOKENS * self.in_features)
            and input.shape[-1] == weight.shape[1]
            and is_plain(input)
            and is_plain(weight, WEIGHT_TYPES)
            and weight.is_contiguous()
            and (scales is None or is_plain(scales))
        ):
            from tarry.kernels.launch import linear  # only now, because importing Numba takes a while

            output = linear(input, weight, scales)
            return output if self.bias is None else output + self.bias
        return rounded_linear(input, weight, scales, self.bias) if rounded else super().forward(input)


class Embedding(nn.Embedding):
    scales: nn.Parameter | None

    def __init__(self, rows: int, width: int) -> None:
        super().__init__(rows, width)
        self.register_parameter("scales", None)

    def reset_parameters(self) -> None:
        """Left to `initialise`."""

    def forward(self, input: Tensor) -> Tensor:
        rows = super().forward(input)
        if self.scales is None:
            return rows
        return rows.to(self.scales.dtype) * F.embedding(input, self.scales.unsqueeze(1))


@torch.no_grad()
def init_weights(module: nn.Module, skip: Container[str] = ()) -> None:
    """Draw the weights that construction left unset, except those named in `skip`."""
    # A pathway's come last, so that a seed gives the same backbone with it and without.
    for name, weight in sorted(module.named_parameters(), key=lambda named: ".pathway." in named[0]):
        owner, _, role = name.rpartition(".")
        if name not in skip and isinstance(part := module.get_submodule(owner), Linear | Embedding):
            weight.normal_(std=getattr(part, "std", INIT_STD)) if role == "weight" else weight.zero_()
