"""A memory that fades: the exponential moving average of each row's earlier tokens."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tarry.kernels.formulas import threshold_shift
from tarry.model.core.cache import Cache, Counts, Slot, SlotKey
from tarry.model.core.dispatch import primitive
from tarry.model.core.tokens import Layout


class HistorySlot(Slot):
    def __init__(self, rows: int, length: int, like: Tensor) -> None:
        """`like` is any [tokens, channels] tensor of the type to store."""
        self.recent = like.new_zeros(rows, length, like.shape[1])  # oldest first
        self.started = like.new_zeros(rows, dtype=torch.int32)

    @property
    def allocated_bytes(self) -> int:
        return self.recent.nbytes + self.started.nbytes

    def select_rows(self, rows: Counts) -> HistorySlot:
        index = torch.tensor(rows, device=self.recent.device)
        slot = HistorySlot(len(rows), self.recent.shape[1], self.recent[0])
        slot.recent, slot.started = self.recent[index], self.started[index]
        return slot


@primitive
def previous(values: Tensor, layout: Layout, cache: Cache | None, key: SlotKey) -> Tensor:
    """For values [tokens, ...], those of the token before; zeros for a row's first token."""
    grid = layout.to_rows(values.reshape(layout.size, -1))
    timeline = _after_history(grid, torch.zeros_like(grid[:, :1]), layout, cache, key)
    return layout.from_rows(timeline[:, :-1]).reshape(values.shape)


@primitive
def moving_mean(values: Tensor, window: int, layout: Layout, cache: Cache | None, key: SlotKey) -> Tensor:
    """The mean of values [tokens, ...] over `window` tokens, the current one included.

    A row's first token stands in for those before it, so the result never depends on the row's length.
    """
    grid = layout.to_rows(values.reshape(layout.size, -1))
    timeline = _after_history(grid, grid[:, :1].expand(-1, window - 1, -1), layout, cache, key)
    means = F.avg_pool1d(timeline.transpose(1, 2), window, stride=1).transpose(1, 2)
    return layout.from_rows(means).reshape(values.shape)


@primitive
def short_convolution(values: Tensor, taps: Tensor, layout: Layout, cache: Cache | None, key: SlotKey) -> Tensor:
    """values [tokens, channels], by taps [taps, channels] of which the last is the current token's."""
    grid = layout.to_rows(values)
    timeline = _after_history(grid, grid.new_zeros(len(grid), len(taps) - 1, grid.shape[2]), layout, cache, key)
    result = F.conv2d(timeline.mT.unsqueeze(2), taps.T[:, None, None].to(grid.dtype), groups=taps.shape[1])
    return layout.from_rows(result.squeeze(2).mT)


@primitive
def paced(score: Tensor, pace: Tensor, layout: Layout, cache: Cache | None, key: SlotKey) -> Tensor:
    """Admit scores [tokens] by a threshold that rises with each row's surplus of admissions over its rate.

    `pace` is (threshold, rate, spread of the scores). Each decision moves the next, so this is a loop.
    """
    make = partial(HistorySlot, length=1, like=score.float()[:, None])
    slot = make(layout.rows) if cache is None else cache.slot(key, make)
    (threshold, rate, spread), surplus, admitted = pace.tolist(), slot.recent.flatten().tolist(), []
    for row, own in zip(layout.row.tolist(), score.tolist(), strict=True):
        admitted.append(own >= threshold + spread * threshold_shift(surplus[row]))
        surplus[row] += admitted[-1] - rate
    slot.recent = slot.recent.new_tensor(surplus).view_as(slot.recent)
    return torch.tensor(admitted, device=score.device)


def _after_history(grid: Tensor, opening: Tensor, layout: Layout, cache: Cache | None, key: SlotKey) -> Tensor:
    """`grid` [rows, longest, channels] behind each row's history, or behind `opening` if it has none."""
    if cache is None:
        return torch.cat([opening, grid], dim=1)
    length = opening.shape[1]
    slot = cache.slot(key, lambda rows: HistorySlot(rows, length, grid[0]))
    timeline = torch.cat([slot.recent.where(slot.started[:, None, None] > 0, opening), grid], dim=1)
    latest = layout.counts[:, None] + torch.arange(length, device=grid.device)
    slot.recent = timeline.detach().take_along_dim(latest[:, :, None], dim=1).contiguous()
    slot.started |= layout.counts > 0
    return timeline


@primitive
def ema(values: Tensor, keep: Tensor, layout: Layout, cache: Cache | None, key: SlotKey) -> Tensor:
    """For values [tokens, channels], m before each token, where m becomes keep * m + (1 - keep) * value, from 0."""
    grid = layout.to_rows(values * (1 - keep))
    slot = None if cache is None else cache.slot(key, lambda rows: HistorySlot(rows, 1, grid[0]))
    means, reach = torch.cat([torch.zeros_like(grid[:, :1]) if slot is None else slot.recent, grid], 1), 1
    while reach < means.shape[1]:  # each round doubles how far back a sum goes
        means, keep, reach = torch.addcmul(means, keep, F.pad(means, (0, 0, reach, -reach))), keep * keep, 2 * reach
    if slot is not None:
        slot.recent = means.detach().take_along_dim(layout.counts[:, None, None], dim=1).contiguous()
    return layout.from_rows(means[:, :-1])
