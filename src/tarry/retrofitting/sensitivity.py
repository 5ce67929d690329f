"""How much an error in each step's update would change the model's predictions, token by token.

To second order, an error e costs a KL divergence of (g · e)² / 2 on average, where g is the gradient of the
log-likelihood of tokens drawn from the model itself. One backward pass gives g at every step at once.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from tarry.model.core.block import Block
from tarry.model.core.context import ForwardContext
from tarry.model.core.losses import mean_head_loss
from tarry.model.core.tokens import Tokens
from tarry.model.decoder import Decoder
from tarry.progress import Advance
from tarry.retrofitting.stepping import embedded, plain_context, through

TOKENS_AT_ONCE = 512  # the backward pass keeps their activations
WITNESSES = 1024


class BlockStep(Protocol):
    """A step of a block, or all of it. The sites that are measured must cover their blocks, in order."""

    @property
    def layer(self) -> int: ...

    def run_full(self, tokens: Tokens, ctx: ForwardContext, block: Block) -> Tokens: ...


class Sensitivity(NamedTuple):
    """A gradient's length is kept for each token, but its direction only on average: a token's own is mostly noise."""

    strength: Tensor  # [tokens]: |g|²
    directions: Tensor  # [width, width]: the mean of g gᵀ / |g|²
    witnesses: Tensor  # [few, width]: g / |g| of evenly spaced tokens

    def harm(self, errors: Tensor, among: Tensor) -> Tensor:
        """The expected KL divergence of errors [chosen, width], made at the tokens where `among` [tokens] is true."""
        aligned = ((errors @ self.directions) * errors).sum(-1).clamp(min=1e-30)
        # Near the head, a token's error lines up with its own gradient several times more than with an average one.
        witnessed = _is_witness(torch.arange(len(among), device=among.device), len(among))
        own = (errors[witnessed[among]] * self.witnesses[among[witnessed]]).sum(-1).square()
        return aligned * (own / aligned[witnessed[among]]).mean().nan_to_num(1.0) * self.strength[among] / 2


def _is_witness(index: Tensor, tokens: int) -> Tensor:
    return index * WITNESSES % tokens < WITNESSES


def measure_sensitivities(
    model: Decoder, sites: Sequence[BlockStep], rows: Tensor, seed: int, advance: Advance
) -> dict[str, Tensor]:
    """The fields of Sensitivity on rows [batch, time], each with a first dimension for the sites."""
    random = torch.Generator(model.device).manual_seed(seed)
    width, blocks, strengths, witnesses, seen = model.config.shape.width, model.block_list(), [], [], 0
    directions = torch.zeros(len(sites), width, width, device=model.device)

    def own_sample_loss(logits: Tensor, at: slice) -> Tensor:
        cumulative = logits.detach().softmax(-1).cumsum(-1)
        drawn = torch.rand(len(logits), 1, generator=random, device=logits.device) * cumulative[:, -1:]
        return F.cross_entropy(logits, torch.searchsorted(cumulative, drawn).squeeze(1), reduction="sum")

    for tokens in embedded(model, rows, TOKENS_AT_ONCE):
        results, done = [], 0
        with torch.enable_grad():
            for site in sites:
                tokens = through(blocks[done : site.layer], tokens)
                ctx = replace(plain_context(tokens), recompute=tokens.layout.size > TOKENS_AT_ONCE)  # one long row
                tokens, done = ctx.run(partial(site.run_full, block=blocks[site.layer]), tokens), site.layer + 1
                results.append(tokens.hidden.requires_grad_())
            hidden = model.norm(through(blocks[done:], tokens).hidden)
            gradients = torch.autograd.grad(mean_head_loss(model.head, hidden, own_sample_loss) * len(hidden), results)
        stacked = torch.stack(gradients).float()
        unit = F.normalize(stacked, dim=-1, eps=1e-20)
        strengths.append(stacked.square().sum(-1))
        directions.baddbmm_(unit.mT, unit)
        witnesses.append(unit[:, _is_witness(seen + torch.arange(len(hidden), device=unit.device), rows.numel())])
        advance(seen := seen + len(hidden), "")
    return {
        "strength": torch.cat(strengths, dim=1),
        "directions": directions.div_(seen),
        "witnesses": torch.cat(witnesses, dim=1),
    }
