"""Gated DeltaNet: each head keeps one matrix, which fades, and which each token corrects at its key.

S <- exp(g) S;    e = b (v - Sᵀ k);    S <- S + k eᵀ;    o = Sᵀ q
"""

import math
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from tarry.model.core.block import FullPrecision, ParameterGroup
from tarry.model.core.cache import Cache, SlotKey
from tarry.model.core.context import ForwardContext
from tarry.model.core.dispatch import primitive
from tarry.model.core.history import HistorySlot
from tarry.model.core.layers import Linear
from tarry.model.core.shape import Shape
from tarry.model.core.tokens import Layout, Tokens
from tarry.model.core.trace import linear_macs
from tarry.model.mixers.sequential import (
    LayerSettings,
    SequentialMixer,
    ShortConvolution,
    among,
    faint_to_zero,
    from_blocks,
    in_full_precision,
    to_blocks,
    unit_heads,
)

BLOCK = 32


class DeltaSettings(LayerSettings):
    convolution: int = Field(default=4, ge=1)
    """Taps of the causal convolutions on queries, keys and values; 1 is none."""
    negative_eigenvalues: bool = False
    """Let b reach 2, so that a token can reflect the state. Parity and permutations need this."""
    readout_bias: bool = False
    """Biases on the output gate and the output map, as in a distilled model."""


@dataclass(frozen=True, eq=False)
class DeltaMemory:
    layout: Layout  # of the new tokens
    states: Tensor  # [rows, heads, blocks, head_size, head_size]: on entering each block; in a step, after it
    keys: Tensor | None = None  # [rows, heads, blocks, size, ...]; None in a step
    corrections: Tensor | None = None  # E
    faded: Tensor | None = None  # exp(c): how much of the entering state is left at each token
    decays: Tensor | None = None  # G


@primitive
@in_full_precision
def write_state(
    keys: Tensor,
    values: Tensor,
    strengths: Tensor,
    log_decays: Tensor,
    layout: Layout,
    cache: Cache | None,
    key: SlotKey,
) -> DeltaMemory:
    """k and v are [tokens, kv_heads, head_size]; b and g are [tokens, heads]."""
    heads, width = strengths.shape[1], keys.shape[2]
    make = partial(HistorySlot, length=1, like=keys.new_empty(0, heads * width * width))
    slot, size = make(layout.rows) if cache is None else cache.slot(key, make), min(BLOCK, layout.longest)
    k, v = (to_blocks(x.repeat_interleave(heads // x.shape[1], 1), layout, size) for x in (keys, values))
    b, g = (to_blocks(x.unsqueeze(-1), layout, size) for x in (strengths, log_decays))  # padding has 0 of both
    state = slot.recent.view(layout.rows, heads, width, width)
    if layout.longest == 1:
        state = g.exp() * state.unsqueeze(2)
        state = state + k.mT * (b * (v - k @ state))
        memory = DeltaMemory(layout, state)
    else:
        memory, state = _write_blocks(k, v, b, g.cumsum(3), state, layout)
    slot.recent = state.detach().reshape(slot.recent.shape).contiguous()
    return memory


def _write_blocks(
    k: Tensor, v: Tensor, b: Tensor, c: Tensor, state: Tensor, layout: Layout
) -> tuple[DeltaMemory, Tensor]:
    later = torch.ones(k.shape[3], k.shape[3], dtype=torch.bool, device=k.device).triu(1)
    decays, faded = faint_to_zero((c - c.mT).masked_fill(later, -torch.inf)), faint_to_zero(c)
    # E is linear in the entering state, so one solve serves all blocks: E = from_values - from_state S.
    overlaps, known = (b * k) @ k.mT * decays, b * torch.cat([v, faded * k], -1)
    from_values, from_state = torch.linalg.solve_triangular(overlaps, known, upper=False, unitriangular=True).chunk(
        2, -1
    )
    parts = from_values, from_state, (faint_to_zero(c[..., -1:, :] - c) * k).mT, faded[..., -1:, :]
    states, corrections = [], []
    for own_values, own_state, keys_at_end, left in zip(*(x.unbind(2) for x in parts), strict=True):
        states.append(state)
        corrections.append(own_values - own_state @ state)
        state = left * state + keys_at_end @ corrections[-1]
    return DeltaMemory(layout, torch.stack(states, 2), k, torch.stack(corrections, 2), faded, decays), state


@primitive
@in_full_precision
def read_state(queries: Tensor, layout: Layout, memory: DeltaMemory) -> Tensor:
    """Queries [tokens, heads, head_size] read the state as it stood just after their own token."""

    def read(queries: Tensor) -> Tensor:
        q = to_blocks(queries, memory.layout, min(BLOCK, memory.layout.longest))
        mixed = q @ memory.states
        if memory.keys is not None:
            mixed = memory.faded * mixed + (q @ memory.keys.mT * memory.decays) @ memory.corrections  # type: ignore[operator]
        return from_blocks(mixed, memory.layout)

    return among(memory.layout, layout, read, queries)


class Decay(FullPrecision):
    def __init__(self, heads: int) -> None:
        super().__init__()
        step = torch.empty(heads).uniform_(math.log(0.001), math.log(0.1)).exp()  # dt
        self.log_rate = nn.Parameter(torch.empty(heads).uniform_(1e-3, 16).log())  # A_log
        self.step_bias = nn.Parameter(step.expm1().log())

    def forward(self, logits: Tensor) -> Tensor:
        """g [tokens, heads]."""
        return -self.log_rate.exp() * F.softplus(logits.float() + self.step_bias)


class GatedDeltaNet(SequentialMixer):
    """Gated DeltaNet: a state of constant size in place of keys and values, corrected by the delta rule."""

    name = "deltanet"
    source = "arXiv 2412.06464"
    settings_type = DeltaSettings
    learning_rate: float | None = None  # of AdamW, while it is being distilled; it is not saved

    def __init__(self, shape: Shape, settings: DeltaSettings, layer: int) -> None:
        super().__init__(shape, settings, layer)
        self.settings, self.head_size = settings, shape.head_size
        asking, shared = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        self.query = Linear(shape.width, asking, shape.qkv_bias)
        self.key = Linear(shape.width, shared, shape.qkv_bias)
        self.value = Linear(shape.width, shared, shape.qkv_bias)
        self.output = Linear(asking, shape.width, shape.output_bias or settings.readout_bias)
        self.gate = Linear(shape.width, asking, settings.readout_bias)
        self.strength, self.step = Linear(shape.width, shape.heads), Linear(shape.width, shape.heads)
        self.decay, self.head_norm = Decay(shape.heads), nn.RMSNorm(shape.head_size, 1e-5)
        channels = {"q": asking, "k": shared, "v": shared} if settings.convolution > 1 else {}
        self.convolutions = nn.ModuleDict(
            {name: ShortConvolution(name, count, settings.convolution) for name, count in channels.items()}
        )
        self.kv_macs = linear_macs(self.key, self.value, self.strength, self.step)
        self.mix_macs = linear_macs(self.query, self.gate, self.output)
        self.state_size = asking * shape.head_size

    def values(self, normed: Tensor) -> Tensor:
        return self.value(normed).unflatten(-1, (-1, self.head_size))

    def write_kv(self, normed: Tensor, values: Tensor, tokens: Tokens, ctx: ForwardContext) -> DeltaMemory:
        layout = tokens.layout
        keys = unit_heads(self._features("k", self.key(normed), layout, ctx), self.head_size)
        values = self._features("v", values.flatten(1), layout, ctx).unflatten(-1, (-1, self.head_size))
        strengths = self.strength(normed).float().sigmoid() * (1 + self.settings.negative_eigenvalues)
        ctx.add_cost("attention_macs", layout, 2 * self.state_size)
        return write_state(
            keys, values, strengths, self.decay(self.step(normed)), layout, ctx.cache, (ctx.site, "state")
        )

    def forward(self, normed: Tensor, tokens: Tokens, memory: DeltaMemory, ctx: ForwardContext) -> Tensor:
        return self.output(self.readout(normed, tokens, memory, ctx))

    def readout(self, normed: Tensor, tokens: Tokens, memory: DeltaMemory, ctx: ForwardContext) -> Tensor:
        """[tokens, heads * head_size]: all but the output map."""
        queries = unit_heads(self._features("q", self.query(normed), tokens.layout, ctx), self.head_size)
        mixed = read_state(queries * self.head_size**-0.5, tokens.layout, memory).to(self.head_norm.weight.dtype)
        ctx.add_cost("attention_macs", tokens.layout, self.state_size)
        return self.head_norm(mixed).flatten(1) * F.silu(self.gate(normed))

    def _features(self, name: str, x: Tensor, layout: Layout, ctx: ForwardContext) -> Tensor:
        return F.silu(self.convolutions[name](x, layout, ctx) if self.convolutions else x)

    def parameter_groups(self) -> list[ParameterGroup]:
        return (
            [] if self.learning_rate is None else [ParameterGroup("mixer", list(self.parameters()), self.learning_rate)]
        )
