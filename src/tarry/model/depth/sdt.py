"""Subjective Depth Transformer: surprise in a dense Decision layer routes the Dynamic layer after it."""

from collections.abc import Sequence
from typing import Literal, Self, cast

from pydantic import model_validator

from tarry.errors import TarryError
from tarry.model.core.block import Block
from tarry.model.core.context import ForwardContext, Past
from tarry.model.core.shape import Shape
from tarry.model.core.tokens import Tokens, select_top
from tarry.model.core.trace import linear_macs
from tarry.model.depth.routing import CausalRouter, RoutedDepth, RoutedLayer, RouterSettings
from tarry.model.depth.surprise import Predictor, SurpriseGate, SurpriseSettings, rank_of
from tarry.settings import Settings

NEUTRAL_GATE = 0.75  # g when neither kind of change is present or absent: both logits are 0


class SdtSettings(SurpriseSettings, RouterSettings):
    decide_by: Literal["router", "gate"] = "router"
    """What decides causally: the paper's causal router, or the gate itself, which needs only the past."""

    @model_validator(mode="after")
    def _router_exists(self) -> Self:
        if self.decide_by == "gate":
            self.refuse_changed("causal_loss", "router_learning_rate", because="without a causal router")
        return self


class SdtPair(RoutedLayer):
    span = 2
    settings: SdtSettings

    def __init__(self, shape: Shape, settings: SdtSettings, number: int) -> None:
        super().__init__(shape, settings, number)
        self.prior = Predictor(shape, settings)
        self.gate = SurpriseGate(settings)
        self.causal_router = CausalRouter(shape.width, shape, settings) if settings.decide_by == "router" else None
        self.default_threshold = 0.0 if settings.decide_by == "router" else rank_of(NEUTRAL_GATE)
        self.macs = linear_macs(self)

    def forward(self, tokens: Tokens, ctx: ForwardContext, blocks: Sequence[Block]) -> Tokens:
        decision_layer, dynamic_layer = blocks
        layout, x = tokens.layout, tokens.hidden

        decided = decision_layer(tokens, ctx)
        surprise = self.gate(decided.hidden - x, self.prior(x), Past(layout, ctx))
        score = surprise.rank if self.causal_router is None else self.causal_router(x).squeeze(-1)
        ctx.add_cost("routing_macs", layout, self.macs)

        if not ctx.teacher:
            chosen = self.choose(score, layout, ctx)
        else:
            chosen = select_top(surprise.rank, layout, self.settings.capacity)
            if self.causal_router is None:
                ctx.record(layout, score=score, selected=layout.membership(chosen))
            else:
                self.teach(score, chosen, layout, ctx, self.settings.causal_loss)
        # The Decision layer runs for every token anyway, so decoding has the very weight that training had.
        return decided.run_on(chosen, lambda some: dynamic_layer(some, ctx), surprise.gate)


class SubjectiveDepth(RoutedDepth):
    """Subjective Depth Transformer: a token runs the next block if this block's update was surprising."""

    name = "sdt"
    source = "arXiv 2511.21408"
    settings_type = SdtSettings
    layer_type = SdtPair

    @classmethod
    def check(cls, shape: Shape, settings: Settings) -> None:
        super().check(shape, settings)
        layers = cast(SdtSettings, settings).layers(shape)
        for layer in layers:
            if layer == 0 or layer - 1 in layers:
                raise TarryError(
                    f"sdt cannot route layer {layer}: it needs a dense Decision layer just before it; "
                    "give routed_layers without layer 0 and without neighbours"
                )
