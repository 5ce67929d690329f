"""How the kernels lay out matrices and their intermediate results in memory.

Float32 and bfloat16 matrices are PyTorch's own, row after row. An int8 matrix [outputs, inputs] has a bfloat16 scale
for each output and each WEIGHT_GROUP inputs. Its first `blocked_rows` outputs are blocked, and the rest follow row
after row. Blocked weights have 128 added, and are stored as

    [half][panel][input channel][outputs / 2]

The first half has each weight's high four bits, and the second its low four. A block is COLUMNS outputs, and a panel is
two blocks, or one at the end. So one half of one channel of a panel is one cache line, and can be read or left alone.
Within a block, output 16a + 4b + c has the place 16b + 4a + c, which undoes the order in which vector instructions
interleave bytes. The first half of a panel's places are the low nibbles of those bytes, and the rest the high nibbles.

The scales of blocked outputs are stored as [block][group][output], and the rest as [output][group].
"""

from enum import IntEnum
from typing import Any

LINE = 64  # bytes of a cache line

COLUMNS = 64
PANEL = 2 * COLUMNS
WEIGHT_GROUP = 64
INPUT_GROUP = 32  # This many of a token's inputs share a scale. With 64, SmolLM2-135M loses 0.5% more perplexity.
SMALLEST_PEAK = 1e-30  # A group of inputs is scaled as if its largest were at least this, whose reciprocal is finite.

STEP_BYTES = 4 * COLUMNS  # the size of one step of a packed block; see simd/packing.py
TILE_TOKENS = 6

LIST_HEADER = 20  # bytes for each group in a token's lists of channels; see simd/channels.py
LIST_SLACK = 128  # A list has room for this many more entries, which are only prefetched.
MAX_LISTED_INPUTS = 1 << 16

SPAN = 128  # Attention takes this many keys at a time.
RECORD_HEADER = LINE  # see simd/softmax.py
NO_SCORE = -3e38  # This is the highest score of no keys. It is finite, so that differences are never NaN.


class Storage(IntEnum):
    """How weights are stored. The value is the size of one in bytes."""

    INT8 = 1
    BFLOAT16 = 2
    FLOAT32 = 4


def blocked_rows(outputs: int, inputs: int) -> int:
    return outputs - outputs % COLUMNS if inputs % WEIGHT_GROUP == 0 else 0


def list_capacity(inputs: Any) -> Any:
    """The entries that a list of channels has room for. Each takes three bytes."""
    return inputs + LIST_SLACK


def lists_width(inputs: int) -> int:
    """The room, in floats, for a token's headers and its two lists of channels."""
    return (inputs // INPUT_GROUP * LIST_HEADER + 2 * 3 * list_capacity(inputs)) // 4


def place_in_panel(output: Any) -> Any:
    """An output's place in its panel, for an integer or a tensor: the base-4 digits a and b are swapped."""
    return output & COLUMNS | output << 2 & 48 | output >> 2 & 12 | output & 3
