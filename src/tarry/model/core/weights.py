"""The formats in which a matrix can be stored. Norms, biases and activations keep their own type.

A stored matrix is a `weight` tensor and, in a quantized format, a `scales` tensor. Only the format knows how the two
relate, so a new format is a subclass here and a case in the kernels.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from tarry.errors import TarryError
from tarry.kernels.formats import (
    COLUMNS,
    INPUT_GROUP,
    PANEL,
    SMALLEST_PEAK,
    WEIGHT_GROUP,
    Storage,
    blocked_rows,
    place_in_panel,
)
from tarry.kernels.isa import instruction_set

SCALES_TYPE = torch.int16  # Scales are the bits of bfloat16, so that casting a model leaves them alone.
SEARCHED_SCALES = 8
QUANTIZE_CHUNK = 1 << 20  # This many values are quantized at a time, so that no float32 copy of a matrix is made.


@dataclass(frozen=True)
class WeightFormat:
    """The base class stores plain floating-point numbers."""

    dtype: torch.dtype
    kernel: Storage | None = None  # This is None if the kernels cannot read the format.

    @property
    def name(self) -> str:
        return storage_name(self.dtype)

    @property
    def is_quantized(self) -> bool:
        return not self.dtype.is_floating_point

    @property
    def bytes_per_weight(self) -> float:
        """A quantized weight's share of its scale is included."""
        return self.dtype.itemsize + self.is_quantized * SCALES_TYPE.itemsize / WEIGHT_GROUP

    def scales_shape(self, shape: torch.Size) -> torch.Size | None:
        """The shape of the scales of a matrix [outputs, inputs], or None if it has no scales."""
        return None

    def quantize(self, source: Tensor, weight: Tensor, scales: Tensor | None, name: str) -> None:
        """Stores `source` into `weight` and `scales`. `name` is for error messages."""
        weight.copy_(source)

    def dequantize(self, weight: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
        return weight.to(dtype)

    def linear(self, x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None) -> Tensor:
        """The kernels' product in PyTorch. It rounds x as they do, unless x is on a GPU or takes gradients."""
        if _quantizes_inputs(x) and instruction_set().quantized_width(self.kernel, *weight.shape):
            x = x.bfloat16().float()
        return F.linear(x, weight.to(x.dtype), bias)


def _quantizes_inputs(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and not x.requires_grad and not torch.compiler.is_compiling()


class Int8Format(WeightFormat):
    """Symmetric int8, with a scale for each output and each group of inputs.

    In memory, the tensors have their usual shapes but are in the kernels' order, which `kernels/formats.py` describes.
    `pack` and `unpack` convert from and to plain rows, which files and state dicts hold.
    """

    def scales_shape(self, shape: torch.Size) -> torch.Size:
        return torch.Size([shape[0], -(-shape[1] // WEIGHT_GROUP)])

    @torch.no_grad()
    def quantize(
        self, source: Tensor, weight: Tensor, scales: Tensor | None, name: str, importance: Tensor | None = None
    ) -> None:
        assert scales is not None
        for rows in _chunks(weight):
            integers, scale = quantize_plain(source[rows].to(weight.device, torch.float32), importance)
            if not scale.isfinite().all():
                raise TarryError(
                    f"{name} holds values that are not finite, which int8 cannot store; restore the weights"
                )
            _pack_rows(integers, scale, weight, scales, rows)

    def fits(self, integers: Tensor | None, plain_scales: Tensor | None, shape: torch.Size) -> bool:
        """Whether these are plain rows of a matrix of this shape. Format 1 has one scale for each whole row."""
        if integers is None or plain_scales is None or integers.shape != shape or len(shape) != 2:
            return False
        return plain_scales.is_floating_point() and plain_scales.shape in (self.scales_shape(shape), shape[:1])

    @torch.no_grad()
    def pack(self, integers: Tensor, plain_scales: Tensor, weight: Tensor, scales: Tensor) -> None:
        plain_scales = plain_scales.to(weight.device, torch.bfloat16).view(len(weight), -1).expand(scales.shape)
        for rows in _chunks(weight):
            _pack_rows(integers[rows].to(weight.device), plain_scales[rows], weight, scales, rows)

    def unpack(self, weight: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        """The integers [outputs, inputs], and their bfloat16 scales [outputs, groups]."""
        if scales.dtype != SCALES_TYPE:  # They are a state dict's, as under `functional_call`.
            return weight, scales.view(len(weight), -1)
        integers, plain_scales = torch.empty_like(weight), torch.empty_like(scales)
        for rows in _chunks(weight, weight.numel()):
            if rows.start >= blocked_rows(*weight.shape):
                integers[rows], plain_scales[rows] = weight[rows], scales[rows]
                continue
            high, low = _halves(weight, rows)
            places = torch.cat([high << 4 | low & 15, high & 240 | low >> 4], -1) ^ 128
            _by_place(integers[rows].view(torch.uint8), high).copy_(places.unflatten(-1, (-1, 4, 4, 4)))
            plain_scales[rows].unflatten(0, (-1, COLUMNS)).copy_(_block_scales(scales, rows))
        return integers, plain_scales.view(torch.bfloat16)

    def dequantize(self, weight: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
        assert scales is not None
        return dequantize_plain(*self.unpack(weight, scales), dtype)

    def lookup(self, ids: Tensor, weight: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        """`F.embedding`, which reads only the rows that it needs."""
        if scales.dtype != SCALES_TYPE:
            return F.embedding(ids, self.dequantize(weight, scales, dtype))
        (_, inputs), groups, blocked = weight.shape, scales.shape[1], blocked_rows(*weight.shape)
        integers, row_scales, row = F.embedding(ids, weight), F.embedding(ids, scales), ids[..., None]
        if blocked:
            is_blocked, row = row < blocked, row.clamp(max=blocked - 1)
            panel, column = row - row % PANEL, row % COLUMNS
            place, stride = place_in_panel(row), (blocked - panel).clamp(max=PANEL) // 2
            channels = torch.arange(inputs, device=ids.device)
            byte = panel * (inputs // 2) + place % stride + stride * channels
            high, low = (half[byte] >> place // stride * 4 & 15 for half in weight[:blocked].view(2, -1))
            integers = torch.where(is_blocked, 16 * high + low - 128, integers)
            stored = scales.flatten()[(row - column) * groups + column + COLUMNS * channels[:groups]]
            row_scales = torch.where(is_blocked, stored, row_scales)
        return dequantize_plain(integers, row_scales.view(torch.bfloat16), dtype)

    def linear(self, x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None) -> Tensor:
        dense = self.dequantize(weight, scales, x.dtype)
        output = self.with_quantized_inputs(lambda inputs, rows: F.linear(inputs, dense[rows]), x, weight)
        return output if bias is None else output + bias.to(output.dtype)

    def with_quantized_inputs(self, product: Callable[[Tensor, slice], Tensor], x: Tensor, weight: Tensor) -> Tensor:
        """Joins `product(inputs, rows)` over the weight's rows. The blocked rows get x as the kernels round it."""
        blocked = blocked_rows(*weight.shape)
        if not (blocked and _quantizes_inputs(x)):
            return product(x, slice(None))
        groups = _grouped(x, INPUT_GROUP)
        peaks = groups.abs().amax(-1, keepdim=True).clamp(min=SMALLEST_PEAK)
        rounded = ((groups * (torch.full_like(peaks, 127) / peaks)).round() * (peaks * (1 / 127))).flatten(-2)
        return torch.cat([product(rounded, slice(blocked)), product(x, slice(blocked, None))], -1)


def _grouped(values: Tensor, size: int) -> Tensor:
    """[..., n] -> [..., groups, size], padded with zeros."""
    padding = -values.shape[-1] % size
    return (F.pad(values, (0, padding)) if padding else values).unflatten(-1, (-1, size))


def quantize_plain(rows: Tensor, importance: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """float32 [outputs, inputs] -> int8 in plain rows, and bfloat16 scales [outputs, groups].

    `importance` [inputs] is each input's mean square. With it, the scales are searched for the least error in outputs.
    """
    groups = _grouped(rows, WEIGHT_GROUP)
    scales = (groups.abs().amax(-1) / 127).bfloat16().clamp(min=torch.finfo(torch.bfloat16).tiny)
    if importance is not None:
        scales = _best_scales(groups, scales, _grouped(importance.to(groups), WEIGHT_GROUP))
    integers = (groups / scales[..., None].float()).round_().clamp_(-127, 127).to(torch.int8)
    return integers.flatten(1)[:, : rows.shape[1]], scales


def _best_scales(groups: Tensor, smallest: Tensor, importance: Tensor) -> Tensor:
    """Tries the next few bfloat16 values. A few inputs dominate, and one of these tends to suit their weights."""
    steps = torch.arange(SEARCHED_SCALES, dtype=SCALES_TYPE, device=groups.device)
    candidates, errors = (smallest.view(SCALES_TYPE) + steps[:, None, None]).view(torch.bfloat16), []
    for scales in candidates.float():
        exact = groups / scales[..., None]
        errors.append(exact.sub_(exact.round().clamp_(-127, 127)).square_().mul_(importance).sum(-1) * scales.square())
    return candidates.take_along_dim(torch.stack(errors).min(0, keepdim=True).indices, 0)[0]


def dequantize_plain(integers: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """int8 in plain rows [..., inputs] times its scales [..., groups or 1]."""
    groups = _grouped(integers, WEIGHT_GROUP).to(dtype).mul_(scales[..., None].to(dtype))
    return groups.flatten(-2)[..., : integers.shape[-1]].contiguous()


def _chunks(weight: Tensor, values: int = QUANTIZE_CHUNK) -> Iterator[slice]:
    """Runs of rows that are all whole panels, or the last narrow panel, or all not blocked."""
    outputs, inputs = weight.shape
    blocked, rows = blocked_rows(outputs, inputs), PANEL * -(-values // (PANEL * inputs))
    for first, end in pairwise([0, blocked - blocked % PANEL, blocked, outputs]):
        yield from (slice(start, min(end, start + rows)) for start in range(first, end, rows))


def _halves(weight: Tensor, rows: slice) -> Tensor:
    """A view [half, panel, channel, outputs / 2] of blocked rows."""
    inputs, columns = weight.shape[1], min(PANEL, rows.stop - rows.start)
    halves = weight[: blocked_rows(*weight.shape)].view(torch.uint8).view(2, -1)
    return halves[:, rows.start * inputs // 2 : rows.stop * inputs // 2].view(2, -1, inputs, columns // 2)


def _by_place(rows: Tensor, half: Tensor) -> Tensor:
    """A view [panel, channel, block, 4, 4, 4] of plain rows, with each block's outputs in their stored order."""
    return rows.unflatten(0, (len(half), -1, 4, 4, 4)).permute(0, 5, 1, 3, 2, 4)


def _block_scales(scales: Tensor, rows: slice) -> Tensor:
    """A view [block, output, group] of the scales of blocked rows."""
    return scales[rows].view(-1, scales.shape[1], COLUMNS).transpose(1, 2)


def _pack_rows(integers: Tensor, plain_scales: Tensor, weight: Tensor, scales: Tensor, rows: slice) -> None:
    plain_scales = plain_scales.view(SCALES_TYPE)
    if rows.start >= blocked_rows(*weight.shape):
        weight[rows], scales[rows] = integers, plain_scales
        return
    high, low = _halves(weight, rows)
    first, second = (_by_place(integers.view(torch.uint8), high).flatten(-4) ^ 128).chunk(2, -1)
    high.copy_(first >> 4 | second & 240)
    low.copy_(first & 15 | second << 4)
    _block_scales(scales, rows).copy_(plain_scales.unflatten(0, (-1, COLUMNS)))


INT8 = Int8Format(torch.int8, Storage.INT8)
FORMATS = {
    "float32": WeightFormat(torch.float32, Storage.FLOAT32),
    "bfloat16": WeightFormat(torch.bfloat16, Storage.BFLOAT16),
    "int8": INT8,
}
FORMATS_BY_DTYPE = {weight_format.dtype: weight_format for weight_format in FORMATS.values()}


def format_of(weight: Tensor) -> WeightFormat:
    """A model that was cast, as by `model.half()`, has a format that is not in FORMATS."""
    return FORMATS_BY_DTYPE.get(weight.dtype) or WeightFormat(weight.dtype)


def dequantize(weight: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    return format_of(weight).dequantize(weight, scales, dtype)


def storage_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
