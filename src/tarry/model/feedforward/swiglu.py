"""The gated feed-forward network of the Llama family."""

from torch import Tensor

from tarry.model.core.block import FeedForward
from tarry.model.core.context import ForwardContext
from tarry.model.core.layers import Linear, gated
from tarry.model.core.shape import Shape
from tarry.model.core.tokens import Tokens
from tarry.model.core.trace import linear_macs
from tarry.settings import Settings


class SwiGLU(FeedForward):
    def __init__(self, shape: Shape, settings: Settings, layer: int) -> None:
        super().__init__(shape, settings, layer)
        self.gate = Linear(shape.width, shape.ffn_width, shape.ffn_bias)
        self.up = Linear(shape.width, shape.ffn_width, shape.ffn_bias)
        self.output = Linear(shape.ffn_width, shape.width, shape.ffn_bias)
        self.macs, self.activation = linear_macs(self), shape.activation

    def forward(self, normed: Tensor, tokens: Tokens | None = None, ctx: ForwardContext | None = None) -> Tensor:
        return self.output(self.neurons(normed))

    def neurons(self, normed: Tensor) -> Tensor:
        return gated(self.gate(normed), self.up(normed), self.activation)
