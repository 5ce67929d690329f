"""LoRA: Low-Rank Adaptation of Large Language Models (Hu et al., 2021, arXiv 2106.09685).

    y = W x + (alpha / rank) B A x

W is frozen, in any format. A [rank, inputs] starts random and B [outputs, rank] starts at zero, so the model starts
unchanged. After training, the product is merged into W.
"""

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tarry.formats.floats.matrix import Float32Matrix
from tarry.model.core.layers import Linear, dense_weight
from tarry.model.core.part import ParameterGroup, Part
from tarry.model.core.products import grouped_linear, linear
from tarry.model.decoder import Decoder
from tarry.model.feedforward.experts import ALIGNMENT


class LoRALinear(Part):
    """`frozen` is W, `down` is A, and `up` is B."""

    def __init__(
        self, frozen: Linear, rank: int, alpha: float, learning_rate: float | None, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.frozen, self.scale, self.learning_rate = frozen, alpha / rank, learning_rate
        self.in_features, self.out_features = frozen.in_features, frozen.out_features
        down = torch.randn(rank, frozen.in_features, generator=generator) / frozen.in_features**0.5
        self.down = nn.Parameter(down.to(frozen.weight.device))
        self.up = nn.Parameter(self.down.new_zeros(frozen.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        dequantizes = torch.is_grad_enabled() and x.is_cpu and self.frozen.format is not Float32Matrix
        output = _DequantizedLinear.apply(x, self.frozen) if dequantizes else self.frozen(x)
        reduced = F.linear(x.to(self.down.dtype), self.down) * self.scale
        if torch.is_grad_enabled() and x.ndim == 2 and output.dtype == reduced.dtype == self.up.dtype:
            return output.addmm(reduced, self.up.T)
        return output + F.linear(reduced, self.up).to(output.dtype)

    @staticmethod
    def grouped(layers: Sequence["LoRALinear"], ends: Tensor, x: Tensor) -> Tensor:
        """Each layer takes the rows of x up to its end. The rank is padded, as that product needs."""
        output, padding = Linear.grouped([layer.frozen for layer in layers], ends, x), -len(layers[0].down) % ALIGNMENT
        downs = [F.pad(layer.down, (0, 0, 0, padding)) for layer in layers]
        reduced = grouped_linear(x.to(downs[0].dtype), downs, ends) * layers[0].scale
        return output + grouped_linear(reduced, [F.pad(x.up, (0, padding)) for x in layers], ends).to(output.dtype)

    def parameter_groups(self) -> list[ParameterGroup]:
        return [ParameterGroup("lora", [self.down, self.up], self.learning_rate)]

    def merged_weight(self) -> Tensor:
        return dense_weight(self.frozen, torch.float32).float().addmm(self.up, self.down, alpha=self.scale)

    @torch.no_grad()
    def merge(self) -> None:
        self.frozen.matrix.store(self.merged_weight(), "a merged weight")


class _DequantizedLinear(torch.autograd.Function):
    """A frozen low-precision layer. The backward pass dequantizes it again, so that no float32 copy is kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Linear) -> Tensor:
        ctx.layer = layer
        return linear(x, dense_weight(layer, x.dtype), layer.bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return linear(gradient, dense_weight(ctx.layer, gradient.dtype).T), None


@contextmanager
def lora_adapters(
    model: Decoder, rank: int, alpha: float, learning_rate: float | None, seed: int, only: Container[str] | None = None
) -> Iterator[dict[str, LoRALinear]]:
    """Puts an adapter on every frozen linear layer of the blocks, and yields them by name. On exit, it merges them."""
    generator = torch.Generator().manual_seed(seed)
    trainable = {name.rpartition(".")[0] for name, weight in model.named_parameters() if weight.requires_grad}
    adapters = {
        name: LoRALinear(module, rank, alpha, learning_rate, generator)
        for name, module in model.blocks.named_modules(prefix="blocks")
        if isinstance(module, Linear) and name not in trainable and (only is None or name in only)
    }
    for name, adapter in adapters.items():
        model.set_submodule(name, adapter)
    yield adapters
    for name, adapter in adapters.items():
        adapter.merge()
        model.set_submodule(name, adapter.frozen)
