"""The head's preview: all logits at 4 bits, and then the best at 8.

    preview = head(mean) + high halves · (x - mean)
    logits  = preview + low halves · (x - mean)      in the panels with the highest previews
    logits  = preview                                in the others

A panel is 128 consecutive tokens, whose weights share cache lines. Final hidden states lie close to their mean, so
subtracting it makes the error of 4 bits small.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tarry.kernels.formats import PANEL
from tarry.model.core.block import FullPrecision
from tarry.model.core.dispatch import primitive
from tarry.model.core.halves import halves_linear
from tarry.model.core.layers import Linear
from tarry.model.core.shape import Shape


class HeadPreview(FullPrecision):
    mean: Tensor
    mean_logits: Tensor

    def __init__(self, shape: Shape, exact_logits: int) -> None:
        super().__init__()
        self.panels = -(-exact_logits // PANEL)
        self.skipped_halves = shape.width * (shape.vocab_size - self.panels * PANEL)  # for each token
        self.register_buffer("mean", torch.zeros(shape.width))
        self.register_buffer("mean_logits", torch.zeros(shape.vocab_size))

    def forward(self, hidden: Tensor, head: Linear) -> Tensor:
        centred = (hidden - self.mean).to(hidden.dtype)
        return previewed_logits(centred, head.weight, head.scales, self.mean_logits, self.panels)

    def after_step(self, done: int, total: int) -> None:
        """Training changes the head, and only the logits of a mean of zero stay right."""
        self.mean.zero_()
        self.mean_logits.zero_()


@primitive
def previewed_logits(x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor, panels: int) -> Tensor:
    """x [tokens, width] -> [tokens, vocabulary]. A panel that ties with the last of the best is exact too."""
    reads = torch.eye(2).to(x).repeat_interleave(len(x), 0)[..., None]
    high, low = halves_linear(x.repeat(2, 1), reads, weight, scales).split(len(x))
    preview = high + bias.to(high.dtype)
    peaks = F.pad(preview, (0, -len(weight) % PANEL), value=-math.inf).unflatten(1, (-1, PANEL)).amax(2)
    is_exact = peaks >= peaks.topk(panels).values[:, -1:]
    return preview + low * is_exact.repeat_interleave(PANEL, 1)[:, : len(weight)]
