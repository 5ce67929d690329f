"""Cuts data into rows of token ids, one for each window or conversation that is scored, and batches them."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from tarry.checkpoint.model import AnyModel
from tarry.data.examples import rows_to_score
from tarry.data.reading import ReadingSettings
from tarry.data.rows import stack_rows
from tarry.data.sources import Paths, TextSource
from tarry.data.tasks import find_task
from tarry.data.unused import refuse_unused_in_reading
from tarry.errors import TarryError
from tarry.spec.lookup import spec_of

DEFAULT_CONTEXT = 512
TOKENS_PER_BATCH = 2048


def text_rows(
    model: AnyModel, data: Paths, context: int | None = None, max_tokens: int | None = None, **reading: Any
) -> Iterator[Tensor]:
    """Yields the first `max_tokens` tokens of `data`, in non-overlapping windows of `context` tokens.

    A conversation is a paired row, by default of up to the model's whole context. `reading` has ReadingSettings.
    """
    if find_task(data):
        raise TarryError("this analysis reads text, not a task; give files")
    if max_tokens is not None and max_tokens < 2:
        raise TarryError(f"max_tokens cannot be {max_tokens}; scoring needs at least 2")
    settings, trained_context = reading_settings(model, reading), model.config.shape.context
    tokenizer, source = settings.with_chat_template(model.require_tokenizer()), TextSource(data, settings, max_tokens)
    refuse_unused_in_reading(reading, source)
    if context is None:
        context = trained_context if source.has_conversations else min(trained_context, DEFAULT_CONTEXT)
    if not 2 <= context <= model.context_limit:
        raise TarryError(f"context cannot be {context}; this model takes 2 to {model.context_limit}")
    rows = rows_to_score(source, tokenizer, context, "context", max_tokens, spec_of(model.config).scored_form)
    return (_checked(row, model) for row in rows)


def reading_settings(model: AnyModel, reading: Mapping[str, Any]) -> ReadingSettings:
    return ReadingSettings.parse({"read_trees": spec_of(model.config).reads_trees, **reading})


def _checked(row: Tensor, model: AnyModel) -> Tensor:
    model.require_tokenizer().check_ids(int(row.max()), model.config.shape.vocab_size)
    return row


def as_plain_text(rows: Iterable[Tensor]) -> Iterator[Tensor]:
    """For an analysis of every token, whether or not it is scored."""
    return (row if row.ndim == 1 else torch.cat([row[:, 0], row[-1:, 1]]) for row in rows)


def batches(rows: Iterable[Tensor], tokens: int = TOKENS_PER_BATCH) -> Iterator[Tensor]:
    """Stacks rows into batches of at most `tokens` inputs, or of one longer row. Only paired rows are padded."""
    batch: list[Tensor] = []
    for row in rows:
        inputs = max(len(each) - (each.ndim == 1) for each in (*batch, row))
        if batch and ((row.ndim == 1 and len(row) != len(batch[0])) or (len(batch) + 1) * inputs > tokens):
            yield stack_rows(batch)
            batch = []
        batch.append(row)
    if not batch:
        raise TarryError("the text is too short to score; give at least two tokens")
    yield stack_rows(batch)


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
