"""Linear layers and embeddings whose weights may be in any format, and how those weights are allocated."""

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tarry.errors import TarryError
from tarry.kernels.formats import LINE
from tarry.model.core import products
from tarry.model.core.dispatch import has_storage, is_plain, kernels_allowed, primitive
from tarry.model.core.weights import FORMATS_BY_DTYPE, INT8, SCALES_TYPE, WeightFormat, dequantize, format_of

INIT_STD = 0.02
MIN_QUANTIZED_ROWS = 3  # A matrix with fewer rows computes a router's scores, which are worth keeping exact.

Replacement = Callable[["Linear", Tensor], Tensor | None]  # a layer and its input -> its output, or None for the usual
_replacement: ContextVar[Replacement | None] = ContextVar("tarry_linear", default=None)


@contextmanager
def replacing_linear_layers(replacement: Replacement) -> Iterator[None]:
    """Lets a method compute the linear layers of any mixer or feed-forward network, in this thread."""
    token = _replacement.set(replacement)
    try:
        yield
    finally:
        _replacement.reset(token)


@primitive
def quantized_linear(x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None) -> Tensor:
    """A linear layer in the type of x, whose weight is stored in a narrower type."""
    return format_of(weight).linear(x, weight, scales, bias)


@primitive
def quantized_embedding(ids: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return INT8.lookup(ids, weight, scales, torch.float32)


def dense_weight(linear: nn.Linear, dtype: torch.dtype) -> Tensor:
    """The layer's weight, ready to multiply inputs of this type."""
    weight = linear.weight
    return dequantize(weight, getattr(linear, "scales", None), dtype) if _is_narrower(weight, dtype) else weight


def is_readable_matrix(weight: Tensor, scales: Tensor | None, inputs: int | None = None) -> bool:
    """Whether the kernels can read it without going past the end of its memory."""
    if not (is_plain(weight, FORMATS_BY_DTYPE) and weight.ndim == 2 and weight.is_contiguous() and has_storage(weight)):
        return False
    if scales is not None and not (is_plain(scales, [SCALES_TYPE]) and scales.is_contiguous() and has_storage(scales)):
        return False
    scales_shape = None if scales is None else scales.shape
    return inputs in (None, weight.shape[1]) and scales_shape == format_of(weight).scales_shape(weight.shape)


def _is_narrower(weight: Tensor, dtype: torch.dtype) -> bool:
    return format_of(weight).is_quantized or (weight.dtype == torch.bfloat16 and dtype == torch.float32)


class _Matrix(nn.Module):
    """A state dict holds quantized weights as plain rows, so it does not depend on the kernels' order."""

    weight: Tensor
    scales: nn.Parameter | None  # Only a quantized weight has scales.

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.scales is not None and not keep_vars:
            destination[f"{prefix}weight"], destination[f"{prefix}scales"] = INT8.unpack(self.weight, self.scales)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        integers, scales = (state_dict.get(prefix + name) for name in ("weight", "scales"))
        if self.scales is not None and INT8.fits(integers, scales, self.weight.shape):
            packed = torch.empty_like(self.weight), torch.empty_like(self.scales)
            INT8.pack(integers, scales, *packed)
            state_dict[f"{prefix}weight"], state_dict[f"{prefix}scales"] = packed
        elif self.scales is not None and (integers is None) != (scales is None):
            raise TarryError(f"{prefix}weight and {prefix}scales can only be loaded together; give both or neither")
        super()._load_from_state_dict(state_dict, prefix, *arguments)


class Linear(_Matrix, nn.Linear):
    def __init__(self, inputs: int, outputs: int, bias: bool = False, std: float = INIT_STD) -> None:
        super().__init__(inputs, outputs, bias)
        self.std = std  # `init_weights` draws with this standard deviation.
        self.register_parameter("scales", None)

    def reset_parameters(self) -> None:
        """`init_weights` does this, so that a model that is about to be loaded draws nothing."""

    def forward(self, input: Tensor) -> Tensor:
        replacement = None if torch.compiler.is_compiling() else _replacement.get()
        if replacement is not None and (replaced := replacement(self, input)) is not None:
            return replaced
        weight, scales = self.weight, self.scales
        narrower = _is_narrower(weight, input.dtype)
        if kernels_allowed() and is_plain(input) and is_readable_matrix(weight, scales, input.shape[-1]):
            from tarry.kernels.launch import linear  # Importing Numba is slow, so it waits until now.

            output = linear(input, weight, scales, FORMATS_BY_DTYPE[weight.dtype].kernel)
            return output if self.bias is None else output + self.bias
        return (
            quantized_linear(input, weight, scales, self.bias)
            if narrower
            else products.linear(input, weight, self.bias)
        )


class Embedding(_Matrix, nn.Embedding):
    def __init__(self, rows: int, width: int) -> None:
        super().__init__(rows, width)
        self.register_parameter("scales", None)

    def reset_parameters(self) -> None:
        """`init_weights` does this."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) if self.scales is None else quantized_embedding(input, self.weight, self.scales)


def gated(gate: Tensor, values: Tensor, activation: str) -> Tensor:
    """The neurons of SwiGLU, or of GeGLU."""
    return (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")) * values


def scaled(x: Tensor, scale: float) -> Tensor:
    """A scale of 1, which most models have, costs nothing."""
    return x if scale == 1 else x * scale


class ScaledRMSNorm(nn.RMSNorm):
    def __init__(self, width: int, eps: float, scale: float) -> None:
        super().__init__(width, eps)
        self.scale = scale

    def forward(self, x: Tensor) -> Tensor:
        return scaled(super().forward(x), self.scale)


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
    scales_shapes = [shape for old in old_weights if (shape := weight_format.scales_shape(old.shape)) is not None]
    new_scales = _empty_tensors(scales_shapes, SCALES_TYPE, device)
    for old, weight in zip(old_weights, new_weights, strict=True):
        scales = nn.Parameter(next(new_scales), requires_grad=False) if weight_format.is_quantized else None
        replacements[id(old)] = nn.Parameter(weight, requires_grad=not weight_format.is_quantized), scales
    for _, module in matrices(model):
        module.weight, module.scales = replacements[id(module.weight)]


@torch.no_grad()
def convert_matrices(model: nn.Module, weight_format: WeightFormat) -> None:
    """Converts the floating-point matrices that are not yet in this format."""
    stale = {name: module for name, module in matrices(model) if format_of(module.weight) != weight_format}
    sources = {module.weight: (name, module) for name, module in stale.items()}  # A tied weight is converted once.
    if sources:
        allocate_matrices(nn.ModuleList(stale.values()), weight_format, next(iter(sources)).device)
    for source, (name, module) in sources.items():
        weight_format.quantize(source, module.weight, module.scales, name)


def _empty_tensors(shapes: list[torch.Size], dtype: torch.dtype, device: torch.device) -> Iterator[Tensor]:
    """On a CPU the tensors share one NumPy array, because NumPy asks for huge pages, which are faster to read."""
    if device.type != "cpu":
        yield from (torch.empty(shape, dtype=dtype, device=device) for shape in shapes)
        return
    sizes = [shape.numel() * dtype.itemsize for shape in shapes]
    memory, start = np.empty(sum(sizes) + LINE * len(sizes), np.uint8), 0
    for shape, size in zip(shapes, sizes, strict=True):
        start += -(memory.ctypes.data + start) % LINE
        yield torch.from_numpy(memory[start : start + size]).view(dtype).view(shape)
        start += size
