"""Computes a model's next-token loss and its cost on rows of text."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from tarry.checkpoint.model import AnyModel, Model, PlainModel
from tarry.data.rows import Batch
from tarry.devices import fork_generators, seed_generators
from tarry.evaluation.results import Evaluation, EvaluationTotals
from tarry.evaluation.rows import batches
from tarry.model.core.context import Hook
from tarry.model.core.losses import token_cross_entropies
from tarry.model.decoder import Routing
from tarry.model.output import Output
from tarry.progress import progress_bar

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
    totals, tokenizer = EvaluationTotals(model, budget, routing), model.tokenizer
    with progress_bar("scoring", None, show=progress) as advance:
        for index, batch in enumerate(map(Batch.of, batches(rows))):
            if isinstance(model, PlainModel):
                model.check_budget(budget, hold, routing)
                batch_losses, output = _plain_losses(model, batch, hash((seed, index)) % 2**32)
            else:
                batch_losses, output = _decoder_losses(model, batch, budget, routing, hold=hold, seed=seed, tap=tap)
            totals.add(output, len(batch_losses), sum(batch_losses))
            if tokenizer and not tokenizer.drops_text and model.loss_kind != "masked":
                totals.text_bytes += sum(len(tokenizer.token_bytes(token)) for token in batch.targets.tolist())
            advance(totals.scored_tokens, f"tokens, loss {totals.loss_sum / totals.scored_tokens:.3f}")
    return totals.result()


def _decoder_losses(
    model: Model, batch: Batch, budget: float | None, routing: Routing, **options: Any
) -> tuple[list[float], Output]:
    output = model(batch.ids, batch.mask, budget=budget, logits="none", routing=routing, **options)
    head = model.head_at(budget) if routing == "causal" else model.head
    hidden, targets = batch.scored(output.hidden), batch.targets.to(model.device)
    return token_cross_entropies(head, hidden, targets, model.head.out_features).tolist(), output


def _plain_losses(model: PlainModel, batch: Batch, seed: int) -> tuple[list[float], Output]:
    """The seed decides a masked model's masks, and the samples of a bound."""
    with fork_generators(model.device), model.mode(training=False):
        seed_generators(seed, model.device)
        losses, output = model.token_losses(batch.ids, batch.mask, batch.all_targets())
    return losses.tolist(), output
