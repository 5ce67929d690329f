"""LoRA: Low-Rank Adaptation of Large Language Models (Hu et al., 2021, arXiv 2106.09685).

    y = W x + (alpha / rank) B A x

W is frozen. A [rank, inputs] starts random and B [outputs, rank] starts at zero, so the model starts unchanged. After
training, the product is merged into W, so a saved model has no adapters.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tarry.model.core.block import ParameterGroup, Part
from tarry.model.decoder import Decoder


class LoRALinear(Part):
    """`frozen` is W, `down` is A, and `up` is B."""

    def __init__(
        self, frozen: nn.Linear, rank: int, alpha: float, learning_rate: float | None, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.frozen, self.scale, self.learning_rate = frozen, alpha / rank, learning_rate
        self.in_features, self.out_features = frozen.in_features, frozen.out_features
        down = torch.randn(rank, frozen.in_features, generator=generator) / frozen.in_features**0.5
        self.down = nn.Parameter(down.to(frozen.weight))
        self.up = nn.Parameter(frozen.weight.new_zeros(frozen.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + F.linear(F.linear(x, self.down) * self.scale, self.up)

    def parameter_groups(self) -> list[ParameterGroup]:
        return [ParameterGroup("lora", [self.down, self.up], self.learning_rate)]


@contextmanager
def lora_adapters(model: Decoder, rank: int, alpha: float, learning_rate: float | None, seed: int) -> Iterator[None]:
    """Put an adapter on every frozen linear layer of the blocks. On exit, merge them into the weights, in place."""
    generator = torch.Generator().manual_seed(seed)
    trainable = {name.rpartition(".")[0] for name, weight in model.blocks.named_parameters() if weight.requires_grad}
    adapters = {
        name: LoRALinear(module, rank, alpha, learning_rate, generator)
        for name, module in model.blocks.named_modules()
        if isinstance(module, nn.Linear) and name not in trainable
    }
    for name, adapter in adapters.items():
        model.blocks.set_submodule(name, adapter)
    yield
    with torch.no_grad():
        for name, adapter in adapters.items():
            adapter.frozen.weight.addmm_(adapter.up, adapter.down, alpha=adapter.scale)
            model.blocks.set_submodule(name, adapter.frozen)
