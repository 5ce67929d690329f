"""The Sparse Universal Transformer as a decoder: one block of experts, repeated until a token halts."""

import math
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from tarry import limits
from tarry.errors import TarryError
from tarry.model.core.block import Block, ParameterGroup, Part, Stack
from tarry.model.core.context import ForwardContext
from tarry.model.core.layers import Linear
from tarry.model.core.shape import Shape
from tarry.model.core.tokens import Tokens, gather, scatter, select
from tarry.model.core.trace import linear_macs
from tarry.model.depth.routing import HaltingDepth
from tarry.model.depth.thresholds import ThresholdTable
from tarry.settings import Settings


class SutSettings(Settings):
    repeats: int | None = Field(default=None, ge=2, le=limits.LAYERS)
    """The most steps that a token makes through the one block; by default the shape's layers."""
    halting_threshold: float = Field(default=0.999, gt=0, lt=1)
    """The share of its mass that must have halted before a token stops, in training and before calibration."""
    depth_loss: NonNegativeFloat = 0.001
    """Weight of the expected number of steps (the ACT loss)."""
    halting_learning_rate: PositiveFloat = 1e-3
    """Peak AdamW rate of the halting network."""


class Halting(Part):
    def __init__(self, shape: Shape, settings: SutSettings) -> None:
        super().__init__()
        self.learning_rate = settings.halting_learning_rate
        self.norm = nn.RMSNorm(shape.width, shape.norm_eps, elementwise_affine=False)
        self.hidden = Linear(shape.width, shape.width, bias=True)
        self.output = Linear(shape.width, 1, bias=True, std=0)  # so that every step starts at even odds

    def forward(self, x: Tensor) -> Tensor:
        """[tokens, width] -> [tokens]: the logarithm of the chance not to halt."""
        return -F.softplus(self.output(F.gelu(self.hidden(self.norm(x)))).float().squeeze(-1))

    def parameter_groups(self) -> list[ParameterGroup]:
        return [ParameterGroup("halting", list(self.parameters()), self.learning_rate)]


class SparseUniversal(HaltingDepth):
    """Sparse Universal Transformer: one block of experts is repeated, and each token halts by stick-breaking."""

    name = "sut"
    source = "arXiv 2310.07096"
    settings_type = SutSettings
    includes = ("moa", "moe")

    @classmethod
    def check(cls, shape: Shape, settings: Settings) -> None:
        if shape.layers == 1 and settings.repeats is None:  # type: ignore[attr-defined]
            raise TarryError(
                "sut repeats its one block `layers` times, and needs at least 2; raise layers, or set repeats"
            )

    @classmethod
    def stack(cls, shape: Shape, settings: SutSettings) -> Stack:
        return Stack(1, first_repeats=True)

    def __init__(self, shape: Shape, settings: SutSettings, blocks: Sequence[Block]) -> None:
        super().__init__(shape, settings, blocks)
        self.settings, self.repeats, (block,) = settings, settings.repeats or shape.layers, blocks
        self.full_macs += (self.repeats - 1) * block.macs
        self.halting = Halting(shape, settings)
        self.halting_macs = linear_macs(self.halting)
        step_macs = block.macs - block.kv_macs  # later tokens still read a halted one
        savings = [step_macs + self.halting_macs] * (self.repeats - 2) + [step_macs]
        self.dial = ThresholdTable(
            savings=[saving / self.full_macs for saving in savings],
            ceiling=1 + (self.repeats - 1) * self.halting_macs / self.full_macs,
            default_threshold=math.log1p(-settings.halting_threshold),
        )

    def forward(self, tokens: Tokens, blocks: Sequence[Block], ctx: ForwardContext) -> Tokens:
        """`tokens` carry h, which asks and is updated. `expected` is s, the expected halted state, which is read."""
        (block,), layout = blocks, tokens.layout
        tokens = ctx.run(block, tokens)
        expected, log_mass = tokens.hidden, layout.position.float() * 0
        running = steps = log_mass + 1
        active = select(running > 0, layout)
        for repeat in range(1, self.repeats):
            here = ctx.in_pass(repeat)
            if active.size:
                here.add_cost("routing_macs", active, self.halting_macs)
                left = gather(log_mass, active) + self.halting(gather(tokens.hidden, active))
                if ctx.teacher:
                    goes_on = left >= self.dial.default_threshold
                else:
                    goes_on = ctx.policy.admits(repeat - 1, left, active, here)
                here.record(active, score=left, selected=goes_on)
                log_mass, running = scatter(log_mass, active, left), scatter(running, active, goes_on.float())
                active = select(running > 0, layout)

            read, memory = block.write_kv(tokens.with_hidden(expected), here)
            mass, before = log_mass.exp() * running, tokens.hidden
            tokens = read.with_hidden(before).with_state(mass=mass.detach())
            tokens = tokens.run_on(active, partial(here.run, partial(block, memory=memory)))
            # What has not halted moves from the old state to the new; the rest stays where it halted.
            expected = torch.lerp(expected, expected + tokens.hidden - before, mass.unsqueeze(-1).to(expected.dtype))
            steps = steps + mass
        ctx.record(layout, expected_steps=steps)
        if ctx.teacher:
            ctx.add_aux_loss("depth", self.settings.depth_loss, layout, steps)
        return tokens.with_hidden(expected)
