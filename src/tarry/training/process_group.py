"""The processes that `torchrun` started for one run. A process that is alone is a team of one."""

import atexit
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from tarry.devices import choose_device
from tarry.errors import TarryError

logger = logging.getLogger(__name__)

T = TypeVar("T")

PATIENCE = timedelta(days=7)  # the others wait while the leader tokenises; one that dies is noticed at once
LOST = re.compile("Connection (closed|reset) by peer|Broken pipe|remote process exited")


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1
    channel: Any = None  # for Python values

    @property
    def is_rank_zero(self) -> bool:
        """The leader alone writes what there is one of."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every process's value, by rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.channel)
        return values

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every process's result. A mistake in one is raised in all."""
        if self.size == 1:
            return [work()]
        outcome: Any
        try:
            outcome = work()
        except (TarryError, OSError) as error:
            outcome = error
        outcomes = self.gather(outcome)
        for own in (outcome, *outcomes):
            if isinstance(own, Exception):
                raise own
        return outcomes

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """The leader does it, and the others wait for the result."""
        result: Any = self.each(lambda: work() if self.is_rank_zero else None)[0]
        return result


SINGLE_PROCESS = ProcessGroup()
has_followed = False  # whether another process led this one's last run, and so has told of it


@contextmanager
def joined(parallel: str, out: Path, device: str = "auto") -> Iterator[ProcessGroup]:
    """Processes that were given different folders each train alone."""
    global has_followed
    has_followed = False
    is_launched = int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_ADDR" in os.environ
    if is_launched and torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    if parallel == "none" or not is_launched:
        yield SINGLE_PROCESS
        return
    if os.environ.get("RANK") == "0":
        logger.warning("joining %s processes; for each to train alone, set parallel=none", os.environ["WORLD_SIZE"])
    try:
        group = _everyone() if len(set(_everyone().gather(str(out)))) == 1 else SINGLE_PROCESS
        has_followed = not group.is_rank_zero
        _check_devices(group, choose_device(device))
        yield group
    except RuntimeError as error:
        if not LOST.search(str(error)):
            raise
        raise TarryError(f"another process of this run has stopped; the same command resumes {out}") from error


def _check_devices(group: ProcessGroup, device: torch.device) -> None:
    if group.size == 1 or device.type == "cpu":
        return
    if device.type != "cuda":
        raise TarryError(f"processes cannot share a run on {device.type}; set device=cpu, or start only one")
    if len(set(group.gather(str(torch.cuda.get_device_properties(device).uuid)))) < group.size:
        raise TarryError("two processes would share a GPU; start one for each, and leave the device at auto")


@cache
def _everyone() -> ProcessGroup:
    if not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return ProcessGroup(dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo", timeout=PATIENCE))
