"""A pre-norm block as three steps (keys and values, mix, feed-forward), and the parts that fill it."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self

from torch import Tensor, nn

from tarry.model.core.context import ForwardContext
from tarry.model.core.shape import Shape
from tarry.model.core.tokens import Tokens
from tarry.settings import Settings


class ParameterGroup(NamedTuple):
    """Parameters that AdamW trains at a rate of their own. Groups with one name are joined."""

    name: str
    parameters: list[nn.Parameter]
    learning_rate: float | None  # None: the default for parts that start untrained


class Part(nn.Module):
    needs_data_init = False  # whether, when added to a pretrained model, it needs a pass with `call.fitting`

    def parameter_groups(self) -> list[ParameterGroup]:
        """Parameters in no group are trained as backbone."""
        return []

    def init_identity(self) -> None:
        """It has just been added to a trained model."""

    def after_step(self, done: int, total: int) -> None:
        """Advance schedules after `done` of `total` optimiser steps. Keep their state in buffers."""

    def observe(self, done: int, means: dict[str, Tensor]) -> None:
        """Before `after_step`: the step's means of what this part gave to `call.measure`, if it gave anything."""


class MethodPart(Part):
    """The class that a method registers. Its docstring's first line is the method's summary."""

    name: ClassVar[str]
    source: ClassVar[str] = ""
    settings_type: ClassVar[type[Settings]] = Settings
    includes: ClassVar[tuple[str, ...]] = ()  # methods on other axes that are a part of this one
    pretrained_defaults: ClassVar[dict[str, Any]] = {}  # defaults under which a pretrained model starts as it was

    @classmethod
    def check(cls, shape: Shape, settings: Settings) -> None:
        """Refuse, with a TarryError, settings that do not fit the shape."""

    @classmethod
    def conflict(cls, other: "type[MethodPart]", settings: Settings) -> str | None:
        """Why this method has no sound meaning together with another, which has these settings."""
        return None


class FullPrecision(Part):
    """A part whose tensors stay float32 when the model is cast, because rounding them changes its behaviour."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def move_only(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        return super()._apply(move_only, recurse)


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
    first_pass_savings = 0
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

    def prepare(self, tokens: Tokens, step: Step, ctx: ForwardContext) -> Tokens:
        """Once before each step, which may then `read` more than once."""
        return tokens

    def read(self, tokens: Tokens, step: Step) -> Tensor:
        """The step's input [tokens, width], before its norm."""
        return tokens.hidden

    def sources(self, tokens: Tokens, normed: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        """What keys and what values are made from, where `normed` is what queries are."""
        return normed, normed

    def values(self, tokens: Tokens, normed: Tensor, values: Tensor, ctx: ForwardContext) -> tuple[Tokens, Tensor]:
        """The values [tokens, kv_heads, head_size] that the mixer will remember."""
        return tokens, values

    def write(self, tokens: Tokens, step: Step, update: Tensor, ctx: ForwardContext) -> Tokens:
        return tokens.with_hidden(tokens.hidden + update)

    def leave(self, tokens: Tokens) -> Tensor:
        """What the final norm gets. Only the last layer's is asked."""
        return tokens.hidden


class Mixer(BlockPart):
    """Exchanges information between tokens. `normed` is always a normalised input, [tokens, width]."""

    kv_macs: int
    mix_macs: int

    @classmethod
    def layers(cls, shape: Shape, settings: Any) -> list[int]:
        """Those that have this mixer."""
        return list(range(shape.layers))

    def values(self, normed: Tensor) -> Tensor:
        raise NotImplementedError

    def write_kv(self, normed: Tensor, values: Tensor, tokens: Tokens, ctx: ForwardContext) -> Any:
        """Make these tokens readable by later ones. The result is handed to `forward` as `memory`."""
        raise NotImplementedError

    def join(self, memories: Sequence[Any]) -> Any:
        """One memory that holds all of these, such as those of several passes."""
        raise NotImplementedError

    def forward(self, normed: Tensor, tokens: Tokens, memory: Any, ctx: ForwardContext) -> Tensor:
        raise NotImplementedError


class FeedForward(BlockPart):
    macs: int

    def forward(self, normed: Tensor, tokens: Tokens, ctx: ForwardContext) -> Tensor:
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
        return self.mixer.kv_macs + self.mixer.mix_macs + self.ffn.macs + self.pathway.macs

    @property
    def kv_macs(self) -> int:
        """The part of them that only leaves keys and values."""
        return self.mixer.kv_macs + self.pathway.value_macs

    def forward(self, tokens: Tokens, ctx: ForwardContext, memory: Any = None) -> Tokens:
        return self.feed_forward(self.mix(tokens, ctx, memory), ctx)

    def output_maps(self) -> list[nn.Linear]:
        """Those that write to the residual stream: by convention, the ones named `output`."""
        return [part for name, part in self.named_modules() if isinstance(part, nn.Linear) and name.endswith(".output")]

    def write_kv(self, tokens: Tokens, ctx: ForwardContext) -> tuple[Tokens, Any]:
        """Write keys and values only. Pass the memory to `mix` with any of these tokens."""
        ctx = ctx.at(self.layer)
        tokens = self.pathway.prepare(tokens, "mix", ctx)
        return self._remember(tokens, self.mixer_norm(self.pathway.read(tokens, "mix")), ctx)

    def mix(self, tokens: Tokens, ctx: ForwardContext, memory: Any = None) -> Tokens:
        ctx = ctx.at(self.layer)
        if memory is None:
            tokens = self.pathway.prepare(tokens, "mix", ctx)
        normed = self.mixer_norm(self.pathway.read(tokens, "mix"))
        if memory is None:
            tokens, memory = self._remember(tokens, normed, ctx)
        ctx.add_cost("block_macs", tokens.layout, self.mixer.mix_macs)
        update = ctx.apply_hook(tokens.layout, mix_update=self.mixer(normed, tokens, memory, ctx))["mix_update"]
        return self.pathway.write(tokens, "mix", update, ctx)

    def feed_forward(self, tokens: Tokens, ctx: ForwardContext) -> Tokens:
        ctx = ctx.at(self.layer)
        tokens = self.pathway.prepare(tokens, "feed_forward", ctx)
        normed = self.ffn_norm(self.pathway.read(tokens, "feed_forward"))
        ctx.add_cost("block_macs", tokens.layout, self.ffn.macs)
        update = ctx.apply_hook(tokens.layout, feed_forward_update=self.ffn(normed, tokens, ctx))["feed_forward_update"]
        return self.pathway.write(tokens, "feed_forward", update, ctx)

    def _remember(self, tokens: Tokens, normed: Tensor, ctx: ForwardContext) -> tuple[Tokens, Any]:
        ctx.add_cost("block_macs", tokens.layout, self.mixer.kv_macs)
        for_keys, for_values = self.pathway.sources(tokens, normed, self.mixer_norm)
        tokens, values = self.pathway.values(tokens, normed, self.mixer.values(for_values), ctx)
        return tokens, self.mixer.write_kv(for_keys, values, tokens, ctx)
