"""Reading any model's trace as grids over its tokens."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from tarry.model.core.cache import Site
from tarry.model.core.trace import Signal, Trace

Grids = dict[str, dict[Site, Tensor]]  # by name and site: [tokens, columns], with NaN where a token was absent


def grids(signals: Iterable[Signal], trace: Trace) -> Grids:
    """Where a site saw a token more than once, as experts do, the mean."""
    sums: Grids = {}
    for site, name, origin, values in signals:
        if len(origin):
            own = torch.cat([values.reshape(len(origin), -1).float(), values.new_ones(len(origin), 1).float()], 1).cpu()
            empty = own.new_zeros(math.prod(trace.shape), own.shape[1])
            sums.setdefault(name, {}).setdefault(site, empty).index_add_(0, origin.cpu(), own)
    last = slice(trace.positions_per_token - 1, None, trace.positions_per_token)
    return {name: {at: x[last, :-1] / x[last, -1:] for at, x in sorted(own.items())} for name, own in sums.items()}


def multiply_adds(trace: Trace) -> dict[Site, Tensor]:
    """For each layer and pass, [tokens]: all that a budget is charged."""
    spent: dict[Site, Tensor] = {}
    for site, kind, origin, amount, times in trace.costs:
        if kind in ("block_macs", "routing_macs"):
            own = spent.setdefault(
                site._replace(step=""), torch.zeros(math.prod(trace.shape) // trace.positions_per_token).double()
            )
            counts = torch.ones(len(origin)) if times is None else times.cpu()
            own.index_add_(0, origin.cpu() // trace.positions_per_token, amount * counts.double())
    return spent


def site_name(site: Site, is_looped: bool) -> str:
    return f"layer {site.layer} {site.step.replace('_', '-')}".strip() + f", pass {site.repeat + 1}" * is_looped
