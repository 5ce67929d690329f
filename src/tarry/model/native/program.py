"""A recorded forward pass, ready to run on any tokens."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tarry.kernels import process
from tarry.kernels.instructions import CHUNK, EVERY_TOKEN, INSTRUCTION, Op
from tarry.model.core.cache import Cache
from tarry.model.core.context import ForwardContext
from tarry.model.core.dispatch import has_storage, use_kernels
from tarry.model.core.noise import Seed
from tarry.model.core.policy import Policy
from tarry.model.core.tokens import Layout
from tarry.model.core.trace import Trace
from tarry.model.native.assembler import assemble, group_linear_layers
from tarry.model.native.binding import SlotPlan, bind
from tarry.model.native.recorder import Recorder
from tarry.model.native.replay import ReplayedTrace, TraceColumns
from tarry.model.native.tape import Tape, UnsupportedError, require

# The ids, and how many each row has if that is not one -> every token's logits, and a trace.
# It gives None, and does nothing, if the weights or the cache may have moved.
NativeStep = Callable[[list[int], list[int] | None], tuple[NDArray[np.float32], Trace] | None]

EXAMPLE_TOKENS = 2  # With one token, an operation across tokens would look like one within a token.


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
        weights = [*chain(decoder.parameters(), decoder.buffers())]
        require(all(type(weight) in (Tensor, nn.Parameter) for weight in weights), "a subclass of Tensor")
        require(all(map(has_storage, weights)), "a weight whose memory was freed")
        self._storages = [weight.untyped_storage() for weight in weights]
        for weight in weights:
            tape.share(weight)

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
        tape.instructions = group_linear_layers(tape.instructions)
        self._length_without_head = len(tape.instructions)
        self._logits_operands = _record_head(tape, decoder, policy, tape.define(hidden, result))
        self._vocab_size = decoder.config.shape.vocab_size if len(self._logits_operands) else 0
        table, scratch = assemble(tape.instructions, [result.register, position.register, *self._columns.registers])
        self._words = table.view(np.int64)
        self._words[self._logits_operands + 1] = 4 * self._vocab_size  # An operand's stride follows its address.
        self._hidden, self._position = scratch[:, : result.width], scratch[:, result.width]
        self._observed = scratch[:, result.width + 1 :][:, : self._columns.width]

        from tarry.kernels.launch import Launcher  # Importing Numba is slow, so it waits until now.

        self._launcher, self._slots = Launcher(table, tape.groups, tape.isa), SlotPlan(tape.slots)

    def run(
        self, input_ids: Tensor, mask: Tensor | None, policy: Policy, cache: Cache, seed: Seed
    ) -> tuple[Tensor, Trace] | None:
        """Returns the final hidden states [tokens, width] and the trace, or None if it cannot read the cache."""
        if (binding := bind(cache, self._slots)) is None:
            return None
        # This is NumPy, because it has much less overhead than PyTorch on small arrays.
        (rows, time), ids = input_ids.shape, input_ids.numpy().ravel()
        if mask is None:
            origin, counts = np.arange(rows * time), [time] * rows
            row, column = np.divmod(origin, time)
        else:
            origin, counts = np.flatnonzero(mask.numpy()), mask.numpy().sum(1).tolist()
            ids, row, column = ids[origin], origin // time, mask.numpy().cumsum(1).ravel()[origin] - 1
        position, launcher, row_arrays = cache.lengths[row] + column, self._launcher, _row_arrays(policy, seed)
        hidden = np.empty((len(ids), self._hidden.shape[1]), np.float32)
        observed = np.empty((len(ids), self._columns.width), np.float32)
        for start in range(0, len(ids), CHUNK):  # Each chunk finds the earlier ones in the cache.
            chunk, size = slice(start, start + CHUNK), min(CHUNK, len(ids) - start)
            self._observed[:size] = 0
            launcher.ids[:size], launcher.row[:size] = ids[chunk], row[chunk]
            launcher.position[:size] = self._position[:size] = position[chunk]
            launcher.set_rows(binding.address, *row_arrays)
            launcher.run(size, self._length_without_head, binding.make_room)
            hidden[chunk], observed[chunk] = self._hidden[:size], self._observed[:size]
        cache.advance(counts)
        return torch.from_numpy(hidden), ReplayedTrace((rows, time), self._columns, observed, origin)

    def logits(self, hidden: Tensor) -> Tensor | None:
        """Runs the head alone, on hidden [tokens, width]. Returns None if the head was not recorded."""
        if not self._vocab_size:
            return None
        logits, launcher = hidden.new_empty(len(hidden), self._vocab_size), self._launcher
        for start in range(0, len(hidden), CHUNK):
            chunk = hidden[start : start + CHUNK].detach().numpy()
            self._hidden[: len(chunk)], self._words[self._logits_operands] = chunk, logits[start].data_ptr()
            launcher.run(len(chunk), len(launcher.program), start=self._length_without_head)
        return logits

    def step_function(self, policy: Policy, cache: Cache, seed: Seed) -> NativeStep | None:
        """A decoding step for the cache's present rows and up to CHUNK tokens, with as little Python as possible.

        Reading the weights evicts everything from the processor's caches, so Python is ten times slower between steps.
        """
        rows, launcher, moves = cache.rows, self._launcher, process.moves
        if not self._vocab_size or rows > CHUNK:
            return None
        numbers, ones, row_arrays = np.arange(rows), [1] * rows, _row_arrays(policy, seed)

        def step(ids: list[int], counts: list[int] | None) -> tuple[NDArray[np.float32], Trace] | None:
            size, time, row, origin, position = len(ids), 1, numbers, numbers, cache.lengths
            if counts:
                time, row = max(counts), numbers.repeat(counts)
                column = np.array([column for count in counts for column in range(count)])
                origin, position = row * time + column, position[row] + column
            logits = np.empty((size, self._vocab_size), np.float32)
            with process.LOCK:
                if process.moves != moves or (binding := bind(cache, self._slots)) is None:
                    return None
                observed = self._observed[:size]
                observed[...] = 0
                launcher.ids[:size], launcher.row[:size] = ids, row
                launcher.position[:size] = self._position[:size] = position
                self._words[self._logits_operands] = logits.__array_interface__["data"][0]
                launcher.set_rows(binding.address, *row_arrays)
                launcher.run(size, len(launcher.program), binding.make_room)
                trace = ReplayedTrace((rows, time), self._columns, observed.copy(), origin)
            cache.advance(counts or ones)
            return logits, trace

        return step


def _row_arrays(policy: Policy, seed: Seed) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    seeds = seed.numpy() if isinstance(seed, Tensor) else np.array([seed], np.int64)
    return np.ascontiguousarray(policy.values.numpy(), np.float32), seeds


def _record_head(tape: Tape, decoder: Recordable, policy: Policy, hidden: Tensor) -> NDArray[np.int64]:
    """Appends the head, if all rows have the same and it ends in a product.

    The logits are too wide for the scratch memory, so each run sets their address. This returns the words of the
    table that take it, or none if the head was left out.
    """
    length, preview = len(tape.instructions), None if policy.unrouted_rows == "all" else decoder.depth.preview
    head = decoder.head if preview is None else partial(preview, head=decoder.head)
    with suppress(UnsupportedError), use_kernels(False), Recorder(tape):
        require(preview is None or policy.unrouted_rows == "none", "two heads")
        logits, last = tape.value(head(hidden)), tape.instructions[-1]
        require(last.op == Op.LINEAR and last.operands["out"] == logits, "more than a product")
        require(logits.width == decoder.config.shape.vocab_size <= len(decoder.embedding.weight), "a resized head")
        words, fields = [], list(INSTRUCTION.names or ())
        for index, step in enumerate(tape.instructions[length:], length):
            for name in [name for name, value in step.operands.items() if value == logits]:
                del step.operands[name]
                words.append(index * len(fields) + fields.index(name))
        return np.array(words)
    del tape.instructions[length:]
    return np.zeros(0, np.int64)
