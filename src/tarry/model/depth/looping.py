"""Looped decoders: a core of blocks that every token passes through several times, with the same weights."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, Literal, cast

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn

from tarry import limits
from tarry.errors import TarryError
from tarry.model.core.block import Block, Stack
from tarry.model.core.call import Call
from tarry.model.core.layers import INIT_STD
from tarry.model.core.shape import Shape
from tarry.model.core.tokens import Tokens
from tarry.model.depth.dense import Depth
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


class Loop(Depth):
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
    def works_on_the_residual(cls, settings: LoopSettings) -> bool:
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

    def forward(self, tokens: Tokens, blocks: Sequence[Block], call: Call) -> Tokens:
        tokens = super().forward(tokens, blocks[: self.core.start], call)
        tokens = self.repeat(tokens, blocks[self.core], call)
        return super().forward(tokens, blocks[self.core.stop :], call)

    def repeat(self, tokens: Tokens, core: Sequence[Block], call: Call) -> Tokens:
        memories: Memories = {}
        for repeat in range(self.settings.repeats):
            tokens = self.one_pass(tokens, core, memories, call.in_pass(repeat))
        return tokens

    def one_pass(self, tokens: Tokens, core: Sequence[Block], memories: Memories, call: Call) -> Tokens:
        """Every pass of a token has the token's own position."""
        tokens = tokens.with_hidden(self._with_depth(tokens.hidden, self.settings.repeats - 1 - call.site.repeat))
        for block in core:
            if self.sees_earlier_passes:
                # Outside the unit of recomputation, which would otherwise add to the memories twice.
                tokens, memory = block.remember(tokens, call)
                memories[block.layer] = (*memories.get(block.layer, ()), memory)
                tokens = call.run(partial(block, memory=block.mixer.join(memories[block.layer])), tokens)
            else:
                tokens = call.run(block, tokens)
        return tokens if self.norm is None else tokens.with_hidden(self.norm(tokens.hidden))

    def _with_depth(self, hidden: Tensor, passes_left: int) -> Tensor:
        if self.settings.depth_embedding == "table":
            return hidden + self.depth_vectors[passes_left]
        if self.settings.depth_embedding == "linear" and passes_left:
            return hidden + passes_left * self.depth_vectors[0]
        return hidden


class BlockUniversal(Loop):
    """Block Universal Transformer: the blocks are repeated, and each pass attends to itself alone."""

    name = "universal"
    source = "arXiv 2310.10845"


class CoTFormer(Loop):
    """CoTFormer: the blocks are repeated, and each pass also attends to the earlier ones."""

    name = "cotformer"
    source = "arXiv 2310.10845"
    sees_earlier_passes = True


class LnCoTFormer(CoTFormer):
    """CoTFormer with reserved layers, a norm between passes and a depth embedding."""

    name = "ln-cotformer"
    settings_type = LnLoopSettings
