"""Turning a model's softmax attention into Gated DeltaNet: weight transfer, and alignment layer by layer."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor, nn

from tarry.checkpoint.conversion import sharing
from tarry.checkpoint.model import Model
from tarry.model.config import ModelConfig
from tarry.model.core.block import Block
from tarry.model.core.tokens import Tokens
from tarry.model.core.trace import Cost
from tarry.model.mixers.deltanet import GatedDeltaNet
from tarry.model.mixers.sequential import ShortConvolution
from tarry.model.output import Output
from tarry.retrofitting.regression import Ridge
from tarry.retrofitting.stepping import TOKENS_AT_ONCE, embedded, plain_context

OPEN_GATE = 1.2785  # SiLU of this is 1


def with_linear_layers(base: Model, layers: Collection[int], taps: int, rate: float, seed: int) -> Model:
    """Shares all of the base but those layers' mixers, which are drawn afresh."""
    shape, replaced = base.config.shape, tuple(f"blocks.{layer}.mixer." for layer in layers)
    windows = [0 if layer in layers else window for layer, window in enumerate(shape.windows)]
    mixer = {"mixer_layers": sorted(layers), "convolution": taps, "readout_bias": True}
    config = ModelConfig.parse("deltanet", {"model": base.config.values()["model"] | {"windows": windows}}, mixer)
    shared = {name: x for name, x in base.state_dict(keep_vars=True).items() if not name.startswith(replaced)}
    model = sharing(base, config, shared, seed).eval()
    for own in linear_mixers(model).values():
        cast(GatedDeltaNet, own).learning_rate = rate
    return model


def linear_mixers(model: Model) -> nn.ModuleDict:
    """By layer."""
    own = {str(block.layer): block.mixer for block in model.block_list() if isinstance(block.mixer, GatedDeltaNet)}
    return nn.ModuleDict(own)


@torch.no_grad()
def transfer(base: Model, student: Model, rows: Tensor) -> None:
    """Copy the query, key and value maps, and fit each output map to the base's updates on rows [batch, time]."""
    batches = embedded(base, rows, TOKENS_AT_ONCE)
    for teacher, block in zip(base.block_list(), student.block_list(), strict=True):
        mixed = [teacher.mix(tokens, plain_context(tokens)) for tokens in batches]
        if isinstance(mixer := block.mixer, GatedDeltaNet):
            _start_as(teacher, mixer)
            features = torch.cat([_readout(block, tokens) for tokens in batches]).float()
            updates = torch.cat([after.hidden - x.hidden for x, after in zip(batches, mixed, strict=True)]).float()
            # As the loss of the alignment does, this keeps a few huge updates from swamping the fit.
            sizes = updates.norm(dim=-1)
            weight, bias = Ridge(features, 1 / (sizes.clamp(min=sizes.median()) + 1e-20)).solve(updates)
            mixer.output.load_state_dict({"weight": weight, "bias": bias})
        batches = [teacher.feed_forward(tokens, plain_context(tokens)) for tokens in mixed]


def _start_as(teacher: Block, mixer: GatedDeltaNet) -> None:
    for name in ("query", "key", "value"):
        mixer.get_submodule(name).load_state_dict(teacher.mixer.get_submodule(name).state_dict())
    for gate in (mixer.gate, mixer.strength, mixer.step):
        gate.weight.zero_()
    mixer.gate.bias.fill_(OPEN_GATE)
    for convolution in mixer.convolutions.values():
        cast(ShortConvolution, convolution).init_identity()


def _readout(block: Block, tokens: Tokens) -> Tensor:
    ctx = plain_context(tokens)
    memory = block.write_kv(tokens, ctx)[1]
    return cast(GatedDeltaNet, block.mixer).readout(block.mixer_norm(tokens.hidden), tokens, memory, ctx)


def alignment_errors(base: Model, student: Model, tokens: Tokens) -> Iterator[Tensor]:
    """For each layer, [tokens, width]: its update less the base's, when both are given the base's input."""
    for teacher, block in zip(base.block_list(), student.block_list(), strict=True):
        with torch.no_grad():
            wanted = teacher.mix(tokens, plain_context(tokens))
        ctx = replace(plain_context(tokens), recompute=student.activation_checkpointing and torch.is_grad_enabled())
        yield ctx.run(block.mix, tokens).hidden.float() - wanted.hidden.float()
        with torch.no_grad():
            tokens = teacher.feed_forward(wanted, plain_context(tokens))


@dataclass(frozen=True)
class Alignment:
    """An objective for the training loop. No gradient crosses from one layer to another."""

    base: Model

    def __call__(self, model: Model, rows: Tensor, seed: int) -> tuple[Tensor, Output]:
        (tokens,) = embedded(self.base, rows[:, :-1], rows.numel())
        distances = [errors.norm(dim=-1).mean() for errors in alignment_errors(self.base, model, tokens)]
        loss = torch.stack(distances).mean() / math.sqrt(model.config.shape.width)
        return loss, Output(None, tokens.hidden, plain_context(tokens).trace, "pytorch", Cost())
