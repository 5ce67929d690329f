"""Cuts a text into rows of token ids, one for each window that is scored, and batches them."""

from collections.abc import Iterable, Iterator
from itertools import chain

import torch
from torch import Tensor

from tarry.checkpoint.model import Model
from tarry.data.sources import Paths, TextSource
from tarry.data.tasks import find_task
from tarry.data.tokenizing import token_blocks
from tarry.data.windows import consecutive_rows
from tarry.errors import TarryError

DEFAULT_CONTEXT = 512
TOKENS_PER_BATCH = 2048


def text_rows(
    model: Model, data: Paths, context: int | None = None, max_tokens: int | None = None, text_field: str = "text"
) -> Iterator[Tensor]:
    """Yields the first `max_tokens` tokens of `data`, in non-overlapping windows of `context` tokens."""
    if find_task(data):
        raise TarryError("this analysis reads text, not a task; give files")
    tokenizer, max_context = model.require_tokenizer(), model.config.shape.context
    context = min(max_context, DEFAULT_CONTEXT) if context is None else context
    if not 2 <= context <= max_context:
        raise TarryError(f"context cannot be {context}; this model takes 2 to {max_context}")
    if max_tokens is not None and max_tokens < 2:
        raise TarryError(f"max_tokens cannot be {max_tokens}; scoring needs at least 2")
    blocks = token_blocks(TextSource(data, text_field), tokenizer)
    return consecutive_rows(blocks, context, tokenizer.start_ids, max_tokens)


def batches(rows: Iterable[Tensor], tokens: int = TOKENS_PER_BATCH) -> Iterator[Tensor]:
    """Stacks consecutive rows of equal length into batches of at most `tokens` inputs, or of one longer row."""
    batch: list[Tensor] = []
    for row in rows:
        if batch and (len(row) != len(batch[0]) or (len(batch) + 1) * (len(row) - 1) > tokens):
            yield torch.stack(batch)
            batch = []
        batch.append(row)
    if not batch:
        raise TarryError("the text is too short to score; give at least two tokens")
    yield torch.stack(batch)


def take_rows(rows: Iterator[Tensor], tokens: int) -> list[Tensor]:
    """Takes rows from the iterator until they hold at least `tokens` tokens, or it ends."""
    taken = []
    while tokens > 0 and (row := next(rows, None)) is not None:
        taken.append(row)
        tokens -= len(row)
    return taken


def split_off_reference(rows: Iterator[Tensor], tokens: int) -> tuple[list[Tensor], Iterator[Tensor]]:
    """Returns the first rows, on which an ablation takes its means, and the rest, on which it is scored.

    The first part has about `tokens` tokens, and never more than half of the rows.
    """
    first_rows = take_rows(rows, tokens) + take_rows(rows, tokens)
    half = len(first_rows) // 2
    return first_rows[:half], chain(first_rows[half:], rows)
