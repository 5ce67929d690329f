"""The KL divergence from a base model, as a score for changes to it and as a training loss."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tarry.checkpoint.model import Model
from tarry.model.core.block import Block
from tarry.model.core.losses import cross_entropy, kl_divergences, mean_head_loss
from tarry.model.core.tokens import Tokens
from tarry.model.output import Output
from tarry.retrofitting.layerwise import embedded, run_blocks

Forward = Callable[[Model, Tensor, int], Output]  # (model, ids [batch, time], the step's seed) -> output


def mean_kl(base_head: nn.Linear, base_hidden: Tensor, head: nn.Linear, hidden: Tensor) -> Tensor:
    """The mean KL(base || model) of the next-token distributions, from both final hidden states [tokens, width]."""

    def summed_kl(logits: Tensor, chunk: slice) -> Tensor:
        with torch.no_grad():
            base_logits = base_head(base_hidden[chunk])
        return kl_divergences(logits, base_logits).sum()

    return mean_head_loss(head, hidden, summed_kl)


class KLScorer:
    """Scores any sequence of blocks by its KL divergence from the base, always on the same rows [batch, time]."""

    def __init__(self, base: Model, rows: Tensor) -> None:
        self.base = base
        (self.embedded_rows,) = embedded(base, rows, rows.numel())
        with torch.no_grad():
            self._base_hidden = base.norm(run_blocks(base.block_list(), self.embedded_rows).hidden)

    @torch.no_grad()
    def __call__(self, blocks: Sequence[Block], inputs: Tokens | None = None) -> Tensor:
        """To start in the middle of a model, pass the `inputs` of the first of `blocks`."""
        inputs = self.embedded_rows if inputs is None else inputs
        hidden = self.base.norm(run_blocks(blocks, inputs).hidden)
        return mean_kl(self.base.head, self._base_hidden, self.base.head, hidden)


def training_forward(model: Model, ids: Tensor, seed: int) -> Output:
    """The forward pass of `tarry.train`: routing may be non-causal, such as top-k, and auxiliary losses are added."""
    return model(ids, logits="none", routing="teacher", seed=seed)


@dataclass(frozen=True)
class TuningLoss:
    """A training objective: distillation from `base`, or the language-model loss if `base` is None."""

    forward: Forward
    base: Model | None

    def __call__(self, model: Model, rows: Tensor, seed: int) -> tuple[Tensor, Output]:
        output = self.forward(model, rows[:, :-1], seed)
        hidden = output.hidden.flatten(0, 1)
        if self.base is None:
            return cross_entropy(model.head, hidden, rows[:, 1:].flatten()), output
        with torch.no_grad():
            base_hidden = self.base(rows[:, :-1], logits="none", routing="causal").hidden.flatten(0, 1)
        return mean_kl(self.base.head, base_hidden, model.head, hidden), output
