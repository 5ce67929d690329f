"""A recorded forward pass, ready to run on any few tokens."""

from __future__ import annotations

from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from tarry.kernels.instructions import EVERY_TOKEN
from tarry.kernels.launch import LOCK, launch
from tarry.model.core.cache import Cache
from tarry.model.core.call import Call
from tarry.model.core.layout import Layout
from tarry.model.core.native_switch import use_kernels
from tarry.model.core.policy import Policy
from tarry.model.core.trace import Trace
from tarry.model.native.assembler import assemble
from tarry.model.native.binding import bind
from tarry.model.native.recorder import Recorder
from tarry.model.native.replay import Observer, ReplayedTrace
from tarry.model.native.tape import Tape, require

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
        tape.define_group(layout, EVERY_TOKEN, position)
        call = Call(Trace((1, EXAMPLE_TOKENS)), policy)
        with use_kernels(False), Recorder(tape):
            hidden = decoder.run_packed(ids, layout, call)

        self._observer = Observer(tape, call.trace)
        result = tape.value(hidden).register
        self._table, self._scratch = assemble(tape.instructions, [result, position.register, self._observer.register])
        self._hidden, self._position = self._scratch[:, : result.width], self._scratch[:, result.width]
        self._observed = self._scratch[:, result.width + 1 :][:, : self._observer.register.width]

    def run(
        self, input_ids: Tensor, mask: Tensor | None, policy: Policy, cache: Cache, seed: int
    ) -> tuple[Tensor, Trace] | None:
        """In NumPy, which takes a fraction of PyTorch's time for each small operation."""
        rows, time = input_ids.shape
        real = np.ones((rows, time), bool) if mask is None else mask.numpy()
        origin, counts = np.flatnonzero(real), real.sum(1)
        ids = input_ids.numpy().ravel()[origin].astype(np.int64)
        position = (cache.lengths[:, None] + real.cumsum(1) - 1).ravel()[origin]
        if (slots := bind(cache, self._tape.slots, int(counts.max()))) is None:
            return None
        with LOCK:
            self._policy_values[...] = policy.values.numpy()
            self._position[: len(ids)] = position
            self._observed[: len(ids)] = 0
            launch(self._table, self._tape.groups, slots, ids, origin // time, position, seed)
            hidden, observed = self._hidden[: len(ids)].copy(), self._observed[: len(ids)].copy()
        cache.lengths += counts
        return torch.from_numpy(hidden), ReplayedTrace((rows, time), self._observer, observed, origin)
