"""A recorded forward pass, ready to run on any tokens."""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tarry.kernels.dispatch import has_storage, use_kernels
from tarry.kernels.instructions import CHUNK, EVERY_TOKEN, INSTRUCTION, Op
from tarry.kernels.pinned import memory_of
from tarry.model.core.cache import Cache
from tarry.model.core.context import ForwardContext
from tarry.model.core.noise import Seed
from tarry.model.core.policy import Policy
from tarry.model.core.tokens import Layout
from tarry.model.core.trace import Trace
from tarry.model.native.assembler import assemble, group_linear_layers
from tarry.model.native.binding import SlotPlan, bind
from tarry.model.native.recorder import Recorder
from tarry.model.native.replay import ReplayedTrace, TraceColumns
from tarry.model.native.tape import Tape, UnsupportedError, require

EXAMPLE_TOKENS = 2  # With one token, an operation across tokens would look like one within a token.
NUMBERS = np.arange(CHUNK)


class Result(NamedTuple):
    trace: Trace
    counts: list[int]  # the tokens of each row
    hidden: NDArray[np.float32]  # [tokens, width]
    logits: NDArray[np.float32] | None  # [tokens, vocabulary], if they were asked for and the head was recorded


class Recordable(Protocol):
    """What the native path needs from a decoder."""

    config: Any
    embedding: Any
    norm: Any
    head: Any
    depth: Any

    def parameters(self) -> Iterator[nn.Parameter]: ...

    def buffers(self) -> Iterator[Tensor]: ...

    def modules(self) -> Iterator[nn.Module]: ...

    def run_packed(self, ids: Tensor, layout: Layout, ctx: ForwardContext) -> Tensor: ...

    def new_cache(self) -> Cache: ...


class Program:
    """Its callers hold the lock, from checking that it is still valid until it returns."""

    def __init__(self, decoder: Recordable, policy: Policy) -> None:
        """It serves every policy with this one's flags. Raises UnsupportedError if an operation has no kernel."""
        tape = self._tape = Tape()  # The tape keeps alive the constants that the instructions point to.
        self._storages = share_weights(tape, decoder)

        ids = torch.zeros(EXAMPLE_TOKENS, dtype=torch.long)
        layout, position = Layout.of(ids[None]), tape.new(1, EVERY_TOKEN)
        tape.define(ids, EVERY_TOKEN)
        # The program gets a copy of the positions, because the trace may need to keep that register.
        tape.define_group(layout, EVERY_TOKEN, tape.compute(Op.COPY, 1, position))
        ctx = ForwardContext(Trace((1, EXAMPLE_TOKENS)), policy)
        with use_kernels(False), Recorder(tape):
            hidden = decoder.run_packed(ids, layout, ctx)

        self._columns = TraceColumns(tape, ctx.trace)
        result = tape.compute(Op.COPY, hidden.shape[1], tape.value(hidden))
        tape.instructions = group_linear_layers(tape)
        self._length_without_head = len(tape.instructions)
        self._logits_operands = _record_head(tape, decoder, policy, tape.define(hidden, result))
        self._vocab_size = decoder.config.shape.vocab_size if len(self._logits_operands) else 0
        kept = [result.register, position.register, *self._columns.registers]
        table, scratch = assemble(tape.instructions, kept, tape.isa)
        self._words = table.view(np.int64)
        self._words[self._logits_operands + 1] = 4 * self._vocab_size  # An operand's stride follows its address.
        self._hidden, self._position = scratch[:, : result.width], scratch[:, result.width]
        self._observed = scratch[:, result.width + 1 :][:, : self._columns.width]

        from tarry.kernels.launch import Launcher  # Importing Numba is slow, so it waits until now.

        self._launcher, self._slots = Launcher(table, tape.groups, tape.isa), SlotPlan(tape.slots)

    def run(
        self, ids: NDArray[Any], mask: NDArray[np.bool_] | None, policy: Policy, cache: Cache, seed: Seed, logits: bool
    ) -> Result | None:
        """Runs ids [rows, time]. Returns None if it cannot read the cache.

        Reading the weights evicts everything from the processor's caches, so Python is ten times slower between two
        decoding steps. That is why this is NumPy and not PyTorch, and why a step takes a short way.
        """
        if (binding := bind(cache, self._slots)) is None:
            return None
        (rows, time), ids, position = ids.shape, ids.ravel(), cache.lengths
        if mask is None and time == 1 and rows <= CHUNK:
            origin = row = NUMBERS[:rows]
            counts = [1] * rows
        else:
            mask = np.ones((rows, time), bool) if mask is None else mask
            origin, counts = np.flatnonzero(mask), mask.sum(1).tolist()
            ids, row = ids[origin], origin // time
            position = position[row] + mask.cumsum(1).ravel()[origin] - 1
        tokens, launcher = len(ids), self._launcher
        hidden = np.empty((tokens, self._hidden.shape[1]), np.float32)
        observed = np.empty((tokens, self._columns.width), np.float32)
        scores = np.empty((tokens, self._vocab_size), np.float32) if logits and self._vocab_size else None
        length = self._length_without_head if scores is None else len(launcher.program)
        launcher.set_rows(binding.address, *_row_arrays(policy, seed))
        for start in range(0, tokens, CHUNK):  # Each chunk finds the earlier ones in the cache.
            chunk, size = slice(start, start + CHUNK), min(CHUNK, tokens - start)
            self._observed[:size] = 0
            launcher.ids[:size], launcher.row[:size] = ids[chunk], row[chunk]
            launcher.position[:size] = self._position[:size] = position[chunk]
            if scores is not None:
                self._words[self._logits_operands] = scores.__array_interface__["data"][0] + start * scores.strides[0]
            launcher.run(size, length, binding.make_room)
            hidden[chunk], observed[chunk] = self._hidden[:size], self._observed[:size]
        cache.advance(counts)
        return Result(ReplayedTrace((rows, time), self._columns, observed, origin), counts, hidden, scores)


def share_weights(tape: Tape, module: Recordable | nn.Module) -> list[object]:
    """Lets a program read the weights in place. Returns what keeps their memory alive."""
    weights = [*chain(module.parameters(), module.buffers())]
    require(all(type(weight) in (Tensor, nn.Parameter) for weight in weights), "a subclass of Tensor")
    require(all(map(has_storage, weights)), "a weight whose memory was freed")
    for weight in weights:
        tape.share(weight)
    return [(weight.untyped_storage(), memory_of(weight)) for weight in weights]


@lru_cache(maxsize=1)  # A decoding loop passes the same ones each time.
def _row_arrays(policy: Policy, seed: Seed) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    seeds = seed.numpy() if isinstance(seed, Tensor) else np.array([seed], np.int64)
    return np.ascontiguousarray(policy.values.numpy(), np.float32), seeds


def _record_head(tape: Tape, decoder: Recordable, policy: Policy, hidden: Tensor) -> NDArray[np.int64]:
    """Appends the head, if it ends in its format's own kernel.

    The logits are too wide for the scratch memory, so each run sets their address. This returns the words of the
    table that take it, or none if the head was left out.
    """
    length, head = len(tape.instructions), decoder.depth.head(decoder.head, policy)
    with suppress(UnsupportedError), use_kernels(False), Recorder(tape):
        logits, last = tape.value(head(hidden)), tape.instructions[-1]
        require(last.kernel and last.operands["out"] == logits, "more than a product")
        require(logits.width == decoder.config.shape.vocab_size <= decoder.embedding.num_embeddings, "a resized head")
        words, fields = [], list(INSTRUCTION.names or ())
        for index, step in enumerate(tape.instructions[length:], length):
            for name in [name for name, value in step.operands.items() if value == logits]:
                del step.operands[name]
                words.append(index * len(fields) + fields.index(name))
        return np.array(words)
    del tape.instructions[length:]
    return np.zeros(0, np.int64)
