"""Softmax attention with grouped queries and rotary positions."""

from collections.abc import Sequence
from itertools import chain

from torch import Tensor, nn

from tarry.model.core.block import Mixer
from tarry.model.core.call import Call
from tarry.model.core.cost import linear_macs
from tarry.model.core.key_values import Memories, attend, remember, shares_of
from tarry.model.core.layers import Linear
from tarry.model.core.rotary import rotate
from tarry.model.core.shape import Shape
from tarry.model.core.tokens import Tokens
from tarry.settings import Settings


class KeyValueMixer(Mixer):
    """All of softmax attention but the maps that make its queries and its output."""

    rotates = True

    def __init__(self, shape: Shape, settings: Settings, layer: int) -> None:
        super().__init__(shape, settings, layer)
        self.head_size = shape.head_size
        self.window = shape.windows[layer] if shape.windows else 0

    def add_keys_and_values(self, shape: Shape) -> None:
        """A step of its own, because the order in which maps are added is the order in which a seed fills them."""
        self.key = Linear(shape.width, shape.kv_heads * shape.head_size, shape.qkv_bias)
        self.value = Linear(shape.width, shape.kv_heads * shape.head_size, shape.qkv_bias)
        self.query_norm = nn.RMSNorm(shape.head_size, shape.norm_eps) if shape.qk_norm else None
        self.key_norm = nn.RMSNorm(shape.head_size, shape.norm_eps) if shape.qk_norm else None
        self.remember_macs = linear_macs(self.key, self.value)

    def values(self, normed: Tensor) -> Tensor:
        return self.value(normed).unflatten(-1, (-1, self.head_size))

    def remember(self, normed: Tensor, values: Tensor, tokens: Tokens, call: Call) -> Memories:
        keys = self.heads_of(self.key(normed), self.key_norm, tokens)
        call.charge("kv_bytes", tokens.layout, 2 * self.key.out_features * values.element_size())
        return (remember(keys, values, tokens.layout, call.cache, (call.site, "keys and values")),)

    def join(self, memories: Sequence[Memories]) -> Memories:
        return tuple(chain.from_iterable(memories))

    def attend(self, projected: Tensor, tokens: Tokens, memory: Memories, call: Call) -> Tensor:
        """Queries [tokens, heads * head_size], before their norm and rotation -> what they read, in the same shape."""
        queries = self.heads_of(projected, self.query_norm, tokens)
        mixed, entries_seen = attend(queries, tokens.layout, memory, self.window)
        call.charge("attention_macs", tokens.layout, 2 * projected.shape[1], times=entries_seen)
        if call.tap and len(memory) > 1:  # it costs a second attention, so only for an analysis
            call.record(tokens.layout, attention_to_pass=shares_of(memory, queries, tokens.layout, self.window))
        return mixed.flatten(1)

    def heads_of(self, projected: Tensor, norm: nn.RMSNorm | None, tokens: Tokens) -> Tensor:
        heads = projected.unflatten(-1, (-1, self.head_size))
        if norm is not None:
            heads = norm(heads.to(norm.weight.dtype))
        return rotate(heads, tokens.state["rotation"]) if self.rotates else heads


class SoftmaxAttention(KeyValueMixer):
    def __init__(self, shape: Shape, settings: Settings, layer: int) -> None:
        super().__init__(shape, settings, layer)
        self.query = Linear(shape.width, shape.heads * shape.head_size, shape.qkv_bias)
        self.add_keys_and_values(shape)
        self.output = Linear(shape.heads * shape.head_size, shape.width, shape.output_bias)
        self.mix_macs = linear_macs(self.query, self.output)

    def forward(self, normed: Tensor, tokens: Tokens, memory: Memories, call: Call) -> Tensor:
        return self.output(self.attend(self.query(normed), tokens, memory, call))
