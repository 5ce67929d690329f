"""Mixture-of-Depths (Raposo et al., arXiv 2404.02258).

    r_t = u · x_t                        the router's score
    S = the top-k of r in each row       k = capacity * length
    out_t = x_t + r_t F(x_S)_t           for t in S, where F is the block's update; other tokens keep x_t

The score multiplies the update, which is how the language-model loss trains the router. Top-k is not causal, so a
causal router learns to predict S by binary cross-entropy, and decides in its place outside training.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from pydantic import PositiveFloat

from tarry.model.core.block import Block
from tarry.model.core.context import ForwardContext
from tarry.model.core.layers import Linear
from tarry.model.core.part import ParameterGroup
from tarry.model.core.shape import Shape
from tarry.model.core.tokens import Tokens
from tarry.model.core.trace import linear_macs
from tarry.model.depth.routing import CausalRouter, CausalRouterSettings, RoutedDepth, RoutedLayer, RouterSettings
from tarry.settings import Unused, unused_if


class ModSettings(CausalRouterSettings, RouterSettings):
    update_weight: Literal["score", "sigmoid"] = "score"
    """The factor on a selected token's update: the raw score, or its sigmoid, as on a pretrained model."""
    decide_by: Literal["router", "score"] = "router"
    """What makes the causal decision: a separate causal router, or the score itself under an auxiliary loss."""
    causal_loss: PositiveFloat = 0.01
    """Weight of the loss that trains the causal decision."""

    only_in_training = frozenset({"causal_loss"})

    def unused(self) -> Unused:
        return unused_if(self.decide_by == "score", "router_factor", because="without a causal router")


class ModLayer(RoutedLayer):
    settings: ModSettings

    def __init__(self, shape: Shape, settings: ModSettings, index: int) -> None:
        super().__init__(shape, settings, index)
        self.router = Linear(shape.width, 1)
        self.causal_router = CausalRouter(shape.width, shape, settings) if settings.decide_by == "router" else None
        self.macs = linear_macs(self)

    def forward(self, tokens: Tokens, ctx: ForwardContext, blocks: Sequence[Block]) -> Tokens:
        (block,), layout = blocks, tokens.layout
        score = self.router(tokens.hidden).float().squeeze(-1)
        weight = score if self.settings.update_weight == "score" else score.sigmoid()
        causal_score = score if self.causal_router is None else self.causal_router(tokens.hidden).squeeze(-1)
        ctx.add_cost("routing_macs", layout, self.macs)
        ctx.record(layout, weight=weight)
        if ctx.training:
            selected = self.select_top_k(score, layout, ctx)
            self.add_causal_loss(causal_score, selected, layout, ctx, self.settings.causal_loss)
        else:
            selected = self.select_by_threshold(causal_score, layout, ctx)
        return self.run_selected(tokens, selected, block, weight, ctx)

    def parameter_groups(self) -> list[ParameterGroup]:
        # The rate is low even from scratch, because the score scales whole updates.
        rate = self.settings.router_learning_rate or 1e-3
        return [ParameterGroup("router", list(self.router.parameters()), rate)]


class MixtureOfDepths(RoutedDepth):
    """Mixture-of-Depths: a learned linear score selects the tokens that run a block."""

    name = "mod"
    source = "arXiv 2404.02258"
    settings_type = ModSettings
    layer_type = ModLayer
    # A pretrained model's states are large, so the raw score would multiply its updates many times over.
    pretrained_defaults: ClassVar[dict[str, Any]] = {"runs_first_token": True, "update_weight": "sigmoid"}
