"""Formulas that the PyTorch path runs as Python and the executor compiles. It does not import Numba."""

from typing import Any

LOW_32 = 0xFFFFFFFF
STICK_SPENT = 18.0  # Stick-breaking stops at a remainder of exp(-18), which float32 could not add to 1.


def uniform_hash(counter: Any, seed: Any, stream: int) -> Any:
    """24 random bits from a counter. The seed and the stream are below 2**32, and no product leaves 63 bits."""
    x = counter
    for key in (0, seed, stream):  # The counter is mixed first, or a seed would only reorder the positions.
        x = (x ^ key) & LOW_32
        x = ((x ^ (x >> 16)) * 0x21F0AAAD) & LOW_32
        x = ((x ^ (x >> 15)) * 0x735A2D97) & LOW_32
        x = x ^ (x >> 15)
    return x >> 8


def channel_hash(bits: Any, channel: Any) -> Any:
    """24 random bits for each channel, from a token's 24. One round is enough, since those are random already."""
    x = ((bits * 0x9E3779B1) & LOW_32) ^ ((channel * 0x7FEB352D) & LOW_32)
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & LOW_32
    x = ((x ^ (x >> 15)) * 0x735A2D97) & LOW_32
    return x >> 8


def threshold_shift(surplus: float) -> float:
    """How far a surplus of selected tokens raises a threshold, in spreads of the scores.

    It rises gently for a few tokens, so that a hard phrase can still use more compute, and then steeply.
    """
    return 0.05 * surplus + 0.004 * surplus**3
