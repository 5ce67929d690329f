"""Fits matrices to their moments: the scales of their inputs, the inputs to keep, and the rounding."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tarry.formats.lowbit.grid import Rounded, round_to_nearest
from tarry.formats.lowbit.layout import BLOCK, RESIDUAL_BITS, WIDTHS, padded
from tarry.formats.lowbit.matrix import LowBitMatrix, random_signs
from tarry.formats.lowbit.rotation import rotate
from tarry.quantizing.feedback import Factors, round_with_feedback
from tarry.quantizing.moments import GROUP, STRIP
from tarry.quantizing.widths import Worth

KEPT_RATIO = 8  # An input is kept if it matters this many times more than the mean, as those of attention sinks do.
# Inputs are divided by this power of their mean square. The best is 0 with perfect feedback, and 1/4 without any.
INPUT_POWER = 0.125
# A moment has correlations that other text lacks. So its diagonal is raised by a share of itself, and one of its mean.
# With GPTQ's usual light damping, feedback made a feed-forward network's error on other text larger than none did.
INPUT_DAMPING, OUTPUT_DAMPING = (0.5, 0.3), (1.0, 0.05)
WIDER_SHARES = (0.3, 0.1, 0.03)  # These shares of an embedding's blocks each get one more bit.
TINY = 1e-20


class Outputs(NamedTuple):
    """A matrix [outputs, inputs] with the moment of its outputs' gradients."""

    weights: Tensor
    moment: Tensor  # [groups, GROUP, GROUP]
    is_router: bool  # A gradient cannot see a change in a router's choice, so a router takes the most bits.

    def column_worth(self) -> Tensor:
        squares = self.moment.diagonal(dim1=1, dim2=2).flatten()[: len(self.weights)]
        return squares @ self.weights.square()

    def factors(self) -> Factors:
        return Factors.of(_damp(self.moment.clone(), OUTPUT_DAMPING))

    def worth(self, scales: Tensor, input_cost: Tensor) -> Worth:
        """`input_cost` is what an error of 1 in a rotated weight adds to its output's mean square."""
        inverse_squares = scales.square().reciprocal().masked_fill(scales == 0, 0)
        variances = self.weights.square() @ inverse_squares / len(scales)
        rows = variances * self.factors().pivots.flatten()[: len(variances)] * input_cost
        return Worth(rows + math.inf if self.is_router else rows, len(scales), int((scales == 0).sum()))


def input_scales(squares: Tensor, column_worth: Tensor) -> Tensor:
    """The scale of each input, rounded to bfloat16, from its mean square and its weights' worth. A kept one has 0."""
    squares, column_worth = (x.double() / x.mean().clamp(min=TINY) for x in (squares, column_worth))
    importance = (squares * column_worth).sqrt()
    squares, column_worth = (x + 0.01 * x.median() + 1e-12 for x in (squares, column_worth))
    scales = column_worth ** (0.5 - INPUT_POWER) / squares**INPUT_POWER
    scales = scales / scales.median() * random_signs(len(scales))
    return scales.masked_fill(importance > KEPT_RATIO * importance.mean(), 0).bfloat16().float()


def input_factors(moment: Tensor, scales: Tensor) -> Factors:
    """Those of the scaled and rotated inputs. `moment` is overwritten."""
    moment.mul_(scales).mul_(scales[:, None])
    if padding := padded(len(scales)) - len(scales):
        moment = F.pad(moment, (0, padding, 0, padding))
    for strip in (*_damp(moment, INPUT_DAMPING).split(STRIP), *moment.T.split(STRIP)):
        strip.copy_(rotate(strip))
    return Factors.of(moment)


def _damp(moment: Tensor, shares: tuple[float, float]) -> Tensor:
    diagonal = moment.diagonal(dim1=-2, dim2=-1)
    diagonal += shares[0] * diagonal + shares[1] * diagonal.mean() + TINY
    return moment


def grouped_by_input(
    block: nn.Module, leaders: Mapping[str, str], moments: Mapping[str, Tensor]
) -> dict[str, dict[str, Outputs]]:
    """The matrices whose outputs have a moment, by their leader and their own name."""
    groups: dict[str, dict[str, Outputs]] = {}
    for name, leader in leaders.items():
        if name in moments:
            weights, is_router = block.get_parameter(f"{name}.weight"), "router" in name.split(".")
            groups.setdefault(leader, {})[name] = Outputs(weights, moments[name], is_router)
    return groups


def shared_scales(squares: Tensor, members: Mapping[str, Outputs]) -> Tensor:
    """For matrices that take the same input."""
    return input_scales(squares, torch.stack([each.column_worth() for each in members.values()]).sum(0))


def fit_matrix(outputs: Outputs, scales: Tensor, inputs: Factors, widths: Tensor) -> LowBitMatrix:
    across = outputs.factors().feedback

    def rounding(rotated: Tensor, rows: slice) -> list[Rounded]:
        return [round_with_feedback(rotated, widths[rows], inputs.feedback, across[rows.start // GROUP :])]

    return LowBitMatrix.fitted(outputs.weights, scales.bfloat16(), rounding, GROUP)


def fit_head(weights: Tensor, moment: Tensor, width: int) -> LowBitMatrix:
    """Every token's row has the same width, since a text that it was not fitted on may need any."""
    scales = input_scales(moment.diagonal(), weights.norm(dim=0).square())
    feedback = input_factors(moment, scales).feedback

    def rounding(rotated: Tensor, rows: slice) -> list[Rounded]:
        first = round_with_feedback(rotated, torch.full((len(rotated),), width), feedback)
        return [
            first,
            round_with_feedback(rotated - first.values(), torch.full_like(first.bits, RESIDUAL_BITS), feedback),
        ]

    return LowBitMatrix.fitted(weights, scales.bfloat16(), rounding)


def fit_embedding(weights: Tensor, ids: Tensor, width: int) -> LowBitMatrix:
    """Every row has at least this width. A vocabulary keeps its common tokens together, and their blocks get more."""
    counts = F.pad(ids.bincount(minlength=len(weights)), (0, -len(weights) % BLOCK)).view(-1, BLOCK).sum(1)
    ranks = counts.argsort(descending=True, stable=True).argsort() / len(counts)
    extra = (ranks[:, None] < torch.tensor(WIDER_SHARES)).sum(1)
    widths = (width + extra).clamp(max=WIDTHS[-1]).repeat_interleave(BLOCK)

    def rounding(rotated: Tensor, rows: slice) -> list[Rounded]:
        return [round_to_nearest(rotated, widths[rows])]

    return LowBitMatrix.fitted(weights, random_signs(weights.shape[1]).bfloat16(), rounding)


def named_tensors(by_layer: Mapping[str, LowBitMatrix]) -> dict[str, Tensor]:
    return {f"{name}.{role}": x for name, matrix in by_layer.items() for role, x in matrix.tensors.items()}
