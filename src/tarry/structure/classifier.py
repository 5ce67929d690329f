"""The classifier of the ListOps and logic experiments, on any recurrent encoder.

A sequence's last state h goes to an MLP. Two sequences are encoded separately, as h_1 and h_2, and the MLP gets

    (h_1, h_2, h_1 * h_2, |h_1 - h_2|)

A row is a task's prompt, whose last token only asks for the answer. A class is the token that answers it.
"""

import torch
from torch import Tensor, nn

from tarry.model.plain.network import Network, PlainConfig
from tarry.model.plain.sequences import Packed, State


class Classifier(Network):
    def __init__(self, config: PlainConfig) -> None:
        super().__init__(config)
        self.encoder = config.network(config)
        self.separator_id, width = config.inputs.separator_id, self.encoder.output_width
        self.hidden = nn.Linear(width * (1 if self.separator_id is None else 4), 2 * width)
        self.head = nn.Linear(2 * width, config.shape.vocab_size)

    def forward(self, tokens: Packed, state: State, keys: Tensor | None = None) -> tuple[Tensor, State]:
        """The hidden states are zero, except at each row's last token."""
        ids, mask = tokens.to_rows(tokens.ids), tokens.to_rows(~tokens.is_last)
        if self.separator_id is None:
            features = self._encode(ids, mask)
        else:
            is_separator = ids == self.separator_id
            is_second = is_separator.cumsum(1) > 0
            masks = torch.cat([mask & ~is_second, mask & is_second & ~is_separator])
            first, second = self._encode(ids.repeat(2, 1), masks).chunk(2)
            features = torch.cat([first, second, first * second, (first - second).abs()], 1)
        return self.hidden(features).relu()[tokens.row] * tokens.is_last[:, None], state

    def _encode(self, ids: Tensor, mask: Tensor) -> Tensor:
        """[rows, width]. An empty sequence gives zeros."""
        tokens, last = Packed.of(ids, mask), self.head.weight.new_zeros(len(ids), self.encoder.output_width)
        if not len(tokens.ids):
            return last
        hidden = self.encoder(tokens, self.encoder.initial_state(len(ids)))[0]
        return last.index_copy(0, tokens.row[tokens.is_last], hidden[tokens.is_last])

    def macs_per_token(self) -> int:
        return self.encoder.macs_per_token()
