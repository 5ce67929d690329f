"""Softmax attention with grouped queries and rotary positions."""

from torch import Tensor, nn

from tarry.model.core.block import Mixer
from tarry.model.core.call import Call
from tarry.model.core.cost import linear_macs
from tarry.model.core.key_values import Memory, attend, remember
from tarry.model.core.layers import Linear
from tarry.model.core.rotary import rotate
from tarry.model.core.shape import Shape
from tarry.model.core.tokens import Tokens
from tarry.settings import Settings


class SoftmaxAttention(Mixer):
    def __init__(self, shape: Shape, settings: Settings, layer: int) -> None:
        super().__init__(shape, settings, layer)
        self.head_size = shape.head_size
        self.window = shape.windows[layer] if shape.windows else 0
        self.query = Linear(shape.width, shape.heads * shape.head_size, shape.qkv_bias)
        self.key = Linear(shape.width, shape.kv_heads * shape.head_size, shape.qkv_bias)
        self.value = Linear(shape.width, shape.kv_heads * shape.head_size, shape.qkv_bias)
        self.output = Linear(shape.heads * shape.head_size, shape.width, shape.output_bias)
        self.query_norm = nn.RMSNorm(shape.head_size, shape.norm_eps) if shape.qk_norm else None
        self.key_norm = nn.RMSNorm(shape.head_size, shape.norm_eps) if shape.qk_norm else None
        self.remember_macs = linear_macs(self.key, self.value)
        self.mix_macs = linear_macs(self.query, self.output)

    def values(self, normed: Tensor) -> Tensor:
        return self.value(normed).unflatten(-1, (-1, self.head_size))

    def remember(self, normed: Tensor, values: Tensor, tokens: Tokens, call: Call) -> Memory:
        keys = self._positioned_heads(self.key(normed), self.key_norm, tokens)
        call.charge("kv_bytes", tokens.layout, 2 * self.key.out_features * values.element_size())
        return remember(keys, values, tokens.layout, call.cache, (call.site, "keys and values"))

    def forward(self, normed: Tensor, tokens: Tokens, memory: Memory, call: Call) -> Tensor:
        queries = self._positioned_heads(self.query(normed), self.query_norm, tokens)
        mixed, entries_seen = attend(queries, tokens.layout, memory, self.window)
        call.charge("attention_macs", tokens.layout, 2 * self.query.out_features, times=entries_seen)
        return self.output(mixed.flatten(1))

    def _positioned_heads(self, projected: Tensor, norm: nn.RMSNorm | None, tokens: Tokens) -> Tensor:
        heads = projected.unflatten(-1, (-1, self.head_size))
        if norm is not None:
            heads = norm(heads.to(norm.weight.dtype))
        return rotate(heads, tokens.state["rotation"])
