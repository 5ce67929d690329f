"""Stick-breaking attention: a query walks backwards, and each token takes a share of the weight still left.

A[t, j] = sigmoid(z[t, j]) * product over j < i < t of (1 - sigmoid(z[t, i])),    z = q · k / sqrt(head_size)
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tarry.kernels.formulas import STICK_SPENT
from tarry.model.core.attention import NEVER, KVView, KVViews
from tarry.model.core.context import ForwardContext
from tarry.model.core.dispatch import primitive
from tarry.model.core.shape import Shape
from tarry.model.core.tokens import Layout, Tokens
from tarry.model.mixers.sequential import (
    LayerSettings,
    SequentialMixer,
    at_least_float32,
    faint_to_zero,
    in_full_precision,
)
from tarry.model.mixers.softmax import SoftmaxAttention

BLOCK = 64
UNSEEN = -1e4  # a logit that takes no share


@primitive
@in_full_precision
def break_sticks(queries: Tensor, layout: Layout, memory: KVView) -> tuple[Tensor, Tensor, Tensor]:
    """For queries [tokens, heads, head_size]: Σ A v, the remainder [tokens, heads], and the entries before each."""
    heads, size = queries.shape[1:]
    grid = layout.to_rows(queries * size**-0.5).transpose(1, 2)
    keys, values = (
        at_least_float32(x).flip(1).transpose(1, 2).repeat_interleave(heads // x.shape[2], 1)  # the newest first
        for x in (memory.keys, memory.values)
    )
    before = torch.searchsorted(memory.positions.contiguous(), layout.to_rows(layout.position, NEVER).int())
    unseen = keys.shape[2] - before  # how many of the newest entries a query must pass over
    if layout.longest == 1:
        mixed, remainder = _step(grid, keys, values, unseen)
    else:
        padding = layout.to_rows(torch.zeros_like(layout.position), 1) > 0
        mixed, remainder = _Blockwise.apply(grid.contiguous(), keys, values, unseen, padding)
    return layout.from_rows(mixed.transpose(1, 2)), layout.from_rows(remainder.mT), layout.from_rows(before)


def _weights(queries: Tensor, keys: Tensor, unseen: Tensor, spent: Tensor | float) -> tuple[Tensor, Tensor, Tensor]:
    """A and log sigmoid(z) for some keys, and how much of the stick they take, as -log of the share left."""
    hidden = torch.arange(keys.shape[2], device=keys.device) < unseen[:, None, :, None]
    logits = (queries @ keys.mT).masked_fill(hidden, UNSEEN)
    taken = F.softplus(logits)
    log_share, so_far = logits - taken, taken.cumsum(-1)
    return faint_to_zero(log_share - (so_far - taken) - spent), log_share, so_far[..., -1:]


def _step(queries: Tensor, keys: Tensor, values: Tensor, unseen: Tensor) -> tuple[Tensor, Tensor]:
    weights, _, spent = _weights(queries, keys, unseen, 0)
    return weights @ values, (-spent).exp().squeeze(-1)


class _Blockwise(torch.autograd.Function):
    """One block of keys at a time. The backward pass computes each block's weights again, so none are kept."""

    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, unseen: Tensor, padding: Tensor
    ) -> tuple[Tensor, Tensor]:
        mixed, spent, ctx.visits = torch.zeros_like(queries), torch.zeros_like(queries[..., :1]), []
        starts = range(0, keys.shape[2], BLOCK)
        least_unseen = unseen.masked_fill(padding, NEVER).amin(0).cpu()
        for start in starts:
            block, going = slice(start, start + BLOCK), least_unseen < start + BLOCK
            if queries.is_cpu:  # elsewhere, asking would cost more than it saves
                going &= (spent[..., 0].masked_fill(padding[:, None], torch.inf) < STICK_SPENT).any(1).any(0)
            if len(columns := going.nonzero()):
                own = slice(int(columns[0]), int(columns[-1]) + 1)
                ctx.visits.append((block, own, spent[:, :, own].clone()))
                weights, _, taken = _weights(
                    queries[:, :, own], keys[:, :, block], unseen[:, own] - start, spent[:, :, own]
                )
                mixed[:, :, own] += weights @ values[:, :, block]
                spent[:, :, own] += taken
        remainder = faint_to_zero(-spent).squeeze(-1)
        ctx.save_for_backward(queries, keys, values, unseen, remainder)
        return mixed, remainder

    @staticmethod
    def backward(ctx: Any, of_mixed: Tensor, of_remainder: Tensor) -> tuple[Tensor | None, ...]:
        """With D = A dL/dA: dL/dz[j] = D[j] - sigmoid(z[j]) (D summed over j and all older entries + r dL/dr)."""
        queries, keys, values, unseen, remainder = ctx.saved_tensors
        of_queries, of_keys, of_values = map(torch.zeros_like, (queries, keys, values))
        older, of_mixed = (remainder * of_remainder).unsqueeze(-1), of_mixed.contiguous()
        for block, own, spent in reversed(ctx.visits):
            weights, log_share, _ = _weights(queries[:, :, own], keys[:, :, block], unseen[:, own] - block.start, spent)
            of_values[:, :, block] = weights.mT @ of_mixed[:, :, own]
            effect = weights.mul_(of_mixed[:, :, own] @ values[:, :, block].mT)
            newer = effect.cumsum(-1)
            older[:, :, own] += newer[..., -1:]
            of_logits = effect - faint_to_zero(log_share).mul_((older[:, :, own] - newer).add_(effect))
            of_queries[:, :, own] += of_logits @ keys[:, :, block]
            of_keys[:, :, block] = of_logits.mT @ queries[:, :, own]
        return of_queries, of_keys, of_values, None, None


class StickBreaking(SequentialMixer, SoftmaxAttention):
    """Stick-breaking attention: the latest match takes the weight, with no position embedding."""

    name = "stick-breaking"
    source = "arXiv 2410.17980"
    settings_type = LayerSettings
    rotates = False

    def __init__(self, shape: Shape, settings: LayerSettings, layer: int) -> None:
        super().__init__(shape, settings, layer)
        channels = shape.heads * shape.head_size
        self.remainder = nn.Parameter(torch.zeros(channels))  # what the weight that no token took reads
        self.head_gain, self.head_bias = nn.Parameter(torch.ones(channels)), nn.Parameter(torch.zeros(channels))

    def forward(self, normed: Tensor, tokens: Tokens, memory: KVViews, ctx: ForwardContext) -> Tensor:
        queries = self.heads_of(self.query(normed), self.query_norm, tokens)
        mixed, left, entries = break_sticks(queries, tokens.layout, memory[0])
        ctx.add_cost("attention_macs", tokens.layout, 2 * len(self.remainder), times=entries)
        mixed = torch.addcmul(mixed, left.unsqueeze(-1), self.remainder.view(-1, self.head_size))
        normalised = F.layer_norm(mixed, (self.head_size,)).flatten(1)  # a GroupNorm with a group for each head
        return self.output(torch.addcmul(self.head_bias, normalised, self.head_gain).to(normed.dtype))
