"""The feed-forward experts of the Sparse Universal Transformer."""

from typing import Self

import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor, nn

from tarry import limits
from tarry.model.core.block import FeedForward
from tarry.model.core.call import Call
from tarry.model.core.cost import linear_macs
from tarry.model.core.experts import ExpertRouter
from tarry.model.core.layers import Linear
from tarry.model.core.shape import Shape
from tarry.model.core.tokens import Tokens
from tarry.settings import Settings


class MoeSettings(Settings):
    experts: int = Field(default=8, gt=0, le=limits.EXPERTS)
    """Feed-forward experts in each block."""
    active_experts: PositiveInt = 2
    """How many of them a token runs. With 1, only the balance loss trains the router."""
    expert_width: PositiveInt | None = None
    """Hidden size of each; by default, the active ones together cost what the dense network would."""
    balance_loss: NonNegativeFloat = 0.01
    """Weight of the mutual-information loss, which spreads tokens over experts and makes each choice sharp."""

    @model_validator(mode="after")
    def _enough_experts(self) -> Self:
        if self.active_experts > self.experts:
            raise ValueError(f"active_experts {self.active_experts} exceeds experts {self.experts}; change one")
        return self


class GeluExpert(nn.Module):
    def __init__(self, shape: Shape, hidden: int) -> None:
        super().__init__()
        self.up = Linear(shape.width, hidden, shape.ffn_bias)
        self.output = Linear(hidden, shape.width, shape.ffn_bias)

    def forward(self, normed: Tensor) -> Tensor:
        return self.output(F.gelu(self.up(normed)))


class MixtureOfExperts(FeedForward):
    """Mixture of experts: each token runs a few of many small feed-forward networks."""

    name = "moe"
    source = "arXiv 2310.07096"
    settings_type = MoeSettings

    def __init__(self, shape: Shape, settings: MoeSettings, layer: int) -> None:
        super().__init__(shape, settings, layer)
        active = settings.active_experts
        hidden = settings.expert_width or max(1, 3 * shape.ffn_width // (2 * active))  # SwiGLU has three matrices
        self.router = ExpertRouter(shape.width, settings.experts, active, "balance", settings.balance_loss)
        self.experts = nn.ModuleList(GeluExpert(shape, hidden) for _ in range(settings.experts))
        self.macs = linear_macs(self.router) + active * linear_macs(self.experts[0])

    def forward(self, normed: Tensor, tokens: Tokens, call: Call) -> Tensor:
        return self.router(normed, tokens, call, lambda number, inputs, _: self.experts[number](inputs))
