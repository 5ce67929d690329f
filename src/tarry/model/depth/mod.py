"""Mixture-of-Depths: a linear router picks the tokens, and its score scales their update."""

from collections.abc import Sequence
from typing import Literal

from pydantic import PositiveFloat

from tarry.model.core.block import Block
from tarry.model.core.call import Call
from tarry.model.core.cost import linear_macs
from tarry.model.core.layers import Linear
from tarry.model.core.layout import select_top
from tarry.model.core.part import ParameterGroup
from tarry.model.core.shape import Shape
from tarry.model.core.tokens import Tokens
from tarry.model.depth.routed import CausalRouter, Route, RoutedDepth, RouterSettings


class ModSettings(RouterSettings):
    update_weight: Literal["score", "sigmoid"] = "score"
    """What scales a chosen token's update: the raw score, or its sigmoid, which is bounded."""
    decide_by: Literal["router", "score"] = "router"
    """What decides causally: a separate causal router, or the score itself under an auxiliary loss."""
    causal_loss: PositiveFloat = 0.01
    """Weight of the loss that teaches the causal decision."""


class ModRoute(Route):
    settings: ModSettings

    def __init__(self, shape: Shape, settings: ModSettings, number: int) -> None:
        super().__init__(shape, settings, number)
        self.router = Linear(shape.width, 1)
        self.causal_router = CausalRouter(shape.width, shape, settings) if settings.decide_by == "router" else None
        self.macs = linear_macs(self)

    def forward(self, tokens: Tokens, call: Call, blocks: Sequence[Block]) -> Tokens:
        layout = tokens.layout
        score = self.router(tokens.hidden).float().squeeze(-1)
        weight = score if self.settings.update_weight == "score" else score.sigmoid()
        logit = score if self.causal_router is None else self.causal_router(tokens.hidden).squeeze(-1)
        call.charge("routing_macs", layout, self.macs)
        call.record(layout, weight=weight)
        if call.teacher:
            chosen = select_top(score, layout, self.settings.capacity)
            self.teach(logit, chosen, layout, call, self.settings.causal_loss)
        else:
            chosen = self.choose(logit, layout, call)
        return tokens.run_on(chosen, lambda some: blocks[0](some, call), weight)

    def parameter_groups(self) -> list[ParameterGroup]:
        rate = self.settings.router_learning_rate or 1e-3  # also from scratch: the score scales whole updates
        return [ParameterGroup("router", list(self.router.parameters()), rate)]


class MixtureOfDepths(RoutedDepth):
    """Mixture-of-Depths: a learned linear score chooses the tokens that run a block."""

    name = "mod"
    source = "arXiv 2404.02258"
    settings_type = ModSettings
    route_type = ModRoute
