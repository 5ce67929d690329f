"""The depth axis, and its plainest method: every token passes through every block."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from torch import Tensor

from tarry.errors import TarryError
from tarry.model.core.block import Block, MethodPart, Stack
from tarry.model.core.context import SKIP_NOTHING, ForwardContext, Policy
from tarry.model.core.shape import Shape
from tarry.model.core.tokens import Layout, Tokens


class Depth(MethodPart):
    """Decides which blocks a token passes through.

    The decoder owns the blocks and lends them to each call, so their weights have the same names
    under every method.
    """

    calibration_passes = 0
    positions_per_token = 1  # in the sequence, that each token takes; the last of them gives its output
    runs_each_block_once: ClassVar[bool] = False
    attends_to_earlier_passes: ClassVar[bool] = False

    @classmethod
    def stack(cls, shape: Shape, settings: Any) -> Stack:
        return Stack(shape.layers, first_repeats=False)

    @classmethod
    def uses_residual(cls, settings: Any) -> bool:
        """Whether it reads or changes a token's state between blocks."""
        return not cls.runs_each_block_once

    def __init__(self, shape: Shape, settings: Any, blocks: Sequence[Block]) -> None:
        super().__init__()
        # Of one token, with nothing skipped.
        self.full_macs = sum(block.macs - block.pathway.first_pass_savings for block in blocks)

    def enter(self, embedded: Tensor, layout: Layout) -> Tensor:
        """What each place starts from, given the embedding [tokens, width] of its token."""
        return embedded

    def forward(self, tokens: Tokens, blocks: Sequence[Block], ctx: ForwardContext) -> Tokens:
        for block in blocks:
            tokens = ctx.run(block, tokens)
        return tokens

    @property
    def lowest_budget(self) -> float:
        return 1.0

    @property
    def is_calibrated(self) -> bool:
        return True

    @property
    def default_budget(self) -> float | None:
        """What `budget=None` asks for; None where that is the method's own rule."""
        return 1.0

    def set_default_budget(self, budget: float | None) -> None:
        self.policy(budget)

    def policy(self, budget: float | None, hold: bool = False) -> Policy:
        if budget is not None and budget != 1:
            raise TarryError(
                f"budget {budget} is out of reach: a {self.name} model has a fixed depth and reaches only 1; "
                "leave the budget out, or use a model that routes"
            )
        return SKIP_NOTHING

    def calibrate(self, run: Callable[[Policy], None]) -> None:
        """Learn what each budget means. `run` passes the calibration text through the decoder."""


class Dense(Depth):
    """Every token passes through every block."""

    name = "dense"
    source = "Llama, arXiv 2302.13971"
    runs_each_block_once = True
