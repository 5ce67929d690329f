"""Cutting a stream of ids into the rows that a model sees."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import starmap
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tarry.errors import TarryError

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Windows:
    """Rows of `length` ids, each beginning with the tokenizer's start ids. A row is sliced only when requested."""

    ids: NDArray[Any]
    count: int
    offsets: Callable[[Indices], Indices]  # maps row indices to positions in `ids`
    length: int
    start_ids: Sequence[int]

    def __len__(self) -> int:
        return self.count

    def rows(self, indices: Indices) -> Tensor:
        """Returns the rows as [len(indices), length]."""
        text = self.ids[self.offsets(indices)[:, None] + np.arange(self.length - len(self.start_ids))]
        prefix = np.tile(np.array(self.start_ids, np.int64), (len(indices), 1))
        return torch.from_numpy(np.concatenate([prefix, text.astype(np.int64)], axis=1))

    def batch(self, step: int, size: int, seed: int) -> Tensor:
        """A batch depends only on the arguments, so a resumed run needs no state. Each epoch is shuffled anew."""
        positions = (divmod(step * size + row, len(self)) for row in range(size))
        indices = [_shuffle(len(self), seed, epoch)[index] for epoch, index in positions]
        return self.rows(np.array(indices, np.int64))

    def spread(self, tokens: int) -> Tensor:
        """Returns evenly spaced rows that hold about this many tokens in all."""
        count = min(len(self), max(1, tokens // (self.length - 1)))
        return self.rows(np.arange(count) * len(self) // count)

    def halves(self) -> tuple[Windows, Windows]:
        """Returns the even rows and the odd rows. A single row serves as both halves."""
        even = replace(self, count=(self.count + 1) // 2, offsets=lambda rows: self.offsets(2 * rows))
        odd = replace(self, count=self.count // 2, offsets=lambda rows: self.offsets(2 * rows + 1))
        return even, odd if odd.count else even


@lru_cache(maxsize=2)
def _shuffle(count: int, seed: int, epoch: int) -> NDArray[Any]:
    order = np.arange(count, dtype=np.min_scalar_type(count))
    np.random.default_rng([seed, epoch]).shuffle(order)
    return order


def split(
    ids: NDArray[Any], inputs: int, start_ids: Sequence[int], held_out: float, stretches: int
) -> tuple[Windows, Windows]:
    """Returns training and held-out rows of `inputs` + 1 ids. The end of each of the equal stretches is held out."""
    stride = max(1, inputs - len(start_ids))
    count = (len(ids) - 1) // stride
    if count < 2:
        raise TarryError(
            f"the corpus is too short: it has {len(ids)} tokens, and one row to train on and one to hold out "
            f"need {2 * stride + 1}; give more text, or set a smaller sequence_length"
        )

    def rows_of(size: int, indices: Callable[[Indices], Indices]) -> Windows:
        return Windows(ids, size, lambda rows: indices(rows) * stride, inputs + 1, start_ids)

    training, validation = starmap(rows_of, split_indices(count, held_out, stretches))
    return training, validation


def split_indices(count: int, held_out: float, stretches: int) -> list[tuple[int, Callable[[Indices], Indices]]]:
    """For the training rows and then the held-out ones: their number, and a map from their indices to all rows'."""
    held_out_rows = min(count - 1, max(1, round(count * held_out)))
    stretches = min(stretches, held_out_rows)
    edges = count * np.arange(stretches + 1) // stretches
    held_out_per_stretch = np.diff(held_out_rows * np.arange(stretches + 1) // stretches)
    cuts = np.maximum(edges[:-1], edges[1:] - held_out_per_stretch)

    def rows_between(starts: Indices, ends: Indices) -> tuple[int, Callable[[Indices], Indices]]:
        totals = np.cumsum(ends - starts)
        return int(totals[-1]), lambda rows: rows + (ends - totals)[totals.searchsorted(rows, side="right")]

    return [rows_between(edges[:-1], cuts), rows_between(cuts, edges[1:])]


def consecutive_rows(
    blocks: Iterable[NDArray[np.int64]], length: int, start_ids: Sequence[int], limit: int | None
) -> Iterator[Tensor]:
    """Yields the first `limit` ids as rows of `length` that do not overlap. The last may be shorter."""
    stride, rest, taken = length - len(start_ids), np.zeros(0, np.int64), 0
    for block in blocks:
        block = block if limit is None else block[: limit - taken]
        rest, taken = np.concatenate([rest, block]), taken + len(block)
        while len(rest) >= stride:
            yield torch.tensor([*start_ids, *rest[:stride].tolist()])
            rest = rest[stride:]
        if taken == limit:
            break
    if len(start_ids) + len(rest) > 1:
        yield torch.tensor([*start_ids, *rest.tolist()])
