"""Pause tokens (Goyal et al., arXiv 2310.02226), in a form that costs what a looped model with R repeats does.

    input:   x_1, p, ..., p, x_2, p, ..., p, ...      R - 1 copies of one learned embedding p after each token
    output:  the state of the last pause after x_t predicts x_{t+1}

The paper inserts pauses at random places in pretraining, and after the prompt in fine-tuning.
"""

from collections.abc import Sequence

import torch
from pydantic import Field
from torch import Tensor, nn

from tarry import limits
from tarry.model.core.block import Block
from tarry.model.core.layers import INIT_STD
from tarry.model.core.shape import Shape
from tarry.model.core.tokens import Layout
from tarry.model.depth.base import Depth
from tarry.settings import Settings


class PauseSettings(Settings):
    repeats: int = Field(default=3, gt=0, le=limits.LAYERS)
    """Positions that each token takes: its own, and then this many minus one pauses."""


class Pause(Depth):
    """Pause tokens: every token is followed by learned pauses, which add positions but no depth."""

    name = "pause"
    source = "arXiv 2310.02226"
    settings_type = PauseSettings
    runs_each_block_once = True

    def __init__(self, shape: Shape, settings: PauseSettings, blocks: Sequence[Block]) -> None:
        super().__init__(shape, settings, blocks)
        self.positions_per_token = settings.repeats
        self.full_macs *= settings.repeats
        self.pause = nn.Parameter(INIT_STD * torch.randn(shape.width)) if settings.repeats > 1 else None

    def adjust_embedding(self, embedded: Tensor, layout: Layout) -> Tensor:
        if self.pause is None:
            return embedded
        is_pause = (layout.position.float() % self.positions_per_token > 0).to(embedded.dtype).unsqueeze(-1)
        return (1 - is_pause) * embedded + is_pause * self.pause
