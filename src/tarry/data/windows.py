"""Cutting a stream of ids into the rows that a model sees."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tarry.errors import TarryError


class Windows:
    """Rows of `length` ids, each opening with the tokenizer's start ids."""

    def __init__(self, ids: NDArray[Any], offsets: NDArray[np.int64], length: int, start_ids: Sequence[int]) -> None:
        self.ids, self.offsets, self.length, self.start_ids = ids, offsets, length, start_ids

    def __len__(self) -> int:
        return len(self.offsets)

    def rows(self, chosen: NDArray[np.int64]) -> Tensor:
        """[chosen, length]."""
        text = self.ids[self.offsets[chosen][:, None] + np.arange(self.length - len(self.start_ids))]
        opening = np.tile(np.array(self.start_ids, np.int64), (len(chosen), 1))
        return torch.from_numpy(np.concatenate([opening, text.astype(np.int64)], axis=1))

    def batch(self, step: int, size: int, seed: int) -> Tensor:
        """A function of its arguments alone, so a resumed run needs no state. Each epoch is a fresh shuffle."""
        places = (divmod(step * size + row, len(self)) for row in range(size))
        return self.rows(np.array([_shuffle(len(self), seed, epoch)[index] for epoch, index in places]))

    def spread(self, tokens: int) -> Tensor:
        """Rows of about this many tokens in all, evenly spaced through the text."""
        count = min(len(self), max(1, tokens // (self.length - 1)))
        return self.rows(np.arange(count) * len(self) // count)

    def halves(self) -> tuple[Windows, Windows]:
        """Alternate rows. A single row serves as both halves."""
        parts = (self.offsets[::2], self.offsets[1::2] if len(self) > 1 else self.offsets)
        first, second = (Windows(self.ids, part, self.length, self.start_ids) for part in parts)
        return first, second


@lru_cache(maxsize=2)
def _shuffle(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(count)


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
    stretches = min(stretches, held)
    is_held = np.zeros(count, bool)
    for stretch in range(stretches):
        end = count * (stretch + 1) // stretches
        is_held[end - (held * (stretch + 1) // stretches - held * stretch // stretches) : end] = True
    training, validation = (
        Windows(ids, np.flatnonzero(chosen) * stride, inputs + 1, start_ids) for chosen in (~is_held, is_held)
    )
    return training, validation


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
