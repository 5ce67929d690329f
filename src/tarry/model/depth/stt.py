"""Subjective Timescale Transformer: a token runs a block if its update is surprising, given the token before."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat
from torch import Tensor

from tarry.model.core.block import Block
from tarry.model.core.call import Call, Past
from tarry.model.core.cost import linear_macs
from tarry.model.core.layout import Layout, select, select_top
from tarry.model.core.shape import Shape
from tarry.model.core.tokens import Tokens
from tarry.model.depth.calibration import Array, Scores
from tarry.model.depth.routed import CausalRouter, Route, RoutedDepth, RouterSettings
from tarry.model.depth.surprise import Predictor, Surprise, SurpriseGate, SurpriseSettings, rank_of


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


class SttLayer(Route):
    def __init__(self, shape: Shape, settings: TimescaleSettings, number: int) -> None:
        super().__init__(shape, settings, number)
        self.predicts_weight = settings.causal_weight == "predicted"
        self.transition = Predictor(shape, settings)
        self.gate = SurpriseGate(settings)
        self.causal_router = CausalRouter(2 * shape.width, shape, settings, outputs=1 + self.predicts_weight)
        self.macs = linear_macs(self.causal_router)
        self.transition_macs = linear_macs(self.transition)

    def forward(self, tokens: Tokens, call: Call, blocks: Sequence[Block]) -> Tokens:
        (block,) = blocks
        layout, x, past = tokens.layout, tokens.hidden, Past(tokens.layout, call)
        logits = self.causal_router(torch.cat([x, past.previous(x)], dim=-1))
        call.charge("routing_macs", layout, self.macs)

        if not call.teacher:  # the router alone: no dense pass, transition network or moving average
            weight = logits[:, 1].sigmoid() if self.predicts_weight else None
            return tokens.run_on(self.choose(logits[:, 0], layout, call), lambda some: block(some, call), weight)

        dense = block(tokens, replace(call, keeps_keys=False)).hidden
        surprise = self.gate(dense - x, self.transition(past.previous(dense)), past)
        call.charge("routing_macs", layout, self.transition_macs)
        chosen = self.teacher_choice(surprise, layout, call)
        self.teach(logits[:, 0], chosen, layout, call, self.settings.causal_loss)
        self._teach_weight(logits, surprise.gate.detach(), chosen, layout, call)
        # A second pass, because chosen tokens must not read keys that decoding will not have.
        return tokens.run_on(chosen, lambda some: block(some, call), surprise.gate)

    def teacher_choice(self, surprise: Surprise, layout: Layout, call: Call) -> Layout:
        return select_top(surprise.rank, layout, self.settings.capacity)

    def _teach_weight(self, logits: Tensor, gate: Tensor, chosen: Layout, layout: Layout, call: Call) -> None:
        """Training scales updates by the gate, which decoding cannot afford: the router learns to estimate it."""
        weight = torch.ones_like(gate)
        if self.predicts_weight:
            weight = logits[:, 1].sigmoid()
            loss = F.binary_cross_entropy_with_logits(logits[:, 1], gate, reduction="none")
            call.penalise("causal_weight", self.settings.causal_loss, layout, loss, layout.membership(chosen))
        call.record(chosen, weight_gap=(weight - gate).abs()[chosen.index])


class DynamicSttLayer(SttLayer):
    def teacher_choice(self, surprise: Surprise, layout: Layout, call: Call) -> Layout:
        call.penalise("sparsity", self.settings.sparsity_loss, layout, surprise.gate)
        return select(surprise.rank >= rank_of(self.settings.gate_threshold), layout)


class SubjectiveTimescale(RoutedDepth):
    """Subjective Timescale Transformer: a block runs where its update differs from the previous token's forecast."""

    name = "stt"
    source = "arXiv 2511.21408"
    settings_type = SttSettings
    route_type = SttLayer


class DynamicSubjectiveTimescale(RoutedDepth):
    """STT with a threshold in place of a fixed capacity, so that each layer learns its own rate."""

    name = "stt-dynamic"
    source = "arXiv 2511.21408"
    settings_type = DynamicSttSettings
    route_type = DynamicSttLayer

    def allot(self, budgets: Array, scores: Scores) -> Array:
        return self.dial.equal_thresholds(budgets, scores)  # keeps the differences that the layers learned
