"""Causal functions of a row's earlier tokens. With a cache, each keeps what it needs of them in a HistorySlot."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tarry.kernels.dispatch import primitive
from tarry.kernels.formulas import threshold_shift
from tarry.model.core.cache import Cache, SlotKey, read_states, write_states
from tarry.model.core.slots import StateSlot
from tarry.model.core.tokens import Layout


class HistorySlot(StateSlot):
    """The state is the last `length` values, oldest first, and then a flag that is 1 once the row has a token."""

    def __init__(self, like: Tensor, length: int, pads_with_first: bool = False) -> None:
        """`like` is an example [tokens, channels]. Values before a row's start are zeros, or copies of its first."""
        super().__init__(like.new_zeros(length * like.shape[1] + 1), like.shape[1])
        self.length, self.pads_with_first = length, pads_with_first

    def replay(self, state: Tensor, log: Tensor) -> Tensor:
        recent = state[:-1].view(self.length, self.log_width)
        if self.pads_with_first and not state[-1]:
            recent = log[:1].expand_as(recent)
        return F.pad(torch.cat([recent, log])[len(log) :].flatten(), (0, 1), value=1)


@primitive
def previous(values: Tensor, layout: Layout, cache: Cache | None, key: SlotKey) -> Tensor:
    """For values [tokens, ...], those of the token before. A row's first token gets zeros."""
    sequence = _with_history(values.reshape(layout.size, -1), 1, layout, cache, key)
    return layout.from_rows(sequence[:, :-1]).reshape(values.shape)


@primitive
def moving_mean(values: Tensor, window: int, layout: Layout, cache: Cache | None, key: SlotKey) -> Tensor:
    """The mean of values [tokens, ...] over `window` tokens, the current one included.

    A row is padded on the left with copies of its first token, so the result never depends on the row's length.
    """
    sequence = _with_history(values.reshape(layout.size, -1), window - 1, layout, cache, key, pads_with_first=True)
    means = F.avg_pool1d(sequence.transpose(1, 2), window, stride=1).transpose(1, 2)
    return layout.from_rows(means).reshape(values.shape)


@primitive
def short_convolution(values: Tensor, taps: Tensor, layout: Layout, cache: Cache | None, key: SlotKey) -> Tensor:
    """A causal depthwise convolution of values [tokens, channels]. The last of `taps` is the current token's."""
    sequence = _with_history(values, len(taps) - 1, layout, cache, key)
    result = F.conv2d(sequence.mT.unsqueeze(2), taps.T[:, None, None].to(values.dtype), groups=taps.shape[1])
    return layout.from_rows(result.squeeze(2).mT)


@primitive
def ema(values: Tensor, decay: Tensor, layout: Layout, cache: Cache | None, key: SlotKey) -> Tensor:
    """The exponential moving average m before each token. From 0, m becomes decay * m + (1 - decay) * value."""
    terms = layout.to_rows(values * (1 - decay))
    slots = None if cache is None else cache.slots_for(key, partial(HistorySlot, terms[0], 1))
    start = torch.zeros_like(terms[:, :1]) if slots is None else read_states(slots)[:, None, :-1]
    means, reach = torch.cat([start, terms], 1), 1
    while reach < means.shape[1]:  # This is a parallel scan: each round doubles how far back a sum goes.
        means = torch.addcmul(means, decay, F.pad(means, (0, 0, reach, -reach)))
        decay, reach = decay * decay, 2 * reach
    if slots is not None:
        _store(slots, means, layout)
    return layout.from_rows(means[:, :-1])


@primitive
def hold_rate(score: Tensor, values: Tensor, layout: Layout, cache: Cache | None, key: SlotKey) -> Tensor:
    """Selects by a threshold that rises while a row has selected more tokens than its rate, and falls otherwise.

    `values` is [tokens, (threshold, rate, spread of the scores)], and a negative rate leaves the threshold fixed.
    Each decision moves the next threshold, so this is a loop.
    """
    slots = None if cache is None else cache.slots_for(key, partial(HistorySlot, score.float()[:, None], 1))
    start = values.new_zeros(layout.rows, 1) if slots is None else read_states(slots)[:, :1]
    surplus, selected, surpluses = start.flatten().tolist(), [], []
    for row, value, (threshold, rate, spread) in zip(layout.row.tolist(), score.tolist(), values.tolist(), strict=True):
        selected.append(value >= threshold + (spread * threshold_shift(surplus[row]) if rate >= 0 else 0))
        surplus[row] += selected[-1] - rate if rate >= 0 else 0
        surpluses.append(surplus[row])
    if slots is not None:
        _store(slots, torch.cat([start, layout.to_rows(start.new_tensor(surpluses))], 1)[..., None], layout)
    return torch.tensor(selected, device=score.device)


def _with_history(
    values: Tensor, length: int, layout: Layout, cache: Cache | None, key: SlotKey, pads_with_first: bool = False
) -> Tensor:
    """values [tokens, channels] -> [rows, length + longest, channels], behind the `length` values before them."""
    new = layout.to_rows(values)
    before = new[:, :1].expand(-1, length, -1) if pads_with_first else new.new_zeros(len(new), length, new.shape[2])
    if cache is None:
        return torch.cat([before, new], dim=1)
    slots = cache.slots_for(key, partial(HistorySlot, values, length, pads_with_first))
    states = read_states(slots)
    sequence = torch.cat([states[:, :-1].view(before.shape).where(states[:, -1:, None] > 0, before), new], dim=1)
    _store(slots, sequence, layout)
    return sequence


def _store(slots: list[HistorySlot], sequence: Tensor, layout: Layout) -> None:
    """Keeps the last values of each row of `sequence`, which is [rows, length + longest, channels]."""
    length = slots[0].length
    latest = layout.counts[:, None] + torch.arange(length, device=sequence.device)
    recent = sequence.detach().take_along_dim(latest[:, :, None], dim=1)
    write_states(slots, F.pad(recent.flatten(1), (0, 1), value=1), layout.from_rows(sequence[:, length:]), layout)
