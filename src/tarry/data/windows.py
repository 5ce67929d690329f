"""Cutting a stream of ids into the rows that a model sees."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tarry.errors import TarryError

Numbers = NDArray[np.int64]


@dataclass(frozen=True)
class Windows:
    """Rows of `length` ids, each opening with the tokenizer's start ids. Nothing is stored for each row."""

    ids: NDArray[Any]
    count: int
    offsets: Callable[[Numbers], Numbers]  # where these rows begin
    length: int
    start_ids: Sequence[int]

    def __len__(self) -> int:
        return self.count

    def rows(self, chosen: Numbers) -> Tensor:
        """[chosen, length]."""
        text = self.ids[self.offsets(chosen)[:, None] + np.arange(self.length - len(self.start_ids))]
        opening = np.tile(np.array(self.start_ids, np.int64), (len(chosen), 1))
        return torch.from_numpy(np.concatenate([opening, text.astype(np.int64)], axis=1))

    def batch(self, step: int, size: int, seed: int) -> Tensor:
        """A function of its arguments alone, so a resumed run needs no state. Each epoch is a fresh shuffle."""
        places = (divmod(step * size + row, len(self)) for row in range(size))
        return self.rows(np.array([_shuffle(len(self), seed, epoch)[index] for epoch, index in places], np.int64))

    def spread(self, tokens: int) -> Tensor:
        """Rows of about this many tokens in all, evenly spaced through the text."""
        count = min(len(self), max(1, tokens // (self.length - 1)))
        return self.rows(np.arange(count) * len(self) // count)

    def halves(self) -> tuple[Windows, Windows]:
        """Alternate rows. A single row serves as both halves."""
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
    """Training and held-out rows of `inputs` + 1 ids. The end of each equal stretch of the text is held out."""
    stride = max(1, inputs - len(start_ids))
    count = (len(ids) - 1) // stride
    if count < 2:
        raise TarryError(
            f"the corpus is too short: it has {len(ids)} tokens, and one row to train on and one to hold out "
            f"need {2 * stride + 1}; give more text, or set a smaller sequence_length"
        )
    held = min(count - 1, max(1, round(count * held_out)))
    marks = np.arange(min(stretches, held) + 1)
    edges = count * marks // marks[-1]
    cuts = np.maximum(edges[:-1], edges[1:] - np.diff(held * marks // marks[-1]))

    def between(starts: Numbers, ends: Numbers) -> Windows:
        totals = np.cumsum(ends - starts)

        def offsets(rows: Numbers) -> Numbers:
            return (rows + (ends - totals)[totals.searchsorted(rows, side="right")]) * stride

        return Windows(ids, int(totals[-1]), offsets, inputs + 1, start_ids)

    return between(edges[:-1], cuts), between(cuts, edges[1:])


def consecutive_rows(
    blocks: Iterable[NDArray[np.int64]], length: int, start_ids: Sequence[int], limit: int | None
) -> Iterator[Tensor]:
    """The first `limit` ids as rows of `length` that do not overlap. The last may be shorter."""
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
