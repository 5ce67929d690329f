"""SATFormer (arXiv 2605.03953).

In each block l after the first, for token t and key/value head j, with x the block's normalised input:

    α[t, j] = ReLU(x_t · W_l[:, j])
    V'[t, j] = V_l[t, j] + α[t, j] V_1[t, j]      attention uses V' in place of V

On a pretrained model we multiply α by a learned scale that starts at 0, so that the output starts unchanged.
"""

from collections.abc import Callable
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from tarry.model.core.context import ForwardContext
from tarry.model.core.layers import Linear
from tarry.model.core.part import ParameterGroup, Stack
from tarry.model.core.shape import Shape
from tarry.model.core.tokens import Tokens
from tarry.model.core.trace import linear_macs
from tarry.model.pathways.base import ValuePathway, ValueSettings

GATE_LEARNING_RATE = 1e-3
GATE_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {  # Each takes logits [tokens, kv_heads].
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "identity": lambda logits: logits,
    "softmax": lambda logits: logits.shape[-1] * logits.softmax(-1),
    "softmax-sigmoid": lambda logits: logits.shape[-1] * logits.softmax(-1) * logits.sigmoid(),
}


class SatSettings(ValueSettings):
    gate_function: Literal["relu", "sigmoid", "tanh", "identity", "softmax", "softmax-sigmoid"] = "relu"
    """What turns a head's logit into its gate. Only relu gives exact zeros."""
    gate_bias: bool = False
    """Whether the logits have a bias."""
    start_shut: bool = False
    """Multiply each head's gate by a learned scale that starts at 0; the default on a pretrained model."""


class SatFormer(ValuePathway):
    """SATFormer: a gate for each token and head adds the first block's values to those of later blocks."""

    name = "satformer"
    source = "arXiv 2605.03953"
    settings_type = SatSettings
    pretrained_defaults: ClassVar[dict[str, Any]] = {"start_shut": True}

    def __init__(self, shape: Shape, settings: SatSettings, layer: int, stack: Stack) -> None:
        super().__init__(shape, settings, layer, stack)
        self.function = settings.gate_function
        self.gate = Linear(shape.width, shape.kv_heads, settings.gate_bias) if self.reads else None
        # Zero weights would also leave a model unchanged, but ReLU passes no gradient at 0: they would stay there.
        self.opening = nn.Parameter(torch.zeros(shape.kv_heads)) if self.reads and settings.start_shut else None
        self.macs = self.value_macs = linear_macs(self.gate)
        self.first_pass_savings = self.macs if layer == 0 else 0

    def combine(self, values: Tensor, first: Tensor, normed: Tensor, tokens: Tokens, ctx: ForwardContext) -> Tensor:
        assert self.gate is not None
        gate = GATE_FUNCTIONS[self.function](self.gate(normed))
        if self.opening is not None:
            gate = gate * self.opening
        gate = ctx.apply_hook(tokens.layout, value_gate=gate, own_values=values, first_values=first)["value_gate"]
        ctx.add_cost("block_macs", tokens.layout, self.macs)
        ctx.record(tokens.layout, value_gate=gate)
        return torch.addcmul(values, gate.unsqueeze(-1).to(values.dtype), first)

    def parameter_groups(self) -> list[ParameterGroup]:
        # Under Muon, so thin a matrix moves fast enough to leave many heads' ReLUs dead.
        gate = (
            [] if self.gate is None else [ParameterGroup("pathway", list(self.gate.parameters()), GATE_LEARNING_RATE)]
        )
        return gate if self.opening is None else [*gate, ParameterGroup("pathway", [self.opening], None)]

    def after_step(self, done: int, total: int) -> None:
        if self.opening is not None:  # A clamp in the forward pass would cut the gradient off.
            self.opening.clamp_(min=0)
