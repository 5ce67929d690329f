"""A linear layer that reads only the halves of its channels that are worth their price, and the worth of those."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from tarry.errors import TarryError
from tarry.model.channels.halves import halves_linear, whole_and_low
from tarry.model.channels.lists import MAX_LISTED_INPUTS
from tarry.model.core.layers import Linear
from tarry.model.core.part import FullPrecision

Chooser = Callable[["ChannelLinear", Tensor], Tensor]  # a layer and its input -> the halves that each token reads
_chooser: ContextVar[Chooser | None] = ContextVar("tarry_channels", default=None)


@contextmanager
def reading_halves(chooser: Chooser) -> Iterator[None]:
    """A mixer calls its layers with their input alone, so a token's price reaches them this way."""
    token = _chooser.set(chooser)
    try:
        yield
    finally:
        _chooser.reset(token)


class ChannelLinear(Linear):
    def forward(self, input: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or (choose := _chooser.get()) is None:
            return super().forward(input)
        output = halves_linear(input, choose(self, input), self.matrix)
        return output if self.bias is None else output + self.bias


class ChannelGroup(FullPrecision):
    """Linear layers that share an input, and the worth of its channels."""

    worth: Tensor  # [2, inputs]: of the high halves, and of the low

    def __init__(self, layer: int, linears: Sequence[Linear]) -> None:
        super().__init__()
        self.layer, self.linears = layer, list(linears)  # A plain list leaves the blocks as their only owner.
        if linears[0].in_features > MAX_LISTED_INPUTS:
            raise TarryError(f"channels takes layers of up to {MAX_LISTED_INPUTS} inputs; choose a narrower model")
        for linear in linears:
            linear.__class__ = ChannelLinear  # Their blocks built them, and keep them under the same names.
        self.outputs = sum(linear.out_features for linear in linears)
        self.register_buffer("worth", torch.zeros(2, linears[0].in_features))

    def set_worth(self, input_fisher: Tensor | None = None, output_fishers: Sequence[Tensor] = ()) -> None:
        """The arguments are mean squared gradients. Without them, every output counts as much as any other."""
        high, low = torch.zeros_like(self.worth)
        for index, linear in enumerate(self.linears):
            whole, low_halves = whole_and_low(linear.matrix, torch.float32)
            fisher = output_fishers[index] if output_fishers else whole.new_ones(len(whole))
            high += fisher @ whole.square()
            low += fisher @ low_halves.square_()
        high = torch.maximum(low, high if input_fisher is None else input_fisher)
        self.worth.copy_(torch.stack([high, low]) / (2 * self.outputs))

    def after_step(self, done: int, total: int) -> None:
        self.worth.zero_()
