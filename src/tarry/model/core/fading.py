"""A memory that fades: the exponential moving average of each row's earlier tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tarry.model.core.cache import Cache, SlotKey
from tarry.model.core.history import HistorySlot
from tarry.model.core.layout import Layout
from tarry.model.core.primitive import primitive


@primitive
def fading_mean(values: Tensor, keep: Tensor, layout: Layout, cache: Cache | None, key: SlotKey) -> Tensor:
    """For values [tokens, channels], m before each token, where m becomes keep * m + (1 - keep) * value, from 0."""
    grid = layout.to_rows(values * (1 - keep))
    slot = None if cache is None else cache.slot(key, lambda rows: HistorySlot(rows, 1, grid[0]))
    means, reach = torch.cat([torch.zeros_like(grid[:, :1]) if slot is None else slot.recent, grid], 1), 1
    while reach < means.shape[1]:  # each round doubles how far back a sum goes
        means, keep, reach = torch.addcmul(means, keep, F.pad(means, (0, 0, reach, -reach))), keep * keep, 2 * reach
    if slot is not None:
        slot.recent = means.detach().take_along_dim(layout.counts[:, None, None], dim=1).contiguous()
    return layout.from_rows(means[:, :-1])
