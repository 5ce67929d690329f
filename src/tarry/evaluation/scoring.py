"""Loss and cost on text."""

from collections.abc import Callable, Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from tarry.checkpoint.model import Model
from tarry.data.sources import Paths, TextSource
from tarry.data.tasks import find_task
from tarry.data.tokenizing import token_blocks
from tarry.data.windows import consecutive_rows
from tarry.errors import TarryError
from tarry.evaluation.answers import TOKENS_AT_ONCE, score_task
from tarry.evaluation.results import Evaluation, Tally
from tarry.model.decoder import Routing
from tarry.model.head import chunks
from tarry.progress import progress_bar

DEFAULT_CONTEXT = 512


Scorer = Callable[[Model, Tensor, float | None], Evaluation]  # held-out rows, at a budget


def evaluate(
    model: Model,
    data: Paths,
    *,
    budget: float | None = None,
    hold: bool = False,
    context: int | None = None,
    max_tokens: int | None = None,
    routing: Routing = "causal",
    text_field: str = "text",
    progress: bool = False,
) -> Evaluation:
    """Score the first `max_tokens` of some files in windows of `context` tokens that do not overlap.

    `routing="teacher"` selects as training does. It sees the future, so its loss is only a diagnostic.
    A task, such as `task:addition`, is scored on its answers, by difficulty.
    """
    if task := find_task(data):
        if (context, max_tokens, text_field) != (None, None, "text"):
            raise TarryError("context, max_tokens and text_field have no effect on a task; add ,examples=N to its name")
        return score_task(model, task, budget, routing, hold, progress)
    tokenizer, longest = model.require_tokenizer(), model.config.shape.context
    context = min(longest, DEFAULT_CONTEXT) if context is None else context
    if not 2 <= context <= longest:
        raise TarryError(f"context cannot be {context}; this model takes 2 to {longest}")
    if max_tokens is not None and max_tokens < 2:
        raise TarryError(f"max_tokens cannot be {max_tokens}; scoring needs at least 2")
    blocks = token_blocks(TextSource(data, text_field), tokenizer)
    rows = consecutive_rows(blocks, context, tokenizer.start_ids, max_tokens)
    return score_rows(model, rows, budget, routing, hold=hold, progress=progress)


@torch.no_grad()
def score_rows(
    model: Model,
    rows: Iterable[Tensor],
    budget: float | None = None,
    routing: Routing = "causal",
    *,
    hold: bool = False,
    progress: bool = False,
) -> Evaluation:
    """Predict each row's ids, after its first, from those before."""
    tally, tokenizer = Tally(model, budget, routing), model.tokenizer
    with progress_bar("scoring", None, show=progress) as advance:
        for batch in _batches(rows):
            output = model(batch[:, :-1], budget=budget, logits="none", hold=hold, routing=routing)
            hidden, targets = output.hidden.flatten(0, 1), batch[:, 1:].flatten().to(model.device)
            parts = chunks(len(hidden), model.head.out_features)
            nats = (F.cross_entropy(model.head(hidden[at]).float(), targets[at], reduction="sum") for at in parts)
            tally.add(output, len(hidden), sum(map(float, nats)))
            tally.text_bytes += sum(len(tokenizer.token_bytes(token)) for token in targets.tolist()) if tokenizer else 0
            advance(tally.predicted, f"tokens, loss {tally.nats / tally.predicted:.3f}")
    if not tally.predicted:
        raise TarryError("the text is too short to score; give at least two tokens")
    return tally.result()


def _batches(rows: Iterable[Tensor]) -> Iterator[Tensor]:
    batch: list[Tensor] = []
    for row in rows:
        if batch and (len(row) != len(batch[0]) or (len(batch) + 1) * (len(row) - 1) > TOKENS_AT_ONCE):
            yield torch.stack(batch)
            batch = []
        batch.append(row)
    if batch:
        yield torch.stack(batch)
