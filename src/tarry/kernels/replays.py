"""Replays a recurrent state's log with the kernels that wrote it, so that a rewind gives the same bits."""

import numpy as np
from torch import Tensor

from tarry.kernels import delta, recurrences
from tarry.kernels.instructions import INSTRUCTION
from tarry.kernels.isa import instruction_set
from tarry.kernels.jit import keep_interrupts
from tarry.kernels.layout import LINE


def replay_delta_rule(state: Tensor, log: Tensor, heads: int, size: int, kv_width: int) -> None:
    """In place. Both tensors are contiguous float32."""
    step, slab = np.zeros(1, INSTRUCTION), np.empty(delta.workspace_bytes(size) + LINE, np.uint8)
    fields = {"width": heads * size, "size": size, "heads": heads, "kv_width": kv_width, "b": log.data_ptr()}
    for name, value in (
        fields | {"b_stride": 4 * log.shape[1], "loops": delta.LOOPS.address(instruction_set())}
    ).items():
        step[name] = value
    tokens, start = np.arange(len(log)), slab.ctypes.data
    with keep_interrupts():
        delta.replay(step.ctypes.data, state.data_ptr(), tokens.ctypes.data, len(log), start + -start % LINE)


def replay_reflections(keys: Tensor, log: Tensor) -> None:
    """In place. keys [entries, kv_heads, head_size] end with those of the log's tokens, as they were written."""
    with keep_interrupts():
        recurrences.replay(keys.data_ptr(), len(keys), log.data_ptr(), len(log), keys.shape[1], keys.shape[2])
