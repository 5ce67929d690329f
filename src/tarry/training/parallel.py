"""Data parallelism with DDP or FSDP2. The loss is wrapped and not the model, so a method needs no code for it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tarry.checkpoint.tensors import distinct_state
from tarry.training.process_group import SINGLE_PROCESS, ProcessGroup
from tarry.training.shards import local_rows, shard_like

# This runs the forward pass of a micro-batch, and returns its loss weighted by its share of the whole batch.
LossFunction = Callable[[], Tensor]


class Parallelism:
    """How a step is divided among processes. This base class serves a single process."""

    def __init__(self, group: ProcessGroup = SINGLE_PROCESS) -> None:
        self.group = group
        self.shards: dict[int, nn.Parameter] = {}  # id of a weight -> the shard that the optimiser updates instead

    def micro_batches(self, rows: Tensor, accumulation: int) -> tuple[Tensor, ...]:
        """Split this process's share of a batch. Every process gets the same number of micro-batches."""
        local_batch = rows.tensor_split(self.group.size)[self.group.rank]
        return local_batch.tensor_split(min(accumulation, len(rows) // self.group.size))

    def forward_backward(self, compute_loss: LossFunction, is_last: bool) -> None:
        """Accumulate the gradients of one micro-batch.

        After the last, they are those of the whole batch. A weight that no process used has a gradient of None.
        """
        loss = compute_loss()
        if loss.requires_grad:  # It does not if every token skipped the trainable modules.
            loss.backward()

    @contextmanager
    def full_weights(self) -> Iterator[None]:
        """Within this context the model holds its full, current weights, and changes made in place are kept."""
        yield

    def checkpoint_shard(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
        """Returns the rows that this process writes to a checkpoint, or None if checkpoints are not sharded."""
        return None

    def close(self) -> None:
        """Remove the hooks that were put on the model's weights."""


class _LossModule(nn.Module):
    """The module that DDP or FSDP wraps. It runs the whole loss, which reads the head outside the model's `forward`."""

    def __init__(self, weights: list[nn.Parameter], group: ProcessGroup) -> None:
        super().__init__()
        self.weights, self.world_size = nn.ParameterList(weights), group.size
        # The loss always depends on this, so a process joins the backward pass even if it used no trainable weight.
        self.dummy = nn.Parameter(torch.zeros(1, device=weights[0].device))

    def forward(self, compute_loss: LossFunction) -> Tensor:
        # PyTorch averages gradients over processes, and the factor turns that average into a sum.
        return compute_loss() * self.world_size + 0 * self.dummy.sum()


class DDPParallelism(Parallelism):
    def __init__(self, group: ProcessGroup, trainable: list[nn.Parameter]) -> None:
        super().__init__(group)
        self._ddp = nn.parallel.DistributedDataParallel(_LossModule(trainable, group), find_unused_parameters=True)

    def forward_backward(self, compute_loss: LossFunction, is_last: bool) -> None:
        with nullcontext() if is_last else self._ddp.no_sync():
            self._ddp(compute_loss).backward()

    def close(self) -> None:
        del self._ddp  # Deleting the wrapper removes its hooks.


class FSDPParallelism(Parallelism):
    """Shards the matrices and replicates the other weights.

    All matrices form one FSDP unit. With a unit for each block, a process whose tokens all skipped a block would never
    join that block's all-gather, and the others would wait for ever.
    """

    def __init__(self, group: ProcessGroup, model: nn.Module, matrices: list[nn.Parameter]) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        super().__init__(group)
        unit = _LossModule(matrices, group)
        mesh = init_device_mesh(matrices[0].device.type, (group.size,))
        self._fsdp: Any = fully_shard(unit, mesh=mesh, reshard_after_forward=False, ignored_params={unit.dummy})
        self._fsdp.set_force_sum_reduction_for_comms(True)  # Gloo has no averaging reduction.

        # `unit.weights` now lists the shards. After `unshard` it lists the full weights, which the model must use.
        shards = list(unit.weights)
        self._fsdp.unshard()
        replacements = {id(original): full for original, full in zip(matrices, unit.weights, strict=True)}
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                setattr(module, name, replacements.get(id(weight), weight))
        self.shards = {id(full): shard for full, shard in zip(unit.weights, shards, strict=True)}

        self._trainable = [weight for weight in model.parameters() if weight.requires_grad]
        self._used: set[int] = set()  # indices into `_trainable` of the weights that got a gradient in this step
        self._hooks = [
            weight.register_hook(partial(self._mark_used, index)) for index, weight in enumerate(self._trainable)
        ]

    def _mark_used(self, index: int, gradient: Tensor) -> None:
        self._used.add(index)

    def forward_backward(self, compute_loss: LossFunction, is_last: bool) -> None:
        for weight in self._trainable:  # FSDP needs gradients for the same weights from every process.
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        self._fsdp.set_requires_gradient_sync(is_last)
        self._fsdp.set_reshard_after_backward(is_last)
        self._fsdp(compute_loss).backward()
        if is_last:
            self._drop_unused_gradients()
            self._average_replicated_gradients()

    def _drop_unused_gradients(self) -> None:
        """The optimiser must skip a weight that no process used, as it would in a single process."""
        used_anywhere = set[int]().union(*self.group.gather(self._used))
        self._used = set()
        for index, weight in enumerate(self._trainable):
            if index not in used_anywhere:
                self.shards.get(id(weight), weight).grad = None

    def _average_replicated_gradients(self) -> None:
        """FSDP has moved the matrices' gradients to their shards, so those that remain are of replicated weights."""
        gradients = [weight.grad for weight in self._trainable if weight.grad is not None]
        if not gradients:
            return
        flat = torch.cat([gradient.flatten().float() for gradient in gradients])
        dist.all_reduce(flat)
        totals = flat.split([gradient.numel() for gradient in gradients])
        for gradient, total in zip(gradients, totals, strict=True):
            gradient.copy_(total.view_as(gradient) / self.group.size)

    @contextmanager
    def full_weights(self) -> Iterator[None]:
        self._fsdp.unshard()
        yield
        with torch.no_grad():
            for weight in self._trainable:
                if (shard := self.shards.get(id(weight))) is not None:
                    shard.copy_(shard_like(shard, weight.detach()))

    def checkpoint_shard(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        rank, world_size = self.group.rank, self.group.size
        return {name: local_rows(tensor, rank, world_size) for name, tensor in tensors.items() if tensor.ndim > 1}

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


def parallelise(group: ProcessGroup, model: nn.Module, strategy: str) -> Parallelism:
    """Prepare the model for training across the group. `strategy` is the setting `parallel`."""
    if group.size == 1:
        return Parallelism()
    for tensor in distinct_state(model).values():  # Weights that were fitted to data may round differently by device.
        dist.broadcast(tensor, 0)
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    dtype = max(trainable, key=Tensor.numel).dtype  # The weights of an FSDP unit must have one dtype.
    matrices = [weight for weight in trainable if weight.ndim > 1 and weight.dtype == dtype]
    if strategy == "fsdp" and matrices:
        return FSDPParallelism(group, model, matrices)
    return DDPParallelism(group, trainable)
