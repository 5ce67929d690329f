"""Predictive routing: a token runs a step of a block only where a cheap stand-in would do harm.

Updates are not scaled, so with nothing skipped the model is its backbone. `tarry.retrofit` fits the stand-ins
and probes to a pretrained one.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, cast

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from tarry.errors import TarryError
from tarry.model.core.block import Block, FullPrecision, ParameterGroup, Part
from tarry.model.core.context import ForwardContext, Past, SkipNothing
from tarry.model.core.layers import Linear
from tarry.model.core.shape import Shape
from tarry.model.core.tokens import Tokens, select, select_top
from tarry.model.core.trace import linear_macs
from tarry.model.depth.router import Router, RouterDepth
from tarry.model.depth.routing import PlacedDepth, Placement, RouterSettings
from tarry.model.depth.thresholds import Array, Scores, ThresholdTable
from tarry.settings import Settings

Step = Literal["mix", "feed_forward", "block"]

ERROR_QUANTILES = 257
LARGE_MODEL_MACS = 20_000_000


class PredictiveSettings(RouterSettings):
    routed_layers: Placement = "all"
    """Which layers may be skipped: alternate (1, 3, 5, ...), all, or a list that counts from 0."""
    keys: Literal["write", "drop"] = "write"
    """write: attention and feed-forward skip apart, and all tokens leave keys. drop: whole blocks skip, keys too."""
    stand_in_width: float = Field(default=0.25, gt=0, lt=1)
    """The share of the feed-forward network's neurons that its stand-in has."""
    stand_in_learning_rate: PositiveFloat | None = None
    """Peak AdamW rate of the stand-ins: 0.001 on a pretrained model, 0.01 from scratch."""
    router: str = "probe"
    """What scores tokens: the probe, or a registered router such as random."""
    router_settings: tuple[tuple[str, Any], ...] = ()
    """That router's own settings, as [name, value] pairs."""

    def router_type(self) -> type[Router]:
        from tarry.model.registry import find  # which lists this method

        if self.router == "probe":
            return Probe
        if not issubclass(method := find(self.router), RouterDepth):
            raise TarryError(f"{self.router} is not a score function; set router to probe, random or one of your own")
        return method.router_type

    def settings_of_router(self) -> Settings:
        shared = {"router_learning_rate": self.router_learning_rate}
        return self.router_type().settings_type.parse(shared | dict(self.router_settings))


class Probe(Router, FullPrecision):
    """Predicts the logarithm of the harm that skipping would do, per multiply-add saved."""

    name = "probe"

    def __init__(self, shape: Shape, settings: RouterSettings) -> None:
        super().__init__(shape, settings)
        self.norm = nn.RMSNorm(shape.width, shape.norm_eps, elementwise_affine=False)
        self.linear = Linear(shape.width, 1, bias=True)

    def score(self, hidden: Tensor, past: Past) -> Tensor:
        return self.linear(self.norm(hidden.float())).squeeze(-1)


class ConstantStandIn(Part):
    """For attention, which for many tokens adds nearly the same thing."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.update = nn.Parameter(torch.zeros(shape.width))

    def forward(self, hidden: Tensor) -> Tensor:
        return self.update


class NarrowStandIn(Part):
    """A feed-forward network with fewer neurons."""

    def __init__(self, shape: Shape, neurons: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(shape.width, shape.norm_eps)
        self.gate = Linear(shape.width, neurons, shape.ffn_bias)
        self.up = Linear(shape.width, neurons, shape.ffn_bias)
        self.output = Linear(neurons, shape.width, bias=True)

    def forward(self, hidden: Tensor) -> Tensor:
        normed = self.norm(hidden)
        return self.output(F.silu(self.gate(normed)) * self.up(normed))


class SkippableStep(Part):
    """One step of a block, with the stand-in that a token takes instead and the router that chooses."""

    harm: Tensor  # quantiles of the log harm per multiply-add saved, by which budgets are shared out for other routers

    def __init__(self, shape: Shape, settings: PredictiveSettings, block: Block, step: Step, number: int) -> None:
        super().__init__()
        self.settings, self.layer, self.step, self.number = settings, block.layer, step, number
        neurons = max(1, round(settings.stand_in_width * shape.ffn_width))
        self.stand_in = ConstantStandIn(shape) if step == "mix" else NarrowStandIn(shape, neurons)
        self.router = settings.router_type()(shape, settings.settings_of_router())
        self.register_buffer("harm", torch.linspace(-1, 1, ERROR_QUANTILES))
        self.router_macs, self.stand_in_macs = linear_macs(self.router), linear_macs(self.stand_in)
        step_macs = {"mix": block.mixer.mix_macs, "feed_forward": block.ffn.macs, "block": block.macs}[step]
        self.saved_macs = step_macs - self.stand_in_macs

    def run_full(self, tokens: Tokens, ctx: ForwardContext, block: Block) -> Tokens:
        return {"mix": block.mix, "feed_forward": block.feed_forward, "block": block.forward}[self.step](tokens, ctx)

    def forward(self, tokens: Tokens, ctx: ForwardContext, block: Block) -> Tokens:
        layout = tokens.layout
        score = self.router(tokens.hidden.detach(), Past(layout, ctx))
        ctx.add_cost("routing_macs", layout, self.router_macs)
        if ctx.teacher:
            runs = self._teach(tokens, score, ctx, block)
        else:
            runs = ctx.policy.admits(self.number, score, layout, ctx)
        runs = runs | (layout.position < 1)  # the attention sink, which every later token leans on
        ctx.record(layout, score=score, selected=runs)

        step = partial(self.run_full, ctx=ctx, block=block)
        if self.step == "mix":
            tokens, memory = block.write_kv(tokens, ctx)
            step = partial(block.mix, ctx=ctx, memory=memory)
        return tokens.run_on(select(runs, layout), step).run_on(select(~runs, layout), partial(self._stand_in, ctx))

    def _stand_in(self, ctx: ForwardContext, tokens: Tokens) -> Tokens:
        ctx.add_cost("routing_macs", tokens.layout, self.stand_in_macs)
        return tokens.with_hidden(tokens.hidden + self.stand_in(tokens.hidden))

    def _teach(self, tokens: Tokens, score: Tensor, ctx: ForwardContext, block: Block) -> Tensor:
        """In ordinary training, the stand-in learns the step's result and the router the stand-in's relative error."""
        layout, x = tokens.layout, tokens.hidden.detach()
        with torch.no_grad():
            result = self.run_full(tokens, replace(ctx, keeps_keys=False), block).hidden.float()
        error = (x + self.stand_in(x) - result).square().sum(-1) / result.square().sum(-1)
        ctx.add_cost("routing_macs", layout, self.stand_in_macs)
        ctx.add_aux_loss("stand_in", 1.0, layout, error)
        ctx.add_aux_loss("surprise", 0.01, layout, (score - (error.detach() + 1e-8).log()).square())
        return layout.membership(select_top(score, layout, self.settings.capacity)) > 0

    def parameter_groups(self) -> list[ParameterGroup]:
        return [ParameterGroup("stand_in", list(self.stand_in.parameters()), self.settings.stand_in_learning_rate)]


class Predictive(PlacedDepth):
    """A skipped token takes a stand-in's prediction, and one price on predicted harm spends the budget."""

    name = "predictive"
    source = "Tarry"
    settings_type = PredictiveSettings
    fallback_budget = 1.0

    @classmethod
    def check(cls, shape: Shape, settings: Settings) -> None:
        super().check(shape, settings)
        cast(PredictiveSettings, settings).settings_of_router()

    def __init__(self, shape: Shape, settings: PredictiveSettings, blocks: Sequence[Block]) -> None:
        super().__init__(shape, settings, blocks)
        steps: tuple[Step, ...] = ("mix", "feed_forward") if settings.keys == "write" else ("block",)
        places = [(blocks[layer], step) for layer in settings.layers(shape) for step in steps]
        detours = [SkippableStep(shape, settings, block, step, number) for number, (block, step) in enumerate(places)]
        if self.full_macs > LARGE_MODEL_MACS:  # passes are dear, and fitted stand-ins shift the stream little
            self.calibration_passes = 4
        self.detours = nn.ModuleDict({f"{detour.layer}-{detour.step}": detour for detour in detours})
        self.dial = ThresholdTable(
            savings=[detour.saved_macs / self.full_macs for detour in detours],
            ceiling=1 + sum(detour.router_macs for detour in detours) / self.full_macs,
        )

    def skippable_steps(self) -> list[SkippableStep]:
        return cast(list[SkippableStep], list(self.detours.values()))

    def forward(self, tokens: Tokens, blocks: Sequence[Block], ctx: ForwardContext) -> Tokens:
        done = 0
        if ctx.teacher or not isinstance(ctx.policy, SkipNothing):  # at budget 1, not even the routers run
            for detour in self.skippable_steps():
                tokens = super().forward(tokens, blocks[done : detour.layer], ctx)
                tokens = ctx.at(detour.layer, detour.step).run(partial(detour, block=blocks[detour.layer]), tokens)
                done = detour.layer + 1
        return super().forward(tokens, blocks[done:], ctx)

    def allot(self, budgets: Array, scores: Scores) -> Array:
        """One price for all steps. Another router's scores are no price, so it gets the rates that the probe would."""
        detours = self.skippable_steps()
        if not isinstance(detours[0].router, Probe):
            scores = [detour.harm.float().cpu().numpy().astype(np.float64) for detour in detours]
        return self.dial.equal_thresholds(budgets, scores)

    def after_step(self, done: int, total: int) -> None:
        """The thresholds stay: distillation routes by them, and calibrates again at its end."""
