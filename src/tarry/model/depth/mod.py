"""Mixture-of-Depths: a linear router picks the tokens, and its score scales their update."""

from collections.abc import Sequence
from typing import Literal

from pydantic import PositiveFloat

from tarry.model.core.block import Block, ParameterGroup
from tarry.model.core.context import ForwardContext
from tarry.model.core.layers import Linear
from tarry.model.core.shape import Shape
from tarry.model.core.tokens import Tokens, select_top
from tarry.model.core.trace import linear_macs
from tarry.model.depth.routing import CausalRouter, RoutedDepth, RoutedLayer, RouterSettings


class ModSettings(RouterSettings):
    update_weight: Literal["score", "sigmoid"] = "score"
    """What scales a chosen token's update: the raw score, or its sigmoid, which is bounded."""
    decide_by: Literal["router", "score"] = "router"
    """What decides causally: a separate causal router, or the score itself under an auxiliary loss."""
    causal_loss: PositiveFloat = 0.01
    """Weight of the loss that teaches the causal decision."""


class ModRoute(RoutedLayer):
    settings: ModSettings

    def __init__(self, shape: Shape, settings: ModSettings, number: int) -> None:
        super().__init__(shape, settings, number)
        self.router = Linear(shape.width, 1)
        self.causal_router = CausalRouter(shape.width, shape, settings) if settings.decide_by == "router" else None
        self.macs = linear_macs(self)

    def forward(self, tokens: Tokens, ctx: ForwardContext, blocks: Sequence[Block]) -> Tokens:
        layout = tokens.layout
        score = self.router(tokens.hidden).float().squeeze(-1)
        weight = score if self.settings.update_weight == "score" else score.sigmoid()
        logit = score if self.causal_router is None else self.causal_router(tokens.hidden).squeeze(-1)
        ctx.add_cost("routing_macs", layout, self.macs)
        ctx.record(layout, weight=weight)
        if ctx.teacher:
            chosen = select_top(score, layout, self.settings.capacity)
            self.teach(logit, chosen, layout, ctx, self.settings.causal_loss)
        else:
            chosen = self.choose(logit, layout, ctx)
        return tokens.run_on(chosen, lambda some: blocks[0](some, ctx), weight)

    def parameter_groups(self) -> list[ParameterGroup]:
        rate = self.settings.router_learning_rate or 1e-3  # also from scratch: the score scales whole updates
        return [ParameterGroup("router", list(self.router.parameters()), rate)]


class MixtureOfDepths(RoutedDepth):
    """Mixture-of-Depths: a learned linear score chooses the tokens that run a block."""

    name = "mod"
    source = "arXiv 2404.02258"
    settings_type = ModSettings
    layer_type = ModRoute
