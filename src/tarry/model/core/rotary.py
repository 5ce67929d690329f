"""Rotary position embedding, with the scalings that long-context checkpoints use."""

import math

import torch
from torch import Tensor

from tarry.model.core.part import FullPrecision
from tarry.model.core.primitive import primitive
from tarry.model.core.shape import Shape


class Rotary(FullPrecision):
    frequencies: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.amplitude = shape.rope_amplitude
        self.register_buffer("frequencies", _frequencies(shape), persistent=False)

    def forward(self, position: Tensor) -> Tensor:
        """position [tokens] -> [tokens, head_size]: the cosines, then the sines."""
        angles = position.float().unsqueeze(-1) * self.frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * self.amplitude


def _frequencies(shape: Shape) -> Tensor:
    index = torch.arange(shape.head_size // 2, dtype=torch.float32)
    plain = 1.0 / shape.rope_theta ** (2 * index / shape.head_size)
    start, end = shape.rope_ramp
    match shape.rope_scaling:
        case "none":
            return plain
        case "linear":
            return plain / shape.rope_factor
        case "llama3":  # linear in the frequency, between two wavelengths
            stretched = (1 / start - plain / (2 * math.pi)) / (1 / start - 1 / end)
        case "yarn":
            stretched = (index - start) / (end - start)
    return torch.lerp(plain, plain / shape.rope_factor, stretched.clamp(0, 1))


@primitive
def rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    """Turn channel i with channel i + head_size / 2 in heads [tokens, heads, head_size]."""
    cos, sin = rotation.to(heads.dtype).unsqueeze(1).chunk(2, dim=-1)
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
