"""Subjective Depth Transformer (SDT), from "Subjective Depth and Timescale Transformers" (arXiv 2511.21408).

Layers come in pairs: a dense Decision layer with update F1, and then a routed Dynamic layer with update F2.

    y_t = x_t + F1(x)_t                    every token runs the Decision layer
    g_t = gate(F1(x)_t, Prior(x_t))        how surprising that update was; see surprise.py
    S = the top-k of g in each row         k = capacity * length
    out_t = y_t + g_t F2(y_S)_t            for t in S; other tokens keep y_t

Top-k is not causal, so a causal router on x_t learns to predict S, and decides in its place outside training.
Unlike the authors' code, decoding still scales the update by g_t, since the Decision layer has run anyway.
Our option `decide_by="gate"` has no causal router: g_t needs only the past, so a threshold on it decides.

Hidden states are packed as [tokens, width]. A row is one sequence of the batch, and a Layout is a set of tokens.
"""

from collections.abc import Sequence
from typing import Literal

from tarry.errors import TarryError
from tarry.model.core.block import Block
from tarry.model.core.context import ForwardContext, Past
from tarry.model.core.shape import Shape
from tarry.model.core.tokens import Tokens
from tarry.model.core.trace import linear_macs
from tarry.model.depth.routing import CausalRouter, RoutedLayer, RoutedLayerSettings, RouterSettings
from tarry.model.depth.surprise import Predictor, SurpriseDepth, SurpriseGate, SurpriseSettings, score_of_gate
from tarry.settings import Unused, unused_if

NEUTRAL_GATE = 0.75  # This is g when both of the gate's logits are 0.


class SdtSettings(SurpriseSettings, RouterSettings):
    decide_by: Literal["router", "gate"] = "router"
    """What makes the causal decision: the paper's causal router, or the gate itself, which needs only the past."""

    def unused(self) -> Unused:
        of_router = ("causal_loss", "router_factor", "router_learning_rate")
        return super().unused() | unused_if(self.decide_by == "gate", *of_router, because="without a causal router")


class SdtPair(RoutedLayer):
    block_count = 2
    settings: SdtSettings

    def __init__(self, shape: Shape, settings: SdtSettings, index: int) -> None:
        super().__init__(shape, settings, index)
        self.prior = Predictor(shape, settings)
        self.gate = SurpriseGate(settings)
        self.causal_router = CausalRouter(shape.width, shape, settings) if settings.decide_by == "router" else None
        self.default_threshold = 0.0 if settings.decide_by == "router" else score_of_gate(NEUTRAL_GATE)
        self.all_macs = linear_macs(self)  # These are the multiply-adds of the prior and the causal router.
        self.macs = linear_macs(self.causal_router) if self.causal_router and self.is_spared else self.all_macs

    def forward(self, tokens: Tokens, ctx: ForwardContext, blocks: Sequence[Block]) -> Tokens:
        decision_layer, dynamic_layer = blocks
        layout, x = tokens.layout, tokens.hidden

        tokens = decision_layer(tokens, ctx)  # Their hidden states are now y.
        if self.causal_router and self.is_spared and not ctx.training:  # The weight is 1, so nothing needs the gate.
            ctx.add_cost("routing_macs", layout, self.macs)
            selected = self.select_by_threshold(self.causal_router(x).squeeze(-1), layout, ctx)
            return self.run_selected(tokens, selected, dynamic_layer, None, ctx)

        update = tokens.hidden - x
        past = Past(layout, ctx)  # The gate reads earlier tokens through this, for its moving mean.
        surprise = self.gate(update, self.prior(x), past)
        causal_score = surprise.score if self.causal_router is None else self.causal_router(x).squeeze(-1)
        ctx.add_cost("routing_macs", layout, self.all_macs)

        if ctx.training:
            selected = self.select_top_k(surprise.score, layout, ctx)  # The score ranks as g does.
            if self.causal_router is None:
                self.record_selection(causal_score, selected, layout, ctx)
            else:
                self.add_causal_loss(causal_score, selected, layout, ctx, self.settings.causal_loss)
        else:
            selected = self.select_by_threshold(causal_score, layout, ctx)
        return self.run_selected(tokens, selected, dynamic_layer, surprise.gate, ctx)


class SubjectiveDepth(SurpriseDepth):
    """Subjective Depth Transformer: a token runs the next block if this block's update was surprising."""

    name = "sdt"
    source = "arXiv 2511.21408"
    settings_type = SdtSettings
    layer_type = SdtPair

    @classmethod
    def check(cls, shape: Shape, settings: RoutedLayerSettings) -> None:
        super().check(shape, settings)
        layers = settings.layers(shape)
        for layer in layers:
            if layer == 0 or layer - 1 in layers:
                raise TarryError(
                    f"sdt cannot route layer {layer}: it needs a dense Decision layer just before it; "
                    "give routed_layers without layer 0 and without neighbours"
                )
