"""Rearranges a forward pass's trace into tensors with one row per input token.

A `Site` says where a value was recorded: the layer, the pass through it, and the step within the block.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from tarry.model.core.cache import Site
from tarry.model.core.cost import Call
from tarry.model.core.trace import Signal, Trace

# Keyed by the signal's name and then by site. A tensor is [tokens, columns], with NaN where a token skipped the site.
TokenSignals = dict[str, dict[Site, Tensor]]


def signals_per_token(signals: Iterable[Signal], trace: Trace) -> TokenSignals:
    """Where a site saw a token more than once, as a mixture of experts does, the values are averaged."""
    sums: TokenSignals = {}  # the last column counts the values that were added
    for site, name, positions, values in signals:
        if len(positions):
            columns = values.reshape(len(positions), -1).float().cpu()
            with_count = torch.cat([columns, columns.new_ones(len(positions), 1)], 1)
            zeros = with_count.new_zeros(math.prod(trace.shape), with_count.shape[1])
            sums.setdefault(name, {}).setdefault(site, zeros).index_add_(0, positions.cpu(), with_count)
    # With pause tokens, an input token takes several positions, and the last of them makes its prediction.
    last = slice(trace.positions_per_token - 1, None, trace.positions_per_token)
    return {
        name: {site: total[last, :-1] / total[last, -1:] for site, total in sorted(by_site.items())}
        for name, by_site in sums.items()
    }


def macs_per_token(call: Call) -> dict[Site, Tensor]:
    """Returns what counts towards the budget, in multiply-adds, as [tokens] for each layer and pass."""
    trace, rates = call.trace, call.rates
    macs_per_unit = {"block_macs": 1, "routing_macs": 1, "skipped_bits": -rates.full_macs / (rates.full_bits or 1)}
    tokens = math.prod(trace.shape) // trace.positions_per_token
    macs: dict[Site, Tensor] = {}
    for site, kind, positions, amount, times in trace.costs:
        if kind in macs_per_unit:
            layer_macs = macs.setdefault(site._replace(step=""), torch.zeros(tokens).double())
            counts = torch.ones(len(positions)) if times is None else times.cpu()
            layer_macs.index_add_(
                0, positions.cpu() // trace.positions_per_token, amount * macs_per_unit[kind] * counts.double()
            )
    return macs
