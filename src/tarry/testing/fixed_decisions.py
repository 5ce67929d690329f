"""Makes channel routing repeat the same decisions under any arithmetic.

It decides for every channel of every token, so rounding flips a few decisions between two ways to compute one text.
"""

import copy

import torch
from torch import Tensor

from tarry.model.channels.linear import ChannelGroup
from tarry.model.channels.method import Channels
from tarry.model.core.context import ForwardContext
from tarry.model.core.policy import THRESHOLD
from tarry.model.core.tokens import Tokens
from tarry.testing.subject import Subject


class FixedChannels(Channels):
    """A decision still follows the token's price, but a hash of its position stands in for the layer's input."""

    def decide(self, x: Tensor, group: ChannelGroup, tokens: Tokens, ctx: ForwardContext) -> tuple[Tensor, Tensor]:
        uniform = ctx.channel_noise(tokens.layout, group.layer, x.shape[-1])
        sizes = 0.5 + 0.5 * (uniform > 0.3).float() + (uniform > 0.7).float()  # Few values leave few near a price.
        return super().decide(sizes, group, tokens, ctx)


def with_fixed_decisions(subject: Subject) -> Subject:
    if not isinstance(subject.model.depth, Channels):
        return subject
    subject = copy.copy(subject)
    subject.model = copy.deepcopy(subject.model)
    depth = subject.model.depth
    assert isinstance(depth, Channels)
    depth.__class__ = FixedChannels
    price = float(depth.policy(subject.budget).values[..., THRESHOLD].max())
    for group in depth.groups().values():
        group.worth.copy_(price * torch.tensor([[2.3], [0.7]]))
    subject.require_a_mixture(subject.run(subject.ids).trace)
    return subject
