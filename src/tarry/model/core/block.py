"""A pre-norm block as three steps (keys and values, mix, feed-forward), and the parts that fill it."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Self

from torch import Tensor, nn

from tarry.model.core.call import Call
from tarry.model.core.part import MethodPart
from tarry.model.core.shape import Shape
from tarry.model.core.tokens import Tokens

Step = Literal["mix", "feed_forward"]
Norm = Callable[[Tensor], Tensor]


class BlockPart(MethodPart):
    """A part of which each layer has its own."""

    def __init__(self, shape: Shape, settings: Any, layer: int) -> None:
        super().__init__()


class Stack(NamedTuple):
    """The blocks that a depth method asks for."""

    layers: int
    first_repeats: bool  # whether a token may pass through the first of them more than once


class Pathway(MethodPart):
    """Owns the residual: what a step reads, and where its update goes. This one is the plain residual stream.

    Each layer has its own, which charges its own linear maps.
    """

    macs = 0
    value_macs = 0  # those of them that a token pays to leave keys and values
    spared_in_first_pass = 0
    ffn_width: int | None = None  # of this layer, if not the shape's

    @classmethod
    def for_stack(cls, shape: Shape, settings: Any, stack: Stack) -> list[Self]:
        return [cls(shape, settings, layer, stack) for layer in range(stack.layers)]

    def __init__(self, shape: Shape, settings: Any, layer: int, stack: Stack) -> None:
        super().__init__()
        self.layer = layer

    def enter(self, tokens: Tokens) -> Tokens:
        """Give freshly embedded tokens the state that this pathway carries. Only the first layer's is asked."""
        return tokens

    def prepare(self, tokens: Tokens, step: Step, call: Call) -> Tokens:
        """Once before each step, which may then `read` more than once."""
        return tokens

    def read(self, tokens: Tokens, step: Step) -> Tensor:
        """The step's input [tokens, width], before its norm."""
        return tokens.hidden

    def sources(self, tokens: Tokens, normed: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        """What keys and what values are made from, where `normed` is what queries are."""
        return normed, normed

    def values(self, tokens: Tokens, normed: Tensor, values: Tensor, call: Call) -> tuple[Tokens, Tensor]:
        """The values [tokens, kv_heads, head_size] that the mixer will remember."""
        return tokens, values

    def write(self, tokens: Tokens, step: Step, update: Tensor, call: Call) -> Tokens:
        return tokens.with_hidden(tokens.hidden + update)

    def leave(self, tokens: Tokens) -> Tensor:
        """What the final norm gets. Only the last layer's is asked."""
        return tokens.hidden


class Mixer(BlockPart):
    """Exchanges information between tokens. `normed` is always a normalised input, [tokens, width]."""

    remember_macs: int
    mix_macs: int

    @classmethod
    def layers(cls, shape: Shape, settings: Any) -> list[int]:
        """Those that have this mixer."""
        return list(range(shape.layers))

    def values(self, normed: Tensor) -> Tensor:
        raise NotImplementedError

    def remember(self, normed: Tensor, values: Tensor, tokens: Tokens, call: Call) -> Any:
        """Make these tokens readable by later ones. The result is handed to `forward` as `memory`."""
        raise NotImplementedError

    def join(self, memories: Sequence[Any]) -> Any:
        """One memory that holds all of these, such as those of several passes."""
        raise NotImplementedError

    def forward(self, normed: Tensor, tokens: Tokens, memory: Any, call: Call) -> Tensor:
        raise NotImplementedError


class FeedForward(BlockPart):
    macs: int

    def forward(self, normed: Tensor, tokens: Tokens, call: Call) -> Tensor:
        raise NotImplementedError


class Block(nn.Module):
    def __init__(self, shape: Shape, layer: int, pathway: Pathway, mixer: Mixer, ffn: FeedForward) -> None:
        super().__init__()
        self.layer = layer
        self.pathway = pathway
        self.mixer_norm = nn.RMSNorm(shape.width, shape.norm_eps)
        self.mixer = mixer
        self.ffn_norm = nn.RMSNorm(shape.width, shape.norm_eps)
        self.ffn = ffn

    @property
    def macs(self) -> int:
        """Multiply-adds of one token in this block's linear maps."""
        return self.mixer.remember_macs + self.mixer.mix_macs + self.ffn.macs + self.pathway.macs

    @property
    def remember_macs(self) -> int:
        """The part of them that only leaves keys and values."""
        return self.mixer.remember_macs + self.pathway.value_macs

    def forward(self, tokens: Tokens, call: Call, memory: Any = None) -> Tokens:
        return self.feed_forward(self.mix(tokens, call, memory), call)

    def output_maps(self) -> list[nn.Linear]:
        """Those that write to the residual stream: by convention, the ones named `output`."""
        return [part for name, part in self.named_modules() if isinstance(part, nn.Linear) and name.endswith(".output")]

    def remember(self, tokens: Tokens, call: Call) -> tuple[Tokens, Any]:
        """Write keys and values only. Pass the memory to `mix` with any of these tokens."""
        call = call.at(self.layer)
        tokens = self.pathway.prepare(tokens, "mix", call)
        return self._remember(tokens, self.mixer_norm(self.pathway.read(tokens, "mix")), call)

    def mix(self, tokens: Tokens, call: Call, memory: Any = None) -> Tokens:
        call = call.at(self.layer)
        if memory is None:
            tokens = self.pathway.prepare(tokens, "mix", call)
        normed = self.mixer_norm(self.pathway.read(tokens, "mix"))
        if memory is None:
            tokens, memory = self._remember(tokens, normed, call)
        call.charge("block_macs", tokens.layout, self.mixer.mix_macs)
        update = call.expose(tokens.layout, mix_update=self.mixer(normed, tokens, memory, call))["mix_update"]
        return self.pathway.write(tokens, "mix", update, call)

    def feed_forward(self, tokens: Tokens, call: Call) -> Tokens:
        call = call.at(self.layer)
        tokens = self.pathway.prepare(tokens, "feed_forward", call)
        normed = self.ffn_norm(self.pathway.read(tokens, "feed_forward"))
        call.charge("block_macs", tokens.layout, self.ffn.macs)
        update = call.expose(tokens.layout, feed_forward_update=self.ffn(normed, tokens, call))["feed_forward_update"]
        return self.pathway.write(tokens, "feed_forward", update, call)

    def _remember(self, tokens: Tokens, normed: Tensor, call: Call) -> tuple[Tokens, Any]:
        call.charge("block_macs", tokens.layout, self.mixer.remember_macs)
        for_keys, for_values = self.pathway.sources(tokens, normed, self.mixer_norm)
        tokens, values = self.pathway.values(tokens, normed, self.mixer.values(for_values), call)
        return tokens, self.mixer.remember(for_keys, values, tokens, call)
