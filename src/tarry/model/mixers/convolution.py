"""The gated short convolution of LFM2 (Liquid AI, arXiv 2511.23404).

    out = W_o (W_c x * Conv(W_b x * W_v x))

The convolution is causal and depthwise, so the cache holds only the last few inputs.
"""

from dataclasses import dataclass

import torch
from pydantic import Field
from torch import Tensor, nn

from tarry import limits
from tarry.model.core.context import ForwardContext
from tarry.model.core.layers import Linear
from tarry.model.core.shape import Shape
from tarry.model.core.tokens import Layout, Tokens, gather_from
from tarry.model.core.trace import linear_macs
from tarry.model.mixers.sequential import LayerSettings, SequentialMixer, ShortConvolution
from tarry.settings import Settings, Unused

OF_HEADS = ("heads", "kv_heads", "head_size", "qk_norm", "qk_norm_over", "qkv_bias", "output_bias")


class ConvolutionSettings(LayerSettings):
    taps: int = Field(default=3, ge=1, le=limits.WINDOW)
    """How many tokens the convolution sees, the current one included."""
    convolution_bias: bool = False
    """Biases on the convolution and on every projection."""


@dataclass(frozen=True, eq=False)
class Convolved:
    layout: Layout
    values: Tensor  # [tokens, width]


class GatedConvolution(SequentialMixer):
    """A gated convolution over the last few tokens, as in LFM2."""

    name = "convolution"
    source = "arXiv 2511.23404"
    settings_type = ConvolutionSettings

    @classmethod
    def ignored_in_shape(cls, shape: Shape, settings: ConvolutionSettings) -> Unused:
        return super().ignored_in_shape(shape, settings) | dict.fromkeys(OF_HEADS, "on convolution, which has no heads")

    @classmethod
    def has_own_values(cls, settings: Settings) -> bool:
        return True

    def __init__(self, shape: Shape, settings: ConvolutionSettings, layer: int) -> None:
        super().__init__(shape, settings, layer)
        has_bias = settings.convolution_bias
        self.input_gate, self.gate, self.value, self.output = (
            Linear(shape.width, shape.width, has_bias) for _ in range(4)
        )
        self.convolution = ShortConvolution("values", shape.width, settings.taps)
        self.convolution_bias = nn.Parameter(torch.zeros(shape.width)) if has_bias else None
        self.kv_macs, self.mix_macs = linear_macs(self.input_gate, self.value), linear_macs(self.gate, self.output)

    def values(self, normed: Tensor) -> Tensor:
        return self.value(normed)

    def write_kv(self, normed: Tensor, values: Tensor, tokens: Tokens, ctx: ForwardContext) -> Convolved:
        convolved = self.convolution(self.input_gate(normed) * values, tokens.layout, ctx)
        return Convolved(
            tokens.layout, convolved if self.convolution_bias is None else convolved + self.convolution_bias
        )

    def forward(self, normed: Tensor, tokens: Tokens, kv: Convolved, ctx: ForwardContext) -> Tensor:
        return self.output(self.gate(normed) * gather_from(kv.values, kv.layout, tokens.layout))
