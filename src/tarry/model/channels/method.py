"""Channel routing, our method for a budget on the weight bytes that a token reads.

Every token runs every block. But in each product y = W x, it reads the int8 weights of input channel i in full, at
4 bits, or not at all:

    read a half of channel i    if x_i² worth_i > price, or the token is an attention sink

x_i² worth_i estimates the KL divergence that leaving the half out would add, for each output that it has. One price
holds for the whole model. `tarry.retrofit` fits the worth. Where a norm follows the sublayer, a token with small inputs
matters as much as any other, so x_i² is relative to the token's mean square.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import cast

import numpy as np
import torch
from pydantic import NonNegativeInt
from torch import Tensor, nn

from tarry.errors import TarryError
from tarry.formats.int8.matrix import Int8Matrix
from tarry.formats.matrix import Matrix
from tarry.model.channels.halves import HALF_BITS, choose_halves
from tarry.model.channels.head import HeadPreview, PartlyPreviewedHead, PreviewedHead
from tarry.model.channels.linear import ChannelGroup, ChannelLinear, reading_halves
from tarry.model.core.attention import KVView, attend, write_kv
from tarry.model.core.block import Block
from tarry.model.core.context import ForwardContext
from tarry.model.core.head import Head
from tarry.model.core.layers import Linear
from tarry.model.core.part import MethodPart
from tarry.model.core.policy import RATE, SKIP_NOTHING, SPREAD, THRESHOLD, Policy, row_values
from tarry.model.core.shape import Shape
from tarry.model.core.tokens import Layout, Tokens
from tarry.model.core.trace import linear_macs
from tarry.model.depth.base import BudgetedDepth, decide_below_full_budget, run_blocks
from tarry.model.depth.thresholds import Array, Run
from tarry.settings import Settings

logger = logging.getLogger(__name__)

LOWEST_BUDGET = 0.3
# The layers of a block that are routed. Those of a group have the same input, and share its decisions.
GROUPS = {
    "query_key_value": ("mixer.query", "mixer.key", "mixer.value"),
    "attention_output": ("mixer.output",),
    "gate_up": ("ffn.gate", "ffn.up"),
    "ffn_output": ("ffn.output",),
}
HOLD_LIMIT = 2.0  # Holding a budget changes the log of the price by at most this.
COMPARED_CHANNELS = 16  # This many channels of their embeddings tell two tokens apart.

# A float32's bits from this one up are its bin in a histogram, which has eight bins for each power of 2.
BIN_SHIFT = 20
BINS = 255 << 23 - BIN_SHIFT
BIN_EDGES = (np.arange(1, BINS + 1, dtype=np.int32) << BIN_SHIFT).clip(max=0x7F7FFFFF).view(np.float32).astype(float)
HISTOGRAM_TOKENS = 1024  # Each token gives thousands of scores, so a sample is enough.


class ChannelsSettings(Settings):
    exact_logits: NonNegativeInt = 8192
    """Below budget 1, the head previews all logits at 4 bits and computes this many at 8. 0 means no preview."""
    relative_inputs: bool = False
    """Scores divide x² by the token's mean square. A retrofit sets it if a norm follows each sublayer."""


class Channels(BudgetedDepth):
    """Channel routing: a token reads each input channel's int8 weights in full, at 4 bits, or not at all."""

    name = "channels"
    source = "Tarry"
    settings_type = ChannelsSettings
    runs_each_block_once = True
    loses_in_batches = True
    routes_prompts = False  # A product with many tokens reads each weight once in any case.
    table_budgets = (1.0, 0.6, 0.5, 0.4, 0.3)
    calibration_runs = 1
    settings_apart_from_thresholds = frozenset({"exact_logits"})
    fallback_budget = 1.0

    @classmethod
    def conflict(cls, other: type[MethodPart], settings: Settings) -> str | None:
        if other.has_experts:
            return f"{cls.name} routes matrices that every token reads, and {other.name} has experts"
        return None

    def __init__(self, shape: Shape, settings: ChannelsSettings, blocks: Sequence[Block]) -> None:
        super().__init__(shape, settings, blocks)
        self.layers = nn.ModuleList(map(_groups_of, blocks))
        routed_macs = [linear_macs(*(x for group in self._groups(block) for x in group.linears)) for block in blocks]
        self.add_thresholds([(1 - LOWEST_BUDGET) * macs for macs in routed_macs], router_macs=0)
        self.thresholds.lowest = round(self.thresholds.lowest, 9)
        self.full_bits = round(8 * Int8Matrix.bytes_per_weight * self.full_macs)
        self.relative_inputs = settings.relative_inputs
        # It is always there, so that a saved model loads under any setting.
        self.head_preview = HeadPreview(shape, settings.exact_logits)
        # A smaller head would save little, and a preview cannot cap its logits.
        self._previews = 0 < 2 * settings.exact_logits <= shape.vocab_size and not shape.logit_cap

    def head(self, linear: nn.Module, policy: Policy) -> Head:
        if not self._previews or policy.unrouted_rows == "all":
            return Head(linear)
        if policy.unrouted_rows == "none":
            return PreviewedHead(linear, self.head_preview)
        return PartlyPreviewedHead(linear, self.head_preview, policy.routed_rows())

    def saves_work_in(self, weight_format: type[Matrix]) -> bool:
        return weight_format is Int8Matrix

    def groups(self) -> dict[str, ChannelGroup]:
        return {name: group for name, group in self.layers.named_modules() if isinstance(group, ChannelGroup)}

    def forward(self, tokens: Tokens, blocks: Sequence[Block], ctx: ForwardContext) -> Tokens:
        if ctx.training:
            return run_blocks(tokens, blocks, ctx)
        history = _write_embeddings(tokens, ctx)  # A later call may route this row.
        if ctx.policy.unrouted_rows == "all":
            return run_blocks(tokens, blocks, ctx)
        finds_sinks = partial(_is_sink, history=history, ctx=ctx)
        is_sink = decide_below_full_budget(finds_sinks, tokens.hidden, tokens.layout, ctx)
        tokens = tokens.with_state(skipped=tokens.layout.zeros(), is_sink=is_sink.float())
        for block in blocks:
            if block.layer == 0 or ctx.policy.holds:
                tokens = tokens.with_state(price=self._price(tokens, block.layer, ctx))
            run = torch.compiler.disable(self._run_block) if torch.compiler.is_compiling() else self._run_block
            tokens = ctx.at(block.layer).run(partial(run, block=block), tokens)
        return tokens

    def _groups(self, block: Block) -> list[ChannelGroup]:
        return cast(list[ChannelGroup], list(self.layers[block.layer].children()))

    def _price(self, tokens: Tokens, layer: int, ctx: ForwardContext) -> Tensor:
        """[tokens]. With `hold`, a token that has skipped too little in the layers so far pays more in the rest."""
        values = row_values(ctx.policy.values, layer, tokens.layout)
        price, expected, gain = values[:, THRESHOLD], values[:, RATE], values[:, SPREAD]
        if ctx.policy.holds:
            shortfall = (expected - tokens.state["skipped"]) * (expected >= 0)
            price = price * (gain * shortfall).clamp(-HOLD_LIMIT, HOLD_LIMIT).exp()
        return torch.minimum(price, (1 - tokens.state["is_sink"]) * 1e30 - 1)  # A negative price reads everything.

    def _run_block(self, tokens: Tokens, ctx: ForwardContext, block: Block) -> Tokens:
        groups = {linear: group for group in self._groups(block) for linear in group.linears}
        choices: dict[ChannelGroup, tuple[Tensor, Tensor, Tensor]] = {}
        skipped = tokens.state["skipped"]

        def choose(linear: ChannelLinear, x: Tensor) -> Tensor:
            nonlocal skipped
            group = groups[linear]
            if group not in choices or choices[group][0] is not x:  # A pathway may give each layer its own input.
                choices[group] = x, *self.decide(x, group, tokens, ctx)
            _, reads, halves = choices[group]
            ctx.add_cost("skipped_bits", tokens.layout, HALF_BITS * linear.out_features, times=halves)
            if ctx.policy.holds:
                skipped = skipped + halves * self._share_of_budget(linear.out_features)
            return reads

        with reading_halves(choose):
            return block(tokens, ctx).with_state(skipped=skipped)

    def decide(self, x: Tensor, group: ChannelGroup, tokens: Tokens, ctx: ForwardContext) -> tuple[Tensor, Tensor]:
        """The halves that each token reads of a group whose input is x, and how many it skips."""
        price = tokens.state["price"] * _mean_square(x) if self.relative_inputs else tokens.state["price"]
        return choose_halves(x, group.worth, price)

    def _share_of_budget(self, halves: int) -> float:
        return halves / (2 * Int8Matrix.bytes_per_weight) / self.full_macs

    def calibrate(self, run: Run) -> None:
        if unfitted := [group for group in self.groups().values() if not group.worth.any()]:
            logger.warning("channels has no fitted worth, so low budgets will be poor; fit it with `tarry retrofit`")
        for group in unfitted:
            group.set_worth()
        self.set_prices(self.histograms(partial(run, SKIP_NOTHING)))

    def scores(self, x: Tensor, group: ChannelGroup) -> Tensor:
        """x [tokens, inputs] -> [tokens, 2, inputs]: the price below which each half is read."""
        scores = x.float().square()[:, None] * group.worth
        return scores / _mean_square(x)[:, None, None] if self.relative_inputs else scores

    def histograms(self, run: Callable[[], object]) -> Array:
        """[groups, BINS]: a token's halves by their score, counted once for each output, while `run` skips none."""
        groups = list(self.groups().values())
        counts, tokens = np.zeros((len(groups), BINS)), np.zeros((len(groups), 1))

        def count(index: int, module: nn.Module, inputs: tuple[Tensor]) -> None:
            # The stride is odd, so that rows of even length are not all sampled at the same positions.
            x = inputs[0][:: -(-len(inputs[0]) // HISTOGRAM_TOKENS) | 1]
            scores = self.scores(x, groups[index])
            if not scores.isfinite().all():
                raise TarryError(f"the inputs of layer {groups[index].layer} are not finite")
            bins = scores.view(torch.int32).flatten() >> BIN_SHIFT
            counts[index] += groups[index].outputs * torch.bincount(bins, minlength=BINS).cpu().numpy()
            tokens[index] += len(x)

        with ExitStack() as hooks:
            for index, group in enumerate(groups):
                hooks.enter_context(group.linears[0].register_forward_pre_hook(partial(count, index)))
            run()
        return counts / tokens

    def set_prices(self, histograms: Array) -> None:
        """Fills the table. A layer's row has the price, the budget skipped before it, and the gain of `hold`."""
        by_layer = np.zeros((len(self.layers), BINS))
        np.add.at(by_layer, [group.layer for group in self.groups().values()], histograms)
        skipped, log_edges = by_layer.cumsum(1) * self._share_of_budget(1), np.log(BIN_EDGES)
        log_prices = np.interp(1 - self.thresholds.budgets, skipped.sum(0), log_edges)
        log_prices[-1] = log_edges[0]

        def skipped_at(shift: float) -> Array:
            return np.stack([np.interp(log_prices + shift, log_edges, layer) for layer in skipped], 1)

        before = skipped_at(0).cumsum(1) - skipped_at(0)
        slope_of_rest = (skipped_at(0.5) - skipped_at(-0.5))[:, ::-1].cumsum(1)[:, ::-1]
        columns = np.broadcast_arrays(np.exp(log_prices)[:, None], before, 1 / slope_of_rest.clip(1e-4))
        self.thresholds.fill(np.stack(columns, -1))


def _mean_square(x: Tensor) -> Tensor:
    """[tokens]. It is never 0, so that a sink's price stays negative."""
    return x.detach().float().square().sum(-1) * (1 / x.shape[-1]) + 1e-20


def _compared(embeddings: Tensor) -> Tensor:
    return embeddings[:, :COMPARED_CHANNELS].float().unflatten(-1, (1, -1))


def _write_embeddings(tokens: Tokens, ctx: ForwardContext) -> KVView:
    """The embeddings are cached as values, not as a running sum, so that a prefix of the cache stays valid."""
    values = _compared(tokens.hidden)
    ctx.add_cost("kv_bytes", tokens.layout, 2 * values.shape[-1] * values.element_size())
    return write_kv(values, values, tokens.layout, ctx.cache, (ctx.site, "embeddings"))


def _is_sink(embeddings: Tensor, layout: Layout, history: KVView, ctx: ForwardContext) -> Tensor:
    """[tokens] of bool, for a row's first token and for repeats that follow it, whose hidden states equal the first's.

    A query of zeros gives the mean of the embeddings so far, and those tokens lie within 1% of it.
    """
    own = _compared(embeddings)
    mean, key_counts = attend(0 * own, layout, (history,), 0)
    ctx.add_cost("attention_macs", layout, 2 * own.shape[-1], times=key_counts)
    return (mean - own).flatten(1).square().sum(-1) <= 1e-4 * own.flatten(1).square().sum(-1)


def _groups_of(block: Block) -> nn.ModuleDict:
    linears = {name: module for name, module in block.named_modules() if isinstance(module, Linear)}
    found = {group: [linears[name] for name in names if name in linears] for group, names in GROUPS.items()}
    return nn.ModuleDict({name: ChannelGroup(block.layer, members) for name, members in found.items() if members})
