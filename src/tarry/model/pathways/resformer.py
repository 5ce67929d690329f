"""ResFormer (Zhou et al., "Value Residual Learning", arXiv 2410.17897).

    V'_l = λ1_l V_1 + λ2_l V_l      in each block l after the first; attention uses V' in place of V

The two scalars are shared by all tokens and heads. By default λ1 is a learned total times a softmax over the blocks.
"""

from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import model_validator
from torch import Tensor, nn

from tarry.model.core.context import ForwardContext
from tarry.model.core.part import ParameterGroup, Part, Stack
from tarry.model.core.shape import Shape
from tarry.model.core.tokens import Tokens
from tarry.model.pathways.base import ValuePathway, ValueSettings


class ResSettings(ValueSettings):
    value_weights: Literal["softmax", "learned", "fixed"] = "softmax"
    """softmax: the blocks share one learned total of the first values. learned, fixed: each has its own weight."""
    first_weight: float | None = None
    """Where the weight of the first values starts: about 1 under softmax, else 0.5; 0 on a pretrained model."""
    own_weight: float = 0.5
    """Where the weight of a block's own values starts; 1 on a pretrained model."""

    @model_validator(mode="after")
    def _can_read(self) -> Self:
        if self.value_weights == "fixed" and self.first_weight == 0:
            raise ValueError("a fixed first_weight of 0 never reads the first values; give another")
        return self

    def initial_values(self) -> tuple[str, ...]:
        return "first_weight", "own_weight"


class ValueWeights(Part):
    """The λ of all blocks are in one module, because the softmax ranges over the blocks."""

    first: Tensor  # λ1, or its total under the softmax
    own: Tensor  # λ2

    def __init__(self, settings: ResSettings, readers: int) -> None:
        super().__init__()
        shared, start = settings.value_weights == "softmax", settings.first_weight
        if shared:
            first = torch.tensor([readers + 1.0 if start is None else readers * start])
        else:
            first = torch.full((readers,), 0.5 if start is None else start)
        self.shares = nn.Parameter(torch.zeros(readers)) if shared and readers > 1 else None
        for name, values in {"first": first, "own": torch.full((readers,), settings.own_weight)}.items():
            if settings.value_weights == "fixed":
                self.register_buffer(name, values)
            else:
                self.register_parameter(name, nn.Parameter(values))

    def of(self, reader: int) -> tuple[Tensor, Tensor]:
        """λ1 and λ2 of one block."""
        first = self.first if self.shares is None else self.first * self.shares.softmax(-1)
        return first[reader], self.own[reader]

    def parameter_groups(self) -> list[ParameterGroup]:
        return [ParameterGroup("pathway", list(self.parameters()), None)]


class ResFormer(ValuePathway):
    """ResFormer: later blocks mix in the first block's values, by weights that all tokens and heads share."""

    name = "resformer"
    source = "arXiv 2410.17897"
    settings_type = ResSettings
    pretrained_defaults: ClassVar[dict[str, Any]] = {"first_weight": 0.0, "own_weight": 1.0}

    weights: ValueWeights
    reader: int

    @classmethod
    def for_stack(cls, shape: Shape, settings: ResSettings, stack: Stack) -> list[Self]:
        pathways, readers = super().for_stack(shape, settings, stack), settings.readers(stack)
        weights = ValueWeights(settings, len(readers))
        for reader, layer in enumerate(readers):
            pathways[layer].weights, pathways[layer].reader = weights, reader
        return pathways

    def combine(self, values: Tensor, first: Tensor, normed: Tensor, tokens: Tokens, ctx: ForwardContext) -> Tensor:
        first_weight, own_weight = self.weights.of(self.reader)
        return torch.addcmul(own_weight * values, first_weight, first)
