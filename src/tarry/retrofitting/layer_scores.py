"""Which layers need their softmax attention most. A higher score means a greater need."""

from typing import NamedTuple

import torch
from torch import Tensor

from tarry.checkpoint.model import Model
from tarry.model.core.block import Block
from tarry.model.core.context import ForwardContext
from tarry.model.core.tokens import Tokens
from tarry.progress import Advance
from tarry.retrofitting.distillation import Referee
from tarry.retrofitting.linearising import alignment_errors
from tarry.retrofitting.sensitivity import Sensitivity, measure_sensitivities
from tarry.retrofitting.stepping import embedded, through


def evenly_spaced(layers: int, keep: int) -> list[int]:
    return [place * layers // keep for place in range(keep)]


@torch.no_grad()
def by_untrained_swap(referee: Referee, linear: Model, advance: Advance) -> Tensor:
    """Minus the divergence of the all-linear model, with one layer's attention put back."""
    blocks, tokens, scores = linear.block_list(), referee.start, []
    for layer, restored in enumerate(referee.base.block_list()):
        scores.append(-referee([restored, *blocks[layer + 1 :]], tokens))
        tokens = through([blocks[layer]], tokens)
        advance(layer + 1, "")
    return torch.stack(scores)


class _Half(NamedTuple):
    layer: int
    mixes: bool

    def run_full(self, tokens: Tokens, ctx: ForwardContext, block: Block) -> Tokens:
        return block.mix(tokens, ctx) if self.mixes else block.feed_forward(tokens, ctx)


@torch.no_grad()
def by_sensitivity(base: Model, linear: Model, rows: Tensor, seed: int) -> Tensor:
    """The divergence that each linear layer would cause alone, to second order: one backward pass serves all."""
    halves = [_Half(layer, mixes) for layer in range(base.config.shape.layers) for mixes in (True, False)]
    measured, scores = measure_sensitivities(base, halves, rows, seed, lambda done, note: None), []
    (tokens,) = embedded(base, rows, rows.numel())
    later = tokens.layout.position > 0  # a row's first token is no guide to the others
    for layer, errors in enumerate(alignment_errors(base, linear, tokens)):
        sensitivity = Sensitivity(*(measured[name][2 * layer] for name in Sensitivity._fields))
        scores.append(sensitivity.harm(errors[later], later).mean())
    return torch.stack(scores)
