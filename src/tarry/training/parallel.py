"""Sharing out a step between processes, with DDP or FSDP2. The model never knows."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tarry.checkpoint.tensors import distinct_state
from tarry.training.process_group import SINGLE_PROCESS, ProcessGroup
from tarry.training.shards import own_rows, split_like

Loss = Callable[[], Tensor]  # of some rows, weighted by their share of the whole batch


class Parallelism:
    """This one is for a process that is alone."""

    def __init__(self, group: ProcessGroup = SINGLE_PROCESS) -> None:
        self.group = group
        self.shards: dict[int, nn.Parameter] = {}  # what the optimiser moves in place of a weight, by the weight's id

    def parts(self, rows: Tensor, accumulation: int) -> tuple[Tensor, ...]:
        """This process's rows, for each of its passes. All make the same number of passes."""
        own = rows.tensor_split(self.group.size)[self.group.rank]
        return own.tensor_split(min(accumulation, len(rows) // self.group.size))

    def backward(self, loss: Loss, is_last: bool) -> None:
        """After the last pass, gradients are those of the whole batch: None where no process used a weight."""
        if (total := loss()).requires_grad:  # not if no token met a part that trains
            total.backward()

    @contextmanager
    def changing(self) -> Iterator[None]:
        """After the optimiser's step, the weights are whole again, and may be changed in place."""
        yield

    def pieces(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
        """This process's rows of the tensors that a checkpoint splits. None if it splits none."""
        return None

    def close(self) -> None:
        """Leave the model as an ordinary one."""


class _Step(nn.Module):
    """What PyTorch wraps: the whole objective, since losses read the head outside the model's `forward`."""

    def __init__(self, weights: list[nn.Parameter], group: ProcessGroup) -> None:
        super().__init__()
        self.weights, self.processes = nn.ParameterList(weights), group.size
        # With this, a process in which no token met a part that trains still takes its turn in the backward pass.
        self.anchor = nn.Parameter(torch.zeros(1, device=weights[0].device))

    def forward(self, loss: Loss) -> Tensor:
        return loss() * self.processes + 0 * self.anchor.sum()  # PyTorch averages over processes


class Replicated(Parallelism):
    def __init__(self, group: ProcessGroup, trained: list[nn.Parameter]) -> None:
        super().__init__(group)
        self._step = nn.parallel.DistributedDataParallel(_Step(trained, group), find_unused_parameters=True)

    def backward(self, loss: Loss, is_last: bool) -> None:
        with nullcontext() if is_last else self._step.no_sync():
            self._step(loss).backward()

    def close(self) -> None:
        del self._step  # and with it, its hooks on the weights


class Sharded(Parallelism):
    """All matrices are one unit. A unit for each block would wait for ever on a process whose tokens all skip it."""

    def __init__(self, group: ProcessGroup, model: nn.Module, matrices: list[nn.Parameter]) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        super().__init__(group)
        step, mesh = _Step(matrices, group), init_device_mesh(matrices[0].device.type, (group.size,))
        self._step: Any = fully_shard(step, mesh=mesh, reshard_after_forward=False, ignored_params={step.anchor})
        self._step.set_force_sum_reduction_for_comms(True)  # Gloo cannot average
        shards = list(step.weights)
        self._step.unshard()
        gathered = {id(old): new for old, new in zip(matrices, step.weights, strict=True)}
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                setattr(module, name, gathered.get(id(weight), weight))
        self.shards = {id(weight): shard for weight, shard in zip(step.weights, shards, strict=True)}
        self._trained, self._used = [own for own in model.parameters() if own.requires_grad], set[int]()
        self._hooks = [own.register_hook(partial(self._note, at)) for at, own in enumerate(self._trained)]

    def _note(self, number: int, gradient: Tensor) -> None:
        self._used.add(number)

    def backward(self, loss: Loss, is_last: bool) -> None:
        for weight in self._trained:  # FSDP needs every process to bring the same gradients
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        self._step.set_requires_gradient_sync(is_last)
        self._step.set_reshard_after_backward(is_last)
        self._step(loss).backward()
        if not is_last:
            return
        used, self._used = set[int]().union(*self.group.gather(self._used)), set()
        for number, weight in enumerate(self._trained):
            if number not in used:
                self.shards.get(id(weight), weight).grad = None
        if small := [own.grad for own in self._trained if own.grad is not None]:
            dist.all_reduce(sums := torch.cat([own.flatten().float() for own in small]))
            for gradient, total in zip(small, sums.split([own.numel() for own in small]), strict=True):
                gradient.copy_(total.view_as(gradient) / self.group.size)

    @contextmanager
    def changing(self) -> Iterator[None]:
        self._step.unshard()
        yield
        with torch.no_grad():
            for weight in self._trained:
                if (shard := self.shards.get(id(weight))) is not None:
                    shard.copy_(split_like(shard, weight.detach()))

    def pieces(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: own_rows(x, self.group.rank, self.group.size) for name, x in tensors.items() if x.ndim > 1}

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


def parallelism_for(group: ProcessGroup, model: nn.Module, parallel: str) -> Parallelism:
    if group.size == 1:
        return Parallelism()
    for tensor in distinct_state(model).values():  # a fit may differ between devices in its last digits
        dist.broadcast(tensor, 0)
    trained = [own for own in model.parameters() if own.requires_grad]
    kind = max(trained, key=Tensor.numel).dtype  # a unit has one type
    matrices = [own for own in trained if own.ndim > 1 and own.dtype == kind]
    return Sharded(group, model, matrices) if parallel == "fsdp" and matrices else Replicated(group, trained)
