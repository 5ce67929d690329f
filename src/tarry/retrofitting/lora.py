"""Low-rank adapters (arXiv 2106.09685), which are merged away before a model is saved."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tarry.model.core.block import ParameterGroup, Part
from tarry.model.decoder import Decoder


class Adapted(Part):
    def __init__(self, frozen: nn.Linear, rank: int, alpha: float, rate: float | None, random: torch.Generator) -> None:
        super().__init__()
        self.frozen, self.scale, self.rate = frozen, alpha / rank, rate
        self.in_features, self.out_features = frozen.in_features, frozen.out_features
        down = torch.randn(rank, frozen.in_features, generator=random) / frozen.in_features**0.5
        self.down = nn.Parameter(down.to(frozen.weight))
        self.up = nn.Parameter(frozen.weight.new_zeros(frozen.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + F.linear(F.linear(x, self.down) * self.scale, self.up)

    def parameter_groups(self) -> list[ParameterGroup]:
        return [ParameterGroup("lora", [self.down, self.up], self.rate)]


@contextmanager
def adapted(model: Decoder, rank: int, alpha: float, rate: float | None, seed: int) -> Iterator[None]:
    """Adapt every frozen linear map of the blocks. On leaving, the adapters are added to the weights, in place."""
    random = torch.Generator().manual_seed(seed)
    trained = {name.rpartition(".")[0] for name, weight in model.blocks.named_parameters() if weight.requires_grad}
    adapters = {
        name: Adapted(module, rank, alpha, rate, random)
        for name, module in model.blocks.named_modules()
        if isinstance(module, nn.Linear) and name not in trained
    }
    for name, adapter in adapters.items():
        model.blocks.set_submodule(name, adapter)
    yield
    with torch.no_grad():
        for name, adapter in adapters.items():
            adapter.frozen.weight.addmm_(adapter.up, adapter.down, alpha=adapter.scale)
            model.blocks.set_submodule(name, adapter.frozen)
