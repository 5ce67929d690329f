"""Routing the slow way, as a reference: every token runs every step, and masks undo what it should not have."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tarry.model.core import fading, key_values, layout
from tarry.model.core.layout import Layout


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
            key_values.remember: lambda keys, values, tokens, *_: (keys, values, tokens),
            key_values.attend: self._attend,
            fading.fading_mean: self._fading_mean,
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
