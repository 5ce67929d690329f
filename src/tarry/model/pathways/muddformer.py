"""MUDDFormer (Xiao et al., arXiv 2502.12170).

A block has four inputs c: for its queries, keys, values and residual. Each is a per-token mix of all earlier outputs X.

    w_l = GELU(RMSNorm(X_l) W1) W2 + a_l                          [outputs, inputs] for each token
    input c of block l + 1 = Σ_{j <= l} w_l[j, c] X_j

In the normalised form, the default, it is X_l + RMSNorm(Σ_j w_l[j, c] RMSNorm(X_j)).
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tarry.model.core.block import Norm, Step
from tarry.model.core.context import ForwardContext
from tarry.model.core.layers import Linear
from tarry.model.core.modules import RMSNorm
from tarry.model.core.part import ParameterGroup, Stack
from tarry.model.core.shape import Shape
from tarry.model.core.tokens import Tokens
from tarry.model.core.trace import linear_macs
from tarry.model.pathways.base import HistoryPathway, weighted_sums
from tarry.settings import Settings, Unused, unused_if

INPUTS = ("residual", "for queries", "for keys", "for values")
POST_GAIN, POST_EPS = 1e-3, 1e-6


class MuddSettings(Settings):
    normalised_mix: bool = True
    """Whether outputs are normalised before mixing, and the mix is normalised and added to the newest."""
    reallocate: bool = False
    """Whether feed-forward widths rise from half the usual in the first block to one and a half in the last."""


class MuddFormer(HistoryPathway):
    """MUDDFormer: queries, keys, values and the residual each read a token's own mix of all earlier outputs."""

    name = "muddformer"
    source = "arXiv 2502.12170"
    settings_type = MuddSettings
    ffn_width_settings = ("reallocate",)

    @classmethod
    def unused_settings(cls, shape: Shape, settings: MuddSettings, stack: Stack) -> Unused:
        return unused_if(stack.layers == 1, "reallocate", because="in a single layer")

    def __init__(self, shape: Shape, settings: MuddSettings, layer: int, stack: Stack) -> None:
        super().__init__(shape, settings, layer, stack)
        self.normalised = settings.normalised_mix
        self.inputs = INPUTS[:1] if layer == stack.layers - 1 else INPUTS  # The head reads only the residual.
        size = (layer + 2) * len(self.inputs)
        self.norm = RMSNorm(shape.width, shape.norm_eps, elementwise_affine=False)
        self.hidden = Linear(shape.width, size, std=shape.width**-0.5)
        self.dynamic = Linear(size, size, std=0)
        self.static = nn.Parameter(torch.zeros(size))  # a_l is flat so that it gets no weight decay.
        self.macs = linear_macs(self)

        def gains(count: int, start: float) -> nn.ParameterList:
            return nn.ParameterList(torch.full((shape.width,), start) for _ in range(count))

        # These multiply the block's own norm, so a pretrained norm does not have to be copied.
        self.key_and_value_gains = gains(2 * (layer > 0), 1.0)
        self.pre_gains = gains((2 if layer == 0 else 1) * self.normalised, 1.0)  # Block 0 also has the embedding's.
        self.post_gains = gains(len(self.inputs) * self.normalised, POST_GAIN)
        if not self.normalised:
            self.static.data[-len(self.inputs) :] = 1
        if settings.reallocate and stack.layers > 1:
            unit = 128 if shape.ffn_width >= 1024 else 4
            self.ffn_width = unit * max(1, round(shape.ffn_width * (0.5 + layer / (stack.layers - 1)) / unit))

    def init_state(self, tokens: Tokens) -> Tokens:
        return self.save_output(
            tokens, 0, self.norm(tokens.hidden) * self.pre_gains[1] if self.normalised else tokens.hidden
        )

    def read(self, tokens: Tokens, step: Step) -> Tensor:
        return tokens.state["for queries"] if step == "mix" and self.layer else tokens.hidden

    def kv_inputs(self, tokens: Tokens, normed: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        if not self.layer:
            return normed, normed
        key_gain, value_gain = self.key_and_value_gains
        return norm(tokens.state["for keys"]) * key_gain, norm(tokens.state["for values"]) * value_gain

    def write(self, tokens: Tokens, step: Step, update: Tensor, ctx: ForwardContext) -> Tokens:
        tokens = super().write(tokens, step, update, ctx)
        if step == "mix":
            return tokens
        output, normed = tokens.hidden, self.norm(tokens.hidden)
        tokens = self.save_output(tokens, self.layer + 1, normed * self.pre_gains[0] if self.normalised else output)
        weights = (self.dynamic(F.gelu(self.hidden(normed))) + self.static).unflatten(1, (-1, len(self.inputs)))
        ctx.add_cost("block_macs", tokens.layout, self.macs)
        mixes = weighted_sums(weights, [x.unsqueeze(1) for x in self.outputs(tokens, range(self.layer + 2))])
        if self.normalised:
            mixes = F.rms_norm(mixes, mixes.shape[-1:], eps=POST_EPS)
            next_inputs = [
                torch.addcmul(output, mix, gain) for mix, gain in zip(mixes.unbind(1), self.post_gains, strict=True)
            ]
        else:
            next_inputs = list(mixes.unbind(1))
        return tokens.with_hidden(next_inputs[0]).with_state(**dict(zip(self.inputs[1:], next_inputs[1:], strict=True)))

    def parameter_groups(self) -> list[ParameterGroup]:
        return [ParameterGroup("pathway", [self.static, *self.dynamic.parameters(), *self.post_gains], None)]
