"""A recorded forward pass, ready to run on any tokens."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tarry.kernels.instructions import CHUNK, EVERY_TOKEN, Op
from tarry.kernels.launch import LOCK, Launcher
from tarry.model.core.cache import Cache
from tarry.model.core.context import ForwardContext, Policy
from tarry.model.core.dispatch import use_kernels
from tarry.model.core.tokens import Layout
from tarry.model.core.trace import Trace
from tarry.model.native.assembler import assemble
from tarry.model.native.binding import bind
from tarry.model.native.recorder import Recorder
from tarry.model.native.replay import Observer, ReplayedTrace
from tarry.model.native.runner import Stepper
from tarry.model.native.tape import Tape, UnsupportedError, require

if TYPE_CHECKING:
    from tarry.model.decoder import Decoder

EXAMPLE_TOKENS = 2  # with one, an operation across tokens would look like one within a token


class Program:
    def __init__(self, decoder: Decoder, policy: Policy) -> None:
        """Record for every policy of this type. Raises UnsupportedError if the decoder does not fit."""
        tape = self._tape = Tape()  # it also keeps alive the storage that the table points to
        policy = replace(policy, values=policy.values.detach().float().clone())
        self._policy_values = policy.values.numpy()
        weights = [*chain(decoder.parameters(), decoder.buffers())]
        require(all(type(weight) in (Tensor, nn.Parameter) for weight in weights), "a subclass of Tensor")
        self._storages = [weight.untyped_storage() for weight in weights]
        for tensor in (*weights, policy.values):
            tape.share(tensor)

        ids = torch.zeros(EXAMPLE_TOKENS, dtype=torch.long)
        layout, position = Layout.of(ids[None]), tape.new(1, EVERY_TOKEN)
        tape.define(ids, EVERY_TOKEN)
        tape.define_group(layout, EVERY_TOKEN, tape.compute(Op.COPY, 1, position))  # a trace may pin the copy
        ctx = ForwardContext(Trace((1, EXAMPLE_TOKENS)), policy)
        with use_kernels(False), Recorder(tape):
            hidden = decoder.run_packed(ids, layout, ctx)

        self._observer = Observer(tape, ctx.trace)
        result = tape.compute(Op.COPY, hidden.shape[1], tape.value(hidden))
        self._body, self._vocab_size = len(tape.instructions), _record_head(tape, decoder.head, hidden)
        table, scratch = assemble(tape.instructions, [result.register, position.register, *self._observer.registers])
        self._launcher = Launcher(table, tape.groups)
        self._hidden, self._position = scratch[:, : result.width], scratch[:, result.width]
        self._observed = scratch[:, result.width + 1 :][:, : self._observer.width]

    def run(
        self, input_ids: Tensor, mask: Tensor | None, policy: Policy, cache: Cache, seed: int
    ) -> tuple[Tensor, Trace] | None:
        """In NumPy, which takes a fraction of PyTorch's time for each small operation."""
        if (binding := bind(cache, self._tape.slots)) is None:
            return None
        (rows, time), ids = input_ids.shape, input_ids.numpy().ravel()
        if mask is None:
            origin, counts = np.arange(rows * time), time
            row, column = np.divmod(origin, time)
        else:
            origin, counts = np.flatnonzero(mask.numpy()), mask.numpy().sum(1)
            ids, row, column = ids[origin], origin // time, mask.numpy().cumsum(1).ravel()[origin] - 1
        position, launcher = cache.lengths[row] + column, self._launcher
        hidden = np.empty((len(ids), self._hidden.shape[1]), np.float32)
        observed = np.empty((len(ids), self._observer.width), np.float32)
        for start in range(0, len(ids), CHUNK):  # each chunk finds the earlier ones in the cache
            at, size = slice(start, start + CHUNK), min(CHUNK, len(ids) - start)
            with LOCK:
                self._policy_values[...] = policy.values.numpy()
                self._observed[:size] = 0
                launcher.ids[:size], launcher.row[:size] = ids[at], row[at]
                launcher.position[:size] = self._position[:size] = position[at]
                launcher.run(size, self._body, binding.address, seed, binding.make_room)
                hidden[at], observed[at] = self._hidden[:size], self._observed[:size]
        cache.lengths += counts
        return torch.from_numpy(hidden), ReplayedTrace((rows, time), self._observer, observed, origin)

    def stepper(self, policy: Policy, cache: Cache, seed: int) -> Stepper | None:
        """Between two steps the weights flush every cache, and each line of Python then takes ten times as long."""
        binding, rows, launcher = bind(cache, self._tape.slots), cache.rows, self._launcher
        if binding is None or not self._vocab_size or rows > CHUNK:
            return None
        origin, values, head = np.arange(rows), policy.values.numpy(), launcher.program[-1]
        observed, position = self._observed[:rows], self._position[:rows]

        def step(ids: list[int]) -> tuple[NDArray[np.float32], Trace]:
            logits = np.empty((rows, self._vocab_size), np.float32)
            with LOCK:
                self._policy_values[...], observed[...] = values, 0
                launcher.ids[:rows], launcher.row[:rows] = ids, origin
                launcher.position[:rows] = position[...] = cache.lengths
                head["out"], head["out_stride"] = logits.__array_interface__["data"][0], 4 * self._vocab_size
                launcher.run(rows, len(launcher.program), binding.address, seed, binding.make_room)
                trace = ReplayedTrace((rows, 1), self._observer, observed.copy(), origin)
            cache.lengths += 1
            return logits, trace

        return step


def _record_head(tape: Tape, head: nn.Module, hidden: Tensor) -> int:
    """As one last instruction, whose output each step places. Returns its width, or 0 if it is not that simple."""
    body = len(tape.instructions)
    with suppress(UnsupportedError), use_kernels(False), Recorder(tape):
        logits = tape.value(head(hidden))
        if len(tape.instructions) == body + 1 and tape.instructions[-1].operands.pop("out") == logits:
            return logits.width
    del tape.instructions[body:]
    return 0
