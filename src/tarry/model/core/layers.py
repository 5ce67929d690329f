"""Linear maps and embeddings that cost nothing to construct, and use the native kernel on few tokens."""

from collections.abc import Container

import torch
from torch import Tensor, nn

from tarry.model.core.native_switch import MAX_TOKENS, is_plain, kernels_allowed

INIT_STD = 0.02


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__(inputs, outputs, bias)

    def reset_parameters(self) -> None:
        """Left to `initialise`: a model that is about to be loaded should not draw its weights first."""

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if (
            kernels_allowed()
            and 0 < input.numel() <= MAX_TOKENS * self.in_features
            and input.shape[-1] == weight.shape[1]
            and is_plain(input)
            and is_plain(weight)
            and weight.is_contiguous()
        ):
            from tarry.kernels.launch import linear  # importing Numba takes a while, and training never needs it

            output = linear(input, weight)
            return output if self.bias is None else output + self.bias
        return super().forward(input)


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        """Left to `initialise`."""


@torch.no_grad()
def initialise(module: nn.Module, skip: Container[str] = ()) -> None:
    """Draw the weights that construction left unset, except those named in `skip`."""
    for name, weight in module.named_parameters():
        owner, _, role = name.rpartition(".")
        if name not in skip and isinstance(module.get_submodule(owner), Linear | Embedding):
            weight.normal_(std=INIT_STD) if role == "weight" else weight.zero_()
