"""Calls the executor from Python."""

import threading
from collections.abc import Callable
from functools import cache, lru_cache

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tarry.kernels import process
from tarry.kernels.attention import PARTIALS_BYTES, attention_workspace
from tarry.kernels.executor import execute
from tarry.kernels.formats import LINE, Storage
from tarry.kernels.instructions import BLOCK, CHUNK, EVERY_TOKEN, FRAME, INSTRUCTION, KINDS, ONCE, QUEUE, Op
from tarry.kernels.isa import InstructionSet, instruction_set
from tarry.kernels.jit import keep_interrupts
from tarry.kernels.linear import linear_workspace
from tarry.kernels.simd.library import load_library

Indices = NDArray[np.int64]

WORD = {name: field[1] // 8 for name, field in (FRAME.fields or {}).items()}  # each field's index in the frame

_thread = threading.local()


def _start_thread_pool() -> None:
    threads = torch.get_num_threads()
    numba.get_num_threads()
    torch.set_num_threads(threads)  # If both use one OpenMP runtime, starting Numba's pool resets this.


@cache
def _compile() -> None:
    process.install_hooks()
    _start_thread_pool()
    with keep_interrupts():
        execute.compile((numba.int64, numba.int64))


def _threads() -> int:
    """The executor uses as many threads as PyTorch, so that one setting governs both."""
    if process.is_forked:
        return 1
    threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    if getattr(_thread, "count", None) != threads:
        numba.set_num_threads(threads)
        _thread.count = threads
    return threads


def _aligned(size: int) -> NDArray[np.uint8]:
    memory = np.zeros(size + LINE, np.uint8)
    return memory[-memory.ctypes.data % LINE :]


# All programs share these, since they take turns.
_partials, _queues = _aligned(PARTIALS_BYTES), _aligned(QUEUE.itemsize * numba.config.NUMBA_NUM_THREADS)


def _workspace_bytes(program: NDArray[np.void]) -> int:
    sizes = [linear_workspace(int(program["size"][program["op"] == Op.LINEAR].max(initial=0)))]
    sizes += [
        attention_workspace(size, width // size)
        for size, width in program[program["op"] == Op.ATTEND][["size", "width"]].tolist()
    ]
    return max(sizes) + -max(sizes) % LINE


class Launcher:
    """A program with the executor's working memory. Hold the lock from filling in tokens to reading results."""

    def __init__(self, program: NDArray[np.void], groups: int, isa: InstructionSet) -> None:
        _compile()
        self.program = program
        self.ids, self.row, self.position = np.zeros((3, CHUNK), np.int64)  # Tokens are packed row after row.
        self._members, self._sizes = np.zeros((groups, CHUNK), np.int64), np.zeros(groups, np.int64)
        self._members[EVERY_TOKEN], self._sizes[ONCE] = np.arange(CHUNK), 1
        self._blocks = np.zeros(CHUNK, BLOCK)
        self._frame = np.zeros(1, FRAME)
        self._address = self._frame.ctypes.data
        workspace_bytes = _workspace_bytes(program)
        self._workspace = _aligned(numba.config.NUMBA_NUM_THREADS * workspace_bytes)
        with keep_interrupts():
            library = load_library(isa)
        arrays = {"program": program, "members": self._members, "sizes": self._sizes, "library": library}
        arrays |= {"workspace": self._workspace, "blocks": self._blocks, "partials": _partials, "queues": _queues}
        for name, array in (arrays | {"ids": self.ids, "row": self.row, "position": self.position}).items():
            self._frame[name] = array.ctypes.data
        self._frame["workspace_bytes"] = workspace_bytes
        self._words = self._frame.view(np.int64).data  # Setting a word is much quicker than setting a field.
        self._policy: object = None
        self._seeds: object = None

    def set_rows(self, slots: int, policy: NDArray[np.float32], seeds: Indices) -> None:
        """`slots` is the address of the rows' tables. The arrays have one entry for each row, or one for all."""
        frame = self._words
        frame[WORD["slots"]] = slots
        if policy is not self._policy or seeds is not self._seeds:  # A decoding loop passes the same ones each time.
            self._policy = None
            for name, stride, array in (("policy", "policy_stride", policy), ("seeds", "seed_stride", seeds)):
                frame[WORD[name]], frame[WORD[stride]] = array.ctypes.data, array.strides[0] * (len(array) > 1)
            self._policy, self._seeds = policy, seeds

    def run(
        self, tokens: int, length: int, make_room: Callable[[int, Indices], None] | None = None, start: int = 0
    ) -> None:
        """Runs the instructions before `length`. `make_room` gets a full slot, and the row of each token to add."""
        frame, threads = self._words, _threads()
        self._sizes[EVERY_TOKEN], self._sizes[EVERY_TOKEN + 1 :] = tokens, 0
        frame[WORD["threads"]], frame[WORD["at"]], frame[WORD["length"]] = threads, start, length
        while True:
            frame[WORD["arrived"]] = frame[WORD["finished"]] = frame[WORD["done"]] = 0
            execute(self._address, threads)
            if frame[WORD["at"]] == length:
                return
            assert make_room is not None
            group, slot = self.program[frame[WORD["at"]]][["group", "target"]].item()
            make_room(slot, self.row[self._members[group, : self._sizes[group]]])


@lru_cache(maxsize=16)
def _single_layer(isa: InstructionSet, inputs: int) -> Launcher:
    program = np.zeros(2, INSTRUCTION)
    for step, op in zip(program, (Op.QUANTIZE, Op.LINEAR), strict=True):
        step["op"], step["kind"], step["size"], step["a_stride"] = op, KINDS[op], inputs, 4 * inputs
    program["group"] = EVERY_TOKEN
    return Launcher(program, EVERY_TOKEN + 1, isa)


def linear(x: Tensor, weight: Tensor, scales: Tensor | None = None, storage: int | None = Storage.FLOAT32) -> Tensor:
    """Computes `F.linear` for float32 inputs on the CPU, and a contiguous weight that is stored as `storage`."""
    x, (outputs, inputs), isa = x.contiguous(), weight.shape, instruction_set()
    out, tokens = x.new_empty((*x.shape[:-1], outputs)), x.numel() // inputs
    width = isa.quantized_width(storage, outputs, inputs)
    quantized = x.new_empty(min(tokens, CHUNK), width)
    weight, scales = weight.detach(), None if scales is None else scales.detach()  # These keep the storages alive.
    with process.LOCK:
        launcher = _single_layer(isa, inputs)
        quantize, step = launcher.program
        launcher.program["storage"], quantize["width"] = storage, width
        quantize["out"], quantize["out_stride"] = step["d"], step["d_stride"] = quantized.data_ptr(), 4 * width
        step["width"], step["out_stride"], step["b"] = outputs, 4 * outputs, weight.data_ptr()
        step["c"] = 0 if scales is None else scales.data_ptr()
        for start in range(0, tokens, CHUNK):
            step["out"], launcher.program["a"] = out.data_ptr() + 4 * outputs * start, x.data_ptr() + 4 * inputs * start
            launcher.run(min(CHUNK, tokens - start), 2, start=0 if width else 1)
    return out
