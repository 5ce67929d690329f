"""The processes that `torchrun` started for one run. Without `torchrun`, the group has a single process."""

import atexit
import importlib
import logging
import os
import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from tarry.devices import choose_device
from tarry.errors import TarryError

logger = logging.getLogger(__name__)

T = TypeVar("T")

# The other ranks may wait a long time while rank 0 tokenises. A process that dies is noticed at once all the same.
TIMEOUT = timedelta(days=7)
PEER_LOST = re.compile("Connection (closed|reset) by peer|Broken pipe|remote process exited")


@dataclass(frozen=True)
class ProcessGroup:
    """Collectives on Python objects. Every process must call the same methods in the same order."""

    rank: int = 0
    size: int = 1
    torch_group: weakref.ref[Any] | None = None  # the group that carries the objects; None is the default group

    @property
    def is_rank_zero(self) -> bool:
        """Rank 0 alone prints, and writes every file but the shards of a checkpoint."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Returns every process's value, in the order of their ranks."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.torch_group and self.torch_group())
        return values

    def on_every_rank(self, function: Callable[[], T]) -> list[T]:
        """Call a function in every process and gather the results. A TarryError or OSError in one is raised in all."""
        if self.size == 1:
            return [function()]
        local_outcome: Any
        try:
            local_outcome = function()
        except (TarryError, OSError) as error:
            local_outcome = error
        outcomes = self.gather(local_outcome)
        for outcome in (local_outcome, *outcomes):  # The local error comes first, because it still has its traceback.
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def on_rank_zero(self, function: Callable[[], T]) -> T:
        """Call a function on rank 0 only, and return its result in every process."""
        result: Any = self.on_every_rank(lambda: function() if self.is_rank_zero else None)[0]
        return result


SINGLE_PROCESS = ProcessGroup()
# This is true if the process was not rank 0 in its latest run. The command reads it, so that only rank 0 prints.
was_nonzero_rank = False


@contextmanager
def join_process_group(parallel: str, out: Path, device: str = "auto") -> Iterator[ProcessGroup]:
    """Join the other processes under `torchrun`. If they were given different folders, each trains alone."""
    global was_nonzero_rank
    was_nonzero_rank = False
    under_torchrun = int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_ADDR" in os.environ
    if under_torchrun and torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    if parallel == "none" or not under_torchrun:
        yield SINGLE_PROCESS
        return
    if os.environ.get("RANK") == "0":
        logger.warning("joining %s processes; for each to train alone, set parallel=none", os.environ["WORLD_SIZE"])
    try:
        with _world_group() as world:
            group = world if len(set(world.gather(str(out)))) == 1 else SINGLE_PROCESS
            was_nonzero_rank = not group.is_rank_zero
            _check_devices(group, choose_device(device))
            yield group
    except RuntimeError as error:
        if not PEER_LOST.search(str(error)):
            raise
        raise TarryError(f"another process of this run has stopped; the same command resumes {out}") from error


def _check_devices(group: ProcessGroup, device: torch.device) -> None:
    if group.size == 1 or device.type == "cpu":
        return
    if device.type != "cuda":
        raise TarryError(f"several processes cannot train together on {device.type}; set device=cpu, or start only one")
    gpus = set(group.gather(str(torch.cuda.get_device_properties(device).uuid)))
    if len(gpus) < group.size:
        raise TarryError("two processes would share a GPU; start one process per GPU, and leave device at auto")


@contextmanager
def _world_group() -> Iterator[ProcessGroup]:
    """Keeps no reference to PyTorch's groups, because a group's threads stop only when it is freed.

    A thread that releases its last tensors while Python shuts down aborts the process.
    """
    if not dist.is_initialized():
        importlib.import_module("torch.distributed.nn")  # Imported later, it keeps the group as a default argument.
        dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    torch_group = weakref.ref(dist.new_group(backend="gloo", timeout=TIMEOUT))
    try:
        yield ProcessGroup(dist.get_rank(), dist.get_world_size(), torch_group)
    finally:
        dist.destroy_process_group(torch_group())
