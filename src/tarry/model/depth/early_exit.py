"""Early exit: a token leaves at the first exit whose prediction looks good enough.

Above its exit, a token's keys and values are made from its exit state, by each layer's own norm and maps.
"""

from collections.abc import Sequence
from functools import partial
from typing import Literal, cast

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from tarry.errors import TarryError
from tarry.model.core.block import Block, ParameterGroup, Part
from tarry.model.core.context import ForwardContext, Readout, SkipNothing
from tarry.model.core.layers import Linear
from tarry.model.core.losses import for_each_token, token_kl_divergences
from tarry.model.core.shape import Shape
from tarry.model.core.tokens import Layout, Tokens, gather, scatter, select
from tarry.model.core.trace import AuxLoss, linear_macs
from tarry.model.depth.routing import HaltingDepth
from tarry.model.depth.thresholds import ThresholdTable
from tarry.settings import Settings

SINK_DOUBT = 30.0  # added for a row's first token, which all later ones lean on, so that it is the last to leave
DIVERGENCE_FLOOR = 1e-2  # differences among smaller ones are not worth predicting


class ExitSettings(Settings):
    exits: tuple[PositiveInt, ...] = ()
    """After how many layers a token may leave; by default three places, spread over the upper half."""
    decide_by: Literal["probe", "confidence"] = "probe"
    """What holds a token back: a probe's estimate of the exit's error, or a low top probability, which costs a head."""
    exit_loss: PositiveFloat = 0.3
    """Weight of the exits' mean KL divergence from the last layer's prediction."""
    exit_learning_rate: PositiveFloat = 1e-3
    """Peak AdamW rate of the exits' heads and probes."""

    def places(self, shape: Shape) -> list[int]:
        default = {max(1, shape.layers * sixths // 6) for sixths in (3, 4, 5)}
        return sorted(set(self.exits) or default)


class Exit(Part):
    """A head on an intermediate layer. It translates the state for the model's own final norm and head."""

    def __init__(self, shape: Shape, settings: ExitSettings, layer: int) -> None:
        super().__init__()
        self.settings, self.layer = settings, layer  # the first that a leaving token is spared
        self.norm = nn.RMSNorm(shape.width, shape.norm_eps, elementwise_affine=False)
        self.translation = Linear(shape.width, shape.width, bias=True, std=0)
        self.probe = Linear(shape.width, 1, bias=True) if settings.decide_by == "probe" else None
        self.head_macs = linear_macs(self.translation)
        self.deciding_macs = shape.width if self.probe else self.head_macs + shape.width * shape.vocab_size

    def forward(self, ctx: ForwardContext, tokens: Tokens) -> Tokens:
        ctx.at(self.layer).add_cost("routing_macs", tokens.layout, self.head_macs)
        return tokens.with_hidden(self.translate(tokens.hidden))

    def translate(self, hidden: Tensor) -> Tensor:
        normed = self.norm(hidden)
        return normed + self.translation(normed)

    def doubt(self, hidden: Tensor, readout: Readout) -> Tensor:
        """[tokens, width] -> [tokens]: the predicted log divergence, or the surprisal of the likeliest token."""
        if self.probe is not None:
            return self.probe(self.norm(hidden.detach())).float().squeeze(-1)
        final = readout.norm(self.translate(hidden))
        return for_each_token(readout.head, final, lambda logits, _: -logits.log_softmax(-1).amax(-1))

    def teach(self, hidden: Tensor, last: Tensor, layout: Layout, ctx: ForwardContext) -> None:
        """The head learns the last layer's prediction, and the probe how far it falls short."""
        readout, share = ctx.readout, layout.weights_by_row()
        loss, divergences = token_kl_divergences(readout.head, readout.norm(self.translate(hidden)), last, share)
        ctx.trace.aux_losses.append(
            AuxLoss("exit", self.settings.exit_loss, loss.expand(layout.rows), layout.counts > 0)
        )
        ctx.record(layout, exit_divergence=divergences)
        if self.probe is not None:
            error = self.doubt(hidden, readout) - (divergences + DIVERGENCE_FLOOR).log()
            ctx.add_aux_loss("exit_probe", 0.01, layout, F.huber_loss(error, torch.zeros_like(error), reduction="none"))

    def parameter_groups(self) -> list[ParameterGroup]:
        return [ParameterGroup("exit", list(self.parameters()), self.settings.exit_learning_rate)]


class EarlyExit(HaltingDepth):
    """Early exit: heads on intermediate layers, and a token leaves at the first that is sure enough."""

    name = "early-exit"
    source = "after Tan and Sim, ICASSP 2016"
    settings_type = ExitSettings
    fallback_budget = 1.0

    @classmethod
    def check(cls, shape: Shape, settings: Settings) -> None:
        if (last := cast(ExitSettings, settings).places(shape)[-1]) >= shape.layers:
            raise TarryError(
                f"an exit after {last} of {shape.layers} layers spares none; set lower exits, or more layers"
            )

    def __init__(self, shape: Shape, settings: ExitSettings, blocks: Sequence[Block]) -> None:
        super().__init__(shape, settings, blocks)
        places = settings.places(shape)
        exits = [Exit(shape, settings, layer) for layer in places]
        self.exits = nn.ModuleDict({str(own.layer): own for own in exits})
        self.stretches = [slice(*ends) for ends in zip(places, [*places[1:], shape.layers], strict=True)]
        savings = [sum(block.macs - block.kv_macs for block in blocks[own]) for own in self.stretches]
        # Passing an exit costs the next one's decision; passing the last spares the head that all others use.
        extras = [own.deciding_macs for own in exits[1:]] + [-exits[0].head_macs]
        self.dial = ThresholdTable(
            savings=[(saving + extra) / self.full_macs for saving, extra in zip(savings, extras, strict=True)],
            ceiling=1 + sum(own.deciding_macs for own in exits) / self.full_macs,
        )

    def exit_list(self) -> list[Exit]:
        return cast(list[Exit], list(self.exits.values()))

    def forward(self, tokens: Tokens, blocks: Sequence[Block], ctx: ForwardContext) -> Tokens:
        tokens = super().forward(tokens, blocks[: self.stretches[0].start], ctx)
        if ctx.teacher or isinstance(ctx.policy, SkipNothing):
            return self._to_the_top(tokens, blocks, ctx)
        layout, running = tokens.layout, tokens.layout.position.float() * 0 + 1
        active, leavers = select(running > 0, layout), []
        for number, (own, stretch) in enumerate(zip(self.exit_list(), self.stretches, strict=True)):
            if active.size:
                here, before = ctx.at(own.layer), running
                here.add_cost("routing_macs", active, own.deciding_macs)
                doubt = own.doubt(gather(tokens.hidden, active), ctx.readout)
                goes_on = ctx.policy.admits(number, doubt + SINK_DOUBT * (active.position < 1).float(), active, here)
                here.record(active, score=doubt, selected=goes_on)
                running = scatter(running, active, goes_on.float())
                active = select(running > 0, layout)
                leavers.append((own, select(running < before, layout)))
            for block in blocks[stretch]:
                tokens, memory = block.write_kv(tokens, ctx)
                tokens = tokens.run_on(active, partial(block, ctx=ctx, memory=memory))
        for own, left in leavers:
            tokens = tokens.run_on(left, partial(own, ctx))
        return tokens

    def _to_the_top(self, tokens: Tokens, blocks: Sequence[Block], ctx: ForwardContext) -> Tokens:
        """Nobody leaves: at budget 1, and in training, where the exits learn from the last layer."""
        at_exits = []
        for stretch in self.stretches:
            at_exits.append(tokens.hidden)
            tokens = super().forward(tokens, blocks[stretch], ctx)
        if ctx.teacher:
            last = ctx.readout.norm(tokens.hidden).detach()
            for own, hidden in zip(self.exit_list(), at_exits, strict=True):
                own.teach(hidden, last, tokens.layout, ctx.at(own.layer))
        return tokens
