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
    MAXIMUM = auto()
    MINIMUM = auto()
    GREATER = auto()
    AT_LEAST = auto()
    # over runs of `size` values
    REPEAT = auto()  # each a[i] fills a run
    SUM = auto()  # times `number`
    RMS_NORM = auto()  # gains b, epsilon `number`
    ROTATE = auto()  # by the cosines and sines in b
    # with weights b
    EMBED = auto()
    LINEAR = auto()  # from `size` inputs
    # across tokens
    SELECT = auto()  # group `target` becomes the tokens whose a[0] is not 0
    REMEMBER = auto()  # keys a and values b go to slot `target`
    ATTEND = auto()  # queries a read slot `target`; b receives the number of entries seen
    PREVIOUS = auto()  # with the history in slot `target`
    MOVING_MEAN = auto()
    PACE = auto()  # scores a, against the threshold, rate and spread in b
    NOISE = auto()  # of stream `target`


INSTRUCTION = np.dtype(
    [(name, np.int64) for name in ("op", "group", "width", "size", "target", "window")]
    + [(name, np.int64) for name in ("out", "out_stride", "a", "a_stride", "b", "b_stride")]
    + [("number", np.float64)]
)

# A history slot uses `values` for its recent values and `lengths` for whether a row has started.
SLOT = np.dtype(
    [(name, np.int64) for name in ("keys", "values", "positions", "entries", "columns", "lengths", "stored", "width")]
)

ONCE = 0  # the group of computations that do not depend on the token
EVERY_TOKEN = 1
