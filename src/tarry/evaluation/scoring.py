"""Computes a model's next-token loss and its cost on rows of text."""

from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from tarry.checkpoint.model import Model
from tarry.data.rows import Batch
from tarry.evaluation.results import Evaluation, EvaluationTotals
from tarry.evaluation.rows import batches
from tarry.model.core.context import Hook
from tarry.model.core.losses import chunks
from tarry.model.decoder import Routing
from tarry.progress import progress_bar

Scorer = Callable[[Model, Tensor, float | None], Evaluation]  # scores a model on held-out rows, at a budget


@torch.no_grad()
def score_rows(
    model: Model,
    rows: Iterable[Tensor],
    budget: float | None = None,
    routing: Routing = "causal",
    *,
    hold: bool = False,
    seed: int = 0,
    tap: Hook | None = None,
    progress: bool = False,
    losses: list[float] | None = None,
) -> Evaluation:
    """Scores every target of each row, given the tokens before it. Each target's loss is appended to `losses`."""
    totals, tokenizer = EvaluationTotals(model, budget, routing), model.tokenizer
    head = model.head_at(budget) if routing == "causal" else model.head
    with progress_bar("scoring", None, show=progress) as advance:
        for batch in map(Batch.of, batches(rows)):
            output = model(
                batch.ids, batch.mask, budget=budget, logits="none", hold=hold, seed=seed, routing=routing, tap=tap
            )
            hidden, targets = batch.scored(output.hidden), batch.targets.to(model.device)
            batch_losses: list[float] = []
            for chunk in chunks(len(hidden), model.head.out_features, hidden.device):  # All logits would not fit.
                batch_losses += F.cross_entropy(head(hidden[chunk]).float(), targets[chunk], reduction="none").tolist()
            totals.add(output, len(hidden), sum(batch_losses))
            if losses is not None:
                losses += batch_losses
            if tokenizer:
                totals.text_bytes += sum(len(tokenizer.token_bytes(token)) for token in targets.tolist())
            advance(totals.scored_tokens, f"tokens, loss {totals.loss_sum / totals.scored_tokens:.3f}")
    return totals.result()
