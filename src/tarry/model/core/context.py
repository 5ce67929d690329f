"""The context of one forward pass. Modules keep no state of their own between calls."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tarry.kernels.formulas import channel_hash, uniform_hash
from tarry.model.core import history
from tarry.model.core.cache import Cache, Site, SlotKey
from tarry.model.core.dispatch import primitive
from tarry.model.core.history import paced
from tarry.model.core.tokens import Layout, Tokens
from tarry.model.core.trace import AuxLoss, CostEntry, Kind, Measure, Pool, Signal, Trace


def stream_of(key: SlotKey) -> int:
    (layer, repeat, step), name = key
    return zlib.crc32(f"{layer} {repeat} {step} {name}".encode())


@primitive
def noise(position: Tensor, seed: int, stream: int) -> Tensor:
    """position [tokens] -> [tokens], uniform on [0, 1)."""
    return uniform_hash(position, seed, stream).float() / 2**24


@primitive
def channel_noise(position: Tensor, seed: int, stream: int, width: int) -> Tensor:
    """position [tokens] -> [tokens, width], uniform on [0, 1)."""
    channel = torch.arange(width, device=position.device)
    return channel_hash(uniform_hash(position, seed, stream)[:, None], channel).float() / 2**24


def normal_noise(position: Tensor, seed: int, stream: int, width: int) -> Tensor:
    """position [tokens] -> [tokens, width], standard normal, by the Box-Muller transform."""
    half = (width + 1) // 2
    uniform = channel_noise(position, seed, stream, 2 * half)
    radius, angle = (-2 * (1 - uniform[:, :half]).log()).sqrt(), 2 * math.pi * uniform[:, half:]
    return torch.cat([radius * angle.cos(), radius * angle.sin()], 1)[:, :width]


@dataclass(frozen=True, eq=False)
class Policy:
    """Admits a token when its score reaches its router's threshold."""

    values: Tensor  # [routers, ...], the threshold first: all that differs between two policies of one type

    def admits(self, router: int, score: Tensor, layout: Layout, ctx: ForwardContext) -> Tensor:
        """score [tokens] -> [tokens] of bool."""
        return score >= self.values[router, 0]


class Holding(Policy):
    """Holds each router at its calibrated rate, whatever the text. `values` is a notch of the dial's table."""

    def admits(self, router: int, score: Tensor, layout: Layout, ctx: ForwardContext) -> Tensor:
        return paced(score, self.values[router], layout, ctx.cache, (ctx.site, "surplus"))


class SkipNothing(Policy):
    """Budget 1. A method whose routers do nothing but skip can leave them out."""

    def admits(self, router: int, score: Tensor, layout: Layout, ctx: ForwardContext) -> Tensor:
        return layout.position >= 0


SKIP_NOTHING = SkipNothing(torch.zeros(0))


# Is shown values from inside the model, each [tokens, ...], and returns any that it replaces.
Hook = Callable[[Site, Layout, dict[str, Tensor]], dict[str, Tensor]]


class Readout(NamedTuple):
    """The decoder's last two steps."""

    norm: nn.Module
    head: nn.Linear


@dataclass(frozen=True, eq=False)
class ForwardContext:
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
    tap: Hook | None = None
    fitting: bool = False  # parts that were just added to a pretrained model fit themselves to these tokens

    def at(self, layer: int, step: str = "") -> ForwardContext:
        return replace(self, site=Site(layer, self.site.repeat, step))

    def in_pass(self, repeat: int) -> ForwardContext:
        return replace(self, site=self.site._replace(repeat=repeat))

    @property
    def readout(self) -> Readout:
        assert self.final is not None, "this call is not through a whole decoder"
        return self.final

    def run(self, step: Callable[[Tokens, ForwardContext], Tokens], tokens: Tokens) -> Tokens:
        """Run a step, as one unit of activation checkpointing."""
        if not self.recompute:
            return step(tokens, self)

        def isolated(hidden: Tensor) -> tuple[Tokens, Trace]:
            trace = Trace(self.trace.shape)  # its own, or the recomputation would enter everything twice
            return step(tokens.with_hidden(hidden), replace(self, trace=trace, recompute=False)), trace

        result, trace = checkpoint(isolated, tokens.hidden, use_reentrant=False)
        self.trace.extend(trace)
        return result

    def add_cost(self, kind: Kind, layout: Layout, amount: int, times: Tensor | None = None) -> None:
        """Charge `amount` to each of these tokens."""
        if kind != "kv_bytes" or self.keeps_keys:
            self.trace.costs.append(CostEntry(self.site, kind, layout.origin, amount, times))

    def record(self, layout: Layout, **signals: Tensor) -> None:
        """Keep per-token values [tokens, ...] for logs and inspection."""
        for name, values in signals.items():
            self.trace.signals.append(Signal(self.site, name, layout.origin, values.detach()))

    def apply_hook(self, layout: Layout, **values: Tensor) -> dict[str, Tensor]:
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

    def add_aux_loss(
        self, name: str, weight: float, layout: Layout, values: Tensor, among: Tensor | None = None
    ) -> None:
        """Add an auxiliary loss from per-token values [tokens], optionally of those where `among` is 1."""
        self.trace.aux_losses.append(AuxLoss(name, weight, layout.row_means(values.float(), among), layout.counts > 0))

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

    def __init__(self, layout: Layout, ctx: ForwardContext) -> None:
        self.layout, self.ctx, self._uses = layout, ctx, 0

    @property
    def position(self) -> Tensor:
        """[tokens]: how many real tokens came before."""
        return self.layout.position

    def previous(self, values: Tensor) -> Tensor:
        """For values [tokens, ...], those of the token before; zeros for a row's first token."""
        return history.previous(values, self.layout, self.ctx.cache, self._next_key())

    def moving_mean(self, values: Tensor, window: int) -> Tensor:
        """The mean of values [tokens, ...] over the last `window` tokens, the current one included."""
        return history.moving_mean(values, window, self.layout, self.ctx.cache, self._next_key())

    def noise(self) -> Tensor:
        """[tokens], uniform on [0, 1): a function of the call's seed, the layer and the position."""
        return noise(self.ctx.noise_counter(self.layout), self.ctx.seed, stream_of(self._next_key()))

    def _next_key(self) -> SlotKey:
        self._uses += 1
        return self.ctx.site, f"past {self._uses}"
