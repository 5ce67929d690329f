"""A counter-based random number. The same lines run on PyTorch's tensors and, compiled, on integers."""

from typing import Any

LOW_32 = 0xFFFFFFFF


def uniform_hash(counter: Any, seed: int, stream: int) -> Any:
    """24 random bits. The seed and the stream are below 2**32, and no product leaves 63 bits."""
    x = counter
    for key in (0, seed, stream):  # the counter is mixed first, or a seed would only reorder the positions
        x = (x ^ key) & LOW_32
        x = ((x ^ (x >> 16)) * 0x21F0AAAD) & LOW_32
        x = ((x ^ (x >> 15)) * 0x735A2D97) & LOW_32
        x = x ^ (x >> 15)
    return x >> 8
