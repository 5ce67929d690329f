"""Tensors that may be split between processes by their rows. `torch.distributed.tensor` is slow to import."""

from typing import Any

from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def own_rows(tensor: Any, rank: int, processes: int) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor.tensor_split(processes)[rank]


def split_like(pattern: Any, tensor: Tensor) -> Tensor:
    """This process's part of a tensor that every process holds whole."""
    if not is_sharded(pattern) or tensor.ndim == 0:
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, pattern.device_mesh, pattern.placements, src_data_rank=None)
