"""A draft head: a small network that predicts a model's next hidden state from its last one and the token drawn.

It is EAGLE's drafter (Li et al., 2024) without attention, and so without a cache. What attention would mostly learn is
to copy, so a token that occurred earlier gets a bonus, by how many of the latest tokens also came before it there.
"""

from typing import Any, ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from tarry.formats.matrix import Matrix
from tarry.model.core.layers import Linear, gated
from tarry.model.core.modules import Module
from tarry.model.core.shape import Shape
from tarry.settings import Settings

WINDOW = 512  # It copies from this many tokens.
LONGEST_MATCH = 6  # Longer matches are counted with these.
FREQUENT_TOKENS = 16_384
EPS = 1e-6
_DISTANCES = np.arange(1, LONGEST_MATCH + 1)
_NO_TOKENS = np.full(LONGEST_MATCH, -1)  # An index below 0 finds these.


class DraftHeadConfig(Settings):
    method: ClassVar[str] = "draft-head"

    model_width: PositiveInt
    width: PositiveInt
    ffn_width: PositiveInt
    layers: int = Field(ge=1, le=64)
    frequent_tokens: PositiveInt

    @classmethod
    def for_model(cls, shape: Shape) -> Self:
        width, tokens = 32 * max(1, shape.width // 128), min(FREQUENT_TOKENS, shape.vocab_size)
        return cls(model_width=shape.width, width=width, ffn_width=2 * width, layers=2, frequent_tokens=tokens)

    def stored(self) -> dict[str, Any]:
        return {"settings": self.model_dump()}


class _Layer(Module):
    def __init__(self, width: int, ffn_width: int) -> None:
        super().__init__()
        self.gate, self.up, self.output = Linear(width, ffn_width), Linear(width, ffn_width), Linear(ffn_width, width)

    def forward(self, x: Tensor) -> Tensor:
        normed = F.rms_norm(x, x.shape[-1:], eps=EPS)
        return x + self.output(gated(self.gate(normed), self.up(normed), "silu"))


class DraftHead(Module):
    """It borrows its model's embedding. Its weights are left uninitialised."""

    hidden_mean: Tensor
    hidden_std: Tensor
    embedding_mean: Tensor
    embedding_std: Tensor
    frequent_ids: Tensor

    def __init__(self, config: DraftHeadConfig, tokenizer: Any) -> None:
        super().__init__()
        self.config, self.tokenizer, outer, width = config, tokenizer, config.model_width, config.width
        for name in ("hidden_mean", "hidden_std", "embedding_mean", "embedding_std"):
            self.register_buffer(name, torch.empty(outer))
        self.register_buffer("frequent_ids", torch.empty(config.frequent_tokens, dtype=torch.long))
        self.from_hidden, self.from_embedding = Linear(outer, width), Linear(outer, width)
        self.layers = nn.ModuleList(_Layer(width, config.ffn_width) for _ in range(config.layers))
        self.to_hidden, self.to_bonuses = Linear(width, outer), Linear(width, 1 + LONGEST_MATCH, bias=True)
        # This is `to_hidden` times the model's head, for the frequent tokens. It is much less to read than that head.
        self.to_logits = Linear(width, config.frequent_tokens, bias=True)

    @property
    def weight_format(self) -> type[Matrix]:
        return self.to_logits.format

    @property
    def weights(self) -> str:
        return self.weight_format.name

    def forward(self, hidden: Tensor, embedded: Tensor) -> Tensor:
        """Both are [tokens, the model's width]. Returns the features [tokens, width] that the `to_` layers take."""
        x = self.from_hidden(self.standardised(hidden))
        x = x + self.from_embedding((embedded - self.embedding_mean) / self.embedding_std)
        for layer in self.layers:
            x = layer(x)
        return F.rms_norm(x, x.shape[-1:], eps=EPS)

    def standardised(self, hidden: Tensor) -> Tensor:
        return (hidden - self.hidden_mean) / self.hidden_std

    def next_hidden(self, features: Tensor) -> Tensor:
        return self.to_hidden(features) * self.hidden_std + self.hidden_mean


def match_lengths(ids: NDArray[np.int64], places: slice) -> NDArray[np.int64]:
    """[places, time]: how many of the tokens up to each of these places also came just before each token."""
    before = np.concatenate([ids, _NO_TOKENS])[np.arange(len(ids) + 1)[:, None] - _DISTANCES]
    return np.logical_and.accumulate(before[1:][places, None] == before[:-1], -1).sum(-1)
