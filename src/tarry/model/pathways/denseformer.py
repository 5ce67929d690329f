"""DenseFormer (Pagliardini et al., arXiv 2402.02622).

    X_l = Block_l(Y_{l-1})           with Y_0 = X_0, the embedding
    Y_l = Σ_{j <= l} a[l, j] X_j     the weights start as the identity

With dilation k, the sum takes every k-th output. With period p, only every p-th block is followed by one.
"""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from tarry.model.core.block import Step
from tarry.model.core.context import ForwardContext
from tarry.model.core.part import ParameterGroup, Stack
from tarry.model.core.shape import Shape
from tarry.model.core.tokens import Tokens
from tarry.model.pathways.base import HistoryPathway
from tarry.settings import Settings, Unused, unused_if


class DenseFormerSettings(Settings):
    dilation: PositiveInt = 1
    """An average takes every n-th output, counting back from the newest."""
    period: PositiveInt = 1
    """An average follows every n-th block."""


class DenseFormer(HistoryPathway):
    """DenseFormer: a block reads a learned weighted average of all earlier outputs."""

    name = "denseformer"
    source = "arXiv 2402.02622"
    settings_type = DenseFormerSettings

    @classmethod
    def unused_settings(cls, shape: Shape, settings: DenseFormerSettings, stack: Stack) -> Unused:
        because = f"when no average is taken, as period exceeds the {stack.layers} layers"
        return unused_if(settings.period > stack.layers, "period", "dilation", because=because)

    def __init__(self, shape: Shape, settings: DenseFormerSettings, layer: int, stack: Stack) -> None:
        super().__init__(shape, settings, layer, stack)
        self.averaged = range(layer + 1, -1, -settings.dilation)  # The newest comes first.
        self.weights = nn.Parameter(torch.eye(len(self.averaged))[0]) if (layer + 1) % settings.period == 0 else None

    def init_state(self, tokens: Tokens) -> Tokens:
        return self.save_output(tokens, 0, tokens.hidden)

    def write(self, tokens: Tokens, step: Step, update: Tensor, ctx: ForwardContext) -> Tokens:
        tokens = super().write(tokens, step, update, ctx)
        if step == "mix":
            return tokens
        tokens = self.save_output(tokens, self.layer + 1, tokens.hidden)
        if self.weights is None:
            return tokens
        newest, *earlier = self.outputs(tokens, self.averaged)
        average = self.weights[0] * newest
        for back, output in enumerate(earlier, start=1):
            average = torch.addcmul(average, self.weights[back], output)
        return tokens.with_hidden(average)

    def parameter_groups(self) -> list[ParameterGroup]:
        return [ParameterGroup("pathway", list(self.parameters()), None)]
