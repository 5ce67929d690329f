"""Noise that is a function of a seed and a position, so that cached and uncached passes agree."""

import math
import zlib

import torch
from torch import Tensor

from tarry.kernels.dispatch import primitive
from tarry.kernels.formulas import channel_hash, uniform_hash
from tarry.model.core.cache import SlotKey

Seed = int | Tensor  # one for all rows, or one for each


def noise_stream(key: SlotKey) -> int:
    (layer, repeat, step), name = key
    return zlib.crc32(f"{layer} {repeat} {step} {name}".encode())


@primitive
def noise(position: Tensor, seed: Seed, stream: int) -> Tensor:
    """position [tokens] -> [tokens], uniform on [0, 1)."""
    return uniform_hash(position, seed, stream).float() / 2**24


@primitive
def channel_noise(position: Tensor, seed: Seed, stream: int, width: int) -> Tensor:
    """position [tokens] -> [tokens, width], uniform on [0, 1)."""
    channel = torch.arange(width, device=position.device)
    return channel_hash(uniform_hash(position, seed, stream)[:, None], channel).float() / 2**24


def normal_noise(position: Tensor, seed: Seed, stream: int, width: int) -> Tensor:
    """position [tokens] -> [tokens, width], standard normal, by the Box-Muller transform."""
    half = (width + 1) // 2
    uniform = channel_noise(position, seed, stream, 2 * half)
    radius, angle = (-2 * (1 - uniform[:, :half]).log()).sqrt(), 2 * math.pi * uniform[:, half:]
    return torch.cat([radius * angle.cos(), radius * angle.sin()], 1)[:, :width]
