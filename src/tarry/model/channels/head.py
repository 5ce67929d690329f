"""The head's preview: all logits from 4-bit weights, and then the best from 8-bit ones.

    preview = the high halves of all channels, and the low halves of the few whose inputs are largest
    logits  = preview + the other low halves      in the panels with the highest previews
    logits  = preview                             in the other panels

A panel is 128 consecutive vocabulary entries. Their weights share cache lines, so one costs as much to read as all.
"""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tarry.formats.int8.layout import PANEL
from tarry.formats.matrix import Matrix
from tarry.kernels.dispatch import is_plain, kernels_allowed, primitive
from tarry.kernels.eager import run_kernels
from tarry.kernels.instructions import Emitter, Kernel, Op
from tarry.model.channels.halves import HALF_BITS, KERNELS, emit_halves_linear, halves_linear, has_kernel, whole_and_low
from tarry.model.core.head import Head
from tarry.model.core.layers import Linear
from tarry.model.core.part import FullPrecision
from tarry.model.core.shape import Shape
from tarry.model.native.primitives import records
from tarry.model.native.tape import Tape, require

WHOLE_CHANNELS = 1 / 16  # In SmolLM2, these make over half of the error of 4 bits.


class HeadPreview(FullPrecision):
    reads: Tensor  # [the preview and the rest, 2, width]: the halves that each reads

    def __init__(self, shape: Shape, exact_logits: int) -> None:
        super().__init__()
        self.panels, self.whole_channels = -(-exact_logits // PANEL), round(WHOLE_CHANNELS * shape.width)
        self.skipped_halves = (shape.width - self.whole_channels) * (shape.vocab_size - self.panels * PANEL)
        self.register_buffer("reads", torch.zeros(2, 2, shape.width))
        self._read_whole(torch.arange(self.whole_channels))

    def fit(self, mean_squares: Tensor, head: Linear) -> None:
        """Chooses the channels whose low halves matter most, from the mean squares [width] of the head's inputs."""
        _, low = whole_and_low(head.matrix, torch.float32)
        errors = mean_squares * low.square_().mean(0)
        self._read_whole(errors.topk(self.whole_channels).indices)

    def _read_whole(self, channels: Tensor) -> None:
        self.reads[0, 0], self.reads[0, 1] = 1, 0
        self.reads[0, 1, channels] = 1
        self.reads[1] = 1 - self.reads[0]


class PreviewedHead(Head):
    def __init__(self, linear: Any, preview: HeadPreview) -> None:
        self.linear, self._preview = linear, preview

    def __call__(self, hidden: Tensor, row_tokens: int | Tensor = 1) -> Tensor:
        arguments = self._preview.reads, self.linear.matrix, self._preview.panels
        if kernels_allowed() and is_plain(hidden) and _fits_kernels(hidden, *arguments):
            return run_kernels(partial(_emit_preview, *arguments), hidden, self.linear.out_features)
        logits = previewed_logits(hidden.reshape(-1, hidden.shape[-1]), *arguments)
        return logits if hidden.ndim == 2 else logits.view(*hidden.shape[:-1], self.linear.out_features)

    def skipped_bits(self) -> list[int]:
        return [HALF_BITS * self._preview.skipped_halves]


class PartlyPreviewedHead(PreviewedHead):
    """For a batch in which some rows are at budget 1, and so get the exact logits."""

    def __init__(self, linear: Any, preview: HeadPreview, is_routed: Tensor) -> None:
        super().__init__(linear, preview)
        self._is_routed = is_routed  # [rows]

    def __call__(self, hidden: Tensor, row_tokens: int | Tensor = 1) -> Tensor:
        is_previewed = self._is_routed.repeat_interleave(row_tokens)
        return self.linear(hidden).index_put((is_previewed,), super().__call__(hidden[is_previewed]))

    def skipped_bits(self) -> list[int]:
        return (self._is_routed * super().skipped_bits()[0]).tolist()


@primitive
def previewed_logits(x: Tensor, reads: Tensor, matrix: Matrix, panels: int) -> Tensor:
    """x [tokens, width] -> [tokens, vocabulary]. A panel that ties with the last of the best is exact too."""
    both = halves_linear(x.repeat(2, 1), reads.to(x.dtype).repeat_interleave(len(x), 0), matrix)
    (preview, rest), vocab_size = both.chunk(2), matrix.shape[0]
    peaks = F.pad(preview, (0, -vocab_size % PANEL), value=-math.inf).unflatten(1, (-1, PANEL)).amax(2)
    is_exact = peaks >= peaks.topk(panels).values[:, -1:]
    return preview + rest * is_exact.repeat_interleave(PANEL, 1)[:, :vocab_size]


@records(previewed_logits)
def _record_preview(tape: Tape, x: Tensor, reads: Tensor, matrix: Matrix, panels: int) -> Tensor:
    require(_fits_kernels(x, reads, matrix, panels), "a preview that does not fit the head")
    out = tape.like(tape.value(x), matrix.shape[0])
    _emit_preview(reads, matrix, panels, tape, out, tape.value(x))
    return tape.define(x.new_zeros(len(x), matrix.shape[0]), out)


def _fits_kernels(x: Tensor, reads: Tensor, matrix: Matrix, panels: int) -> bool:
    vocab_size, width = matrix.shape
    has_shape = x.shape[-1] == width and reads.shape == (2, 2, width) and 0 < panels <= -(-vocab_size // PANEL)
    return has_shape and is_plain(reads) and reads.is_contiguous() and has_kernel(matrix)


def _emit_preview(reads: Tensor, matrix: Matrix, panels: int, emitter: Emitter, out: Any, x: Any) -> None:
    vocab_size, width = matrix.shape
    best, peaks = (emitter.like(x, -(-vocab_size // PANEL)) for _ in range(2))
    emit_halves_linear(emitter, matrix, {"out": out, "a": x, "e": emitter.value(reads)})
    choice = {"out": best, "a": out, "d": peaks}
    emitter.call(Op.CALL, Kernel(KERNELS, "choose_panels"), choice, size=vocab_size, target=panels)
    emit_halves_linear(emitter, matrix, {"out": out, "a": x, "e": emitter.value(reads, 2 * width), "f": best})
