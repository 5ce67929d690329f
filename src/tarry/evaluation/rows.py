"""A text as the windows in which it is scored."""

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
TOKENS_AT_ONCE = 2048


def text_rows(
    model: Model, data: Paths, context: int | None = None, max_tokens: int | None = None, text_field: str = "text"
) -> Iterator[Tensor]:
    """The first `max_tokens` of some files, in windows of `context` tokens that do not overlap."""
    if find_task(data):
        raise TarryError("this analysis reads text, not a task; give files")
    tokenizer, longest = model.require_tokenizer(), model.config.shape.context
    context = min(longest, DEFAULT_CONTEXT) if context is None else context
    if not 2 <= context <= longest:
        raise TarryError(f"context cannot be {context}; this model takes 2 to {longest}")
    if max_tokens is not None and max_tokens < 2:
        raise TarryError(f"max_tokens cannot be {max_tokens}; scoring needs at least 2")
    blocks = token_blocks(TextSource(data, text_field), tokenizer)
    return consecutive_rows(blocks, context, tokenizer.start_ids, max_tokens)


def batches(rows: Iterable[Tensor], tokens: int = TOKENS_AT_ONCE) -> Iterator[Tensor]:
    batch: list[Tensor] = []
    for row in rows:
        if batch and (len(row) != len(batch[0]) or (len(batch) + 1) * (len(row) - 1) > tokens):
            yield torch.stack(batch)
            batch = []
        batch.append(row)
    if not batch:
        raise TarryError("the text is too short to score; give at least two tokens")
    yield torch.stack(batch)


def leading(rows: Iterator[Tensor], tokens: int) -> list[Tensor]:
    """Take rows until they have this many tokens."""
    taken = []
    while tokens > 0 and (row := next(rows, None)) is not None:
        taken.append(row)
        tokens -= len(row)
    return taken


def set_aside(rows: Iterator[Tensor], tokens: int) -> tuple[list[Tensor], Iterator[Tensor]]:
    """The first rows, to take means on, and the rest, to score with those means. At most half are set aside."""
    opening = leading(rows, tokens) + leading(rows, tokens)
    return opening[: len(opening) // 2], chain(opening[len(opening) // 2 :], rows)
