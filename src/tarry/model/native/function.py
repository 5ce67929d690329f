"""Records a small module whose tokens do not see each other, so that it runs in one launch."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from tarry.kernels.dispatch import use_kernels
from tarry.kernels.instructions import CHUNK, EVERY_TOKEN, Op
from tarry.model.native.assembler import assemble, group_linear_layers
from tarry.model.native.program import EXAMPLE_TOKENS, share_weights
from tarry.model.native.recorder import Recorder
from tarry.model.native.tape import Tape

Floats = NDArray[np.float32]


class NativeFunction:
    """The module takes ids [tokens] and floats [tokens, width], and returns several [tokens, any width].

    Its callers hold the lock, from checking that the module is unchanged until it returns.
    """

    @torch.no_grad()
    def __init__(self, module: nn.Module, width: int) -> None:
        """Raises UnsupportedError if an operation has no kernel."""
        tape = self._tape = Tape()
        self._storages, given = share_weights(tape, module), tape.new(width, EVERY_TOKEN)
        ids = tape.define(torch.zeros(EXAMPLE_TOKENS, dtype=torch.long), EVERY_TOKEN)
        x = tape.define(torch.zeros(EXAMPLE_TOKENS, width), given)
        with use_kernels(False), Recorder(tape):
            outputs = module(ids, x)
        kept = [given, *(tape.compute(Op.COPY, output.shape[1], tape.value(output)) for output in outputs)]
        table, scratch = assemble(group_linear_layers(tape), [x.register for x in kept], tape.isa)
        self._input, *self._outputs, _ = np.split(scratch, np.cumsum([x.width for x in kept]), axis=1)

        from tarry.kernels.launch import Launcher  # Importing Numba is slow, so it waits until now.

        self._launcher = Launcher(table, tape.groups, tape.isa)

    def __call__(self, ids: list[int], x: list[Floats]) -> list[list[Floats]]:
        """Returns each token's outputs."""
        launcher, results = self._launcher, []
        for start in range(0, len(ids), CHUNK):
            size = min(CHUNK, len(ids) - start)
            launcher.ids[:size], self._input[:size] = ids[start : start + size], x[start : start + size]
            launcher.run(size, len(launcher.program))
            results += [[output[token].copy() for output in self._outputs] for token in range(size)]
        return results
