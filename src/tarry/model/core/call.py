"""The context of one forward pass. Modules keep no state of their own between calls."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tarry.model.core import history
from tarry.model.core.cache import Cache, Site, SlotKey
from tarry.model.core.cost import Kind
from tarry.model.core.layout import Layout
from tarry.model.core.noise import noise, normal_noise, stream_of
from tarry.model.core.policy import Policy
from tarry.model.core.tokens import Tokens
from tarry.model.core.trace import Charge, Measure, Penalty, Pool, Signal, Trace

# Is shown values from inside the model, each [tokens, ...], and returns any that it replaces.
Tap = Callable[[Site, Layout, dict[str, Tensor]], dict[str, Tensor]]


class Readout(NamedTuple):
    """The decoder's last two steps."""

    norm: nn.Module
    head: nn.Linear


@dataclass(frozen=True, eq=False)
class Call:
    trace: Trace
    policy: Policy
    cache: Cache | None = None
    teacher: bool = False  # select as in training, which may look at the future
    seed: int = 0  # of all noise
    recompute: bool = False  # activation checkpointing
    keeps_keys: bool = True  # false in a pass whose keys and values no later token would read
    row_keys: Tensor | None = None  # [rows]: in training, makes each row's noise its own
    site: Site = field(default=Site(0))
    final: Readout | None = None
    tap: Tap | None = None
    fitting: bool = False  # parts that were just added to a pretrained model fit themselves to these tokens

    def at(self, layer: int, step: str = "") -> Call:
        return replace(self, site=Site(layer, self.site.repeat, step))

    def in_pass(self, repeat: int) -> Call:
        return replace(self, site=self.site._replace(repeat=repeat))

    @property
    def readout(self) -> Readout:
        assert self.final is not None, "this call is not through a whole decoder"
        return self.final

    def run(self, step: Callable[[Tokens, Call], Tokens], tokens: Tokens) -> Tokens:
        """Run a step, as one unit of activation checkpointing."""
        if not self.recompute:
            return step(tokens, self)

        def isolated(hidden: Tensor) -> tuple[Tokens, Trace]:
            trace = Trace(self.trace.shape)  # its own, or the recomputation would enter everything twice
            return step(tokens.with_hidden(hidden), replace(self, trace=trace, recompute=False)), trace

        result, trace = checkpoint(isolated, tokens.hidden, use_reentrant=False)
        self.trace.extend(trace)
        return result

    def charge(self, kind: Kind, layout: Layout, amount: int, times: Tensor | None = None) -> None:
        """Charge `amount` to each of these tokens."""
        if kind != "kv_bytes" or self.keeps_keys:
            self.trace.charges.append(Charge(self.site, kind, layout.origin, amount, times))

    def record(self, layout: Layout, **signals: Tensor) -> None:
        """Keep per-token values [tokens, ...] for logs and inspection."""
        for name, values in signals.items():
            self.trace.signals.append(Signal(self.site, name, layout.origin, values.detach()))

    def expose(self, layout: Layout, **values: Tensor) -> dict[str, Tensor]:
        """Offer values to an analysis, at no cost when there is none. Go on with those that come back."""
        return values if self.tap is None else values | self.tap(self.site, layout, values)

    def measure(self, part: nn.Module, layout: Layout, **readings: Tensor) -> None:
        """`part.observe` will get the means of these [tokens, n], over the whole of an optimiser step."""
        for name, values in readings.items():
            self.trace.measures.append(Measure(part, name, values.detach().sum(0, dtype=torch.float32), layout.size))

    def noise_counter(self, layout: Layout) -> Tensor:
        return layout.position if self.row_keys is None else layout.position + self.row_keys[layout.row]

    def normal(self, layout: Layout, width: int) -> Tensor:
        """[tokens, width] of standard normal noise: a function of the seed, the site and the position."""
        return normal_noise(self.noise_counter(layout), self.seed, stream_of((self.site, "normal")), width)

    def penalise(self, name: str, weight: float, layout: Layout, values: Tensor, among: Tensor | None = None) -> None:
        """Add an auxiliary loss from per-token values [tokens], optionally of those where `among` is 1."""
        self.trace.penalties.append(Penalty(name, weight, layout.row_means(values.float(), among), layout.counts > 0))

    def pool(
        self,
        name: str,
        weight: float,
        layout: Layout,
        values: Tensor,
        among: Tensor | None,
        loss: Callable[[Tensor], Tensor],
    ) -> None:
        """Add an auxiliary loss on each row's mean of values [tokens, n], weighted by `among`, over all passes."""
        among = torch.ones_like(values[:, 0]) if among is None else among
        sums = layout.to_rows(values * among[:, None]).sum(1), layout.to_rows(among).sum(1)
        self.trace.pools.append(Pool(name, weight, self.site.layer, *sums, loss))


class Past:
    """What a router may know of earlier tokens. Each use is cached apart, so make the same ones in every call."""

    def __init__(self, layout: Layout, call: Call) -> None:
        self.layout, self.call, self._uses = layout, call, 0

    @property
    def position(self) -> Tensor:
        """[tokens]: how many real tokens came before."""
        return self.layout.position

    def previous(self, values: Tensor) -> Tensor:
        """For values [tokens, ...], those of the token before; zeros for a row's first token."""
        return history.previous(values, self.layout, self.call.cache, self._next_key())

    def moving_mean(self, values: Tensor, window: int) -> Tensor:
        """The mean of values [tokens, ...] over the last `window` tokens, the current one included."""
        return history.moving_mean(values, window, self.layout, self.call.cache, self._next_key())

    def noise(self) -> Tensor:
        """[tokens], uniform on [0, 1): a function of the call's seed, the layer and the position."""
        return noise(self.call.noise_counter(self.layout), self.call.seed, stream_of(self._next_key()))

    def _next_key(self) -> SlotKey:
        self._uses += 1
        return self.call.site, f"past {self._uses}"
