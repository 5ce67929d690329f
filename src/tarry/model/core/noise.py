"""Randomness that depends on a token's position and not on its batch or its cache."""

import zlib

from torch import Tensor

from tarry.kernels.formulas import uniform_hash
from tarry.model.core.cache import SlotKey
from tarry.model.core.primitive import primitive


def stream_of(key: SlotKey) -> int:
    (layer, repeat, step), name = key
    return zlib.crc32(f"{layer} {repeat} {step} {name}".encode())


@primitive
def noise(position: Tensor, seed: int, stream: int) -> Tensor:
    """position [tokens] -> [tokens], uniform on [0, 1)."""
    return uniform_hash(position, seed, stream).float() / 2**24
