"""Helpers that accept both ordinary tensors and the DTensors that FSDP shards by rows.

`torch.distributed.tensor` is slow to import, so a DTensor is recognised by its methods and not by its type.
"""

from collections import defaultdict
from typing import Any

from torch import Tensor, nn

ROOT = ""  # the unit of the matrices outside the blocks, which stays gathered during a pass


def units_of(model: nn.Module) -> dict[str, list[str]]:
    """The names of the matrices that FSDP shards, by unit. The weights of a unit must have one dtype."""
    trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    dtype, units = max(trainable.values(), key=Tensor.numel).dtype, defaultdict[str, list[str]](list)
    for name, weight in trainable.items():
        if weight.ndim > 1 and weight.dtype == dtype:
            units[name.split(".")[1] if name.startswith("blocks.") else ROOT].append(name)
    return units


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def full_tensor(tensor: Any) -> Tensor:
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def local_rows(tensor: Any, rank: int, world_size: int) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor.tensor_split(world_size)[rank]


def shard_like(reference: Any, tensor: Tensor) -> Tensor:
    """Shard a tensor that every process holds in full, in the same way as `reference`. It needs no communication."""
    if not is_sharded(reference) or tensor.ndim == 0:
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, reference.device_mesh, reference.placements, src_data_rank=None)
