"""Loss and cost on text."""

from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from tarry.checkpoint.model import Model
from tarry.evaluation.results import Evaluation, Tally
from tarry.evaluation.rows import batches
from tarry.model.core.context import Hook
from tarry.model.core.losses import chunks
from tarry.model.decoder import Routing
from tarry.progress import progress_bar

Scorer = Callable[[Model, Tensor, float | None], Evaluation]  # held-out rows, at a budget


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
) -> Evaluation:
    """Predict each row's ids, after its first, from those before."""
    tally, tokenizer = Tally(model, budget, routing), model.tokenizer
    with progress_bar("scoring", None, show=progress) as advance:
        for batch in batches(rows):
            output = model(batch[:, :-1], budget=budget, logits="none", hold=hold, seed=seed, routing=routing, tap=tap)
            hidden, targets = output.hidden.flatten(0, 1), batch[:, 1:].flatten().to(model.device)
            parts = chunks(len(hidden), model.head.out_features)
            nats = (F.cross_entropy(model.head(hidden[at]).float(), targets[at], reduction="sum") for at in parts)
            tally.add(output, len(hidden), sum(map(float, nats)))
            tally.text_bytes += sum(len(tokenizer.token_bytes(token)) for token in targets.tolist()) if tokenizer else 0
            advance(tally.predicted, f"tokens, loss {tally.nats / tally.predicted:.3f}")
    return tally.result()
