"""The formats in which a matrix can be stored. Norms, biases and activations keep their own type.

A stored matrix is a `weight` tensor and, in a quantized format, a `scales` tensor. Only the format knows how the two
relate, so a new format is a subclass here and a case in the kernels.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tarry.errors import TarryError
from tarry.kernels.instructions import Storage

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

    def scales_shape(self, shape: torch.Size) -> torch.Size | None:
        """The shape of the scales of a matrix [outputs, inputs], or None if it has no scales."""
        return None

    def quantize(self, source: Tensor, weight: Tensor, scales: Tensor | None, name: str) -> None:
        """Stores `source` into `weight` and `scales`. `name` is for error messages."""
        weight.copy_(source)

    def dequantize(self, weight: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
        return weight.to(dtype)

    def dequantize_rows(self, rows: Tensor, ids: Tensor, scales: Tensor | None) -> Tensor:
        """Finishes an embedding lookup, where `rows` is `weight[ids]`."""
        return rows


class Int8Format(WeightFormat):
    """Symmetric int8 with one scale for each row."""

    def scales_shape(self, shape: torch.Size) -> torch.Size:
        return shape[:1]

    @torch.no_grad()
    def quantize(self, source: Tensor, weight: Tensor, scales: Tensor | None, name: str) -> None:
        assert scales is not None
        rows = max(1, QUANTIZE_CHUNK // source.shape[1])
        for values, integers, scale in zip(source.split(rows), weight.split(rows), scales.split(rows), strict=True):
            values = values.to(weight.device, torch.float32, copy=True)
            # A scale that bfloat16 holds exactly means the same on every device.
            scale.copy_((values.abs().amax(1) / 127).bfloat16().clamp(min=torch.finfo(torch.bfloat16).tiny))
            if not scale.isfinite().all():
                raise TarryError(
                    f"{name} holds values that are not finite, which int8 cannot store; restore the weights"
                )
            integers.copy_(values.div_(scale[:, None]).round_().clamp_(-127, 127))

    def dequantize(self, weight: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
        assert scales is not None
        return weight.to(dtype).mul_(scales[:, None])

    def dequantize_rows(self, rows: Tensor, ids: Tensor, scales: Tensor | None) -> Tensor:
        assert scales is not None
        return rows.to(scales.dtype) * F.embedding(ids, scales.unsqueeze(1))


FORMATS = {
    "float32": WeightFormat(torch.float32, Storage.FLOAT32),
    "bfloat16": WeightFormat(torch.bfloat16, Storage.BFLOAT16),
    "int8": Int8Format(torch.int8, Storage.INT8),
}
FORMATS_BY_DTYPE = {weight_format.dtype: weight_format for weight_format in FORMATS.values()}


def format_of(weight: Tensor) -> WeightFormat:
    """A model that was cast, as by `model.half()`, has a format that is not in FORMATS."""
    return FORMATS_BY_DTYPE.get(weight.dtype) or WeightFormat(weight.dtype)


def dequantize(weight: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    return format_of(weight).dequantize(weight, scales, dtype)


def storage_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
