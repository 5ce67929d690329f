"""A source as rows: one for each conversation, and windows over its joined documents."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from tarry.checkpoint.tokenizer import Tokenizer
from tarry.data.chat_tokens import ConversationTokenizer, Example
from tarry.data.conversations import Conversation
from tarry.data.rows import Form, paired_row
from tarry.data.sentences import sentence_rows
from tarry.data.sources import TextSource
from tarry.data.tokenizing import document_blocks, token_blocks
from tarry.data.windows import consecutive_rows


def examples(
    source: TextSource,
    tokenizer: Tokenizer,
    length: int,
    length_setting: str,
    limit: int | None = None,
    conversation_length: int | None = None,
) -> Iterator[Example]:
    """Yields examples of up to `length` ids, until they hold `limit`. Documents are joined, and cut to that length.

    `conversation_length` is the most ids of a conversation, if that may be longer.
    """
    fit, tokens = ConversationTokenizer(tokenizer, conversation_length or length, source.settings, length_setting), 0

    def all_examples() -> Iterator[Example]:
        for is_conversation, items in groupby(source.items(), lambda item: isinstance(item, Conversation)):
            if is_conversation:
                yield from (example for item in items if isinstance(item, Conversation) for example in fit(item))
            else:
                blocks = document_blocks((item for item in items if not isinstance(item, Conversation)), tokenizer)
                for row in consecutive_rows(blocks, length, tokenizer.start_ids, None):
                    yield row.numpy(), np.ones(len(row), bool)

    for example in all_examples():
        yield example
        tokens += len(example[0])
        if limit is not None and tokens >= limit:
            break
    fit.report(has_rows=tokens > 0)


def rows_to_score(
    source: TextSource,
    tokenizer: Tokenizer,
    length: int,
    length_setting: str,
    limit: int | None,
    form: Form = "windows",
) -> Iterator[Tensor]:
    """The first `limit` tokens, in rows that do not overlap. The last conversation is not cut to meet the limit."""
    if form == "sentences" and not source.has_conversations:
        return sentence_rows(token_blocks(source, tokenizer), tokenizer, length, limit)
    if not source.has_conversations:
        return consecutive_rows(token_blocks(source, tokenizer), length, tokenizer.start_ids, limit)
    read = examples(source, tokenizer, length, length_setting, limit)
    return (paired_row(torch.from_numpy(ids), torch.from_numpy(scored)) for ids, scored in read)
