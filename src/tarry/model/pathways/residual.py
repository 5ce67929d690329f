"""The plain residual stream."""

from torch import Tensor

from tarry.model.core.block import Pathway, Step
from tarry.model.core.tokens import Tokens


class Residual(Pathway):
    def read(self, tokens: Tokens, step: Step) -> Tensor:
        return tokens.hidden

    def write(self, tokens: Tokens, step: Step, update: Tensor) -> Tokens:
        return tokens.with_hidden(tokens.hidden + update)
