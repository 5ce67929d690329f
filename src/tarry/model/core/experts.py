"""Sparse experts, as in the Sparse Universal Transformer (arXiv 2310.07096): a token runs only its few best."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tarry.model.core.call import Call
from tarry.model.core.layers import Linear
from tarry.model.core.layout import select
from tarry.model.core.part import Part
from tarry.model.core.primitive import primitive
from tarry.model.core.tokens import Tokens

Expert = Callable[[int, Tensor, Tokens], Tensor]  # its number, its tokens' inputs [chosen, width], and those tokens


@primitive
def ranks(values: Tensor) -> Tensor:
    """[tokens, n] -> the place of each among its token's values, from 0.0 for the largest. Ties go to the earlier."""
    return values.argsort(dim=-1, descending=True, stable=True).argsort(dim=-1).float()


def negative_mutual_information(sums: Tensor) -> Tensor:
    """From [rows, experts + 1], each row's weighted means of the probabilities and of their entropy."""
    return sums[:, -1] - _entropy(sums[:, :-1])


def _entropy(probabilities: Tensor) -> Tensor:
    return -(probabilities * probabilities.clamp(min=1e-12).log()).sum(-1)


class ExpertRouter(Part):
    def __init__(self, width: int, experts: int, active: int, loss: str, loss_weight: float) -> None:
        super().__init__()
        self.experts, self.active, self.loss, self.loss_weight = experts, active, loss, loss_weight
        self.hidden = Linear(width, width, bias=True)
        self.scores = Linear(width, experts)

    def forward(self, normed: Tensor, tokens: Tokens, call: Call, expert: Expert) -> Tensor:
        """The gated sum [tokens, width] of each token's chosen experts. No token is dropped."""
        probabilities = self.scores(self.hidden(normed).tanh()).float().softmax(-1)
        chosen = ranks(probabilities) < self.active
        gates = probabilities * chosen.float()
        gates = gates / gates.sum(-1, keepdim=True)
        if call.teacher:
            summary = torch.cat([probabilities, _entropy(probabilities)[:, None]], dim=1)
            mass = tokens.state.get("mass")  # in a loop that halts, how much of a token is still going
            call.pool(self.loss, self.loss_weight, tokens.layout, summary, mass, negative_mutual_information)

        def add(number: int, some: Tokens) -> Tokens:
            return some.with_hidden(some.hidden + expert(number, some.state["input"], some))

        total = Tokens(normed * 0, tokens.layout, {"input": normed, "rotation": tokens.state["rotation"]})
        for number in range(self.experts):
            total = total.run_on(select(chosen[:, number], tokens.layout), partial(add, number), gates[:, number])
        return total.hidden
