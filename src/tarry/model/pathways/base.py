"""What pathways share: reading the first block's values, reading all earlier outputs, and mixing states."""

from collections.abc import Sequence
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor

from tarry.errors import TarryError
from tarry.kernels.dispatch import primitive
from tarry.model.core.block import Pathway
from tarry.model.core.context import ForwardContext
from tarry.model.core.part import MethodPart, Stack
from tarry.model.core.shape import Shape
from tarry.model.core.tokens import Tokens
from tarry.model.depth.base import Depth
from tarry.settings import Settings, Unused, unused_if


@primitive
def weighted_sums(weights: Tensor, states: Sequence[Tensor]) -> Tensor:
    """weights [tokens, inputs, outputs] -> [tokens, outputs, width]. Each of `states` is [tokens, n, width]."""
    inputs = states[0] if len(states) == 1 else torch.cat(list(states), 1)
    with torch.autocast(inputs.device.type, enabled=False):  # The residual keeps its precision.
        return weights.to(inputs.dtype).mT @ inputs


class ValueSettings(Settings):
    reading_layers: PositiveInt | None = None
    """How many of the last blocks read the first block's values; by default all later blocks."""

    def readers(self, stack: Stack) -> range:
        """The layers that read the first values. If the first block repeats, its later passes read them too."""
        possible = range(0 if stack.first_repeats else 1, stack.layers)
        if self.reading_layers is not None and self.reading_layers > len(possible):
            raise TarryError(
                f"reading_layers {self.reading_layers} is more than the {len(possible)} that could; lower it"
            )
        return possible[-(self.reading_layers or len(possible)) :]


class ValuePathway(Pathway):
    """Mixes the first block's values into those of later blocks, before they are cached."""

    @classmethod
    def unused_settings(cls, shape: Shape, settings: ValueSettings, stack: Stack) -> Unused:
        because = "in a single layer, where no block reads the first block's values"
        return unused_if(not settings.readers(stack), *type(settings).model_fields, because=because)

    def __init__(self, shape: Shape, settings: Any, layer: int, stack: Stack) -> None:
        super().__init__(shape, settings, layer, stack)
        self.heads = (shape.kv_heads, shape.head_size)
        self.reads = layer in settings.readers(stack)

    def init_state(self, tokens: Tokens) -> Tokens:
        """A token that skips the first block keeps these zeros as its first values."""
        return tokens.with_state(first_values=tokens.hidden.new_zeros(len(tokens.hidden), *self.heads))

    def mix_values(self, tokens: Tokens, normed: Tensor, values: Tensor, ctx: ForwardContext) -> tuple[Tokens, Tensor]:
        if self.layer == ctx.site.repeat == 0:
            return tokens.with_state(first_values=values), values
        if not self.reads:
            return tokens, values
        first = tokens.state["first_values"].to(values.dtype)
        return tokens, self.combine(values, first, normed, tokens, ctx)

    def combine(self, values: Tensor, first: Tensor, normed: Tensor, tokens: Tokens, ctx: ForwardContext) -> Tensor:
        """Both sets of values are [tokens, kv_heads, head_size]."""
        raise NotImplementedError


class HistoryPathway(Pathway):
    """Lets a block read the same token's outputs from all earlier blocks. Output 0 is the embedding."""

    @classmethod
    def conflict(cls, other: type[MethodPart], settings: Settings) -> str | None:
        if issubclass(other, Depth) and not other.runs_each_block_once:
            return f"{cls.name} weighs one output of each earlier block, and {other.name} skips or repeats blocks"
        return None

    @staticmethod
    def save_output(tokens: Tokens, index: int, output: Tensor) -> Tokens:
        return tokens.with_state(**{f"output {index}": output})

    @staticmethod
    def outputs(tokens: Tokens, indices: range) -> list[Tensor]:
        return [tokens.state[f"output {index}"] for index in indices]
