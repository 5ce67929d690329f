"""Sequences that run in one call. They lend their caches' rows to the batch, which keeps count of what each costs."""

from collections.abc import Collection

import numpy as np

from tarry.checkpoint.model import AnyModel
from tarry.generation.sequence import Sequence
from tarry.model.decoding import DecodingBatch, RowOptions

COST_INTERVAL = 32  # Costs are summed once in this many steps, which is faster than after each.


class Batch(DecodingBatch):
    def __init__(self, model: AnyModel) -> None:
        super().__init__(model)
        self.sequences: list[Sequence] = []
        self._prefilling: set[Sequence] = set()

    def join(self, sequence: Sequence) -> None:
        self.sum_costs()
        request, is_prefilling = sequence.request, sequence.fed < len(sequence.prompt)
        rows: list[RowOptions] = request.prompt_rows if is_prefilling else sequence.rows
        self.add_rows(rows, sequence.cache)
        self.sequences.append(sequence)
        self._prefilling |= {sequence} if is_prefilling else set()
        sequence.cache = None

    def leave(self, sequences: Collection[Sequence]) -> None:
        """Those that are in the batch get their caches back."""
        for sequence in [sequence for sequence in self.sequences if sequence in sequences]:
            self.sum_costs()
            rows = [row for row, owner in enumerate(self.owners()) if owner is sequence]
            sequence.cache = self.remove_rows(rows)
            self.sequences.remove(sequence)
            self._prefilling.discard(sequence)

    def owners(self) -> list[Sequence]:
        """The sequence of each row."""
        return [sequence for sequence in self.sequences for _ in sequence.request.rows]

    def by_sequence(self, logits: np.ndarray, counts: list[int]) -> list[np.ndarray]:
        """Splits the logits of `counts` tokens for each sequence into arrays [tokens, its rows, vocabulary]."""
        parts, start = [], 0
        for sequence, count in zip(self.sequences, counts, strict=True):
            end = start + count * len(sequence.request.rows)
            parts.append(logits[start:end].reshape(-1, count, logits.shape[1]).swapaxes(0, 1))
            start = end
        return parts

    def sum_costs(self, at_least: int = 1) -> None:
        if len(self.calls) < at_least:
            return
        owners, calls, self.calls = self.owners(), self.calls, []
        for call in calls:
            for sequence, cost in zip(owners, call.row_costs, strict=True):
                sequence.uses_seed |= call.trace.uses_seed
                if sequence in self._prefilling:
                    sequence.prompt_cost += cost
                else:
                    sequence.decoding_cost += cost
