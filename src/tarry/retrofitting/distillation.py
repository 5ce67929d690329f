"""Measuring and tuning a model against the base that it came from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from tarry.checkpoint.model import Model
from tarry.model.core.block import Block
from tarry.model.core.losses import cross_entropy, kl_divergences, mean_head_loss
from tarry.model.core.tokens import Tokens
from tarry.model.output import Output
from tarry.retrofitting.stepping import embedded, through

BUDGETS_TO_DISTIL = (0.6, 0.95)

Forward = Callable[[Model, Tensor, int], Output]  # the model, ids [batch, time] and the step's seed


def divergence(base_head: nn.Linear, base_hidden: Tensor, head: nn.Linear, hidden: Tensor) -> Tensor:
    """The mean KL(base || model), from the final states [tokens, width] of both."""

    def summed(logits: Tensor, at: slice) -> Tensor:
        with torch.no_grad():
            wanted = base_head(base_hidden[at])
        return kl_divergences(logits, wanted).sum()

    return mean_head_loss(head, hidden, summed)


class Referee:
    """KL(base || other blocks), always on the same rows [batch, time]."""

    def __init__(self, base: Model, rows: Tensor) -> None:
        self.base, (self.start,) = base, embedded(base, rows, rows.numel())
        with torch.no_grad():
            self._wanted = base.norm(through(base.block_list(), self.start).hidden)

    @torch.no_grad()
    def __call__(self, blocks: Sequence[Block], tokens: Tokens | None = None) -> Tensor:
        """`tokens` are the rows as they enter the first of these blocks, if that is not the model's first."""
        hidden = self.base.norm(through(blocks, self.start if tokens is None else tokens).hidden)
        return divergence(self.base.head, self._wanted, self.base.head, hidden)


def as_in_training(model: Model, ids: Tensor, seed: int) -> Output:
    return model(ids, logits="none", routing="teacher", seed=seed)


def at_a_random_budget(model: Model, ids: Tensor, seed: int) -> Output:
    """So that one set of stand-ins serves the whole dial."""
    low, high = (max(model.budget_range[0], end) for end in BUDGETS_TO_DISTIL)
    budget = np.random.default_rng(seed).uniform(low, high)
    return model(ids, budget=budget, logits="none", seed=seed)


@dataclass(frozen=True)
class Tuning:
    """An objective for the training loop: distillation from `base`, or without one the language-model loss."""

    forward: Forward
    base: Model | None

    def __call__(self, model: Model, rows: Tensor, seed: int) -> tuple[Tensor, Output]:
        output = self.forward(model, rows[:, :-1], seed)
        hidden = output.hidden.flatten(0, 1)
        if self.base is None:
            return cross_entropy(model.head, hidden, rows[:, 1:].flatten()), output
        with torch.no_grad():
            base_hidden = self.base(rows[:, :-1], logits="none", routing="causal").hidden.flatten(0, 1)
        return divergence(self.base.head, base_hidden, model.head, hidden), output
