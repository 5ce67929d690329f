"""Mixture of Repeats: after each pass of an LN-CoTFormer, a router decides which tokens make another."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, Literal, cast

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveFloat
from torch import Tensor, nn

from tarry import limits
from tarry.errors import TarryError
from tarry.model.core.block import Block, ParameterGroup, Stack
from tarry.model.core.context import ForwardContext, Policy
from tarry.model.core.layers import INIT_STD, Linear
from tarry.model.core.shape import Shape
from tarry.model.core.tokens import Layout, Tokens, gather, select, select_top
from tarry.model.depth.base import Depth
from tarry.model.depth.routing import HaltingDepth
from tarry.model.depth.thresholds import ThresholdTable
from tarry.settings import Settings

Memories = dict[int, tuple[Any, ...]]  # for each layer of the core, what each pass so far has left there


class LoopSettings(Settings):
    repeats: int = Field(default=3, gt=0, le=limits.LAYERS)
    """Passes through the core."""
    layers_before: NonNegativeInt = 0
    """Reserved layers that run once, before the core."""
    layers_after: NonNegativeInt = 0
    """Reserved layers that run once, after it."""
    pass_norm: bool = False
    """Whether one shared LayerNorm follows every pass."""
    depth_embedding: Literal["none", "linear", "table"] = "none"
    """What tells a pass how many are left: one vector times that number, or a vector for each number."""


class LnLoopSettings(LoopSettings):
    layers_before: NonNegativeInt = 2
    """Reserved layers that run once, before the core."""
    layers_after: NonNegativeInt = 1
    """Reserved layers that run once, after it."""
    pass_norm: bool = True
    """Whether one shared LayerNorm follows every pass."""
    depth_embedding: Literal["none", "linear", "table"] = "linear"
    """What tells a pass how many are left: one vector times that number, or a vector for each number."""


class LoopedDepth(Depth):
    settings_type: ClassVar[type[Settings]] = LoopSettings

    @classmethod
    def check(cls, shape: Shape, settings: Settings) -> None:
        settings = cast(LoopSettings, settings)
        if settings.layers_before + settings.layers_after >= shape.layers:
            raise TarryError(
                f"{cls.name} reserves {settings.layers_before} + {settings.layers_after} of {shape.layers} layers, "
                "which leaves none to repeat; lower layers_before or layers_after, or raise layers"
            )

    @classmethod
    def stack(cls, shape: Shape, settings: LoopSettings) -> Stack:
        return Stack(shape.layers, first_repeats=settings.layers_before == 0 and settings.repeats > 1)

    @classmethod
    def uses_residual(cls, settings: LoopSettings) -> bool:
        return settings.pass_norm or settings.depth_embedding != "none"

    def __init__(self, shape: Shape, settings: LoopSettings, blocks: Sequence[Block]) -> None:
        super().__init__(shape, settings, blocks)
        self.settings = settings
        self.core = slice(settings.layers_before, shape.layers - settings.layers_after)
        self.pass_macs = sum(block.macs for block in blocks[self.core])
        self.full_macs += (settings.repeats - 1) * self.pass_macs
        self.norm = nn.LayerNorm(shape.width, shape.norm_eps, bias=False) if settings.pass_norm else None
        vectors = {"none": 0, "linear": min(1, settings.repeats - 1), "table": settings.repeats}
        self.depth_vectors = nn.ParameterList(
            INIT_STD * torch.randn(shape.width) for _ in range(vectors[settings.depth_embedding])
        )

    def forward(self, tokens: Tokens, blocks: Sequence[Block], ctx: ForwardContext) -> Tokens:
        tokens = super().forward(tokens, blocks[: self.core.start], ctx)
        tokens = self.repeat(tokens, blocks[self.core], ctx)
        return super().forward(tokens, blocks[self.core.stop :], ctx)

    def repeat(self, tokens: Tokens, core: Sequence[Block], ctx: ForwardContext) -> Tokens:
        memories: Memories = {}
        for repeat in range(self.settings.repeats):
            tokens = self.one_pass(tokens, core, memories, ctx.in_pass(repeat))
        return tokens

    def one_pass(self, tokens: Tokens, core: Sequence[Block], memories: Memories, ctx: ForwardContext) -> Tokens:
        """Every pass of a token has the token's own position."""
        tokens = tokens.with_hidden(self._with_depth(tokens.hidden, self.settings.repeats - 1 - ctx.site.repeat))
        for block in core:
            if self.attends_to_earlier_passes:
                # Outside the unit of recomputation, which would otherwise add to the memories twice.
                tokens, memory = block.write_kv(tokens, ctx)
                memories[block.layer] = (*memories.get(block.layer, ()), memory)
                tokens = ctx.run(partial(block, memory=block.mixer.join(memories[block.layer])), tokens)
            else:
                tokens = ctx.run(block, tokens)
        return tokens if self.norm is None else tokens.with_hidden(self.norm(tokens.hidden))

    def _with_depth(self, hidden: Tensor, passes_left: int) -> Tensor:
        if self.settings.depth_embedding == "table":
            return hidden + self.depth_vectors[passes_left]
        if self.settings.depth_embedding == "linear" and passes_left:
            return hidden + passes_left * self.depth_vectors[0]
        return hidden


class BlockUniversal(LoopedDepth):
    """Block Universal Transformer: the blocks are repeated, and each pass attends to itself alone."""

    name = "universal"
    source = "arXiv 2310.10845"


class CoTFormer(LoopedDepth):
    """CoTFormer: the blocks are repeated, and each pass also attends to the earlier ones."""

    name = "cotformer"
    source = "arXiv 2310.10845"
    attends_to_earlier_passes = True


class LnCoTFormer(CoTFormer):
    """CoTFormer with reserved layers, a norm between passes and a depth embedding."""

    name = "ln-cotformer"
    settings_type = LnLoopSettings


class RepeatsSettings(LnLoopSettings):
    repeats: int = Field(default=3, ge=2, le=limits.LAYERS)
    """The most passes that a token makes."""
    decide_by: Literal["router", "prefix"] = "router"
    """What spends a budget: a threshold on the routers' scores, or the same number of passes for every token."""
    router_learning_rate: PositiveFloat | None = None
    """Peak AdamW rate of the routers; by default 0.04 / width."""


class MixtureOfRepeats(HaltingDepth, LnCoTFormer):
    """Adaptive CoTFormer: each token makes as many passes as its routers ask for and the budget allows."""

    name = "adaptive-cotformer"
    settings_type = RepeatsSettings
    fallback_budget = 1.0
    settings: RepeatsSettings
    steps_done: Tensor

    @classmethod
    def uses_residual(cls, settings: Settings) -> bool:
        return True

    def __init__(self, shape: Shape, settings: RepeatsSettings, blocks: Sequence[Block]) -> None:
        super().__init__(shape, settings, blocks)
        self.width = shape.width
        self.routers = nn.ModuleList(Linear(shape.width, 1) for _ in range(settings.repeats - 1))
        # A token that stops is spared the next pass, and the router after it.
        savings = [self.pass_macs + shape.width] * (settings.repeats - 2) + [self.pass_macs]
        ceiling = 1 + len(self.routers) * shape.width / self.full_macs
        self.dial = ThresholdTable([saving / self.full_macs for saving in savings], ceiling)
        self.register_buffer("steps_done", torch.tensor(0))

    def repeat(self, tokens: Tokens, core: Sequence[Block], ctx: ForwardContext) -> Tokens:
        memories: Memories = {}
        shares = self._draw_shares(ctx.seed) if ctx.teacher else None

        def go_on(active: Tokens, repeat: int) -> Tokens:
            """`active` have made `repeat` passes. Those that stop add no keys, but their earlier ones stay visible."""
            if repeat == self.settings.repeats:
                return active
            here = ctx.at(core[0].layer).in_pass(repeat)
            logit = self.routers[repeat - 1](active.hidden).float().squeeze(-1)
            chosen = self._choose(logit, active.layout, here, None if shares is None else shares[repeat - 1])

            def another_pass(some: Tokens) -> Tokens:
                after, score = self.one_pass(some, core, memories, here), gather(logit, chosen).sigmoid()
                blend = torch.lerp(some.hidden, after.hidden, score.unsqueeze(-1).to(some.hidden.dtype))
                return go_on(after.with_hidden(blend), repeat + 1)

            return active.run_on(chosen, another_pass)

        return go_on(self.one_pass(tokens, core, memories, ctx), 1)

    def _choose(self, logit: Tensor, layout: Layout, ctx: ForwardContext, share: float | None) -> Layout:
        ctx.add_cost("routing_macs", layout, self.width)
        if share is not None:
            chosen = select_top(logit, layout, share)
            ctx.record(layout, score=logit, selected=layout.membership(chosen))
            return chosen
        goes_on = ctx.policy.admits(ctx.site.repeat - 1, logit, layout, ctx)
        ctx.record(layout, score=logit, selected=goes_on)
        return select(goes_on, layout)

    def _draw_shares(self, seed: int) -> list[float]:
        """Random capacities in falling order, each as a share of the one before."""
        draws = 1 - np.random.default_rng([seed, int(self.steps_done)]).random(len(self.routers))
        capacities = np.sort(np.minimum(1, 1.05 * draws))[::-1]
        return (capacities / [1, *capacities[:-1]]).tolist()

    @property
    def is_calibrated(self) -> bool:
        return self.settings.decide_by == "prefix" or super().is_calibrated

    def policy(self, budget: float | None, hold: bool = False) -> Policy:
        if self.settings.decide_by == "router":
            return super().policy(budget, hold)
        if hold:
            raise TarryError("hold has no effect on a fixed prefix of the passes; leave it out")
        self.dial.check(budget := (self.default_budget or 1.0) if budget is None else budget)
        # The routers' own sliver is forgiven, so that half the passes are within budget 0.5.
        affordable = self.dial.lowest + self.dial.savings.cumsum() <= budget + self.dial.ceiling - 1 + 1e-6
        return Policy(torch.tensor(np.where(affordable, -math.inf, math.inf)[:, None]).to(self.dial.table))

    def parameter_groups(self) -> list[ParameterGroup]:
        # A fast router shuts the later passes off before they have learned anything, and then gets no gradient.
        rate = self.settings.router_learning_rate or 0.04 / self.width
        return [ParameterGroup("router", list(self.routers.parameters()), rate)]

    def after_step(self, done: int, total: int) -> None:
        super().after_step(done, total)
        self.steps_done.fill_(done)  # so that the capacities change even in a loop that passes no seed
