"""Rows of running text with its trees, for the models that learn to parse."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tarry.checkpoint.tokenizer import Tokenizer
from tarry.data.treebank import Treebank, spelled
from tarry.data.windows import Indices, Windows, split
from tarry.structure.trees import left_lengths

TREE_BITS = 10  # With trees, an entry of the token file is the id, shifted by this, plus the token's left length.


def tree_entries(treebanks: Sequence[Treebank], tokenizer: Tokenizer) -> Iterator[NDArray[np.int64]]:
    """Yields the token file's entries. A word's tokens form a constituent, and the line break joins the root."""
    line_break = tokenizer.encode("\n", start=False)
    between = [] if tokenizer.end_of_text_id is None else [tokenizer.end_of_text_id]
    for number, treebank in enumerate(treebanks):
        if number:
            yield np.array(between + tokenizer.start_ids, np.int64) << TREE_BITS
        for sentence in treebank.sentences():
            words = tokenizer.encode_batch(spelled(sentence.words))
            ids, edges = [*chain(*words), *line_break], list(accumulate(map(len, words), initial=0))
            spans = {*(sentence.spans or ()), *((word, word + 1) for word in range(len(words)))}
            lengths = left_lengths({(edges[start], edges[end]) for start, end in spans}, len(ids))
            yield (np.array(ids, np.int64) << TREE_BITS) + np.minimum(lengths, 2**TREE_BITS - 1)


@dataclass(frozen=True)
class TreeWindows(Windows):
    """Windows over `tree_entries`. With trees a row is [time, (input, target, left length)], and otherwise plain."""

    with_trees: bool

    def rows(self, indices: Indices) -> Tensor:
        entries = super().rows(indices)
        ids, lengths = entries >> TREE_BITS, entries % 2**TREE_BITS
        return torch.stack([ids[:, :-1], ids[:, 1:], lengths[:, :-1]], 2) if self.with_trees else ids


def split_with_trees(
    entries: NDArray[Any], inputs: int, start_ids: Sequence[int], held_out: float, stretches: int
) -> tuple[TreeWindows, TreeWindows]:
    """As `windows.split`. Held-out rows have no trees, so that a score cannot depend on them."""
    training, validation = split(entries, inputs, [x << TREE_BITS for x in start_ids], held_out, stretches)
    return TreeWindows(**vars(training), with_trees=True), TreeWindows(**vars(validation), with_trees=False)
