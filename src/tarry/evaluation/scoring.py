"""Loss and cost on text."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tarry.checkpoint.model import Model
from tarry.data.sources import Paths, TextSource
from tarry.data.tokenizing import token_blocks
from tarry.data.windows import consecutive_rows
from tarry.errors import TarryError
from tarry.evaluation.routing_stats import RoutingStats
from tarry.model.core.cost import Cost
from tarry.model.decoder import Routing
from tarry.model.head import chunks
from tarry.progress import progress_bar

DEFAULT_CONTEXT = 512
TOKENS_AT_ONCE = 2048


@dataclass(frozen=True)
class Evaluation:
    tokens: int  # that were predicted: all but the first of each window
    loss: float  # nats per token
    perplexity: float
    bits_per_byte: float | None
    budget_requested: float | None  # None: the method's own rule, or the teacher's
    budget_realised: float
    kv_bytes_per_token: float
    flops_per_token: float  # with attention and the head
    routing: Routing  # only a causal loss is a likelihood
    context: int
    bos: bool  # whether each window opened with the tokenizer's BOS token
    layers: list[dict[str, Any]]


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
    """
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
    nats, text_bytes, context, cost, stats = 0.0, 0, 0, Cost(), RoutingStats()
    tokenizer = model.tokenizer
    with progress_bar("scoring", None, show=progress) as advance:
        for batch in _batches(rows):
            output = model(batch[:, :-1], budget=budget, logits="none", hold=hold, routing=routing)
            hidden, targets = output.hidden.flatten(0, 1), batch[:, 1:].flatten().to(model.device)
            for at in chunks(len(hidden), model.head.out_features):
                nats += float(F.cross_entropy(model.head(hidden[at]).float(), targets[at], reduction="sum"))
            cost += output.cost + Cost(head_macs=len(hidden) * model.head.in_features * model.head.out_features)
            stats.add(output.trace)
            text_bytes += sum(len(tokenizer.token_bytes(token)) for token in targets.tolist()) if tokenizer else 0
            context = max(context, batch.shape[1])
            advance(cost.tokens, f"tokens, loss {nats / cost.tokens:.3f}")
    if not cost.tokens:
        raise TarryError("the text is too short to score; give at least two tokens")
    loss = nats / cost.tokens
    return Evaluation(
        tokens=cost.tokens,
        loss=loss,
        perplexity=math.inf if loss > 700 else math.exp(loss),
        bits_per_byte=nats / math.log(2) / text_bytes if text_bytes else None,
        budget_requested=model.default_budget if budget is None and routing == "causal" else budget,
        budget_realised=cost.budget,
        kv_bytes_per_token=cost.kv_bytes / cost.tokens,
        flops_per_token=cost.flops / cost.tokens,
        routing=routing,
        context=context,
        bos=bool(tokenizer and tokenizer.start_ids),
        layers=stats.by_layer(),
    )


def _batches(rows: Iterable[Tensor]) -> Iterator[Tensor]:
    batch: list[Tensor] = []
    for row in rows:
        if batch and (len(row) != len(batch[0]) or (len(batch) + 1) * (len(row) - 1) > TOKENS_AT_ONCE):
            yield torch.stack(batch)
            batch = []
        batch.append(row)
    if batch:
        yield torch.stack(batch)
