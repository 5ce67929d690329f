"""Linear layers and embeddings whose matrix may be in any format, and the small layers around them."""

import math
from collections.abc import Container, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tarry.errors import TarryError
from tarry.formats.floats.matrix import FLOAT_FORMATS
from tarry.formats.matrix import Matrix, Shape
from tarry.kernels.dispatch import is_plain, kernels_allowed, primitive
from tarry.kernels.eager import run_kernels
from tarry.kernels.pinned import Arena
from tarry.model.core import products
from tarry.model.core.modules import Module, RMSNorm

INIT_STD = 0.02
MIN_QUANTIZED_ROWS = 3  # A matrix with fewer rows computes a router's scores, which are worth keeping exact.

_measured: WeakKeyDictionary[nn.Module, tuple[int, float]] = WeakKeyDictionary()


@primitive
def matrix_linear(x: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
    return matrix.linear(x, bias)


@primitive
def matrix_lookup(ids: Tensor, matrix: Matrix) -> Tensor:
    return matrix.lookup(ids)


@primitive
def ranks(values: Tensor) -> Tensor:
    """[tokens, n] -> the rank of each among its token's values, from 0.0 for the largest. Ties go to the earlier."""
    return values.argsort(dim=-1, descending=True, stable=True).argsort(dim=-1).float()


def dense_weight(linear: nn.Linear, dtype: torch.dtype) -> Tensor:
    """The layer's weight, ready to multiply inputs of this type."""
    return linear.matrix.dense(dtype) if isinstance(linear, Linear) and linear.is_narrower(dtype) else linear.weight


class MatrixLayer(Module):
    """A layer whose parameters store a matrix. A state dict holds them as a file does."""

    weight: Tensor
    shape: Shape
    quantized_format: type[Matrix] | None = None  # A floating-point weight has the format of its type.

    @property
    def format(self) -> type[Matrix]:
        return self.quantized_format or FLOAT_FORMATS[self.weight.dtype]

    @property
    def matrix(self) -> Matrix:
        kind = self.format
        return kind(self.shape, {name: getattr(self, name) for name in kind.tensor_names})

    @matrix.setter
    def matrix(self, matrix: Matrix) -> None:
        """Its tensors must be parameters. Layers that are given the same ones are tied."""
        for name in set(self.format.tensor_names) - set(matrix.tensor_names):
            delattr(self, name)
        for name, tensor in matrix.tensors.items():
            setattr(self, name, tensor)
        self.quantized_format = type(matrix) if matrix.is_quantized else None

    def is_narrower(self, dtype: torch.dtype) -> bool:
        """Whether the matrix must be widened for inputs of this type."""
        return bool(self.quantized_format) or (self.weight.dtype == torch.bfloat16 and dtype == torch.float32)

    def reset_parameters(self) -> None:
        """`init_weights` does this, so that a model that is about to be loaded draws nothing."""

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.quantized_format and not keep_vars:
            destination.update({prefix + name: tensor.detach() for name, tensor in self.matrix.saved().items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, metadata: Any, *arguments: Any) -> None:
        if kind := self.quantized_format:
            given = {name: state_dict[prefix + name] for name in kind.tensor_names if prefix + name in state_dict}
            if 0 < len(given) < len(kind.tensor_names):
                names = " and ".join(prefix + name for name in kind.tensor_names)
                raise TarryError(f"{names} can only be loaded together; give all of them or none")
            if given and (saved := kind(self.shape, given)).is_valid_saved():
                loaded = self.matrix
                if metadata.get("assign_to_params_buffers"):
                    new = {name: nn.Parameter(torch.empty_like(x), False) for name, x in loaded.tensors.items()}
                    self.matrix = loaded = kind(self.shape, new)
                loaded.load(saved)
                self.changes[0] += 1
                state_dict.update({prefix + name: tensor for name, tensor in loaded.tensors.items()})
        super()._load_from_state_dict(state_dict, prefix, metadata, *arguments)


class Linear(MatrixLayer, nn.Linear):
    def __init__(self, inputs: int, outputs: int, bias: bool = False, std: float = INIT_STD) -> None:
        super().__init__(inputs, outputs, bias)
        self.shape, self.std = (outputs, inputs), std  # `init_weights` draws with this standard deviation.

    def forward(self, input: Tensor) -> Tensor:
        suits_kernels = kernels_allowed() and is_plain(input) and input.shape[-1] == self.in_features
        if suits_kernels and (matrix := self.matrix).is_readable():
            output = run_kernels(matrix.emit_linear, input, self.out_features)
            return output if self.bias is None else output + self.bias
        if self.is_narrower(input.dtype):
            return matrix_linear(input, self.matrix, self.bias)
        return products.linear(input, self.weight, self.bias)

    @staticmethod
    def grouped(layers: Sequence["Linear"], ends: Tensor, x: Tensor) -> Tensor:
        """Each layer takes the rows of x up to its end."""

        def product(x: Tensor) -> Tensor:
            return products.grouped_linear(x, [dense_weight(layer, x.dtype) for layer in layers], ends)

        # The backward pass stacks the weights again, so that no copy of them is kept.
        output = checkpoint(product, x, use_reentrant=False, preserve_rng_state=False)
        if layers[0].bias is None:
            return output
        group = torch.bucketize(torch.arange(len(x), device=x.device), ends, right=True)
        return output + torch.stack([layer.bias for layer in layers]).to(output.dtype)[group]


class CappedLinear(Linear):
    def __init__(self, inputs: int, outputs: int, cap: float) -> None:
        super().__init__(inputs, outputs)
        self.cap = cap

    def forward(self, input: Tensor) -> Tensor:
        return capped(super().forward(input), self)


def output_head(width: int, vocab_size: int, cap: float | None) -> Linear:
    return Linear(width, vocab_size) if cap is None else CappedLinear(width, vocab_size, cap)


def capped(logits: Tensor, head: nn.Module) -> Tensor:
    """Finishes a product that was taken with the head's weights."""
    return head.cap * (logits / head.cap).tanh() if isinstance(head, CappedLinear) else logits


class Embedding(MatrixLayer, nn.Embedding):
    def __init__(self, rows: int, width: int) -> None:
        super().__init__(rows, width)
        self.shape = rows, width

    def forward(self, input: Tensor) -> Tensor:
        return matrix_lookup(input, self.matrix) if self.quantized_format else super().forward(input)


def gated(gate: Tensor, values: Tensor, activation: str) -> Tensor:
    """The neurons of SwiGLU, or of GeGLU."""
    return (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")) * values


def scaled(x: Tensor, scale: float) -> Tensor:
    """A scale of 1, which most models have, costs nothing."""
    return x if scale == 1 else x * scale


class ScaledRMSNorm(RMSNorm):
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
        if name in skip or not isinstance(module, MatrixLayer):
            continue
        if role == "weight":
            weight.normal_(std=getattr(module, "std", INIT_STD))
        else:
            weight.zero_()


def matrices(model: nn.Module) -> Iterator[tuple[str, MatrixLayer]]:
    """The layers whose weights follow the model's format."""
    for name, module in model.named_modules():
        if isinstance(module, MatrixLayer) and module.shape[0] >= MIN_QUANTIZED_ROWS:
            yield name, module


def bytes_per_weight(model: nn.Module, kind: type[Matrix]) -> float:
    """What products with the model's matrices read, on average, if they are in this format."""
    if not kind.is_fitted:
        return kind.bytes_per_weight
    if _measured.get(model, (None,))[0] != Module.changes[0]:  # Each call of a model asks.
        stored = [layer.matrix for _, layer in matrices(model)]
        weights = sum(math.prod(matrix.shape) for matrix in stored)
        _measured[model] = Module.changes[0], sum(matrix.bytes_read for matrix in stored) / weights
    return _measured[model][1]


def logical_shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    """The shapes that the model's tensors would have with no matrix quantized."""
    shapes = {name: tuple(x.shape) for name, x in model.state_dict(keep_vars=True).items()}
    for name, layer in matrices(model):
        for tensor_name in layer.format.tensor_names:
            shapes.pop(f"{name}.{tensor_name}", None)
        shapes[f"{name}.weight"] = layer.shape
    return shapes


def count_parameters(model: nn.Module) -> int:
    """A quantized matrix counts as its weights, and a tied one counts once."""
    shapes = logical_shapes(model)
    return sum(math.prod(shapes[name]) for name, _ in model.named_parameters() if name in shapes)


def allocate_matrices(model: nn.Module, kind: type[Matrix], device: torch.device) -> None:
    """Gives the matrices new, uninitialised tensors in this format. Tied ones stay tied."""
    layers = [(layer, layer.weight) for _, layer in matrices(model)]
    shapes = {weight: layer.shape for layer, weight in layers}
    arena = Arena((spec for shape in shapes.values() for spec in kind.layout(shape).values()), device)

    def allocate(shape: Shape) -> Matrix:
        specs = kind.layout(shape).items()
        return kind(shape, {name: nn.Parameter(arena.take(*spec), not kind.is_quantized) for name, spec in specs})

    replacements = {weight: allocate(shape) for weight, shape in shapes.items()}
    for layer, weight in layers:
        layer.matrix = replacements[weight]


@torch.no_grad()
def convert_matrices(model: nn.Module, kind: type[Matrix]) -> None:
    """Converts the matrices that are not yet in this format."""
    stale = {name: layer for name, layer in matrices(model) if layer.format is not kind}
    sources = {layer.weight: (name, layer, layer.matrix) for name, layer in stale.items()}  # A tied one converts once.
    if sources:
        allocate_matrices(nn.ModuleList(stale.values()), kind, next(iter(sources)).device)
    for weight, (name, layer, source) in sources.items():
        layer.matrix.store(source.dense(torch.float32) if source.is_quantized else weight, name)
