"""Losses on the output head, a few tokens at a time: the logits of a long batch would dwarf the model."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tarry.model.core.layers import dense_weight

LOGITS_AT_ONCE = 1 << 23

ChunkLoss = Callable[[Tensor, slice], Tensor]  # float32 logits [chunk, vocabulary] and their tokens -> summed loss


def chunks(tokens: int, vocab_size: int) -> Iterator[slice]:
    size = max(1, LOGITS_AT_ONCE // vocab_size)
    return (slice(start, start + size) for start in range(0, tokens, size))


def mean_head_loss(head: nn.Linear, hidden: Tensor, loss: ChunkLoss) -> Tensor:
    """The mean over hidden [tokens, width] of a loss on its logits."""
    return _HeadLoss.apply(hidden, dense_weight(head, hidden.dtype), loss) / len(hidden)


def cross_entropy(head: nn.Linear, hidden: Tensor, targets: Tensor) -> Tensor:
    return mean_head_loss(head, hidden, lambda logits, at: F.cross_entropy(logits, targets[at], reduction="sum"))


def for_each_token(head: nn.Linear, hidden: Tensor, measure: ChunkLoss) -> Tensor:
    """[tokens], without gradients, from a function of each chunk's logits."""
    # Filled in place: small results kept among the large logits would stop the allocator from reusing their room.
    values = hidden.new_empty(len(hidden), dtype=torch.float32)
    with torch.no_grad():
        for at in chunks(len(hidden), head.out_features):
            values[at] = measure(head(hidden[at]).float(), at)
    return values


def kl_divergences(logits: Tensor, wanted: Tensor) -> Tensor:
    """[tokens]: KL(wanted || logits), from two sets of logits [tokens, vocabulary]."""
    own, wanted = logits.float().log_softmax(-1), wanted.float().log_softmax(-1)
    return F.kl_div(own, wanted, reduction="none", log_target=True).sum(-1)


def token_kl_divergences(head: nn.Linear, hidden: Tensor, target: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """KL(target || hidden) of two sets of final states: its sum under weights [tokens], and each token's, detached."""
    each = hidden.new_empty(len(hidden), dtype=torch.float32)

    def weighted(logits: Tensor, at: slice) -> Tensor:
        with torch.no_grad():
            wanted = head(target[at])
        own = kl_divergences(logits, wanted)
        each[at] = own.detach()
        return (own * weights[at]).sum()

    return mean_head_loss(head, hidden, weighted) * len(hidden), each


class _HeadLoss(torch.autograd.Function):
    """Takes each chunk's gradient at once, so that its logits are neither kept nor computed again."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, loss: ChunkLoss) -> Tensor:
        total, hidden_gradient = hidden.new_zeros((), dtype=torch.float32), torch.empty_like(hidden)
        weight_gradient = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        for at in chunks(len(hidden), len(weight)):
            logits = F.linear(hidden[at], weight).float().requires_grad_()
            with torch.enable_grad():
                value = loss(logits, at)
            gradient = torch.autograd.grad(value, logits)[0].to(weight.dtype)
            total += value.detach()
            hidden_gradient[at] = gradient @ weight
            if weight_gradient is not None:
                weight_gradient += gradient.T @ hidden[at]
        ctx.save_for_backward(hidden_gradient, weight_gradient)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if gradient is None else gradient * scale for gradient in ctx.saved_tensors), None
