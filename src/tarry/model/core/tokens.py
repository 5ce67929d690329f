"""Tokens on their way through the decoder, and the one way to run a step on some of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from tarry.model.core.dispatch import primitive


@dataclass(frozen=True, eq=False)
class Layout:
    """A set of real tokens, packed row after row in position order. Tensors are [tokens] unless noted."""

    counts: Tensor  # [rows]: tokens in each row
    longest: int  # the largest of the counts
    row: Tensor
    column: Tensor  # rank among this set's tokens of the same row
    position: Tensor  # real tokens before it in its sequence, cached ones included
    origin: Tensor  # index into the flattened [batch, time] input
    index: Tensor  # index into the set that this one was chosen from

    @staticmethod
    def of(input_ids: Tensor, mask: Tensor | None = None, start: Tensor | None = None) -> Layout:
        """The real tokens of a [batch, time] input whose rows continue from positions `start`."""
        rows, time = input_ids.shape
        origin = torch.arange(rows * time, device=input_ids.device)
        row, column = origin // time, origin % time
        layout = Layout(origin.new_full((rows,), time), time, row, column, column, origin, origin)
        if mask is not None:
            layout = select(mask.flatten(), layout)
        position = layout.column if start is None else layout.column + start[layout.row]
        return Layout(layout.counts, layout.longest, layout.row, layout.column, position, layout.origin, layout.index)

    @property
    def rows(self) -> int:
        return self.counts.shape[0]

    @property
    def size(self) -> int:
        return self.row.shape[0]

    @property
    def rectangular(self) -> bool:
        return self.size == self.rows * self.longest

    def to_rows(self, packed: Tensor, fill: float = 0) -> Tensor:
        """[tokens, ...] -> [rows, longest, ...], padded on the right."""
        shape = (self.rows, self.longest, *packed.shape[1:])
        if self.rectangular:
            return packed.reshape(shape)
        return packed.new_full(shape, fill).index_put((self.row, self.column), packed)

    def from_rows(self, grid: Tensor) -> Tensor:
        """[rows, longest, ...] -> [tokens, ...]."""
        return grid.flatten(0, 1) if self.rectangular else grid[self.row, self.column]

    def row_means(self, values: Tensor, among: Tensor | None = None) -> Tensor:
        """[tokens] -> [rows], optionally of the tokens where `among` is 1."""
        if among is None:
            return self.to_rows(values).sum(1) / self.counts.clamp(min=1)
        return self.to_rows(values * among).sum(1) / self.to_rows(among).sum(1).clamp(min=1)

    def weights_by_row(self) -> Tensor:
        """[tokens]: the weights under which a sum is the mean of the rows' means."""
        return 1 / (self.counts[self.row] * (self.counts > 0).sum())

    def membership(self, chosen: Layout) -> Tensor:
        """[tokens] of 1.0 where `chosen` has the token, and 0.0 elsewhere."""
        nobody = torch.zeros(self.size, device=self.row.device)
        return scatter(nobody, chosen, nobody.new_ones(chosen.size))

    def subset(self, index: Tensor, counts: Tensor, longest: int) -> Layout:
        row = self.row[index]
        column = torch.arange(index.shape[0], device=index.device) - (counts.cumsum(0) - counts)[row]
        return Layout(counts, longest, row, column, self.position[index], self.origin[index], index)


@primitive
def select(mask: Tensor, layout: Layout) -> Layout:
    """The tokens for which `mask` [tokens] is true."""
    index = mask.nonzero().squeeze(1)
    counts = torch.bincount(layout.row[index], minlength=layout.rows)
    return layout.subset(index, counts, int(counts.max()))


@primitive
def select_top(score: Tensor, layout: Layout, capacity: float) -> Layout:
    """The best-scoring share of each row; ties go to the earlier token. This looks at the future."""
    order = layout.to_rows(score.detach(), -math.inf).argsort(dim=1, descending=True, stable=True)
    if layout.rectangular:  # shapes then do not depend on the scores
        quota = _quota(layout.longest, capacity)
        row_start = torch.arange(layout.rows, device=score.device)[:, None] * layout.longest
        index = (order[:, :quota].sort(dim=1).values + row_start).flatten()
        return layout.subset(index, torch.full_like(layout.counts, quota), quota)
    quotas = layout.counts.new_tensor([_quota(count, capacity) for count in layout.counts.tolist()])
    return select(layout.from_rows(order.argsort(dim=1)) < quotas[layout.row], layout)


def _quota(tokens: int, capacity: float) -> int:
    return max(1, math.floor(capacity * tokens + 1e-9))  # 0.29 * 100 is a hair under 29


@primitive
def gather(values: Tensor, chosen: Layout) -> Tensor:
    """[tokens, ...] -> [chosen, ...]."""
    return values.index_select(0, chosen.index)


@primitive
def scatter(values: Tensor, chosen: Layout, replacements: Tensor) -> Tensor:
    """`values` [tokens, ...] with the chosen tokens' entries replaced."""
    return values.index_copy(0, chosen.index, replacements.to(values.dtype))


@dataclass(frozen=True, eq=False)
class Tokens:
    hidden: Tensor  # [tokens, width]
    layout: Layout
    state: Mapping[str, Tensor]  # whatever else travels with a token, each [tokens, ...]

    def with_hidden(self, hidden: Tensor) -> Tokens:
        return Tokens(hidden, self.layout, self.state)

    def with_state(self, **entries: Tensor) -> Tokens:
        return Tokens(self.hidden, self.layout, {**self.state, **entries})

    def run_on(self, chosen: Layout, step: Callable[[Tokens], Tokens], weight: Tensor | None = None) -> Tokens:
        """Select, run, merge: `step` sees the chosen tokens alone, and the others pass unchanged.

        `weight` [tokens] scales the update that the step makes. It may change the tokens' state but not
        add to it, or what exists afterwards would depend on whether any token was chosen.
        """
        if chosen.size == 0:
            return self
        before = Tokens(
            gather(self.hidden, chosen), chosen, {name: gather(x, chosen) for name, x in self.state.items()}
        )
        after = step(before)
        hidden = after.hidden
        if weight is not None:
            hidden = torch.lerp(before.hidden, hidden, gather(weight, chosen).unsqueeze(-1).to(hidden.dtype))
        state = {
            name: values if after.state[name] is before.state[name] else scatter(values, chosen, after.state[name])
            for name, values in self.state.items()
        }
        return Tokens(scatter(self.hidden, chosen, hidden), self.layout, state)
