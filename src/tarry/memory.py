"""Whether a model fits in a device's memory."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from tarry.errors import TarryError

CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def capacity(device: torch.device) -> int:
    """The device's total memory. It is not the free memory, so that nothing which could run is refused."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    memory = psutil.virtual_memory().total
    for path in CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # There is no limit.
            memory = min(memory, int(path.read_text()))
    return memory + psutil.swap_memory().total


def check_memory(needed: int, device: torch.device, what: str, remedy: str) -> None:
    if device.type != "meta" and needed > (held := capacity(device)):
        raise TarryError(f"{what} needs {needed / 1e9:,.1f} GB, and {device} has {held / 1e9:,.1f} GB; {remedy}")


@contextmanager
def explain_allocation_error() -> Iterator[None]:
    """Uninitialised tensors take no memory yet, but the system refuses to reserve one that could never fit."""
    try:
        yield
    except (RuntimeError, TypeError) as error:
        if not any(sign in str(error).lower() for sign in ("allocate memory", "overflow")):
            raise
        raise TarryError("one of this model's tensors is larger than the machine's memory; check its shape") from error
