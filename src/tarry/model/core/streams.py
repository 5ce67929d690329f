"""Mixing several states of one token."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tarry.model.core.primitive import primitive


@primitive
def weighted_sums(weights: Tensor, states: Sequence[Tensor]) -> Tensor:
    """weights [tokens, inputs, outputs] -> [tokens, outputs, width]. The inputs come in runs, [tokens, some, width]."""
    inputs = states[0] if len(states) == 1 else torch.cat(list(states), 1)
    with torch.autocast(inputs.device.type, enabled=False):  # the residual keeps its precision
        return weights.to(inputs.dtype).mT @ inputs
