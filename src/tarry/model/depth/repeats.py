"""Mixture of Repeats: after each pass of an LN-CoTFormer, a router decides which tokens make another."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from tarry import limits
from tarry.errors import TarryError
from tarry.model.core.block import Block
from tarry.model.core.call import Call
from tarry.model.core.layers import Linear
from tarry.model.core.layout import Layout, gather, select, select_top
from tarry.model.core.part import ParameterGroup
from tarry.model.core.policy import Policy
from tarry.model.core.shape import Shape
from tarry.model.core.tokens import Tokens
from tarry.model.depth.dial import Dial
from tarry.model.depth.looping import LnCoTFormer, LnLoopSettings, Memories
from tarry.model.depth.routed import HaltingDepth
from tarry.settings import Settings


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
    def works_on_the_residual(cls, settings: Settings) -> bool:
        return True

    def __init__(self, shape: Shape, settings: RepeatsSettings, blocks: Sequence[Block]) -> None:
        super().__init__(shape, settings, blocks)
        self.width = shape.width
        self.routers = nn.ModuleList(Linear(shape.width, 1) for _ in range(settings.repeats - 1))
        # A token that stops is spared the next pass, and the router after it.
        savings = [self.pass_macs + shape.width] * (settings.repeats - 2) + [self.pass_macs]
        ceiling = 1 + len(self.routers) * shape.width / self.full_macs
        self.dial = Dial([saving / self.full_macs for saving in savings], ceiling)
        self.register_buffer("steps_done", torch.tensor(0))

    def repeat(self, tokens: Tokens, core: Sequence[Block], call: Call) -> Tokens:
        memories: Memories = {}
        shares = self._draw_shares(call.seed) if call.teacher else None

        def go_on(active: Tokens, repeat: int) -> Tokens:
            """`active` have made `repeat` passes. Those that stop add no keys, but their earlier ones stay visible."""
            if repeat == self.settings.repeats:
                return active
            here = call.at(core[0].layer).in_pass(repeat)
            logit = self.routers[repeat - 1](active.hidden).float().squeeze(-1)
            chosen = self._choose(logit, active.layout, here, None if shares is None else shares[repeat - 1])

            def another_pass(some: Tokens) -> Tokens:
                after, score = self.one_pass(some, core, memories, here), gather(logit, chosen).sigmoid()
                blend = torch.lerp(some.hidden, after.hidden, score.unsqueeze(-1).to(some.hidden.dtype))
                return go_on(after.with_hidden(blend), repeat + 1)

            return active.run_on(chosen, another_pass)

        return go_on(self.one_pass(tokens, core, memories, call), 1)

    def _choose(self, logit: Tensor, layout: Layout, call: Call, share: float | None) -> Layout:
        call.charge("routing_macs", layout, self.width)
        if share is not None:
            chosen = select_top(logit, layout, share)
            call.record(layout, score=logit, selected=layout.membership(chosen))
            return chosen
        goes_on = call.policy.admits(call.site.repeat - 1, logit, layout, call)
        call.record(layout, score=logit, selected=goes_on)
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
