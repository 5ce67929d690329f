"""Hyper-Connections (Zhu et al., arXiv 2409.19606).

The residual is n streams H, which start as copies of the embedding. Around each step F, attention or feed-forward:

    y = F(Σ_i m[i] H[i])                          m are the read weights
    H_new[j] = b[j] y + Σ_i A[i, j] H[i]          b are the write weights, and A mixes the streams

In the dynamic form, each token adds s * tanh(RMSNorm(H[i]) W) to the static m, A and b.
"""

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from tarry import limits
from tarry.model.core.block import Pathway, Step
from tarry.model.core.context import ForwardContext
from tarry.model.core.layers import Linear
from tarry.model.core.modules import Module, RMSNorm
from tarry.model.core.part import MethodPart, ParameterGroup, Stack
from tarry.model.core.shape import Shape
from tarry.model.core.tokens import Tokens
from tarry.model.core.trace import linear_macs
from tarry.model.depth.base import Depth
from tarry.model.pathways.base import weighted_sums
from tarry.settings import Settings

DYNAMIC_SCALE = 0.01


class HyperSettings(Settings):
    streams: PositiveInt = Field(default=4, le=limits.STREAMS)
    """Copies of the residual."""
    dynamic_connections: bool = True
    """Whether each token adjusts the weights."""


class StreamWeights(Module):
    """Weights for each stream: learned constants, plus a small dynamic term that depends on the stream."""

    def __init__(self, shape: Shape, start: Tensor, dynamic: bool) -> None:
        super().__init__()
        self.shape_of_weights = start.shape
        self.static = nn.Parameter(start.flatten())  # It is flat so that it gets no weight decay.
        self.dynamic = Linear(shape.width, start.shape[1], std=0) if dynamic else None
        self.scale = nn.Parameter(torch.tensor(DYNAMIC_SCALE)) if dynamic else None

    def forward(self, normed: Tensor) -> Tensor:
        """[tokens, streams, width] -> [tokens, streams, weights]."""
        if self.dynamic is None:
            return (normed.new_zeros(len(normed), len(self.static)) + self.static).unflatten(1, self.shape_of_weights)
        return (self.scale * self.dynamic(normed).flatten(1).tanh() + self.static).unflatten(1, self.shape_of_weights)


class Connection(Module):
    """The weights m, A and b of one step."""

    def __init__(self, shape: Shape, settings: HyperSettings, index: int) -> None:
        super().__init__()
        identity, dynamic = torch.eye(settings.streams), settings.dynamic_connections
        self.norm = RMSNorm(shape.width, shape.norm_eps) if dynamic else nn.Identity()
        # Each step starts by reading another stream, or the streams would stay copies of each other.
        self.reading = StreamWeights(shape, torch.cat([identity[:, [index % settings.streams]], identity], 1), dynamic)
        self.writing = StreamWeights(shape, torch.ones(settings.streams, 1), dynamic)

    def forward(self, streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The step's input Σ m[i] H[i], the mixed streams Σ A[i, j] H[i], and the write weights b."""
        normed = self.norm(streams)
        step_input, mixed = weighted_sums(self.reading(normed), [streams]).split([1, streams.shape[1]], 1)
        return step_input.squeeze(1), mixed, self.writing(normed).flatten(1)


class HyperConnections(Pathway):
    """Hyper-Connections: several residual streams, with learned weights for reading, mixing and writing them."""

    name = "hyper-connections"
    source = "arXiv 2409.19606"
    settings_type = HyperSettings

    @classmethod
    def conflict(cls, other: type[MethodPart], settings: Settings) -> str | None:
        if issubclass(other, Depth) and other.touches_residual_between_blocks(settings):
            return f"{other.name} works on one residual stream, and {cls.name} has several"
        return None

    def __init__(self, shape: Shape, settings: HyperSettings, layer: int, stack: Stack) -> None:
        super().__init__(shape, settings, layer, stack)
        self.streams = settings.streams
        self.steps = nn.ModuleDict(
            {
                step: Connection(shape, settings, 2 * layer + offset)
                for offset, step in enumerate(("mix", "feed_forward"))
            }
        )
        self.macs = self.streams * linear_macs(self)

    def init_state(self, tokens: Tokens) -> Tokens:
        return tokens.with_state(streams=torch.cat([tokens.hidden] * self.streams, 1).unflatten(1, (self.streams, -1)))

    def before_step(self, tokens: Tokens, step: Step, ctx: ForwardContext) -> Tokens:
        step_input, mixed, write_weights = self.steps[step](tokens.state["streams"])
        ctx.add_cost("block_macs", tokens.layout, self.macs // 2)
        return tokens.with_hidden(step_input).with_state(streams=mixed, write_weights=write_weights)

    def write(self, tokens: Tokens, step: Step, update: Tensor, ctx: ForwardContext) -> Tokens:
        written = weighted_sums(tokens.state["write_weights"].unsqueeze(1), [update.unsqueeze(1)])
        return tokens.with_state(streams=tokens.state["streams"] + written)

    def final_hidden(self, tokens: Tokens) -> Tensor:
        """The paper sums the streams. With their mean, a pretrained model keeps exactly its own output."""
        first, *others = tokens.state["streams"].unbind(1)
        return sum(others, first) / self.streams

    def parameter_groups(self) -> list[ParameterGroup]:
        return [ParameterGroup("pathway", list(self.parameters()), None)]
