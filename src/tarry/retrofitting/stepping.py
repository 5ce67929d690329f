"""Walking a frozen model's blocks one step at a time."""

from collections.abc import Sequence

from torch import Tensor

from tarry.model.core.block import Block
from tarry.model.core.context import ForwardContext
from tarry.model.core.policy import SKIP_NOTHING
from tarry.model.core.tokens import Layout, Tokens
from tarry.model.core.trace import Trace
from tarry.model.decoder import Decoder

TOKENS_AT_ONCE = 2048  # in a pass without gradients


def embedded(model: Decoder, rows: Tensor, tokens_at_once: int) -> list[Tokens]:
    """Rows [batch, time] as they enter the first block, in batches."""
    batches = rows.to(model.device).split(max(1, tokens_at_once // rows.shape[1]))
    return [model.embed(batch.flatten(), Layout.of(batch)) for batch in batches]


def plain_context(tokens: Tokens) -> ForwardContext:
    return ForwardContext(Trace((tokens.layout.rows, tokens.layout.longest)), SKIP_NOTHING)


def through(blocks: Sequence[Block], tokens: Tokens) -> Tokens:
    for block in blocks:
        tokens = block(tokens, plain_context(tokens))
    return tokens
