"""Rows of one sentence each, for the masked models."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tarry import limits
from tarry.checkpoint.tokenizer import Tokenizer
from tarry.data.rows import stack_rows
from tarry.data.windows import Indices, Windows, split_indices
from tarry.errors import TarryError

BATCHES_SORTED_TOGETHER = 32


def sentence_bounds(ids: NDArray[Any], tokenizer: Tokenizer, longest: int) -> tuple[Indices, Indices]:
    """Where each line of the text starts and ends, without its line break. One that is too long is cut into parts."""
    breaks = [x for x in (tokenizer.line_break_id, tokenizer.end_of_text_id, *tokenizer.start_ids) if x is not None]
    ends = np.append(np.flatnonzero(np.isin(ids, breaks)), len(ids))
    starts, longest = np.append(0, ends[:-1] + 1), min(longest, limits.SENTENCE_TOKENS)
    parts = -((starts - ends) // longest)
    part_starts = starts.repeat(parts) + longest * (np.arange(parts.sum()) - (parts.cumsum() - parts).repeat(parts))
    return part_starts, np.minimum(part_starts + longest, ends.repeat(parts))


def _masked_row(ids: NDArray[Any]) -> Tensor:
    """A masked model's targets are its inputs."""
    return torch.from_numpy(ids.astype(np.int64))[:, None].expand(-1, 2)


def sentence_rows(
    blocks: Iterable[NDArray[np.int64]], tokenizer: Tokenizer, longest: int, limit: int | None
) -> Iterator[Tensor]:
    """Yields a paired row for each sentence, until they hold `limit` tokens."""
    rest, taken = np.zeros(0, np.int64), 0
    for block in chain(blocks, [None]):
        ids = rest if block is None else np.concatenate([rest, block])
        bounds = list(zip(*sentence_bounds(ids, tokenizer, longest), strict=True))
        if block is not None and bounds:  # The last sentence may go on in the next block.
            rest = ids[bounds.pop()[0] :]
        for start, end in bounds:
            yield _masked_row(ids[start:end])
            if limit is not None and (taken := taken + end - start) >= limit:
                return


@dataclass(frozen=True, eq=False)
class Sentences(Windows):
    """Paired rows of unequal length. `offsets` gives an index into `starts`, and `length` is one more than the mean."""

    starts: Indices
    ends: Indices
    __hash__ = object.__hash__

    def rows(self, indices: Indices) -> Tensor:
        return stack_rows([_masked_row(self.ids[self.starts[x] : self.ends[x]]) for x in self.offsets(indices)])

    def batch(self, step: int, size: int, seed: int) -> Tensor:
        """A batch has sentences of like length, so little of it is padding."""
        epoch, index = divmod(step, max(1, len(self) // size))
        return self.rows(_batches_by_length(self, size, seed, epoch)[index])


@lru_cache(maxsize=1)
def _batches_by_length(sentences: Sentences, size: int, seed: int, epoch: int) -> Indices:
    random = np.random.default_rng([seed, epoch])
    order = np.resize(random.permutation(len(sentences)), max(1, len(sentences) // size) * size)
    lengths = (sentences.ends - sentences.starts)[sentences.offsets(order)]
    pools = np.arange(len(order)) // (size * BATCHES_SORTED_TOGETHER)
    return random.permutation(order[np.lexsort((lengths, pools))].reshape(-1, size))


def split_into_sentences(
    ids: NDArray[Any], tokenizer: Tokenizer, longest: int, held_out: float, stretches: int
) -> tuple[Sentences, Sentences]:
    """Returns training and held-out sentences, chosen as `windows.split` chooses rows."""
    starts, ends = sentence_bounds(ids, tokenizer, longest)
    if len(starts) < 2:
        raise TarryError("there are too few sentences: one is needed to train on, and one to hold out; give more")
    length = 1 + round(float((ends - starts).mean()))
    training, validation = (
        Sentences(ids, size, indices, length, (), starts, ends)
        for size, indices in split_indices(len(starts), held_out, stretches)
    )
    return training, validation
