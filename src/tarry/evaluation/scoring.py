"""Computes a model's next-token loss and its cost on rows of text."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from tarry.checkpoint.model import AnyModel
from tarry.data.rows import Batch
from tarry.evaluation.results import Evaluation, EvaluationTotals
from tarry.evaluation.windows import batches
from tarry.model.core.context import Hook
from tarry.model.decoder import Routing
from tarry.progress import progress_bar
from tarry.spec.lookup import spec_of

Scorer = Callable[[Any, Tensor, float | None], Evaluation]  # scores a model on held-out rows, at a budget


@torch.no_grad()
def score_rows(
    model: AnyModel,
    rows: Iterable[Tensor],
    budget: float | None = None,
    routing: Routing = "causal",
    *,
    hold: bool = False,
    seed: int = 0,
    tap: Hook | None = None,
    progress: bool = False,
) -> Evaluation:
    """Scores every target of each row, given the tokens before it."""
    totals, tokenizer, spec = EvaluationTotals(model, budget, routing), model.tokenizer, spec_of(model.config)
    with progress_bar("scoring", None, show=progress) as advance:
        for index, batch in enumerate(map(Batch.of, batches(rows))):
            losses, output = spec.token_losses(
                model, batch, index, budget=budget, routing=routing, hold=hold, seed=seed, tap=tap
            )
            totals.add(output, len(losses), sum(losses.tolist()))
            if tokenizer and not tokenizer.drops_text and model.loss_kind != "masked":
                totals.text_bytes += sum(len(tokenizer.token_bytes(token)) for token in batch.targets.tolist())
            advance(totals.scored_tokens, f"tokens, loss {totals.loss_sum / totals.scored_tokens:.3f}")
    return totals.result()
