"""Keys and values: how they are stored, and softmax attention over them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tarry.model.core.block import FullPrecision
from tarry.model.core.cache import Cache, Counts, Slot, SlotKey
from tarry.model.core.dispatch import primitive
from tarry.model.core.shape import Shape
from tarry.model.core.tokens import Layout


class Rotary(FullPrecision):
    frequencies: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.amplitude = shape.rope_amplitude
        self.register_buffer("frequencies", _frequencies(shape), persistent=False)

    def forward(self, position: Tensor) -> Tensor:
        """position [tokens] -> [tokens, head_size]: the cosines, then the sines."""
        angles = position.float().unsqueeze(-1) * self.frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * self.amplitude


def _frequencies(shape: Shape) -> Tensor:
    index = torch.arange(shape.head_size // 2, dtype=torch.float32)
    plain = 1.0 / shape.rope_theta ** (2 * index / shape.head_size)
    start, end = shape.rope_ramp
    match shape.rope_scaling:
        case "none":
            return plain
        case "linear":
            return plain / shape.rope_factor
        case "llama3":  # linear in the frequency, between two wavelengths
            stretched = (1 / start - plain / (2 * math.pi)) / (1 / start - 1 / end)
        case "yarn":
            stretched = (index - start) / (end - start)
    return torch.lerp(plain, plain / shape.rope_factor, stretched.clamp(0, 1))


@primitive
def rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    """Turn channel i with channel i + head_size / 2 in heads [tokens, heads, head_size]."""
    cos, sin = rotation.to(heads.dtype).unsqueeze(1).chunk(2, dim=-1)
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


NEVER = 2**31 - 1  # the position of padding: later than any query
QUERIES_AT_ONCE = 512  # under a mask, which would otherwise grow with the square of the length
STEPS_AHEAD = 64  # a slot that grows while decoding gets room for at least this many more tokens in each row


def _with_headroom(needed: int, least: int) -> int:
    return needed + max(needed // 16, least)  # growth is amortised, and about 6% of a long cache is idle


class KVSlot(Slot):
    """All rows share one pool, in order of arrival, so memory follows the total and not the longest row."""

    def __init__(self, rows: int, like: Tensor) -> None:
        """`like` is any [tokens, kv_heads, head_size] tensor of the type to store."""
        self.keys = like.new_empty(0, *like.shape[1:])
        self.values = like.new_empty(0, *like.shape[1:])
        self.positions = like.new_empty(0, dtype=torch.int32)
        self.entries = like.new_zeros(rows, 0, dtype=torch.int32)  # [row, nth token] -> index into the pool
        self.lengths: Counts = np.zeros(rows, np.int64)

    @property
    def stored(self) -> int:
        return int(self.lengths.sum())

    @property
    def allocated_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.keys, self.values, self.positions, self.entries))

    def reserve(self, tokens: int, per_row: int) -> None:
        """Make room for `tokens` more, of which at most `per_row` are in one row."""
        stored = self.stored
        ahead = STEPS_AHEAD if stored and per_row == 1 else 0
        if stored + tokens > len(self.keys):
            size = _with_headroom(stored + tokens, ahead * len(self.lengths))
            self.keys, self.values, self.positions = (
                _grown(pool[:stored], size) for pool in (self.keys, self.values, self.positions)
            )
        columns = int(self.lengths.max()) + per_row
        if columns > self.entries.shape[1]:
            self.entries = F.pad(self.entries, (0, _with_headroom(columns, STEPS_AHEAD) - self.entries.shape[1]))

    def append(self, keys: Tensor, values: Tensor, layout: Layout) -> None:
        self.reserve(layout.size, layout.longest)
        start, end = self.stored, self.stored + layout.size
        self.keys[start:end], self.values[start:end] = keys.detach(), values.detach()
        self.positions[start:end] = layout.position
        nth = torch.tensor(self.lengths, device=keys.device)[layout.row] + layout.column
        self.entries[layout.row, nth] = torch.arange(start, end, dtype=torch.int32, device=keys.device)
        self.lengths += layout.counts.cpu().numpy()

    def read(self) -> KVView:
        entries, filled = self._entries_of(np.arange(len(self.lengths)))
        return KVView(self.keys[entries], self.values[entries], self.positions[entries].where(filled, NEVER))

    def rewrite_keys(self, keys: Tensor) -> None:
        """In the shape that `read` gives."""
        entries, filled = self._entries_of(np.arange(len(self.lengths)))
        self.keys[entries[filled]] = keys.detach()[filled]

    def select_rows(self, rows: Counts) -> KVSlot:
        entries, filled = self._entries_of(rows)
        kept = entries[filled]
        slot = KVSlot(len(rows), self.keys)
        slot.keys, slot.values, slot.positions = self.keys[kept], self.values[kept], self.positions[kept]
        slot.entries = torch.zeros_like(entries)
        slot.entries[filled] = torch.arange(len(kept), dtype=torch.int32, device=kept.device)
        slot.lengths = self.lengths[rows]
        return slot

    def _entries_of(self, rows: Counts) -> tuple[Tensor, Tensor]:
        """[rows, longest] of pool indices, and of whether each is in use."""
        lengths, device = self.lengths[rows], self.keys.device
        longest = int(lengths.max())
        filled = torch.arange(longest, device=device) < torch.tensor(lengths, device=device)[:, None]
        return self.entries[torch.tensor(rows, device=device), :longest], filled


def _grown(pool: Tensor, size: int) -> Tensor:
    grown = pool.new_empty(size, *pool.shape[1:])
    grown[: len(pool)] = pool
    return grown


@dataclass(frozen=True, eq=False)
class KVView:
    """What queries may read."""

    keys: Tensor  # [rows, entries, kv_heads, head_size]
    values: Tensor
    positions: Tensor  # [rows, entries]
    only: Layout | None = None  # set when the entries are exactly these tokens


KVViews = tuple[KVView, ...]  # which one softmax ranges over


@primitive
def write_kv(keys: Tensor, values: Tensor, layout: Layout, cache: Cache | None, key: SlotKey) -> KVView:
    """Add keys and values [tokens, kv_heads, head_size] to those of earlier calls."""
    keys = keys.to(values.dtype)
    if cache is not None:
        slot = cache.slot(key, lambda rows: KVSlot(rows, keys))
        slot.append(keys, values, layout)
        if slot.stored > layout.size:
            return slot.read()
    return KVView(layout.to_rows(keys), layout.to_rows(values), layout.to_rows(layout.position, NEVER), layout)


@primitive
def attend(queries: Tensor, layout: Layout, memories: KVViews, window: int) -> tuple[Tensor, Tensor]:
    """Causal attention for queries [tokens, heads, head_size] over the last `window` positions (0: all).

    Returns the result, of the same shape, and how many entries each query saw.
    """
    memory = memories[0] if len(memories) == 1 else _side_by_side(memories)
    grid = layout.to_rows(queries.to(memory.keys.dtype))
    if memory.only is layout and not window:
        return layout.from_rows(_fused_attention(grid, memory, None)), layout.column + 1
    mixed, seen, positions = [], [], layout.to_rows(layout.position)[:, :, None]
    for start in range(0, layout.longest, QUERIES_AT_ONCE):
        own, near = slice(start, start + QUERIES_AT_ONCE), memory
        if memory.only is layout:  # no query sees further back, in columns, than its window
            band = slice(max(0, start - window), own.stop)
            near = KVView(memory.keys[:, band], memory.values[:, band], memory.positions[:, band])
        visible = near.positions[:, None] <= positions[:, own]
        if window:
            visible &= near.positions[:, None] > positions[:, own] - window
        mixed.append(_fused_attention(grid[:, own], near, visible[:, None]))
        seen.append(visible.sum(-1))
    return layout.from_rows(torch.cat(mixed, 1)), layout.from_rows(torch.cat(seen, 1))


def shares_of(memories: KVViews, queries: Tensor, layout: Layout, window: int) -> Tensor:
    """[tokens, memories]: the weight that each memory gets, as a mean over heads."""
    marks = torch.eye(len(memories)).to(memories[0].values)
    marked = (replace(own, values=x.expand(*own.keys.shape[:3], -1)) for own, x in zip(memories, marks, strict=True))
    return attend(queries, layout, tuple(marked), window)[0].mean(1)


def _side_by_side(memories: KVViews) -> KVView:
    keys, values, positions = zip(*((memory.keys, memory.values, memory.positions) for memory in memories), strict=True)
    return KVView(torch.cat(keys, 1), torch.cat(values, 1), torch.cat(positions, 1))


def _fused_attention(queries: Tensor, memory: KVView, visible: Tensor | None) -> Tensor:
    """Queries [rows, time, heads, head_size]; causal if there is no mask."""
    keys, values = memory.keys, memory.values
    if not queries.is_cpu and (visible is not None or queries.dtype == torch.float32):
        # A GPU's fused kernel for masks and for float32 takes no shared heads, and PyTorch would drop to the unfused.
        keys, values = (x.repeat_interleave(queries.shape[2] // x.shape[2], dim=2) for x in (keys, values))
    queries, keys, values = (x.transpose(1, 2) for x in (queries, keys, values))
    mixed = F.scaled_dot_product_attention(queries, keys, values, visible, is_causal=visible is None, enable_gqa=True)
    return mixed.transpose(1, 2)
