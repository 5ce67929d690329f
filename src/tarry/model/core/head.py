"""The step from final hidden states to logits. A depth method may put its own in the place of this one."""

from typing import Any

from torch import Tensor


class Head:
    def __init__(self, linear: Any) -> None:
        self.linear = linear

    def __call__(self, hidden: Tensor, row_tokens: int | Tensor = 1) -> Tensor:
        """[..., width] -> [..., vocabulary]. `row_tokens` says how many of the states each row of the batch has."""
        return self.linear(hidden)

    def skipped_bits(self) -> list[int]:
        """The bits of the weights that a token leaves unread: for each row, or one number for all."""
        return [0]
