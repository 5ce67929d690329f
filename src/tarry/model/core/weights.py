"""Holding a model's matrices in fewer bytes. Norms, biases and all arithmetic keep their type."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from tarry.errors import TarryError
from tarry.model.core.layers import Embedding, Linear

STORAGES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "int8": torch.int8}
FEWEST_ROWS = 3  # a map with fewer gives a router's scores, which are worth keeping exact
VALUES_AT_ONCE = 1 << 20
ALIGNMENT = 64  # bytes


def storage_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def matrices(model: nn.Module) -> Iterator[tuple[str, Linear | Embedding]]:
    for name, module in model.named_modules():
        if isinstance(module, Linear | Embedding) and len(module.weight) >= FEWEST_ROWS:
            yield name, module


def allocate(model: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """Give the matrices new, unset weights of this type. Tied ones stay tied."""
    olds = list({id(module.weight): module.weight for _, module in matrices(model)}.values())
    made = {}
    for old, weight in zip(olds, _unset([old.shape for old in olds], dtype, device), strict=True):
        scales = None if dtype.is_floating_point else nn.Parameter(old.new_empty(len(old)), requires_grad=False)
        made[id(old)] = nn.Parameter(weight, requires_grad=dtype.is_floating_point), scales
    for _, module in matrices(model):
        module.weight, module.scales = made[id(module.weight)]


@torch.no_grad()
def match_storage(model: nn.Module, dtype: torch.dtype) -> None:
    """Round those matrices that are held in a wider type."""
    for name, module in matrices(model):
        if (wide := module.weight).dtype != dtype:
            allocate(module, dtype, wide.device)
            if module.scales is None:
                module.weight.copy_(wide)
            else:
                quantize(wide, module.weight, module.scales, name)


def _unset(shapes: list[torch.Size], dtype: torch.dtype, device: torch.device) -> Iterator[Tensor]:
    """On a CPU they lie in one NumPy array, because NumPy asks the system for large pages, which read faster."""
    if device.type != "cpu":
        yield from (torch.empty(shape, dtype=dtype, device=device) for shape in shapes)
        return
    sizes = [shape.numel() * dtype.itemsize for shape in shapes]
    memory, start = np.empty(sum(sizes) + ALIGNMENT * len(sizes), np.uint8), 0
    for shape, size in zip(shapes, sizes, strict=True):
        start += -(memory.ctypes.data + start) % ALIGNMENT
        yield torch.from_numpy(memory[start : start + size]).view(dtype).view(shape)
        start += size


@torch.no_grad()
def quantize(source: Tensor, weight: Tensor, scales: Tensor, name: str) -> None:
    """Round each row of `source` to 255 levels, into `weight` and `scales`."""
    rows = max(1, VALUES_AT_ONCE // source.shape[1])
    for part, whole, unit in zip(source.split(rows), weight.split(rows), scales.split(rows), strict=True):
        part = part.to(weight.device, torch.float32, copy=True)
        # A scale that bfloat16 holds exactly means the same on every device.
        unit.copy_((part.abs().amax(1) / 127).bfloat16().clamp(min=torch.finfo(torch.bfloat16).tiny))
        if not unit.isfinite().all():
            raise TarryError(f"{name} holds values that are not finite, which int8 cannot store; restore the weights")
        whole.copy_(part.div_(unit[:, None]).round_().clamp_(-127, 127))
