"""Linear layers and embeddings whose weights may be in any format, and how those weights are allocated."""

from collections.abc import Container, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tarry.model.core.dispatch import FEW_TOKENS, is_plain, kernels_allowed, primitive
from tarry.model.core.weights import FORMATS_BY_DTYPE, WeightFormat, dequantize, format_of

INIT_STD = 0.02
MIN_QUANTIZED_ROWS = 3  # A matrix with fewer rows computes a router's scores, which are worth keeping exact.
ALIGNMENT = 64  # bytes


@primitive
def quantized_linear(x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None) -> Tensor:
    """A linear layer in the type of x, whose weight is stored in a narrower type."""
    return F.linear(x, dequantize(weight, scales, x.dtype), bias)


def dense_weight(linear: nn.Linear, dtype: torch.dtype) -> Tensor:
    """The layer's weight, ready to multiply inputs of this type."""
    weight = linear.weight
    return dequantize(weight, getattr(linear, "scales", None), dtype) if _is_narrower(weight, dtype) else weight


def _is_narrower(weight: Tensor, dtype: torch.dtype) -> bool:
    return format_of(weight).is_quantized or (weight.dtype == torch.bfloat16 and dtype == torch.float32)


class Linear(nn.Linear):
    scales: nn.Parameter | None  # Only a quantized weight has scales.

    def __init__(self, inputs: int, outputs: int, bias: bool = False, std: float = INIT_STD) -> None:
        super().__init__(inputs, outputs, bias)
        self.std = std  # `init_weights` draws with this standard deviation.
        self.register_parameter("scales", None)

    def reset_parameters(self) -> None:
        """`init_weights` does this, so that a model that is about to be loaded draws nothing."""

    def forward(self, input: Tensor) -> Tensor:
        weight, scales = self.weight, self.scales
        narrower = _is_narrower(weight, input.dtype)
        if (
            kernels_allowed()
            and (narrower or input.numel() <= FEW_TOKENS * self.in_features)
            and input.shape[-1] == weight.shape[1]
            and is_plain(input)
            and is_plain(weight, FORMATS_BY_DTYPE)
            and weight.is_contiguous()
            and (scales is None or is_plain(scales))
        ):
            from tarry.kernels.launch import linear  # Importing Numba is slow, so it waits until now.

            output = linear(input, weight, scales, FORMATS_BY_DTYPE[weight.dtype].kernel)
            return output if self.bias is None else output + self.bias
        return quantized_linear(input, weight, scales, self.bias) if narrower else super().forward(input)


class Embedding(nn.Embedding):
    scales: nn.Parameter | None

    def __init__(self, rows: int, width: int) -> None:
        super().__init__(rows, width)
        self.register_parameter("scales", None)

    def reset_parameters(self) -> None:
        """`init_weights` does this."""

    def forward(self, input: Tensor) -> Tensor:
        return format_of(self.weight).dequantize_rows(super().forward(input), input, self.scales)


@torch.no_grad()
def init_weights(model: nn.Module, skip: Container[str] = ()) -> None:
    """Draws the weights of every Linear and Embedding, except those named in `skip`."""
    # A pathway's weights are drawn last, so that a seed gives the same backbone with and without the pathway.
    for name, weight in sorted(model.named_parameters(), key=lambda named: ".pathway." in named[0]):
        module_name, _, role = name.rpartition(".")
        module = model.get_submodule(module_name)
        if name in skip or not isinstance(module, Linear | Embedding):
            continue
        if role == "weight":
            weight.normal_(std=getattr(module, "std", INIT_STD))
        else:
            weight.zero_()


def matrices(model: nn.Module) -> Iterator[tuple[str, Linear | Embedding]]:
    """The modules whose weights follow the model's format."""
    for name, module in model.named_modules():
        if isinstance(module, Linear | Embedding) and len(module.weight) >= MIN_QUANTIZED_ROWS:
            yield name, module


def allocate_matrices(model: nn.Module, weight_format: WeightFormat, device: torch.device) -> None:
    """Gives the matrices new, uninitialised weights in this format. Tied weights stay tied."""
    old_weights = list({id(module.weight): module.weight for _, module in matrices(model)}.values())
    new_weights = _empty_tensors([old.shape for old in old_weights], weight_format.dtype, device)
    replacements = {}
    for old, weight in zip(old_weights, new_weights, strict=True):
        shape = weight_format.scales_shape(old.shape)
        scales = None if shape is None else nn.Parameter(old.new_empty(shape), requires_grad=False)
        replacements[id(old)] = nn.Parameter(weight, requires_grad=not weight_format.is_quantized), scales
    for _, module in matrices(model):
        module.weight, module.scales = replacements[id(module.weight)]


@torch.no_grad()
def convert_matrices(model: nn.Module, weight_format: WeightFormat) -> None:
    """Converts the floating-point matrices that are not yet in this format."""
    for name, module in matrices(model):
        source = module.weight
        if format_of(source) != weight_format:
            allocate_matrices(module, weight_format, source.device)
            weight_format.quantize(source, module.weight, module.scales, name)


def _empty_tensors(shapes: list[torch.Size], dtype: torch.dtype, device: torch.device) -> Iterator[Tensor]:
    """On a CPU the tensors share one NumPy array, because NumPy asks for huge pages, which are faster to read."""
    if device.type != "cpu":
        yield from (torch.empty(shape, dtype=dtype, device=device) for shape in shapes)
        return
    sizes = [shape.numel() * dtype.itemsize for shape in shapes]
    memory, start = np.empty(sum(sizes) + ALIGNMENT * len(sizes), np.uint8), 0
    for shape, size in zip(shapes, sizes, strict=True):
        start += -(memory.ctypes.data + start) % ALIGNMENT
        yield torch.from_numpy(memory[start : start + size]).view(dtype).view(shape)
        start += size
