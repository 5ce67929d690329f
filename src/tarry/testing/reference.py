"""Routing the slow way, as a reference: every token runs every step, and masks undo what it should not have."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tarry.model.core import attention, history
from tarry.model.core import tokens as layout
from tarry.model.core.tokens import Layout
from tarry.model.mixers import deltanet, path, stick_breaking
from tarry.testing import loops


class MaskedDense(TorchFunctionMode):
    """Stands in for all that looks across tokens, in a pass without a cache. It also counts attention's work."""

    def __init__(self) -> None:
        super().__init__()
        self.attention_macs = 0
        self._masks: dict[Layout, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        replacements: dict[Any, Any] = {
            layout.select: self._select,
            layout.select_top: self._select_top,
            layout.scatter: self._scatter,
            attention.write_kv: lambda keys, values, tokens, *_: (keys, values, tokens),
            attention.attend: self._attend,
            history.ema: self._fading_mean,
            history.short_convolution: lambda x, taps, tokens, *_: self._by_row(
                loops.convolution, tokens, x, taps=taps
            ),
            stick_breaking.break_sticks: self._break_sticks,
            path.reflect_and_remember: lambda *args: args[:5],
            path.attend_along_path: self._attend_along_path,
            deltanet.write_state: lambda *args: args[:5],
            deltanet.read_state: self._read_state,
        }
        return replacements.get(func, func)(*args, **(kwargs or {}))

    def _mask(self, tokens: Layout) -> Tensor:
        return self._masks.get(tokens, torch.ones(tokens.size, dtype=torch.bool))

    def _select(self, mask: Tensor, among: Layout) -> Layout:
        everyone = among.subset(torch.arange(among.size), among.counts, among.longest)
        self._masks[everyone] = mask & self._mask(among)
        return everyone

    def _select_top(self, score: Tensor, among: Layout, capacity: float) -> Layout:
        mask, scores = torch.zeros(among.size, dtype=torch.bool), score.tolist()
        for row in range(among.rows):
            tokens = ((among.row == row) & self._mask(among)).nonzero().flatten().tolist()
            mask[sorted(tokens, key=lambda token: -scores[token])[: max(1, int(capacity * len(tokens)))]] = True
        return self._select(mask, among)

    def _scatter(self, values: Tensor, chosen: Layout, replacements: Tensor) -> Tensor:
        mask = self._mask(chosen).view(-1, *[1] * (replacements.ndim - 1))
        return replacements.where(mask, values)

    def _fading_mean(self, values: Tensor, keep: Tensor, tokens: Layout, *_: Any) -> Tensor:
        means, before = [torch.zeros_like(values[0])] * tokens.rows, []
        for row, value, present in zip(tokens.row.tolist(), values, self._mask(tokens), strict=True):
            before.append(means[row])
            means[row] = torch.lerp(value, means[row], keep) if present else means[row]
        return torch.stack(before)

    def _by_row(self, loop: Callable[..., Tensor], tokens: Layout, *inputs: Tensor, **shared: Tensor) -> Tensor:
        """Run a loop on each row's tokens that are present. Shared heads are repeated first."""
        inputs = tuple(x.repeat_interleave(inputs[0].shape[1] // x.shape[1], 1) for x in inputs)
        rows = [own for row in range(tokens.rows) if (own := (tokens.row == row) & self._mask(tokens)).any()]
        result = torch.zeros_like(inputs[0])
        for own in rows:
            result = result.index_put((own,), loop(*(x[own] for x in inputs), **shared))
        return result

    def _count_entries(self, writers: Layout, askers: Layout, macs: int, own: int) -> Tensor:
        earlier = (writers.row[:, None] == writers.row) & (writers.position[:, None] > writers.position)
        entries = (earlier & self._mask(writers)).sum(1) + own
        self.attention_macs += macs * int(entries[self._mask(askers)].sum())
        return entries

    def _break_sticks(self, queries: Tensor, asking: Layout, memory: Any) -> tuple[Tensor, Tensor, Tensor]:
        keys, values, tokens = memory
        mixed = self._by_row(loops.stick_breaking, tokens, queries, keys, values)
        taken = self._by_row(loops.stick_breaking, tokens, queries, keys, torch.ones_like(values))
        return mixed, 1 - taken[..., 0], self._count_entries(tokens, asking, 2 * queries[0].numel(), own=0)

    def _attend_along_path(self, queries: Tensor, asking: Layout, memory: Any) -> tuple[Tensor, Tensor]:
        *inputs, tokens = memory
        macs = 2 * (queries[0].numel() + inputs[0][0].numel())  # attending, and reflecting each key
        return self._by_row(loops.path, tokens, queries, *inputs), self._count_entries(tokens, asking, macs, own=1)

    def _read_state(self, queries: Tensor, asking: Layout, memory: Any) -> Tensor:
        *inputs, tokens = memory
        passes_over_state = 2 * int(self._mask(tokens).sum()) + int(self._mask(asking).sum())
        self.attention_macs += passes_over_state * queries[0].numel() * queries.shape[2]
        return self._by_row(loops.deltanet, tokens, queries, *inputs)

    def _attend(self, queries: Tensor, asking: Layout, memories: Any, window: int) -> tuple[Tensor, Tensor]:
        columns = [(keys, values, own.row, own.position, self._mask(own)) for keys, values, own in memories]
        keys, values, row, position, real = map(torch.cat, zip(*columns, strict=True))
        keys, values = (x.repeat_interleave(queries.shape[1] // x.shape[1], dim=1) for x in (keys, values))
        distance = asking.position[:, None] - position
        visible = (asking.row[:, None] == row) & (distance >= 0) & real
        if window:
            visible &= distance < window
        self.attention_macs += 2 * queries[0].numel() * int(visible[self._mask(asking)].sum())
        scores = torch.einsum("qhd,khd->hqk", queries, keys) / queries.shape[-1] ** 0.5
        return torch.einsum("hqk,khd->qhd", scores.where(visible, -1e30).softmax(-1), values), visible.sum(1)
