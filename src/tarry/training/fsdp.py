"""FSDP2 with a unit for each block, gathered when an operation first reads it.

FSDP's own hooks gather a block in its `forward`, and need every process to enter the same blocks and use the same
weights. CoTFormer, SUT, MUDDFormer and `predictive` read a block's weights outside its `forward`. ResFormer's blocks
share weights. Under experts and dynamic capacity, what a process uses depends on its tokens. Rank 0 validates alone.

So processes meet whenever one needs another block. They gather what any of them needs, free the rest, and reduce the
gradients so far. A process that has finished keeps meeting the others until they have too.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from tarry.errors import TarryError
from tarry.training.parallel import LossFunction, Parallelism
from tarry.training.process_group import ProcessGroup
from tarry.training.shards import ROOT, local_rows, shard_like, units_of


class _Unit(nn.Module):
    def __init__(self, weights: list[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights)


class _Observer(TorchDispatchMode):
    """It also sees the backward pass, and the forward passes that activation checkpointing repeats."""

    def __init__(self, run: Callable[..., Any]) -> None:
        super().__init__()
        self._run = run

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._run(func, args, kwargs or {})


class FSDPParallelism(Parallelism):
    """Shards the trainable matrices, and replicates the other weights.

    The model holds each matrix's full-size parameter, whose storage is empty unless its unit is gathered.
    """

    def __init__(self, group: ProcessGroup, model: nn.Module, device: torch.device) -> None:
        super().__init__(group)
        self._model, self._original_device = model, next(model.parameters()).device
        self._mesh = init_device_mesh(device.type, (group.size,))
        self._units: dict[str, Any] = {}
        self._matrices: list[nn.Parameter] = []
        self._unit_of: dict[StorageWeakRef, tuple[str, nn.Parameter]] = {}
        for unit, names in units_of(model).items():
            self._shard(unit, [model.get_parameter(name) for name in names])
        model.to(device)
        self._replicated = [x for x in model.parameters() if x.requires_grad and id(x) not in self.shards]
        self._gathered: set[str] = set()
        self._edited: set[str] = set()
        self._casts: dict[StorageWeakRef, Tensor] = {}  # the weight that each of autocast's copies came from
        self._local_gradients: defaultdict[int, Any] = defaultdict(int)  # by index into `_matrices`

    def _shard(self, name: str, originals: list[nn.Parameter]) -> None:
        unit: Any = fully_shard(_Unit(originals), mesh=self._mesh)
        shards = list(unit.weights)
        unit.unshard()
        weights = list(unit.weights)
        unit.reshard()
        self._replace(originals, weights)
        self._units[name] = unit
        self._matrices += weights
        self.shards |= {id(weight): shard for weight, shard in zip(weights, shards, strict=True)}
        self._unit_of |= {_storage(weight): (name, weight) for weight in weights}

    def _replace(self, old: list[nn.Parameter], new: list[nn.Parameter]) -> None:
        replacements = dict(zip(map(id, old), new, strict=True))
        for module in self._model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                if id(weight) in replacements:
                    setattr(module, name, replacements[id(weight)])

    def forward_backward(self, compute_loss: LossFunction, is_last: bool) -> None:
        with self.full_weights(), torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack):
            super().forward_backward(compute_loss, is_last)
        if not is_last:
            return
        while self._local_gradients:
            index, local = self._local_gradients.popitem()
            shard: Any = self.shards[id(self._matrices[index])]
            shard.grad = DTensor.from_local(
                local, self._mesh, shard.placements, shape=shard.shape, stride=shard.stride()
            )
        self._sum_replicated_gradients()

    @contextmanager
    def full_weights(self) -> Iterator[None]:
        try:
            with _Observer(self._run_operation):
                yield
        except (TarryError, OSError):  # The others will be told of it, so they must not be left waiting.
            self._join()
            raise
        self._join()

    def _run_operation(self, operation: Any, args: Any, kwargs: Any) -> Any:
        given = [x for each in (*args, *kwargs.values()) for x in (each if isinstance(each, list | tuple) else [each])]
        found = [self._unit_of.get(_storage(x)) for x in given if isinstance(x, Tensor) and not x.is_sparse]
        needed = {entry[0] for entry in found if entry}
        if needed - self._gathered:
            self._synchronize(needed)
        if operation._schema.is_mutable:
            self._edited |= needed
        result = operation(*args, **kwargs)
        if needed and operation is torch.ops.aten._to_copy.default:
            self._casts[_storage(result)] = args[0]
        return result

    def _pack(self, tensor: Tensor) -> Any:
        """The backward pass casts a weight again, or else every block's bfloat16 copy would stay in memory."""
        source = self._casts.get(_storage(tensor))
        if source is None or source.device != tensor.device:
            return tensor.detach()
        return source, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()

    def _join(self) -> None:
        while self._synchronize(None):
            pass
        self._casts.clear()

    @torch.no_grad()
    def _synchronize(self, needed: set[str] | None) -> bool:
        """`needed` is None if this process has finished. Returns whether any has not."""
        with_gradients = {index for index, weight in enumerate(self._matrices) if weight.grad is not None}
        requests, gradients = zip(*self.group.gather((needed, with_gradients)), strict=True)
        wanted = set[str]().union(*filter(None, requests))
        wanted |= self._gathered & {ROOT} if wanted else set()
        for name in sorted(self._gathered - wanted):
            self._free(name)
        for index in sorted(set[int]().union(*gradients)):
            self._local_gradients[index] += self._reduce_scatter(self._matrices[index])
        for name in sorted(wanted - self._gathered):
            self._units[name].unshard()
        self._gathered = wanted
        return bool(wanted)

    def _free(self, name: str) -> None:
        if name in self._edited:
            self._edited.remove(name)
            for weight in self._units[name].weights:
                shard = self.shards[id(weight)]
                shard.copy_(shard_like(shard, weight.detach()))
        self._units[name].reshard()

    def _reduce_scatter(self, weight: nn.Parameter) -> Tensor:
        """Returns this process's rows of the summed gradient. FSDP splits rows as `torch.chunk` does."""
        gradient = (
            torch.zeros(weight.shape, dtype=weight.dtype, device=weight.device) if weight.grad is None else weight.grad
        )
        weight.grad, rows = None, -(-len(gradient) // self.group.size)
        padded = F.pad(gradient.flatten(1), (0, 0, 0, rows * self.group.size - len(gradient)))
        local = padded.new_empty(rows, padded.shape[1])
        dist.reduce_scatter(local, list(padded.contiguous().split(rows)))
        return local[: max(0, len(gradient) - rows * self.group.rank)].unflatten(1, gradient.shape[1:])

    def _sum_replicated_gradients(self) -> None:
        """A weight that no process used keeps no gradient, so that the optimiser skips it, as in a single process."""
        used = {index for index, weight in enumerate(self._replicated) if weight.grad is not None}
        if not (weights := [self._replicated[index] for index in sorted(set[int]().union(*self.group.gather(used)))]):
            return
        flat = torch.cat([(torch.zeros_like(x) if x.grad is None else x.grad).flatten().float() for x in weights])
        dist.all_reduce(flat)
        for weight, total in zip(weights, flat.split([x.numel() for x in weights]), strict=True):
            weight.grad = total.view_as(weight).to(weight.dtype)

    def full_state(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}

    def checkpoint_shard(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        def stored(tensor: Tensor) -> Tensor:
            entry = None if isinstance(tensor, DTensor) else self._unit_of.get(_storage(tensor))
            return tensor if entry is None else self.shards[id(entry[1])].detach()

        rank, size = self.group.rank, self.group.size
        return {name: local_rows(stored(tensor), rank, size) for name, tensor in tensors.items() if tensor.ndim > 1}

    def close(self, succeeded: bool) -> None:
        """After a failure the others may be gone, so the matrices are left empty."""
        for weight in () if succeeded else self._matrices:
            weight.data = torch.empty(0, dtype=weight.dtype, device=weight.device)
        while succeeded and self._units:
            unit = self._units.pop(min(self._units))
            unit.unshard()
            weights = list(unit.weights)
            self._replace(
                weights, [nn.Parameter(weight.detach().to(self._original_device, copy=True)) for weight in weights]
            )
            unit.reshard()
            for weight in weights:
                self.shards.pop(id(weight)).to_local().untyped_storage().resize_(0)  # type: ignore[attr-defined]
        if succeeded:
            self._model.to(self._original_device)


def _storage(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _unpack(packed: Any) -> Tensor:
    if isinstance(packed, Tensor):
        return packed
    weight, dtype, *view = packed
    return weight.detach().to(dtype).as_strided(*view)
