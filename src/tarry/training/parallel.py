"""Data parallelism. The loss is wrapped and not the model, so a method needs no code for it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tarry.checkpoint.tensors import distinct_state
from tarry.model.core.trace import Measure
from tarry.model.trainable import Trainable
from tarry.training.process_group import SINGLE_PROCESS, ProcessGroup

T = TypeVar("T")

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
        """Every process enters this. Within it, PyTorch's operations can read the weights, and edit them in place."""
        yield

    def on_rank_zero(self, function: Callable[[], T]) -> T:
        """As the group's method, for a function that reads the weights."""

        def run() -> Any:
            with self.full_weights():
                return function() if self.group.is_rank_zero else None

        return self.group.on_every_rank(run)[0]

    def full_state(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Within `full_weights`, returns the model's tensors in a form that can be written to a file."""
        return tensors

    def checkpoint_shard(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
        """Returns the rows that this process writes to a checkpoint, or None if checkpoints are not sharded."""
        return None

    def close(self, succeeded: bool) -> None:
        """Makes the model an ordinary one again."""


class _LossModule(nn.Module):
    """The module that DDP wraps. It runs the whole loss, which reads the head outside the model's `forward`."""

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

    def close(self, succeeded: bool) -> None:
        del self._ddp  # Deleting the wrapper removes its hooks.


def broadcast_weights(model: nn.Module) -> None:
    """Weights that were fitted to data may round differently by device."""
    for tensor in distinct_state(model).values():
        dist.broadcast(tensor, 0)


def gather_measures(measures: list[Measure], model: Trainable, group: ProcessGroup) -> list[Measure]:
    """Collect every process's measures, so that `model.after_step` makes the same changes in all of them."""
    if group.size == 1:
        return measures
    parts = list(model.modules())  # A module is sent as its index in this list.
    sent = [(parts.index(measure.part), measure.name, measure.total.cpu(), measure.tokens) for measure in measures]
    received = chain.from_iterable(group.gather(sent))
    return [Measure(parts[index], name, total.to(model.device), tokens) for index, name, total, tokens in received]
