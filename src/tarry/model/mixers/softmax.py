"""Softmax attention with grouped queries and rotary positions, as in Llama."""

from collections.abc import Sequence
from itertools import chain
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tarry.model.core.attention import KVViews, attend, attention_shares, read_kv, rotate, write_kv
from tarry.model.core.block import Mixer
from tarry.model.core.context import ForwardContext
from tarry.model.core.layers import Linear, scaled
from tarry.model.core.modules import RMSNorm
from tarry.model.core.shape import Shape
from tarry.model.core.tokens import Layout, Tokens, gather
from tarry.model.core.trace import linear_macs
from tarry.settings import Settings, Unused, unused_if

SLOT = "keys and values"
ONLY_IN_SOFTMAX = dict.fromkeys(("attention_gate", "value_norm"), "without plain softmax attention")


class KeyValueMixer(Mixer):
    """Softmax attention without its query and output projections, which subclasses add."""

    rotates = True
    is_softmax = True  # If not, it ignores the shape's `kv_cache`, `attention_gate` and `value_norm`.

    def __init__(self, shape: Shape, settings: Settings, layer: int) -> None:
        super().__init__(shape, settings, layer)
        self.head_size = shape.head_size
        self.cache_dtype = torch.bfloat16 if self.is_softmax and shape.kv_cache == "bfloat16" else None
        self.window, self.cap, self.norm_eps = shape.window(layer), shape.attention_cap, shape.norm_eps
        self.rotates = self.rotates and layer not in shape.nope_layers
        self.query_scale = shape.attention_scale * shape.head_size**0.5 if shape.attention_scale else 1.0
        self.rotation_columns = None
        if shape.window_rope_theta:
            self.rotation_columns = slice(shape.rotated_size, None) if self.window else slice(shape.rotated_size)

    def add_keys_and_values(self, shape: Shape, query_heads: int | None = None) -> None:
        """This is not in `__init__`, because the order in which layers are added decides what a seed draws."""
        self.key = Linear(shape.width, shape.kv_heads * shape.head_size, shape.qkv_bias)
        self.value = Linear(shape.width, shape.kv_heads * shape.head_size, shape.qkv_bias)
        heads = (query_heads or shape.heads, shape.kv_heads) if shape.qk_norm_over == "projection" else (1, 1)
        self.query_norm, self.key_norm = (
            RMSNorm(count * shape.head_size, shape.norm_eps) if shape.qk_norm else None for count in heads
        )
        self.kv_macs = linear_macs(self.key, self.value)

    def values(self, normed: Tensor) -> Tensor:
        return self.value(normed).unflatten(-1, (-1, self.head_size))

    def write_kv(self, normed: Tensor, values: Tensor, tokens: Tokens, ctx: ForwardContext) -> KVViews:
        keys = self.split_heads(self.key(normed), self.key_norm, tokens)
        return self._write(keys, values, tokens.layout, ctx, SLOT)

    def copy_kv(self, kv: KVViews, selected: Layout, ctx: ForwardContext) -> KVViews:
        keys, values = (gather(x, selected) for x in kv[0].new)
        return self._write(keys, values, selected, ctx, f"copied {SLOT}")

    def _write(self, keys: Tensor, values: Tensor, layout: Layout, ctx: ForwardContext, slot: str) -> KVViews:
        dtype = self.cache_dtype or values.dtype
        ctx.add_cost("kv_bytes", layout, 2 * self.key.out_features * dtype.itemsize)
        return (write_kv(keys, values, layout, ctx.cache, (ctx.site, slot), dtype),)

    def join_kv(self, passes: Sequence[KVViews]) -> KVViews:
        return tuple(chain.from_iterable(passes))

    def attend(self, projected: Tensor, tokens: Tokens, kv: KVViews, ctx: ForwardContext) -> Tensor:
        """Queries [tokens, heads * head_size], before their norm and rotation -> the result, of the same shape."""
        queries = self.split_heads(projected, self.query_norm, tokens)
        queries = scaled(queries, self.query_scale)
        mixed, key_counts = attend(queries, tokens.layout, kv, self.window, self.cap)
        ctx.add_cost("attention_macs", tokens.layout, 2 * projected.shape[1], times=key_counts)
        if ctx.hook and len(kv) > 1:  # It costs a second attention, so it runs only for an analysis.
            ctx.record(
                tokens.layout, attention_to_pass=attention_shares(kv, queries, tokens.layout, self.window, self.cap)
            )
        return mixed.flatten(1)

    def split_heads(self, projected: Tensor, norm: nn.RMSNorm | None, tokens: Tokens) -> Tensor:
        if norm is not None:
            projected = norm(projected.unflatten(-1, (-1, *norm.normalized_shape)).to(norm.weight.dtype)).flatten(-2)
        heads, rotation = projected.unflatten(-1, (-1, self.head_size)), tokens.state["rotation"]
        if not self.rotates:
            return heads
        return rotate(heads, rotation if self.rotation_columns is None else rotation[:, self.rotation_columns])


class SoftmaxAttention(KeyValueMixer):
    @classmethod
    def ignored_in_shape(cls, shape: Shape, settings: Settings) -> Unused:
        return unused_if(shape.heads == 1, "qk_norm_over", because="with a single head")

    def __init__(self, shape: Shape, settings: Settings, layer: int) -> None:
        super().__init__(shape, settings, layer)
        self.is_gated = self.is_softmax and shape.attention_gate
        self.normalises_values = self.is_softmax and shape.value_norm
        self.query = Linear(shape.width, (1 + self.is_gated) * shape.heads * shape.head_size, shape.qkv_bias)
        self.add_keys_and_values(shape)
        self.output = Linear(shape.heads * shape.head_size, shape.width, shape.output_bias)
        self.mix_macs = linear_macs(self.query, self.output)
        self.layer, self.kv_layer = layer, cast(int, shape.kv_layer(layer))
        self.lends_kv = layer in map(
            shape.kv_layer, range(max(layer + 1, shape.layers - shape.shared_kv_layers), shape.layers)
        )
        self.takes_keys_as_values = shape.keys_as_values and not self.window
        if self.kv_layer != layer:
            del self.key, self.value, self.key_norm
            self.kv_macs = 0
        elif self.takes_keys_as_values:
            del self.value

    def values(self, normed: Tensor) -> Tensor:
        values = (self.key if self.takes_keys_as_values else self.value)(normed).unflatten(-1, (-1, self.head_size))
        return F.rms_norm(values, (self.head_size,), eps=self.norm_eps) if self.normalises_values else values

    def lend_kv(self, tokens: Tokens, kv: KVViews) -> Tokens:
        """They go with the tokens, so that blocks can still be run one at a time."""
        return tokens.with_state(**dict(zip(self._lent_names, kv[0].new, strict=True))) if self.lends_kv else tokens

    def borrowed_kv(self, tokens: Tokens, ctx: ForwardContext) -> KVViews | None:
        if self.kv_layer == self.layer:
            return None
        keys, values = (tokens.state[name] for name in self._lent_names)
        slot = ctx.at(self.kv_layer).site, SLOT
        return (read_kv(keys, values, tokens.layout, ctx.cache, slot, self.cache_dtype or values.dtype),)

    @property
    def _lent_names(self) -> tuple[str, str]:
        return f"keys {self.kv_layer}", f"values {self.kv_layer}"

    def forward(self, normed: Tensor, tokens: Tokens, kv: KVViews, ctx: ForwardContext) -> Tensor:
        if not self.is_gated:
            return self.output(self.attend(self.query(normed), tokens, kv, ctx))
        both = self.query(normed).unflatten(-1, (-1, 2, self.head_size))  # Each head's query is followed by its gate.
        return self.output(self.attend(both[:, :, 0].flatten(1), tokens, kv, ctx) * both[:, :, 1].flatten(1).sigmoid())
