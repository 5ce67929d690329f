"""Refusing a model that the machine cannot hold, before any of it is filled in."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from tarry.errors import TarryError, first_line


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """`auto` is CUDA, then MPS, then the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = first_line(error).split(". ")[0]
        raise TarryError(f"cannot use the device {str(name)!r} ({cause}); try auto or cpu") from error


def bfloat16_pays(device: torch.device) -> bool:
    """Most CPUs emulate bfloat16 products, several times slower than they do float32 ones."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def capacity(device: torch.device) -> int:
    """All the bytes that there are, and not those free now, so that nothing which could run is refused."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    memory = psutil.virtual_memory().total
    for path in CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # there is none
            memory = min(memory, int(path.read_text()))
    return memory + psutil.swap_memory().total


def check_memory(needed: int, device: torch.device, what: str, remedy: str) -> None:
    if device.type != "meta" and needed > (held := capacity(device)):
        raise TarryError(f"{what} needs {needed / 1e9:,.1f} GB, and {device} has {held / 1e9:,.1f} GB; {remedy}")


@contextmanager
def explain_allocation_error() -> Iterator[None]:
    """Unset tensors take no memory, but the system refuses even to promise one that is larger than itself."""
    try:
        yield
    except (RuntimeError, TypeError) as error:
        if not any(sign in str(error).lower() for sign in ("allocate memory", "overflow")):
            raise
        raise TarryError("one of this model's tensors is larger than the machine's memory; check its shape") from error
