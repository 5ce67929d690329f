"""CoTFormer (Mohtashami et al., arXiv 2310.10845), with the Block Universal Transformer that it builds on.

A core of blocks is applied R times with the same weights: x^r = Core(x^{r-1}). Every pass keeps the token's position.

    Block Universal     the query of (position t, pass r) sees the keys of (t', r) with t' <= t
    CoTFormer           it sees the keys of (t', r') with t' <= t and r' <= r, in one softmax
    LN-CoTFormer        x^r = LayerNorm(Core(x^{r-1} + (R - r) e)), and the first and last layers run only once

Adaptive CoTFormer (the paper's Mixture of Repeats) adds a router after each pass of an LN-CoTFormer:

    s_t = σ(u_r · x_t^r)
    x_t^{r+1} = (1 - s_t) x_t^r + s_t Pass(x^r)_t      if the token continues; otherwise x_t^r is final

In training, the tokens that continue are the top-k of s, at random capacities. Elsewhere, s must reach a threshold.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveFloat
from torch import Tensor, nn

from tarry import limits
from tarry.errors import TarryError
from tarry.model.core.block import Block, ParameterGroup, Stack
from tarry.model.core.context import ForwardContext
from tarry.model.core.layers import INIT_STD, Linear
from tarry.model.core.policy import THRESHOLD, Policy
from tarry.model.core.shape import Shape
from tarry.model.core.tokens import Layout, Tokens, gather, select, select_top_k
from tarry.model.depth.base import BudgetedDepth, Depth, run_blocks
from tarry.settings import Settings

KVByLayer = dict[int, list[Any]]  # for each layer of the core, the keys and values of each pass so far


class LoopSettings(Settings):
    repeats: int = Field(default=3, gt=0, le=limits.LAYERS)
    """Passes through the core of repeated layers."""
    layers_before: NonNegativeInt = 0
    """Reserved layers that run once, before the core."""
    layers_after: NonNegativeInt = 0
    """Reserved layers that run once, after the core."""
    pass_norm: bool = False
    """Whether one shared LayerNorm follows every pass."""
    depth_embedding: Literal["none", "linear", "table"] = "none"
    """How the number of passes left is embedded: as one vector times that number, or by a table of vectors."""


class LnLoopSettings(LoopSettings):
    layers_before: NonNegativeInt = 2
    """Reserved layers that run once, before the core."""
    layers_after: NonNegativeInt = 1
    """Reserved layers that run once, after the core."""
    pass_norm: bool = True
    """Whether one shared LayerNorm follows every pass."""
    depth_embedding: Literal["none", "linear", "table"] = "linear"
    """How the number of passes left is embedded: as one vector times that number, or by a table of vectors."""


class AdaptiveSettings(LnLoopSettings):
    repeats: int = Field(default=3, ge=2, le=limits.LAYERS)
    """The most passes that a token makes."""
    decide_by: Literal["router", "prefix"] = "router"
    """How a budget is met: by a threshold on the routers' scores, or by the same number of passes for every token."""
    router_learning_rate: PositiveFloat | None = None
    """Peak AdamW rate of the routers; by default 0.04 / width."""


class LoopedDepth(Depth):
    settings_type: ClassVar[type[Settings]] = LoopSettings

    @classmethod
    def check(cls, shape: Shape, settings: LoopSettings) -> None:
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
        tokens = run_blocks(tokens, blocks[: self.core.start], ctx)
        tokens = self.run_passes(tokens, blocks[self.core], ctx)
        return run_blocks(tokens, blocks[self.core.stop :], ctx)

    def run_passes(self, tokens: Tokens, core: Sequence[Block], ctx: ForwardContext) -> Tokens:
        earlier_kv: KVByLayer = {}
        for repeat in range(self.settings.repeats):
            tokens = self.one_pass(tokens, core, earlier_kv, ctx.in_pass(repeat))
        return tokens

    def one_pass(self, tokens: Tokens, core: Sequence[Block], earlier_kv: KVByLayer, ctx: ForwardContext) -> Tokens:
        """Runs pass number `ctx.site.repeat`. In CoTFormer, it adds its keys and values to `earlier_kv`."""
        passes_left = self.settings.repeats - 1 - ctx.site.repeat
        tokens = tokens.with_hidden(self._add_depth_embedding(tokens.hidden, passes_left))
        for block in core:
            if self.attends_to_earlier_passes:
                # This is outside `ctx.run`, because activation checkpointing would append a second time.
                tokens, kv = block.write_kv(tokens, ctx)
                earlier_kv.setdefault(block.layer, []).append(kv)
                tokens = ctx.run(partial(block, kv=block.mixer.join_kv(earlier_kv[block.layer])), tokens)
            else:
                tokens = ctx.run(block, tokens)
        return tokens if self.norm is None else tokens.with_hidden(self.norm(tokens.hidden))

    def _add_depth_embedding(self, hidden: Tensor, passes_left: int) -> Tensor:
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


class AdaptiveCoTFormer(BudgetedDepth, LnCoTFormer):
    """Adaptive CoTFormer: each token makes as many passes as its routers ask for and the budget allows."""

    name = "adaptive-cotformer"
    settings_type = AdaptiveSettings
    halts = True
    calibration_passes = 7
    fallback_budget = 1.0
    settings: AdaptiveSettings
    steps_done: Tensor

    @classmethod
    def uses_residual(cls, settings: Settings) -> bool:
        return True

    def __init__(self, shape: Shape, settings: AdaptiveSettings, blocks: Sequence[Block]) -> None:
        super().__init__(shape, settings, blocks)
        self.width = shape.width
        self.routers = nn.ModuleList(Linear(shape.width, 1) for _ in range(settings.repeats - 1))
        # A token that stops saves the next pass and the router after it. The last pass has no router after it.
        saved_macs = [self.pass_macs + shape.width] * (settings.repeats - 2) + [self.pass_macs]
        self.add_thresholds(saved_macs, router_macs=len(self.routers) * shape.width)
        self.register_buffer("steps_done", torch.tensor(0))

    def run_passes(self, tokens: Tokens, core: Sequence[Block], ctx: ForwardContext) -> Tokens:
        """A token that stops writes no more keys and values, but later passes still see those that it wrote."""
        earlier_kv: KVByLayer = {}
        capacities = self._random_capacities(int(ctx.seed)) if ctx.training else None

        def continue_after(active: Tokens, passes_done: int) -> Tokens:
            if passes_done == self.settings.repeats:
                return active
            router, pass_ctx = passes_done - 1, ctx.at(core[0].layer).in_pass(passes_done)
            logit = self.routers[router](active.hidden).float().squeeze(-1)
            selected = self._select(router, logit, active.layout, pass_ctx, capacities)

            def next_pass(before: Tokens) -> Tokens:
                after = self.one_pass(before, core, earlier_kv, pass_ctx)
                score = gather(logit, selected).sigmoid().unsqueeze(-1).to(before.hidden.dtype)
                blend = torch.lerp(before.hidden, after.hidden, score)
                return continue_after(after.with_hidden(blend), passes_done + 1)

            return active.run_on(selected, next_pass)

        return continue_after(self.one_pass(tokens, core, earlier_kv, ctx), 1)

    def _select(
        self, router: int, logit: Tensor, layout: Layout, ctx: ForwardContext, capacities: list[float] | None
    ) -> Layout:
        ctx.add_cost("routing_macs", layout, self.width)
        if capacities is not None:
            selected = select_top_k(logit, layout, capacities[router])
            ctx.record(layout, score=logit, selected=layout.mask_of(selected))
            return selected
        continues = ctx.route(router, logit, layout)
        ctx.record(layout, score=logit, selected=continues)
        return select(continues, layout)

    def _random_capacities(self, seed: int) -> list[float]:
        """For each router, the share of the still active tokens that continue in this training step."""
        draws = 1 - np.random.default_rng([seed, int(self.steps_done)]).random(len(self.routers))
        shares_of_row = np.sort(np.minimum(1, 1.05 * draws))[::-1]  # The factor is from the authors' code.
        return (shares_of_row / [1, *shares_of_row[:-1]]).tolist()

    @property
    def is_calibrated(self) -> bool:
        return self.settings.decide_by == "prefix" or super().is_calibrated

    def policy(self, budget: float | None, hold: bool = False) -> Policy:
        if self.settings.decide_by == "router":
            return super().policy(budget, hold)
        if hold:
            raise TarryError("hold has no effect on a fixed prefix of the passes; leave it out")
        table = self.thresholds
        table.check(budget := (self.default_budget or 1.0) if budget is None else budget)
        # The routers' small cost is not counted here, so that half of the passes fit in budget 0.5.
        affordable = table.lowest + table.savings.cumsum() <= budget + table.ceiling - 1 + 1e-6
        values = torch.zeros_like(table.table[:1])
        values[0, :, THRESHOLD] = values.new_tensor(np.where(affordable, -math.inf, math.inf))
        return Policy(values)

    def parameter_groups(self) -> list[ParameterGroup]:
        # A fast router shuts the later passes off before they have learned anything, and then gets no gradient.
        rate = self.settings.router_learning_rate or 0.04 / self.width
        return [ParameterGroup("router", list(self.routers.parameters()), rate)]

    def after_step(self, done: int, total: int) -> None:
        super().after_step(done, total)
        self.steps_done.fill_(done)  # The capacities then change even in a training loop that passes no seed.
