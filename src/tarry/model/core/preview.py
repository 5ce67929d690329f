"""The head's preview: all logits from 4-bit weights, and then the best from 8-bit ones.

    preview = the high halves of all channels, and the low halves of the few whose inputs are largest
    logits  = preview + the other low halves      in the panels with the highest previews
    logits  = preview                             in the other panels

A panel is 128 consecutive vocabulary entries. Their weights share cache lines, so one costs as much to read as all.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tarry.kernels.formats import PANEL
from tarry.model.core.dispatch import primitive
from tarry.model.core.halves import halves_linear, whole_and_low
from tarry.model.core.layers import Linear
from tarry.model.core.part import FullPrecision
from tarry.model.core.shape import Shape

WHOLE_CHANNELS = 1 / 16  # In SmolLM2, these make over half of the error of 4 bits.


class HeadPreview(FullPrecision):
    reads: Tensor  # [the preview and the rest, 2, width]: the halves that each reads

    def __init__(self, shape: Shape, exact_logits: int) -> None:
        super().__init__()
        self.panels, self.whole_channels = -(-exact_logits // PANEL), round(WHOLE_CHANNELS * shape.width)
        self.skipped_halves = (shape.width - self.whole_channels) * (shape.vocab_size - self.panels * PANEL)
        self.register_buffer("reads", torch.zeros(2, 2, shape.width))
        self._read_whole(torch.arange(self.whole_channels))

    def forward(self, hidden: Tensor, head: Linear) -> Tensor:
        return previewed_logits(hidden, self.reads, head.weight, head.scales, self.panels)

    def fit(self, mean_squares: Tensor, head: Linear) -> None:
        """Chooses the channels whose low halves matter most, from the mean squares [width] of the head's inputs."""
        _, low = whole_and_low(head.weight, head.scales, torch.float32)
        errors = mean_squares * low.square_().mean(0)
        self._read_whole(errors.topk(self.whole_channels).indices)

    def _read_whole(self, channels: Tensor) -> None:
        self.reads[0, 0], self.reads[0, 1] = 1, 0
        self.reads[0, 1, channels] = 1
        self.reads[1] = 1 - self.reads[0]


@primitive
def previewed_logits(x: Tensor, reads: Tensor, weight: Tensor, scales: Tensor | None, panels: int) -> Tensor:
    """x [tokens, width] -> [tokens, vocabulary]. A panel that ties with the last of the best is exact too."""
    both = halves_linear(x.repeat(2, 1), reads.to(x.dtype).repeat_interleave(len(x), 0), weight, scales)
    preview, rest = both.split(len(x))
    peaks = F.pad(preview, (0, -len(weight) % PANEL), value=-math.inf).unflatten(1, (-1, PANEL)).amax(2)
    is_exact = peaks >= peaks.topk(panels).values[:, -1:]
    return preview + rest * is_exact.repeat_interleave(PANEL, 1)[:, : len(weight)]
