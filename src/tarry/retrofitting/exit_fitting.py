"""Fitting the heads and probes of early exit to a frozen model, by regression."""

from typing import cast

import torch
from torch import Tensor

from tarry.checkpoint.model import Model
from tarry.model.core.losses import for_each_token, kl_divergences
from tarry.model.depth.early_exit import DIVERGENCE_FLOOR, EarlyExit, Exit
from tarry.retrofitting.regression import Ridge
from tarry.retrofitting.stepping import TOKENS_AT_ONCE, embedded, through


@torch.no_grad()
def fit_exits(model: Model, rows: Tensor) -> dict[str, Tensor]:
    """On rows [batch, time]. Returns the depth method's state."""
    exits, blocks = cast(EarlyExit, model.depth).exit_list(), model.block_list()
    batches, states, done = embedded(model, rows, TOKENS_AT_ONCE), [], 0
    for layer in [*(own.layer for own in exits), len(blocks)]:
        batches, done = [through(blocks[done:layer], tokens) for tokens in batches], layer
        states.append(torch.cat([tokens.hidden[tokens.layout.position > 0] for tokens in batches]))  # no sinks
    for own, hidden in zip(exits, states, strict=False):
        _fit_exit(own, model, hidden, states[-1])
    return model.depth.state_dict()


def _fit_exit(own: Exit, model: Model, hidden: Tensor, last: Tensor) -> None:
    normed = own.norm(hidden).float()
    regression = Ridge(normed)
    weight, bias = regression.solve(own.norm(last).float() - normed)
    own.translation.load_state_dict({"weight": weight, "bias": bias})
    if own.probe is not None:
        predicted, wanted, head = model.norm(own.translate(hidden)), model.norm(last), model.head
        errors = for_each_token(head, predicted, lambda logits, at: kl_divergences(logits, head(wanted[at])))
        weight, bias = regression.solve((errors + DIVERGENCE_FLOOR).log()[:, None])
        own.probe.load_state_dict({"weight": weight, "bias": bias})
