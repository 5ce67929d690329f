"""The executor's instruction set, and the records that it shares with Python.

An instruction applies one operation to each token of a group. An operand is an address and a stride in bytes: token t's
values start at `address + t * stride`, so an operand with stride 0 is shared by all tokens.
"""

from enum import IntEnum, auto

import numpy as np


class Op(IntEnum):
    """The numbers mean nothing. KINDS decides how the executor runs each operation."""

    ABS = auto()
    ADD = auto()
    ADD_SCALED = auto()  # out = a * b[0], plus the old out if `number` is not 0
    APPEND_KV = auto()  # appends keys a and values b, in heads of `size`, to slot `target`
    APPEND_LOG = auto()  # appends a to the log of slot `target`, in rows that are marked
    AT_LEAST = auto()
    ATTEND = auto()  # queries a attend to the `number` slots listed in c; b receives the number of keys
    BREAK_STICKS = auto()
    CHANNEL_NOISE = auto()
    CHOOSE_HALVES = auto()  # of `size` inputs a, at the price b, by the worth c; d receives the number skipped
    CHOOSE_PANELS = auto()  # marks the `number` panels with the highest of the `size` logits a; d is scratch
    CONVOLVE = auto()  # by the taps b, over the last `size` tokens in slot `target` and the current one
    COPY = auto()
    COS = auto()
    DELTA = auto()
    DIVIDE = auto()
    EMA = auto()  # with the decays b
    EMBED = auto()  # looks up the token's row among the `rows` of the weights b, with any scales c
    EXP = auto()
    GELU = auto()
    GREATER = auto()
    HOLD_RATE = auto()  # compares scores a with the threshold, rate and spread in b
    # From `size` inputs a, or the same quantized in d, by the weights b and any scales c. With `reads`, it takes only
    # those halves, and may have `panels` to add its product to, leaving the other outputs as they are.
    LINEAR = auto()
    LOG = auto()
    MAXIMUM = auto()
    MINIMUM = auto()
    MOVING_MEAN = auto()
    MULTIPLY = auto()
    NOISE = auto()  # from the stream `target`
    PATH = auto()
    PREVIOUS = auto()
    QUANTIZE = auto()  # turns `size` inputs into what a product with this `storage`, and any `reads`, takes
    RANK = auto()  # counts from 0 for the largest
    RELU = auto()
    REMAINDER = auto()
    REPEAT = auto()  # each a[i] fills a segment
    RMS_NORM = auto()  # with any gains b, and the epsilon `number`
    ROTATE = auto()  # by the cosines and sines in b
    ROW_VALUES = auto()  # copies the policy of the token's row, from the offset `target`
    SELECT = auto()  # group `target` becomes the tokens whose a[0] is not 0, and their out[0] becomes 1
    SIGMOID = auto()
    SILU = auto()
    SIN = auto()
    SOFTMAX = auto()
    SOFTPLUS = auto()
    SQRT = auto()
    SUBTRACT = auto()
    SUM = auto()  # multiplied by `number`
    TANH = auto()


class Kind(IntEnum):
    UNARY = auto()  # out[i] = f(a[i])
    BINARY = auto()  # out[i] = f(a[i], b[i])
    SEGMENTED = auto()  # works on segments of `size` values within a token
    EMBEDDING = auto()
    QUANTIZATION = auto()
    CHOICE = auto()
    LINEAR = auto()  # Threads share out its outputs.
    ATTENTION = auto()
    RECURRENCE = auto()  # Threads share out its `heads`, and each takes the tokens in order.
    SERIAL = auto()  # One thread takes the tokens in order.


_OPS_BY_KIND = {
    Kind.UNARY: "ABS COPY COS EXP GELU LOG RELU SIGMOID SILU SIN SOFTPLUS SQRT TANH",
    Kind.BINARY: "ADD AT_LEAST DIVIDE GREATER MAXIMUM MINIMUM MULTIPLY REMAINDER SUBTRACT",
    Kind.SEGMENTED: "ADD_SCALED RANK REPEAT RMS_NORM ROTATE SOFTMAX SUM",
    Kind.EMBEDDING: "EMBED",
    Kind.QUANTIZATION: "QUANTIZE",
    Kind.CHOICE: "CHOOSE_HALVES CHOOSE_PANELS",
    Kind.LINEAR: "LINEAR",
    Kind.ATTENTION: "ATTEND",
    Kind.RECURRENCE: "BREAK_STICKS DELTA PATH",
    Kind.SERIAL: "APPEND_KV APPEND_LOG CHANNEL_NOISE NOISE ROW_VALUES SELECT "
    "CONVOLVE EMA HOLD_RATE MOVING_MEAN PREVIOUS",
}
KINDS = {Op[name]: kind for kind, names in _OPS_BY_KIND.items() for name in names.split()}


def _integers(*names: str) -> list[tuple[str, type]]:
    return [(name, np.int64) for name in names]


INSTRUCTION = np.dtype(
    [
        *_integers("op", "kind", "group", "width", "size", "target", "window", "storage", "heads", "kv_width"),
        *_integers("out", "out_stride", "a", "a_stride", "b", "b_stride", "c", "d", "d_stride", "rows"),
        *_integers("reads", "reads_stride", "panels", "panels_stride"),
        ("number", np.float64),
    ]
)

# These are the addresses of a TokenBuffer. A log has its entries in `keys`, and `length` is 0 if there is no buffer.
BUFFER = np.dtype(_integers("keys", "values", "positions", "length", "capacity", "entry_stride", "head_stride"))
SLOT = np.dtype([("state", np.int64), ("kv", BUFFER), ("log", BUFFER)])

# This is a run of one row's tokens, which attend together. If `partials` is not 0, its keys are split among its tasks.
BLOCK = np.dtype(_integers("first", "count", "first_task", "tasks", "partials", "first_span", "spans"))

# These are the addresses of the functions in `simd/`, and what their callers must know of the instruction set.
LIBRARY = np.dtype(
    [
        *_integers("lanes", "integer_bytes", "group_bytes", "stream_tokens"),
        *_integers("multiply_float32", "multiply_bfloat16", "multiply_bfloat16_inputs"),
        *_integers("multiply_int8", "stream_int8", "multiply_packed"),
        *_integers("pack_int8", "pack_keys", "quantize_int8", "quantize_bfloat16", "softmax", "merge"),
        *_integers("list_channels", "multiply_channels"),
    ]
)

# These are the tasks that one thread is offered. The leader writes them on one cache line, which that thread polls.
QUEUE = np.dtype([*_integers("offer", "end", "tasks"), ("gap", "S104")])

# This is one run of a program. The gaps put what waiting threads poll on separate cache lines.
FRAME = np.dtype(
    [
        *_integers("program", "length", "members", "sizes", "ids", "row", "position", "threads", "at"),
        *_integers("library", "queues", "workspace", "workspace_bytes"),  # Each thread has a queue and a workspace.
        *_integers("blocks", "block_count", "partials"),  # These hold the plan and the partial results of attention.
        *_integers("slots"),  # for each row, the address of its table of SLOT records
        *_integers("policy", "policy_stride", "seeds", "seed_stride"),  # A stride of 0 gives all rows the same value.
        ("gap", "S64"),
        *_integers("arrived", "finished"),
        ("second_gap", "S64"),
        ("done", np.int64),
        ("third_gap", "S64"),
    ]
)

INSTRUCTION_BYTES = INSTRUCTION.itemsize
CHUNK = 512  # the most tokens in one run

ONCE = 0  # the group of computations that do not depend on the token
EVERY_TOKEN = 1
