"""PaTH attention: softmax attention in which each token reflects the keys before it, in place of rotary positions.

logit[t, j] = k[j] · H[j + 1] ... H[t] q[t] / sqrt(head_size),    H[t] = I - b[t] w[t] w[t]ᵀ
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tarry.model.core.attention import NEVER, KVSlot
from tarry.model.core.cache import Cache, SlotKey
from tarry.model.core.context import ForwardContext
from tarry.model.core.dispatch import primitive
from tarry.model.core.layers import Linear
from tarry.model.core.shape import Shape
from tarry.model.core.tokens import Layout, Tokens
from tarry.model.core.trace import linear_macs
from tarry.model.mixers.sequential import (
    LayerSettings,
    SequentialMixer,
    ShortConvolution,
    among,
    from_blocks,
    in_full_precision,
    to_blocks,
    unit_heads,
)
from tarry.model.mixers.softmax import SoftmaxAttention

BLOCK = 64
RANK, TAPS = 32, 3


@dataclass(frozen=True, eq=False)
class Blocks:
    """New tokens as [rows, kv_heads, blocks, size, ...], with each block's reflections multiplied out."""

    keys: Tensor  # K
    directions: Tensor  # W
    product: Tensor  # U W, where H[last] ... H[first] = I - Wᵀ U W
    key_changes: Tensor  # Y

    @staticmethod
    def of(keys: Tensor, directions: Tensor, strengths: Tensor) -> "Blocks":
        overlaps, wanted = strengths * (directions @ directions.mT), torch.diag_embed(strengths.squeeze(-1))
        solved = torch.linalg.solve_triangular(overlaps, wanted, upper=False, unitriangular=True)  # U
        return Blocks(keys, directions, solved @ directions, solved @ (directions @ keys.mT).tril(-1))

    def carry(self, earlier: Tensor) -> Iterator[Tensor]:
        """All keys so far [rows, kv_heads, entries, head_size], as they stand before each block and after the last."""
        identity = torch.eye(self.keys.shape[-1], dtype=earlier.dtype, device=earlier.device)
        whole, at_end = identity - self.product.mT @ self.directions, self.keys - self.key_changes.mT @ self.directions
        yield earlier
        for reflection, keys in zip(whole.unbind(2), at_end.unbind(2), strict=True):
            yield (earlier := torch.cat([earlier @ reflection, keys], 2))


@dataclass(frozen=True, eq=False)
class PathMemory:
    layout: Layout  # of the new tokens
    blocks: Blocks | None  # None in a decoding step
    keys: Tensor  # [rows, kv_heads, entries, head_size]: before the first block; in a step, after it
    values: Tensor  # [rows, kv_heads, entries, head_size]: the earlier ones, then the new
    absent: Tensor  # [rows, earlier entries]: padding


@primitive
@in_full_precision
def reflect_and_remember(
    keys: Tensor,
    values: Tensor,
    directions: Tensor,
    strengths: Tensor,
    layout: Layout,
    cache: Cache | None,
    key: SlotKey,
) -> PathMemory:
    """The first three are [tokens, kv_heads, head_size], and b is [tokens, kv_heads]. Cached keys are rewritten."""
    slot = KVSlot(layout.rows, keys) if cache is None else cache.slot(key, lambda rows: KVSlot(rows, keys))
    old, size = slot.read(), min(BLOCK, layout.longest)
    earlier = old.keys.transpose(1, 2)
    new, new_values, w, b = (to_blocks(x, layout, size) for x in (keys, values, directions, strengths.unsqueeze(-1)))
    blocks = None if layout.longest == 1 else Blocks.of(new, w, b)
    if blocks is None:
        new, w, b = new[:, :, 0], w[:, :, 0], b[:, :, 0]
        earlier = torch.cat([earlier - b * (earlier @ w.mT) * w, new], 2)
    if cache is not None:
        latest = earlier if blocks is None else deque(blocks.carry(earlier), maxlen=1)[0]
        rewritten, added = latest.tensor_split([old.keys.shape[1]], 2)
        slot.rewrite_keys(rewritten.transpose(1, 2))
        slot.append(from_blocks(added.unsqueeze(2), layout), values, layout)
    all_values = torch.cat([old.values.transpose(1, 2), new_values.flatten(2, 3)], 2)
    return PathMemory(layout, blocks, earlier, all_values, old.positions == NEVER)


@primitive
@in_full_precision
def attend_along_path(queries: Tensor, layout: Layout, memory: PathMemory) -> tuple[Tensor, Tensor]:
    """Queries [tokens, heads, head_size] -> what they read, and how many entries each saw."""
    writers, read = memory.layout, partial(_step if memory.blocks is None else _blockwise, memory)
    seen = (~memory.absent).sum(1)[writers.row] + writers.column + 1
    mixed = among(writers, layout, read, queries * queries.shape[-1] ** -0.5)
    return mixed, seen[torch.searchsorted(writers.origin, layout.origin)]


def _step(memory: PathMemory, queries: Tensor) -> Tensor:
    keys, layout = memory.keys, memory.layout
    logits = layout.to_rows(queries).view(layout.rows, keys.shape[1], -1, keys.shape[-1]) @ keys.mT
    weights = logits.masked_fill(F.pad(memory.absent, (0, 1))[:, None, None], -torch.inf).softmax(-1)
    return layout.from_rows((weights @ memory.values).flatten(1, 2).unsqueeze(1))


def _blockwise(memory: PathMemory, queries: Tensor) -> Tensor:
    blocks, layout = memory.blocks, memory.layout
    assert blocks is not None
    kv_heads, size = blocks.keys.shape[1], blocks.keys.shape[3]
    group = queries.shape[1] // kv_heads  # the queries of one key/value head follow each other within a block
    asking = to_blocks(queries, layout, size).unflatten(1, (kv_heads, group)).transpose(2, 3).flatten(3, 4)
    later = torch.ones(size, size, dtype=torch.bool, device=queries.device).triu(1).repeat(group, 1)

    along = (asking @ blocks.directions.mT).masked_fill(later, 0)  # X
    inside = (asking @ blocks.keys.mT - along @ blocks.key_changes).masked_fill(later, -torch.inf)
    at_start, mixed = asking - along @ blocks.product, []
    for own, keys, near in zip(at_start.unbind(2), blocks.carry(memory.keys), inside.unbind(2), strict=False):
        logits = torch.cat([own @ keys.mT, near], -1)
        if earlier := memory.absent.shape[1]:
            logits[..., :earlier].masked_fill_(memory.absent[:, None, None], -torch.inf)
        mixed.append(logits.softmax(-1) @ memory.values[:, :, : logits.shape[-1]])
    return from_blocks(torch.stack(mixed, 2).unflatten(3, (group, size)).transpose(2, 3).flatten(1, 2), layout)


class PathAttention(SequentialMixer, SoftmaxAttention):
    """PaTH attention: positions are encoded by reflections that depend on the tokens in between."""

    name = "path"
    source = "arXiv 2505.16381"
    settings_type = LayerSettings
    rotates = False

    def __init__(self, shape: Shape, settings: LayerSettings, layer: int) -> None:
        super().__init__(shape, settings, layer)
        self.direction_in, self.direction_out = Linear(shape.width, RANK), Linear(RANK, self.key.out_features)
        self.convolution = ShortConvolution("directions", self.key.out_features, TAPS)
        self.strength = Linear(shape.width, shape.kv_heads, bias=True)
        self.kv_macs += linear_macs(self.direction_in, self.direction_out, self.strength)

    def write_kv(self, normed: Tensor, values: Tensor, tokens: Tokens, ctx: ForwardContext) -> PathMemory:  # type: ignore[override]
        layout, keys = tokens.layout, self.heads_of(self.key(normed), self.key_norm, tokens)
        mapped = self.direction_out(self.direction_in(normed))
        directions = unit_heads(F.silu(self.convolution(mapped, layout, ctx)), self.head_size)
        strengths = 2 * self.strength(normed).float().sigmoid()
        ctx.add_cost("kv_bytes", layout, 2 * self.key.out_features * 4)  # float32, as rounding would add up
        return reflect_and_remember(keys, values, directions, strengths, layout, ctx.cache, (ctx.site, "path"))

    def forward(self, normed: Tensor, tokens: Tokens, memory: PathMemory, ctx: ForwardContext) -> Tensor:  # type: ignore[override]
        queries = self.heads_of(self.query(normed), self.query_norm, tokens)
        mixed, seen = attend_along_path(queries, tokens.layout, memory)
        ctx.add_cost("attention_macs", tokens.layout, 2 * (self.query.out_features + self.key.out_features), times=seen)
        return self.output(mixed.flatten(1).to(normed.dtype))
