"""Subjective Timescale Transformer: a token runs a block if its update is surprising, given the token before."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat
from torch import Tensor

from tarry.model.core.block import Block
from tarry.model.core.context import ForwardContext, Past
from tarry.model.core.shape import Shape
from tarry.model.core.tokens import Layout, Tokens, select, select_top
from tarry.model.core.trace import linear_macs
from tarry.model.depth.routing import CausalRouter, RoutedDepth, RoutedLayer, RouterSettings
from tarry.model.depth.surprise import Predictor, Surprise, SurpriseGate, SurpriseSettings, rank_of
from tarry.model.depth.thresholds import Array, Scores


class TimescaleSettings(SurpriseSettings):
    causal_weight: Literal["predicted", "one"] = "predicted"
    """What scales an update when decoding: the causal router's estimate of the gate, or 1 as in the paper."""


class SttSettings(TimescaleSettings, RouterSettings):
    pass


class DynamicSttSettings(TimescaleSettings):
    gate_threshold: float = Field(default=0.75, gt=0, lt=1)
    """The gate value that a token needs in training."""
    sparsity_loss: PositiveFloat = 0.001
    """Weight of the mean gate, the only pressure towards skipping."""


class SttLayer(RoutedLayer):
    def __init__(self, shape: Shape, settings: TimescaleSettings, number: int) -> None:
        super().__init__(shape, settings, number)
        self.predicts_weight = settings.causal_weight == "predicted"
        self.transition = Predictor(shape, settings)
        self.gate = SurpriseGate(settings)
        self.causal_router = CausalRouter(2 * shape.width, shape, settings, outputs=1 + self.predicts_weight)
        self.macs = linear_macs(self.causal_router)
        self.transition_macs = linear_macs(self.transition)

    def forward(self, tokens: Tokens, ctx: ForwardContext, blocks: Sequence[Block]) -> Tokens:
        (block,) = blocks
        layout, x, past = tokens.layout, tokens.hidden, Past(tokens.layout, ctx)
        logits = self.causal_router(torch.cat([x, past.previous(x)], dim=-1))
        ctx.add_cost("routing_macs", layout, self.macs)

        if not ctx.teacher:  # the router alone: no dense pass, transition network or moving average
            weight = logits[:, 1].sigmoid() if self.predicts_weight else None
            return tokens.run_on(self.choose(logits[:, 0], layout, ctx), lambda some: block(some, ctx), weight)

        dense = block(tokens, replace(ctx, keeps_keys=False)).hidden
        surprise = self.gate(dense - x, self.transition(past.previous(dense)), past)
        ctx.add_cost("routing_macs", layout, self.transition_macs)
        chosen = self.teacher_choice(surprise, layout, ctx)
        self.teach(logits[:, 0], chosen, layout, ctx, self.settings.causal_loss)
        self._teach_weight(logits, surprise.gate.detach(), chosen, layout, ctx)
        # A second pass, because chosen tokens must not read keys that decoding will not have.
        return tokens.run_on(chosen, lambda some: block(some, ctx), surprise.gate)

    def teacher_choice(self, surprise: Surprise, layout: Layout, ctx: ForwardContext) -> Layout:
        return select_top(surprise.rank, layout, self.settings.capacity)

    def _teach_weight(self, logits: Tensor, gate: Tensor, chosen: Layout, layout: Layout, ctx: ForwardContext) -> None:
        """Training scales updates by the gate, which decoding cannot afford: the router learns to estimate it."""
        weight = torch.ones_like(gate)
        if self.predicts_weight:
            weight = logits[:, 1].sigmoid()
            loss = F.binary_cross_entropy_with_logits(logits[:, 1], gate, reduction="none")
            ctx.add_aux_loss("causal_weight", self.settings.causal_loss, layout, loss, layout.membership(chosen))
        ctx.record(chosen, weight_gap=(weight - gate).abs()[chosen.index])


class DynamicSttLayer(SttLayer):
    def teacher_choice(self, surprise: Surprise, layout: Layout, ctx: ForwardContext) -> Layout:
        ctx.add_aux_loss("sparsity", self.settings.sparsity_loss, layout, surprise.gate)
        return select(surprise.rank >= rank_of(self.settings.gate_threshold), layout)


class SubjectiveTimescale(RoutedDepth):
    """Subjective Timescale Transformer: a block runs where its update differs from the previous token's forecast."""

    name = "stt"
    source = "arXiv 2511.21408"
    settings_type = SttSettings
    layer_type = SttLayer


class DynamicSubjectiveTimescale(RoutedDepth):
    """STT with a threshold in place of a fixed capacity, so that each layer learns its own rate."""

    name = "stt-dynamic"
    source = "arXiv 2511.21408"
    settings_type = DynamicSttSettings
    layer_type = DynamicSttLayer

    def allot(self, budgets: Array, scores: Scores) -> Array:
        return self.dial.equal_thresholds(budgets, scores)  # keeps the differences that the layers learned
