"""The frame of pathways that mix the first block's values into those of later blocks."""

from typing import Any

from pydantic import PositiveInt
from torch import Tensor

from tarry.errors import TarryError
from tarry.model.core.block import Pathway, Stack
from tarry.model.core.call import Call
from tarry.model.core.shape import Shape
from tarry.model.core.tokens import Tokens
from tarry.settings import Settings


class ValueSettings(Settings):
    reading_layers: PositiveInt | None = None
    """How many of the last blocks read the first one's values; by default all that run after it."""

    def readers(self, stack: Stack) -> range:
        """A first block that is repeated reads, in its later passes, what it made in its first."""
        able = range(0 if stack.first_repeats else 1, stack.layers)
        if self.reading_layers is not None and self.reading_layers > len(able):
            raise TarryError(f"reading_layers {self.reading_layers} is more than the {len(able)} that could; lower it")
        return able[-(self.reading_layers or len(able)) :]


class ValuePathway(Pathway):
    """The mixed values are what the cache stores, so it has its usual size."""

    def __init__(self, shape: Shape, settings: Any, layer: int, stack: Stack) -> None:
        super().__init__(shape, settings, layer, stack)
        self.heads = (shape.kv_heads, shape.head_size)
        self.reads = layer in settings.readers(stack)

    def enter(self, tokens: Tokens) -> Tokens:
        """A token that skips the first block has nothing to offer."""
        return tokens.with_state(first_values=tokens.hidden.new_zeros(len(tokens.hidden), *self.heads))

    def values(self, tokens: Tokens, normed: Tensor, values: Tensor, call: Call) -> tuple[Tokens, Tensor]:
        if self.layer == call.site.repeat == 0:
            return tokens.with_state(first_values=values), values
        if not self.reads:
            return tokens, values
        first = tokens.state["first_values"].to(values.dtype)
        return tokens, self.combine(values, first, normed, tokens, call)

    def combine(self, own: Tensor, first: Tensor, normed: Tensor, tokens: Tokens, call: Call) -> Tensor:
        """Both sets of values are [tokens, kv_heads, head_size]."""
        raise NotImplementedError
