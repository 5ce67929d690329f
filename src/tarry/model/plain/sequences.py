"""Padded rows as packed sequences, and recurrences over them, so that no step is spent on padding."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

State = tuple[Tensor, ...]  # Each tensor has the rows as its first dimension.


class Packed(NamedTuple):
    """As in `PackedSequence`: the first token of every row, then the second, and so on, with longer rows first."""

    ids: Tensor  # [tokens]
    row: Tensor  # [tokens]
    position: Tensor  # [tokens], counting real tokens
    origin: Tensor  # [tokens]: indices into the flattened input
    lengths: Tensor  # [rows]
    order: Tensor  # the rows, longest first
    batch_sizes: list[int]  # the number of tokens at each position
    shape: tuple[int, int]  # the input's

    @staticmethod
    def of(ids: Tensor, mask: Tensor | None = None) -> Packed:
        """Padding may be anywhere in a row."""
        rows, time = ids.shape
        mask = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask
        lengths = mask.sum(1)
        order = lengths.argsort(descending=True, stable=True)
        is_real = torch.arange(time, device=ids.device)[:, None] < lengths[order]
        position, rank = is_real.nonzero().T
        row = order[rank]
        origin = row * time + (~mask).int().argsort(dim=1, stable=True)[row, position]
        batch_sizes = [size for size in is_real.sum(1).tolist() if size]
        return Packed(ids.flatten()[origin], row, position, origin, lengths, order, batch_sizes, (rows, time))

    @property
    def is_last(self) -> Tensor:
        """[tokens]: whether each ends its row."""
        return self.position == self.lengths[self.row] - 1

    def pack(self, values: Tensor) -> Tensor:
        """The input's [batch, time, ...] -> [tokens, ...]."""
        return values.flatten(0, 1)[self.origin]

    def unpack(self, values: Tensor) -> Tensor:
        """[tokens, ...] -> the input's [batch, time, ...], zero at padding."""
        flat = values.new_zeros(self.shape[0] * self.shape[1], *values.shape[1:])
        return flat.index_copy(0, self.origin, values).unflatten(0, self.shape)

    def to_rows(self, values: Tensor) -> Tensor:
        """[tokens, ...] -> [batch, longest, ...], with zeros after each row's end."""
        padded = values.new_zeros(self.shape[0], len(self.batch_sizes), *values.shape[1:])
        return padded.index_put((self.row, self.position), values)

    def from_rows(self, values: Tensor) -> Tensor:
        return values[self.row, self.position]

    def scan(
        self, step: Callable[..., tuple[Sequence[Tensor], State]], state: State, *inputs: Tensor
    ) -> tuple[list[Tensor], State]:
        """Calls `step(state, *inputs)` at each position, on the rows that reach it. It returns outputs and a state.

        Returns each output as [tokens, ...], and the state after each row's last token.
        """
        state, outputs, ended = tuple(x[self.order] for x in state), [], []
        for size, *now in zip(self.batch_sizes, *(x.split(self.batch_sizes) for x in inputs), strict=True):
            if size < len(state[0]):
                ended.append(tuple(x[size:] for x in state))
                state = tuple(x[:size] for x in state)
            output, state = step(state, *now)
            outputs.append(output)
        ranks = self.order.argsort()
        final = tuple(torch.cat(pieces)[ranks] for pieces in zip(state, *reversed(ended), strict=True))
        return [torch.cat(pieces) for pieces in zip(*outputs, strict=True)], final

    def run_lstm(self, lstm: nn.LSTM, x: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        """`scan` for PyTorch's own LSTM, on x [tokens, size]. The state is h and c, each [rows, layers, size]."""
        size, directions = self.batch_sizes[0], 1 + lstm.bidirectional
        state = state or (x.new_zeros(self.shape[0], directions * lstm.num_layers, lstm.hidden_size),) * 2
        running = self.order[:size]
        start = tuple(part[running].transpose(0, 1).contiguous() for part in state)
        if size == self.batch_sizes[-1]:  # Rows of one length take the fused kernel.
            output, end = lstm(x.unflatten(0, (-1, size)), start)
            output = output.flatten(0, 1)
        else:
            output, end = lstm(PackedSequence(x, torch.tensor(self.batch_sizes)), start)
            output = output.data
        return output, tuple(a.index_copy(0, running, b.transpose(0, 1)) for a, b in zip(state, end, strict=True))
