"""Scores a retrofit against its base on held-out rows, token by token, with one pass for each budget."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tarry.checkpoint.model import Model
from tarry.data.rows import Batch
from tarry.evaluation.results import Evaluation, EvaluationTotals
from tarry.evaluation.windows import batches
from tarry.model.core.losses import chunks, kl_divergences, token_cross_entropies
from tarry.model.output import Output


class TokenScores(NamedTuple):
    evaluation: Evaluation
    loss: Tensor  # [tokens]
    kl_divergence: Tensor  # [tokens]: KL(base || model)


class Comparison:
    """Tuning may change weights that the base shares, so the base's final hidden states are computed first and kept.

    The scores are kept by budget, so a comparison serves one model.
    """

    @torch.no_grad()
    def __init__(self, base: Model, rows: Tensor, head_changes: bool = False) -> None:
        self._batches = [Batch.of(batch) for batch in batches(rows)]
        self._base_head = copy.deepcopy(base.head) if head_changes else base.head
        self._base_hidden: list[Tensor] = []
        self._by_budget: dict[float | None, TokenScores] = {}
        totals = EvaluationTotals(base, None, "causal")
        for output, hidden, targets in self._run(base, None):
            self._base_hidden.append(hidden)
            losses = token_cross_entropies(base.head, hidden, targets, base.head.out_features)
            totals.add(output, len(targets), sum(losses.tolist()))
        self.base_score = totals.result()

    def at(self, model: Model, budget: float | None) -> TokenScores:
        if budget not in self._by_budget:
            self._by_budget[budget] = self._score(model, budget)
        return self._by_budget[budget]

    @torch.no_grad()
    def _score(self, model: Model, budget: float | None) -> TokenScores:
        totals, head = EvaluationTotals(model, budget, "causal"), model.head_at(budget)
        losses: list[float] = []
        divergences: list[float] = []
        for (output, hidden, targets), base_hidden in zip(self._run(model, budget), self._base_hidden, strict=True):
            for chunk in chunks(len(targets), model.head.out_features, model.device):
                logits = head(hidden[chunk]).float()
                losses += F.cross_entropy(logits, targets[chunk], reduction="none").tolist()
                divergences += kl_divergences(logits, self._base_head(base_hidden[chunk])).tolist()
            totals.add(output, len(targets), sum(losses[-len(targets) :]))
        loss, divergence = torch.tensor([losses, divergences], dtype=torch.float64).clamp(
            min=0
        )  # This undoes rounding.
        against = {"kl_divergence": float(divergence.mean())}
        return TokenScores(replace(totals.result(), against=against), loss, divergence)

    def _run(self, model: Model, budget: float | None) -> Iterator[tuple[Output, Tensor, Tensor]]:
        """Yields each batch's output, and the final hidden states and targets of its scored tokens."""
        for batch in self._batches:
            output = model(batch.ids, batch.mask, budget=budget, logits="none", routing="causal")
            yield output, batch.scored(output.hidden), batch.targets.to(model.device)
