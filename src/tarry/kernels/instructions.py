"""The executor's instruction set.

An instruction applies one operation to each token of a group. An operand is an address and a stride in
bytes: token t's values start at `address + t * stride`, so a stride of 0 is shared by all tokens.
"""

from enum import IntEnum, auto

import numpy as np


class Op(IntEnum):
    # out[i] = f(a[i])
    COPY = auto()
    ABS = auto()
    COS = auto()
    EXP = auto()
    GELU = auto()
    LOG = auto()
    RELU = auto()
    SIGMOID = auto()
    SILU = auto()
    SIN = auto()
    SOFTPLUS = auto()
    SQRT = auto()
    TANH = auto()
    # out[i] = f(a[i], b[i])
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    REMAINDER = auto()
    MAXIMUM = auto()
    MINIMUM = auto()
    GREATER = auto()
    AT_LEAST = auto()
    # over runs of `size` values
    REPEAT = auto()  # each a[i] fills a run
    ADD_SCALED = auto()  # a times b[0], added to what out holds if `number` is not 0
    SUM = auto()  # times `number`
    RMS_NORM = auto()  # any gains b, epsilon `number`
    SOFTMAX = auto()
    RANK = auto()  # from 0 for the largest
    ROTATE = auto()  # by the cosines and sines in b
    EMBED = auto()  # the token's row of weights b
    # shared out among threads, each in its own way
    LINEAR = auto()  # from `size` inputs, by weights b and any scales c
    BREAK_STICKS = auto()  # these three by their `heads`, on slot `target`
    PATH = auto()
    DELTA = auto()
    ATTEND = auto()  # queries a read the `number` slots listed in c, from `target` on; b gets the entries seen
    # token after token
    SELECT = auto()  # group `target` becomes the tokens whose a[0] is not 0, and their out[0] becomes 1
    REMEMBER = auto()  # keys a and values b go to slot `target`
    PREVIOUS = auto()  # with the history in slot `target`
    MOVING_MEAN = auto()
    CONVOLVE = auto()  # by the taps b
    PACE = auto()  # scores a, against the threshold, rate and spread in b
    FADING_MEAN = auto()  # which keeps the shares b
    NOISE = auto()  # of stream `target`
    CHANNEL_NOISE = auto()


class Storage(IntEnum):
    """Of weights, by the bytes that one takes. All arithmetic is in float32."""

    INT8 = 1
    BFLOAT16 = 2
    FLOAT32 = 4


def _integers(*names: str) -> list[tuple[str, type]]:
    return [(name, np.int64) for name in names]


INSTRUCTION = np.dtype(
    [
        *_integers("op", "group", "width", "size", "target", "window", "storage", "heads"),
        *_integers("out", "out_stride", "a", "a_stride", "b", "b_stride", "c"),
        ("number", np.float64),
    ]
)

# A history slot uses `values` for its recent values and `lengths` for whether a row has started.
SLOT = np.dtype(
    _integers("keys", "values", "positions", "entries", "columns", "lengths", "stored", "capacity", "width")
)

# One run of a program. The gaps keep what waiting threads poll on cache lines of its own.
FRAME = np.dtype(
    [
        *_integers("program", "length", "slots", "members", "sizes", "ids", "row", "position", "spare"),
        *_integers("seed", "threads", "at"),
        ("gap", "S64"),
        *_integers("arrived", "offer", "end", "tasks"),
        ("second_gap", "S64"),
        ("done", np.int64),
        ("third_gap", "S64"),
    ]
)

INSTRUCTION_BYTES, SLOT_BYTES = INSTRUCTION.itemsize, SLOT.itemsize
CHUNK = 512  # the most tokens in one run
MOST_HEADS = 512
SPARE_BYTES = 8  # that attention needs for each thread and each channel of its queries

ONCE = 0  # the group of computations that do not depend on the token
EVERY_TOKEN = 1
